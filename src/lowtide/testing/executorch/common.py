"""Compile specs, marks and parametrization, as Arm's tests use them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pytest

from lowtide.errors import HarnessError
from lowtide.targets import TARGETS
from lowtide.testing.executorch.arguments import refuse

_SPECIFICATION = re.compile(r"TOSA-(?:0\.80|1\.0)(?:\.\d+)?((?:\+\w+)+)")
_FLOAT_PROFILES, _INTEGER_PROFILES = {"FP", "MI"}, {"INT", "BI"}
_EXTENSIONS = {"bf16", "int16", "int4", "u55"}


@dataclass(frozen=True)
class CompileSpec:
    """A target and its options. Without a precision, it follows from whether the test quantizes."""

    target: str
    precision: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


def _features(tosa_spec: Any) -> set[str]:
    match = _SPECIFICATION.fullmatch(str(tosa_spec))
    features = set(match[1].split("+")[1:]) if match else set()
    profiles = _FLOAT_PROFILES | _INTEGER_PROFILES
    if not features & profiles or features - profiles - _EXTENSIONS:
        raise HarnessError(
            f"Lowtide cannot honour {tosa_spec!r}: it has TOSA-1.0+FP and +INT, with {', '.join(sorted(_EXTENSIONS))}"
        )
    return features


def _precision(features: set[str]) -> str | None:
    if not features & _INTEGER_PROFILES:
        return "float"
    return None if features & _FLOAT_PROFILES else "a16w8" if "int16" in features else "int8"


def _kept_in(custom_path: str | None) -> dict[str, Any]:
    return {"intermediates": custom_path} if custom_path else {}


def get_tosa_compile_spec(tosa_spec: Any, custom_path: str | None = None, tosa_debug_mode: Any = None) -> CompileSpec:
    """`TOSA-0.80.0+MI` and `+BI` are the FP and INT profiles of TOSA 1.0."""
    refuse(tosa_debug_mode=tosa_debug_mode)
    features = _features(tosa_spec)
    return CompileSpec("ethos-u55-128" if "u55" in features else "tosa", _precision(features), _kept_in(custom_path))


def get_vgf_compile_spec(
    tosa_spec: Any,
    compiler_flags: str | None = "",
    custom_path: str | None = None,
    tosa_debug_mode: Any = None,
    preserve_io_quantization: bool = False,
) -> CompileSpec:
    refuse(
        compiler_flags=compiler_flags,
        tosa_debug_mode=tosa_debug_mode,
        preserve_io_quantization=preserve_io_quantization,
    )
    return CompileSpec("vgf", _precision(_features(tosa_spec)), _kept_in(custom_path))


def _ethos_u_spec(family: str, default_macs: int) -> Any:
    def get_compile_spec(
        macs: int = default_macs,
        system_config: str | None = None,
        memory_mode: str | None = None,
        extra_flags: str | None = None,
        custom_path: str | None = None,
        config: str | None = None,
        tosa_debug_mode: Any = None,
    ) -> CompileSpec:
        refuse(extra_flags=extra_flags, config=config, tosa_debug_mode=tosa_debug_mode)
        chosen = {"system_config": system_config, "memory_mode": memory_mode}
        options = {name: value for name, value in chosen.items() if value} | _kept_in(custom_path)
        return CompileSpec(f"ethos-{family}-{macs}", None, options)

    return get_compile_spec


get_u55_compile_spec = _ethos_u_spec("u55", 128)
get_u65_compile_spec = _ethos_u_spec("u65", 256)
get_u85_compile_spec = _ethos_u_spec("u85", 128)


def _needs(target: str) -> pytest.MarkDecorator:
    entry = TARGETS[target]
    return pytest.mark.skipif(not entry.is_installed, reason=entry.remedy)


# Arm's simulator is not needed: these tests compile through Vela, and run on Lowtide's own.
XfailIfNoCorstone300 = XfailIfNoCorstone300_u65 = XfailIfNoCorstone320 = _needs("ethos-u55-128")
SkipIfNoCorstone300 = SkipIfNoCorstone320 = XfailIfNoCorstone300
SkipIfNoModelConverter = XfailfNoVKMLEmulationLayer = _needs("vgf")


def parametrize(
    arg_name: str,
    test_data: Mapping[str, Any],
    xfails: Mapping[str, Any] | None = None,
    skips: Mapping[str, str] | None = None,
    strict: bool = True,
    flakies: Mapping[str, int] | None = None,
) -> pytest.MarkDecorator:
    """`xfails` maps a case to a reason, or to a reason and an exception. Tests are seeded, so none is flaky."""
    refuse(flakies=flakies)
    marks: dict[str, pytest.MarkDecorator] = {}
    for name, expected in (xfails or {}).items():
        reason, raises = expected if isinstance(expected, tuple) else (expected, None)
        marks[name] = pytest.mark.xfail(reason=reason, raises=raises, strict=strict)
    marks |= {name: pytest.mark.skip(reason=reason) for name, reason in (skips or {}).items()}
    cases = [pytest.param(value, id=name, marks=marks.get(name, ())) for name, value in test_data.items()]
    return pytest.mark.parametrize(arg_name, cases)
