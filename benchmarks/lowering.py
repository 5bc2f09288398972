"""The time from an `ExportedProgram` to a saved file, or to a first result, beside ExecuTorch's own compiler."""

from __future__ import annotations

import gc
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import lowtide
from benchmarks import workloads
from benchmarks.executorch_export import export_with_executorch
from benchmarks.timing import geometric_mean
from tests.support import networks

# Each row's precision and networks.
ROWS = {
    "xnnpack": ("float", networks.CONVOLUTIONAL),
    "tosa": ("float", networks.CONVOLUTIONAL),
    "ethos-u55-128": ("int8", ("mobilenet_v2",)),
    "cpu": ("float", networks.CONVOLUTIONAL),
}


def _with_lowtide(target: str, exported: Any, calibration: Any, path: Path) -> None:
    os.environ["LOWTIDE_CACHE_DIR"] = str(path.parent)  # empty, so that all code is generated
    lowtide.compile(exported, target=target, calibration=calibration).save(path)
    if target == "cpu":
        lowtide.load(path)(*exported.example_inputs[0])


def _with_executorch(target: str, exported: Any, calibration: Any, path: Path) -> None:
    from executorch.runtime import Runtime

    path.write_bytes(export_with_executorch(exported, "xnnpack" if target == "cpu" else target, calibration))
    if target == "cpu":
        program = Runtime.get().load_program(path)
        program.load_method("forward").execute(exported.example_inputs[0])


def _seconds(lower: Callable[..., None], workload: workloads.Workload, calibration_batches: int) -> float:
    exported = torch.export.export(*workload.built)  # anew, since ExecuTorch's passes change it
    calibration = [tuple(map(torch.randn_like, workload.built[1])) for _ in range(calibration_batches)]
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        lower(exported, calibration or None, Path(folder) / "model.pte")
        return time.perf_counter() - start


def _small_network() -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU()).eval(), (torch.randn(1, 3, 8, 8),)


def main(
    targets: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(ROWS)}.")] = None,
    network: Annotated[list[str] | None, typer.Option(help="In place of each row's own networks.")] = None,
    rounds: int = 1,
    calibration_batches: int = 8,
) -> None:
    """Print a table of seconds. Each compiler first lowers a small model, so that no import is timed."""
    warnings.simplefilter("ignore")
    print("| Target | Network | Lowtide | ExecuTorch | Speed-up |\n|---|---|--:|--:|--:|")
    for target in targets or ROWS:
        precision, names = ROWS[target]
        batches = calibration_batches if precision == "int8" else 0
        compilers = [partial(_with_lowtide, target), partial(_with_executorch, target)]
        for lower in compilers:
            _seconds(lower, workloads.Workload("warm-up", _small_network), batches)
        ratios = []
        for workload in map(workloads.network, network or names):
            turns = [[_seconds(lower, workload, batches) for lower in compilers] for _ in range(rounds)]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            ratios.append(theirs / ours)
            print(
                f"| {target}, {precision} | {workload.name} | {ours:.3g} | {theirs:.3g} | {ratios[-1]:.1f} |",
                flush=True,
            )
        print(f"| {target}, {precision} | geometric mean | | | **{geometric_mean(ratios):.1f}** |")


if __name__ == "__main__":
    typer.run(main)
