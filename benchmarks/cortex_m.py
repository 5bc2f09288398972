"""Instructions, RAM and flash of exported networks on emulated Cortex-M cores, beside CMSIS-NN's.

    python -m benchmarks.cortex_m [NETWORK ...] [--cpu cortex-m55] [--workspace-limit BYTES] [--cmsis-nn CHECKOUT]

Counts are within 40 instructions, and the same on any host. They are not cycles: QEMU models neither the pipeline nor
wait states.
"""

from __future__ import annotations

import argparse
import re
import runpy
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import lowtide
from benchmarks.cmsis_nn import firmware_files
from lowtide.ir.serialize import decode_graph
from lowtide.runtime.cpu.payloads import read_cpu_method

run_firmware = runpy.run_path(str(Path(__file__).parents[1] / "examples/cortex_m/emulator.py"))["run_firmware"]


class Baseline(NamedTuple):
    """CMSIS-NN at 99f736a6, built with clang 19 -Ofast: its kernels alone, on int8 tensors with their channels last."""

    model: str
    instructions: dict[str, int]
    live_bytes: int


MLPERF_TINY = {
    "ds_cnn": Baseline("DSCNNKWSModel", {"cortex-m55": 1_751_218, "cortex-m4": 9_195_320}, 16_000),
    "resnet8": Baseline("ResNet8Model", {"cortex-m55": 4_570_156, "cortex-m4": 33_071_120}, 49_152),
    "mobilenet_v1_025": Baseline("MobileNetV1025Model", {"cortex-m55": 6_251_906, "cortex-m4": 28_695_240}, 55_296),
    "deep_autoencoder": Baseline("DeepAutoEncoderModel", {"cortex-m55": 61_718, "cortex-m4": 639_880}, 768),
}
MAIN = r"""
#include <stdio.h>
#include "board.h"
#include "net.h"
static _Alignas(64) char workspace[NET_WORKSPACE_BYTES], input[NET_INPUT0_BYTES], output[NET_OUTPUT0_BYTES];
int main(void) {
    fread(input, 1, sizeof input, fopen("input", "rb"));
    start_counting();
    net_run((const void *[]){input}, (void *[]){output}, workspace);
    printf("%lu", instructions_counted());
    FILE *file = fopen("output", "wb");
    fwrite(output, 1, sizeof output, file);
    return fclose(file);
}
"""


def _stack(*layers: nn.Module) -> nn.Module:
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1]


def other_networks() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    lenet = [nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2)]
    head = nn.Sequential(nn.Flatten(), nn.Linear(256, 120))
    dilated = [nn.Conv1d(24 if level else 9, 24, 3, dilation=2**level, padding=2**level) for level in range(4)]
    return {
        "lenet": (_stack(*lenet, head, nn.Linear(120, 84), nn.Linear(84, 10)), (1, 1, 28, 28)),
        "dilated_1d": (_stack(*dilated, nn.AdaptiveAvgPool1d(1)), (1, 9, 100)),
        "perceptron": (_stack(nn.Linear(33, 50), nn.Linear(50, 21), nn.Linear(21, 5)), (1, 33)),
    }


