"""The memory that compiling in int8 takes, as a multiple of the float weights. Needs Linux."""

from __future__ import annotations

import contextlib
import gc
import re
import tracemalloc
import warnings
from pathlib import Path
from typing import Annotated

import timm
import torch
import typer

import lowtide

_CALLS = 24  # enough for held-out samples and corrected biases
_RESET_PEAK = "5"


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def main(
    network: Annotated[str, typer.Argument(help="Of timm.")] = "resnet18.a1_in1k",
    size: Annotated[int, typer.Option(help="Of the images. A small one leaves out the activations.")] = 32,
) -> None:
    """A floor of 24 dB makes the quantizer trace its error and repair it."""
    warnings.simplefilter("ignore")
    calls = [(torch.randn(1, 3, size, size),) for _ in range(_CALLS)]
    options = lowtide.Quantization(min_snr=24)
    small = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 8, 3)).eval()
    lowtide.compile(small, calls[0], "xnnpack", "int8", calls, quantization=options)  # loads the libraries
    model = timm.create_model(network, pretrained=True).eval()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    exported = torch.export.export(model, calls[0])
    with torch.no_grad():
        model(*calls[0])
    gc.collect()
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
    before = _resident("VmRSS")
    tracemalloc.start()
    with contextlib.suppress(lowtide.errors.AccuracyError):
        lowtide.compile(exported, None, "xnnpack", "int8", calls, quantization=options)
    arrays, process = tracemalloc.get_traced_memory()[1], _resident("VmHWM") - before
    print(f"{network}: arrays {arrays / weights:.2f}, whole process {process / weights:.2f}")


if __name__ == "__main__":
    typer.run(main)
