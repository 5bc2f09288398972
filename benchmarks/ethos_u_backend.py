"""Runs files through ExecuTorch's own EthosUBackend, on the simulator: python -m benchmarks.ethos_u_backend SOURCE"""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import lowtide
from lowtide.runtime.arm import driver
from lowtide.testing.cases import OPERATOR_CASES
from tests.support import networks, npu
from tests.support.oracle import arrays
from tests.support.phone import run_on_phone

_SOURCES = ("EthosUBackend", "EthosUBackend_Cortex_M", "EthosUBackend_IoMemcpy", "VelaBinStream")
# Both paths get the same integers, since the stock kernel that quantizes may round a tie the other way.
_INTEGER_IO = replace(npu.ANY_ACCURACY, integer_io=True)
_FIRMWARE = """#include <cstddef>
alignas(16) static unsigned char memory[384 << 10];
extern "C" { unsigned char *ethosu_fast_scratch = memory; size_t ethosu_fast_scratch_size = sizeof memory; }
"""


def _build(source: Path, folder: Path) -> Path:
    """A library that registers the backend with the runtime of the `executorch` wheel."""
    spec = importlib.util.find_spec("executorch")
    assert spec and spec.submodule_search_locations
    wheel, library = Path(spec.submodule_search_locations[0]), folder / "backend.so"
    (folder / "executorch").symlink_to(source.absolute())
    (folder / "firmware.cpp").write_text(_FIRMWARE)
    includes = (wheel / "include", wheel / "include/executorch/runtime/core/portable_type/c10", folder, driver.FOLDER)
    files = [source / f"backends/arm/runtime/{name}.cpp" for name in _SOURCES]
    flags = ["-shared", "-fPIC", "-w", "-DC10_USING_CUSTOM_GENERATED_MACROS", *(f"-I{path}" for path in includes)]
    linking = [f"-L{wheel}/lib", f"-Wl,-rpath,{wheel}/lib", "-lexecutorch", "-lstdc++"]
    files += [folder / "firmware.cpp", driver.FOLDER / "ethosu_driver.c"]
    subprocess.run(["gcc", *flags, *map(str, files), *linking, "-o", str(library)], check=True)
    return library


def main(
    source: Annotated[Path, typer.Argument(help="A checkout of ExecuTorch.", exists=True, file_okay=False)],
    names: Annotated[list[str] | None, typer.Argument(help="Networks, or operator cases.")] = None,
) -> None:
    """Each model meets one setting of each family. Its results must be those of `lowtide.load`, byte for byte."""
    warnings.simplefilter("ignore")
    calls = {}
    for number, name in enumerate(names or ["mobilenet_v2", *list(OPERATOR_CASES)[::12]]):
        model, inputs = OPERATOR_CASES[name].build() if name in OPERATOR_CASES else networks.network(name, size=96)
        if name in OPERATOR_CASES and not OPERATOR_CASES[name].is_finite:
            continue
        for every in map(npu.settings, npu.MACS):
            setting = every[number % len(every)]
            program = lowtide.compile(model, inputs, calibration=[inputs], quantization=_INTEGER_IO, **vars(setting))
            if program.report.to_dict()["estimates"]:  # some of it is delegated
                pairs = zip(arrays(inputs), program.inputs.values(), strict=True)
                calls[f"{name}, {setting}"] = program, [t.quant.quantize(x) if t.quant else x for x, t in pairs]
    with tempfile.TemporaryDirectory() as folder:
        environment = ("env", f"LD_PRELOAD={_build(source, Path(folder))}", f"LOWTIDE_PYTHON={sys.executable}")
        outputs = run_on_phone(list(calls.values()), "file", environment)
    different = [
        label
        for (label, (program, inputs)), theirs in zip(calls.items(), outputs, strict=True)
        if [y.tobytes() for y in theirs] != [y.tobytes() for y in program.run(*inputs)]
    ]
    print(*different, f"{len(calls) - len(different)} of {len(calls)} programs give the same bytes", sep="\n")
    raise typer.Exit(bool(different))


if __name__ == "__main__":
    typer.run(main)
