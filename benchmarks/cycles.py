"""Vela's estimates for Lowtide's output, and for ExecuTorch's: python -m benchmarks.cycles [--peer] [NETWORK...]"""

from __future__ import annotations

import csv
import tempfile
import warnings
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import lowtide
from benchmarks import workloads
from benchmarks.executorch_export import export_with_executorch
from tests.support import networks

NETWORKS = (*networks.CONVOLUTIONAL, "efficientnet_b0", "shufflenet_v2_x1_0")
TARGETS = ("ethos-u55-128", "ethos-u85-256")


def _executorch_cycles(workload: workloads.Workload, target: str, calibration: Any) -> int:
    """Over all of its delegates. What it leaves to the host costs nothing here."""
    with tempfile.TemporaryDirectory() as folder:
        export_with_executorch(torch.export.export(*workload.built), target, calibration, intermediates=folder)
        rows = (row for path in Path(folder).rglob("*_summary_*.csv") for row in csv.DictReader(path.open()))
        return round(sum(float(row["cycles_total"]) for row in rows))


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Networks of torchvision, or timm:NAME.")] = None,
    target: Annotated[list[str] | None, typer.Option(help=f"By default {' and '.join(TARGETS)}.")] = None,
    peer: Annotated[bool, typer.Option(help="Compile with ExecuTorch too, which takes minutes.")] = False,
) -> None:
    """Print a table for int8, at batch 1, with each target's default memory system."""
    warnings.simplefilter("ignore")
    columns = ["Network", "Target", "Cycles", "SRAM, KiB", "Flash, KiB", *["ExecuTorch's cycles", "Fewer by"] * peer]
    print(f"| {' | '.join(columns)} |\n|---|---|{'--:|' * (len(columns) - 2)}")
    for workload in map(workloads.network, names or NETWORKS):
        calibration = [workload.built[1]]
        for name in target or TARGETS:
            program = lowtide.compile(workload.exported, target=name, calibration=calibration)
            ours = program.report.to_dict()["estimates"]
            cells = [f"{value:,}" for value in (ours["cycles"], ours["sram_bytes"] >> 10, ours["flash_bytes"] >> 10)]
            if peer:
                theirs = _executorch_cycles(workload, name, calibration)
                cells += [f"{theirs:,}", f"{1 - ours['cycles'] / theirs:.1%}"]
            print(f"| {' | '.join([workload.name, name, *cells])} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
