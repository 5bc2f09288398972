"""Vela's estimates for pretrained timm networks, and their accuracy, beside ExecuTorch's."""

from __future__ import annotations

import copy
import csv
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import timm
import torch
import typer

from benchmarks.accuracy import figures_of, labelled_images, prepared
from benchmarks.executorch_export import export_with_executorch, quantize_with_executorch
from lowtide import Quantization, compiler
from lowtide.frontend.simulation import Simulation
from lowtide.targets import get_target
from lowtide.targets.placement import place

TUNED = ("mobilenetv2_100.ra_in1k", "resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k")
UNSEEN = ("efficientnet_lite0.ra_in1k", "mobilenetv4_conv_small.e2400_r224_in1k", "regnety_002.pycls_in1k")
TARGETS = ("ethos-u55-128", "ethos-u85-256")
MARGIN = 1.0  # decibels above ExecuTorch's that are asked for, since a few held-out images judge


class Result(NamedTuple):
    cycles: int
    flash_bytes: int
    logits: np.ndarray


def _logits(run: Callable[[np.ndarray], Any], images: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.asarray(run(image)) for image in images])


def with_executorch(exported: Any, targets: Sequence[str], calibration: Any, images: Any) -> dict[str, Result]:
    """Summed over its delegates: what it leaves to the host costs nothing here. All NPUs share one quantization."""
    quantized = quantize_with_executorch(exported, calibration, targets[0])
    module, results = quantized.module(), {}
    logits = _logits(lambda image: module(torch.from_numpy(image)), images)
    for target in targets:
        with tempfile.TemporaryDirectory() as folder:
            export_with_executorch(copy.deepcopy(quantized), target, intermediates=folder)
            rows = [row for path in Path(folder).rglob("*_summary_*.csv") for row in csv.DictReader(path.open())]
            flash = 0
            for path in Path(folder).rglob("*_vela.npz"):
                with np.load(path) as raw:
                    flash += raw["weight_data"].nbytes + raw["cmd_data"].nbytes
            results[target] = Result(round(sum(float(row["cycles_total"]) for row in rows)), flash, logits)
    return results


def with_lowtide(exported: Any, name: str, calibration: Any, images: Any, enough_snr: float | None) -> Result:
    target = get_target(name)
    graph, _ = compiler.import_model(exported, target)
    graph, _ = compiler.quantize_model(graph, target, "int8", calibration, Quantization(enough_snr=enough_snr))
    (call,), simulation = place(graph, target).delegate_calls, Simulation(graph)
    assert target.emit
    estimates = target.emit(call.graph, 0).estimates
    logits = _logits(lambda image: simulation.run([image])[0], images)
    return Result(estimates["cycles"], estimates["flash_bytes"], logits)


def main(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Labelled images.")],
    network: Annotated[list[str] | None, typer.Option(help="Of timm; repeatable.")] = None,
    target: Annotated[list[str] | None, typer.Option(help=f"By default {' and '.join(TARGETS)}.")] = None,
    calibration: Annotated[int, typer.Option(min=1, help="Images to calibrate on.")] = 64,
    images: Annotated[int, typer.Option(min=1, help="Other images to judge on, at most.")] = 64,
) -> None:
    """Print a table for int8, with each target's default memory system. PyTorch runs both quantized graphs."""
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    chosen, targets = labelled_images(folder)[: calibration + images], target or TARGETS
    if len(chosen) <= calibration:
        raise typer.BadParameter(f"{folder} has {len(chosen)} images, which leaves none to judge on")
    labels = np.array([label for _, label in chosen[calibration:]])
    columns = ("Network", "Target", "Compiler", "Cycles", "Fewer by", "Flash, KiB", "Top-1", "Agrees", "dB")
    print(f"| {' | '.join(columns)} |\n|---|---|---|{'--:|' * (len(columns) - 3)}")
    for name in network or (*TUNED, *UNSEEN):
        model = timm.create_model(name, pretrained=True).eval()
        arrays = prepared(model, [path for path, _ in chosen])
        batches, tests = [(image,) for image in arrays[:calibration]], arrays[calibration:]
        exact = np.concatenate([model(torch.from_numpy(image)).numpy() for image in tests])
        example = (torch.from_numpy(arrays[0]),)
        peers = with_executorch(torch.export.export(model, example), targets, batches, tests)
        exported = torch.export.export(model, example)  # anew, since ExecuTorch's passes change it
        for npu, theirs in peers.items():
            enough = round(float(figures_of(theirs.logits, exact, labels)[-1]) + MARGIN)
            results = {
                "ExecuTorch": theirs,
                "Lowtide": with_lowtide(exported, npu, batches, tests, None),
                f"`enough_snr={enough}`": with_lowtide(exported, npu, batches, tests, enough),
            }
            for label, (cycles, flash, logits) in results.items():
                cells = (f"{cycles:,}", f"{1 - cycles / theirs.cycles:.1%}", f"{flash >> 10:,}")
                print(f"| {' | '.join([name, npu, label, *cells, *figures_of(logits, exact, labels)])} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
