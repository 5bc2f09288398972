"""Compiles real models for every target, checks the results against PyTorch, and writes the table in the docs."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from torch.utils._pytree import tree_leaves

import lowtide
from benchmarks import workloads
from tests.support import networks

MODELS = (
    *networks.CONVOLUTIONAL, *networks.OTHER_CLASSIFIERS, *networks.VIDEO, *networks.SEGMENTATION, "audio",
    *networks.PRETRAINED,
)  # fmt: skip
# Arm's reference model takes minutes on a large network.
CHECKED, COMPILED = ("cpu", "xnnpack", "openvino"), ("tosa", "ethos-u55-128", "ethos-u85-256")
MAX_ETHOS_PARAMETERS = 12_000_000

_PAGE = """\
# Models

Written by `python -m benchmarks.models`. Networks have random weights, scaled so that a wrong layer shows in the
output; the two whose names have a slash are pretrained.

A number is the greatest difference from PyTorch, as a fraction of the largest output. `whole` means one delegate that
holds every layer. The Arm targets are compiled here and not run, TOSA in float and Ethos-U in int8; their operators
are run in the [conformance matrix](support.md). Models of over 12 million parameters, far beyond a
microcontroller's memory, are not tried on Ethos-U.

{table}
"""


def _cell(workload: workloads.Workload, target: str, expected: list[np.ndarray]) -> str:
    model, inputs = workload.built
    if "ethos" in target and sum(parameter.numel() for parameter in model.parameters()) > MAX_ETHOS_PARAMETERS:
        return "not tried"
    quantizing = {"calibration": [inputs], "quantization": lowtide.Quantization(rounding="nearest")}
    try:
        program = lowtide.compile(workload.exported, target=target, **(quantizing if "ethos" in target else {}))
    except lowtide.LowtideError as error:
        typer.echo(f"{workload.name} on {target}: {error!s:.400}", err=True)
        return "refused"
    report = program.report.to_dict()
    delegates, fallbacks = sum(bool(part["backend"]) for part in report["partitions"]), len(report["fallbacks"])
    placement = "whole" if (delegates, fallbacks) == (1, 0) else f"{delegates} delegated, {fallbacks} on the host"
    if target not in CHECKED:
        return placement
    error = max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(program.run(*inputs), expected, strict=True))
    return f"{placement}, {error:.0e}" if error <= 1e-4 else f"{placement}, **wrong: {error:.0e}**"


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Only these, and the page is left alone.")] = None,
) -> None:
    """Exits with an error if a result is wrong, or the cpu target refuses a model."""
    warnings.simplefilter("ignore")
    targets = (*CHECKED, *COMPILED)
    lines = [f"| Model | {' | '.join(f'`{target}`' for target in targets)} |", "|---" * (len(targets) + 1) + "|"]
    failed = False
    for workload in map(workloads.network, names or MODELS):
        model, inputs = workload.built
        with torch.no_grad():
            expected = [tensor.numpy() for tensor in tree_leaves(model(*inputs))]
        cells = [_cell(workload, target, expected) for target in targets]
        failed |= cells[0] == "refused" or any("wrong" in cell for cell in cells)
        lines.append(f"| {workload.name} | {' | '.join(cells)} |")
        print(lines[-1], flush=True)
    if not names:
        Path("docs/models.md").write_text(_PAGE.format(table="\n".join(lines)))
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)
