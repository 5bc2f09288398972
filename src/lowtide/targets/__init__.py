"""The targets by name. A target's package is imported when it is first used."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lowtide.errors import LowtideError, VendorError

if TYPE_CHECKING:
    from lowtide.targets.base import Target


@dataclass(frozen=True)
class Listing:
    """What is known of a target without importing it."""

    package: str
    summary: str
    precisions: tuple[str, ...]  # the first is the default
    extra: str = ""  # installs what it needs
    compiles_with: tuple[str, ...] = ()  # vendors' top-level modules
    runs_with: tuple[str, ...] = ()

    @property
    def can_compile(self) -> bool:
        return all(map(importlib.util.find_spec, self.compiles_with))

    @property
    def can_run(self) -> bool:
        return all(map(importlib.util.find_spec, self.runs_with))

    @property
    def runs_on_stock_runtime(self) -> bool:
        return self.runs_with == _STOCK

    @property
    def is_installed(self) -> bool:
        return self.can_compile and self.can_run

    @property
    def remedy(self) -> str:
        return f"pip install 'lowtide[{self.extra}]'"


FLOAT_PRECISIONS = ("float", "bfloat16")  # those that are not quantized
_ALL_PRECISIONS = ("float", "int8", "a16w8")
_FLOAT_AND_INT8 = ("float", "int8")
_PACKED = ("w8", "w4")
_MOST_SUGGESTED = 3
_TOSA = ("tosa_serializer",)
_TOSA_MODEL = ("tosa_reference_model",)
_STOCK = ("executorch",)
_ETHOS_U_MACS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}

TARGETS: dict[str, Listing] = {
    "cpu": Listing("cpu", "machine code that Lowtide generates", (*_ALL_PRECISIONS, "bfloat16", *_PACKED)),
    "portable": Listing("portable", "the stock ExecuTorch runtime's own kernels", ("float",), "executorch", (), _STOCK),
    "xnnpack": Listing(
        "xnnpack", "XNNPACK in the stock ExecuTorch runtime", (*_FLOAT_AND_INT8, *_PACKED), "executorch", (), _STOCK
    ),
    "openvino": Listing("openvino", "Intel's OpenVINO", _FLOAT_AND_INT8, "openvino", ("openvino",), ("openvino",)),
    "tosa": Listing("tosa", "TOSA 1.0, run by Arm's reference model", _ALL_PRECISIONS, "tosa", _TOSA, _TOSA_MODEL),
    **{
        f"ethos-{family}-{macs}": Listing(
            "ethos_u",
            f"Arm's Ethos-{family.upper()} with {macs} MACs, through Vela",
            ("int8", "a16w8"),
            "ethos-u",
            (*_TOSA, "ethosu"),
            _TOSA_MODEL,
        )
        for family, sizes in _ETHOS_U_MACS.items()
        for macs in sizes
    },
    "vgf": Listing(
        "vgf",
        "Arm's ML extensions for Vulkan",
        _FLOAT_AND_INT8,
        "vgf",
        (*_TOSA, "model_converter"),
        ("scenario_runner",),
    ),
}


def listing(name: str) -> Listing:
    if name not in TARGETS:
        guesses = difflib.get_close_matches(str(name), TARGETS, n=1)
        hint = f"did you mean {guesses[0]!r}? " if guesses else ""
        raise LowtideError(f"there is no target {name!r}: {hint}The targets are {', '.join(TARGETS)}")
    return TARGETS[name]


def choose_precision(name: str, precision: str | None) -> str:
    offered = listing(name).precisions
    if precision not in (None, *offered):
        others = [other for other, entry in TARGETS.items() if precision in entry.precisions]
        elsewhere = f", or compile for {' or '.join(others[:_MOST_SUGGESTED])}" if others else ""
        raise LowtideError(f"target {name} has no precision {precision!r}: choose {' or '.join(offered)}{elsewhere}")
    return precision or offered[0]


def get_target(name: str, precision: str | None = None, **options: object) -> Target:
    """A target's options are the keyword-only parameters of its package's `target` function."""
    entry = listing(name)
    precision = choose_precision(name, precision)
    if not entry.can_compile:
        raise VendorError(f"target {name} needs a package that is not installed: {entry.remedy}")
    build = importlib.import_module(f"{__name__}.{entry.package}").target
    honoured = [p.name for p in inspect.signature(build).parameters.values() if p.kind is p.KEYWORD_ONLY]
    if unknown := [option for option in options if option not in honoured]:
        offer = f"its options are {', '.join(honoured)}" if honoured else "it takes none"
        raise LowtideError(f"target {name} has no option {', '.join(unknown)}: {offer}")
    return build(name, precision, **options)