def network(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    """One of MLPerf Tiny's, of the others above, or torchvision's as `NAME:IMAGE_SIZE`. The weights are random."""
    torch.manual_seed(0)
    if name in MLPERF_TINY:
        from executorch.examples.models import mlperf_tiny

        source = getattr(mlperf_tiny, MLPERF_TINY[name].model)()
        model, example = source.get_eager_model(), source.get_example_inputs()[0]
    elif name in (others := other_networks()):
        model, example = others[name][0], torch.randn(others[name][1])
    else:
        import torchvision

        name, size = name.split(":")
        model, example = torchvision.models.get_model(name), torch.randn(1, 3, int(size), int(size))
    # Batch norms learn their statistics, so that values keep their size from layer to layer as in a trained network.
    for module in model.train().modules():
        if hasattr(module, "running_mean"):
            module.momentum = None
    with torch.no_grad():
        model(torch.randn(4, *example.shape[1:]))
    return model.eval(), example


def compiled(name: str, *, float_io: bool) -> tuple[lowtide.Program, np.ndarray]:
    """Wholly in int8, as CMSIS-NN runs it, and an input."""
    model, example = network(name)
    options = lowtide.Quantization(
        integer_io=not float_io, channels_last_io=not float_io, rounding="nearest", repair=False, min_snr=None
    )
    calibration = [(torch.randn_like(example),) for _ in range(4)]
    program = lowtide.compile(model, (example,), precision="int8", calibration=calibration, quantization=options)
    if float_io:
        return program, example.numpy()
    shape = example.permute(options.boundary_order(example.dim())).shape
    return program, np.random.default_rng(0).normal(0, 30, shape).clip(-128, 127).astype(np.int8)


def measure(program: lowtide.Program, sample: np.ndarray, cpu: str, limit: int | None) -> tuple[int, list[int], float]:
    """The instructions, the bytes that export reports, and the outputs' correlation with this machine's."""
    with tempfile.TemporaryDirectory() as name:
        folder, summaries = Path(name), []
        code, _ = lowtide.export_c(program, "net", folder, cpu=cpu, workspace_limit=limit, log=summaries.append)
        (folder / "main.c").write_text(MAIN)
        (folder / "input").write_bytes(sample.tobytes())
        instructions = int(run_firmware(folder, [folder / "main.c", code], cpu))
        expected = np.asarray(program(sample)).reshape(-1)
        found = np.fromfile(folder / "output", expected.dtype)
    sizes = [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", summaries[0])[:5]]
    return instructions, sizes, float(np.corrcoef(found, expected)[0, 1])


def library_instructions(program: lowtide.Program, checkout: Path, cpu: str) -> int:
    graph = decode_graph(read_cpu_method(program.to_bytes()).payload)
    with tempfile.TemporaryDirectory() as name:
        return int(run_firmware(Path(name), firmware_files(graph, checkout, cpu, Path(name)), cpu))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", default=list(MLPERF_TINY), help="or torchvision's, as mobilenet_v2:224")
    parser.add_argument("--cpu", action="append")
    parser.add_argument("--float-io", action="store_true", help="take and give floats, with the channels first")
    parser.add_argument("--workspace-limit", type=int, action="append")
    parser.add_argument("--cmsis-nn", type=Path, metavar="CHECKOUT", help="count it anew, on any network")
    arguments = parser.parse_args()
    programs = {name: compiled(name, float_io=arguments.float_io) for name in arguments.networks}
    print(
        "| Network | Core | Instructions | Of CMSIS-NN's | Workspace | Live activations | Code | Stack | Correlation |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for cpu in arguments.cpu or ["cortex-m55", "cortex-m4"]:
        shares = []
        for name, (program, sample) in programs.items():
            baseline = MLPERF_TINY.get(name)
            theirs = baseline.instructions.get(cpu) if baseline else None
            theirs = library_instructions(program, arguments.cmsis_nn, cpu) if arguments.cmsis_nn else theirs
            for limit in arguments.workspace_limit or [None]:
                count, (_, code, _, workspace, stack), agreement = measure(program, sample, cpu, limit)
                shares += [count / theirs] if theirs else []
                share, live = f"{shares[-1]:.2f}" if theirs else "", f"{baseline.live_bytes:,}" if baseline else ""
                cells = name, cpu, f"{count:,}", share, f"{workspace:,}", live, f"{code:,}", stack, f"{agreement:.4f}"
                print("|", " | ".join(map(str, cells)), "|")
        if shares:
            print(f"| geometric mean | {cpu} | | {statistics.geometric_mean(shares):.3f} | | | | | |")


if __name__ == "__main__":
    main()
