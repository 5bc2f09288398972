"""Exported C beside Lowtide's own runtime, and inside the stock runtime beside ExecuTorch's XNNPACK file."""

from __future__ import annotations

import ctypes
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer

import lowtide
from benchmarks import peers, workloads
from benchmarks.timing import alternate, geometric_mean
from lowtide.runtime.cores import available_cores
from tests.support.phone import compile_with_runtime

_CALLS = 8  # for each start of the threads
_DRIVER = """
#include <cstdlib>
#include <thread>
#include <vector>
#include "{name}.h"

static void *workspace = aligned_alloc(1 << 21, ({upper}_WORKSPACE_BYTES >> 21) + 1 << 21);
extern "C" void start() {{ {name}_reset(workspace); }}
extern "C" void repeat(const void *input, void *output) {{
  auto loop = [&](int index) {{
    for (int call = 0; call < {calls}; call++) {call};
  }};
  std::vector<std::thread> others;
  for (int index = 1; index < {upper}_THREADS; index++) others.emplace_back(loop, index);
  loop(0);
  for (auto &thread : others) thread.join();
}}
"""


def _times(workload: workloads.Workload, precision: str, threads: int, folder: Path) -> dict[str, float]:
    from executorch.runtime import Runtime

    theirs = peers.executorch(workload, precision, threads)  # first, since it sizes the thread pool
    name, file, (x,) = f"net_{workload.file_stem}", workload.compiled(precision), peers.arrays(workload)
    lowtide.export_c(file, name, folder, threads=threads, executorch=True)
    call = (
        f"{name}_run_thread(&input, &output, workspace, index)"
        if threads > 1
        else f"{name}_run(&input, &output, workspace)"
    )
    (folder / "driver.cpp").write_text(_DRIVER.format(name=name, upper=name.upper(), calls=_CALLS, call=call))
    parts = [folder / part for part in ("driver.cpp", f"{name}_backend.cpp", f"{name}.o")]
    compile_with_runtime(parts, folder / f"{name}.so", "-O2", "-shared", "-fPIC")
    library, model = ctypes.CDLL(str(folder / f"{name}.so")), lowtide.load(file, threads)
    library.start()
    program = Runtime.get().load_program(folder / f"{name}.pte")
    result = np.empty_like(expected := model(x))
    engines = {
        "python": partial(model, x),
        "c": partial(library.repeat, x.ctypes, result.ctypes),
        "backend": partial(program.load_method("forward").execute, workload.built[1]),
        "xnnpack": theirs,
    }
    times = alternate(engines, 7, 0.15)
    for actual in (result, engines["backend"]()[0]):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    return times | {"c": times["c"] / _CALLS}


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Networks' names.")] = None,
    precision: Literal["float", "int8"] = "float",
    threads: int = available_cores(),
) -> None:
    """Print a table of milliseconds for one call."""
    warnings.simplefilter("ignore")
    print("| Network | Python | C | Backend | ExecuTorch's file |\n|---|--:|--:|--:|--:|")
    rows = []
    for workload in map(workloads.network, names or ["resnet18", "mobilenet_v2", "squeezenet1_1", "regnet_y_400mf"]):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(_times(workload, precision, threads, Path(folder)))
        print(
            f"| {workload.name} | {' | '.join(f'{seconds * 1e3:.3g}' for seconds in rows[-1].values())} |", flush=True
        )
    slowing, gain = (
        geometric_mean(row[a] / row[b] for row in rows) for a, b in (("c", "python"), ("xnnpack", "backend"))
    )
    print(f"\nC takes {slowing:.2f} of Python's time. The backend is {gain:.2f} times as fast as ExecuTorch's file.")


if __name__ == "__main__":
    typer.run(main)
