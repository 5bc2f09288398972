"""The cpu target beside ExecuTorch XNNPACK, ONNX Runtime, OpenVINO, ncnn and eager PyTorch, with equal threads."""

from __future__ import annotations

import copy
import json
import logging
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
import typer
from torch import nn
from torch.utils._pytree import tree_leaves

import lowtide
from benchmarks import peers, workloads
from benchmarks.timing import alternate, geometric_mean, least_cpu_times
from lowtide.kernels.processor import avx2_processor
from lowtide.runtime.cores import available_cores
from lowtide.runtime.cpu import CpuModel
from lowtide.runtime.cpu.payloads import read_cpu_method
from lowtide.targets import FLOAT_PRECISIONS

_FLOAT_ERROR = 1e-4  # of the largest output
_BFLOAT16_MARGIN = 2  # over the error of PyTorch, when it rounds every product's operands too
NETWORK_SUITES = {
    "networks": workloads.TUNED,
    "unseen": workloads.UNSEEN,
    "trained": workloads.TRAINED,
    "others": workloads.OTHERS,
    "beyond": workloads.BEYOND_CONVOLUTIONS,
}


def _workloads(names: list[str], batch: int, size: int | None, seed: int) -> Iterator[workloads.Workload]:
    for name in names:
        if name == "pools":
            yield from workloads.common_pools()
        elif name == "random-pools":
            yield from workloads.random_pools(40, seed)
        else:
            yield from (workloads.network(each, batch, size) for each in NETWORK_SUITES.get(name, [name]))


def _first_output(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> np.ndarray:
    with torch.no_grad():
        return tree_leaves(model(*inputs))[0].numpy()


def _with_rounded_operands(model: nn.Module) -> nn.Module:
    """A copy whose convolutions and linear layers round their weights and inputs to bfloat16."""
    rounded = copy.deepcopy(model)
    for layer in rounded.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            layer.weight.data = layer.weight.data.bfloat16().float()
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())
    return rounded


def check_result(result: np.ndarray, workload: workloads.Workload, precision: str) -> None:
    """Untrained networks differ a hundredfold in what rounding does to them, so each has its own limit in bfloat16."""
    model, inputs = workload.built
    expected = _first_output(model, inputs)
    if precision == "float":
        np.testing.assert_allclose(result, expected, rtol=0, atol=_FLOAT_ERROR * np.abs(expected).max())
        return
    rounded = _first_output(_with_rounded_operands(model), inputs)
    ours, theirs = (np.linalg.norm(it - expected) / np.linalg.norm(expected) for it in (result, rounded))
    assert ours <= _BFLOAT16_MARGIN * theirs + _FLOAT_ERROR, f"an error of {ours:.2%}, and PyTorch's is {theirs:.2%}"


def _lowtide(workload: workloads.Workload, precision: str, threads: int, avx2: bool) -> dict[str, peers.Engine]:
    file = workload.compiled(precision)
    engines = {"Lowtide": partial(lowtide.load(file, threads), *peers.arrays(workload))}
    if avx2:
        engines["Lowtide AVX2"] = partial(
            CpuModel(read_cpu_method(file).payload, threads, processor=avx2_processor()).run, *peers.arrays(workload)
        )
    for engine in engines.values() if precision in FLOAT_PRECISIONS else []:
        check_result(tree_leaves(engine())[0], workload, precision)
    return engines


def _peers(workload: workloads.Workload, names: list[str], precision: str, threads: int) -> dict[str, peers.Engine]:
    engines = {}
    for name in names:
        try:
            engine = peers.PEERS[precision][name](workload, precision, threads)
            engine()
            engines[name] = engine
        except Exception as error:
            print(f"{name} cannot run {workload.name}: {str(error).strip().splitlines()[0]:.100}", file=sys.stderr)
    return engines


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"pools, random-pools, {', '.join(NETWORK_SUITES)}, or a network")
    ] = None,
    precision: Literal["float", "bfloat16", "int8", "a16w8"] = "float",
    without: Annotated[list[str] | None, typer.Option(help="A peer to leave out. Repeatable.")] = None,
    threads: int = available_cores(),
    batch: int = 1,
    size: int | None = None,
    seed: int = 0,
    rounds: int = 5,
    avx2: Annotated[bool, typer.Option(help="Also time code held to AVX2. The peers keep the host's.")] = False,
    busy: Annotated[bool, typer.Option(help="On a busy machine: one thread, and the least processor time.")] = False,
    save: Annotated[Path | None, typer.Option(help="Write the times as JSON.")] = None,
) -> None:
    """Print a table of milliseconds, and how many times faster Lowtide is than the best peer."""
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    threads = 1 if busy else threads
    rivals = [name for name in peers.PEERS[precision] if name not in (without or [])]
    columns = ["Lowtide", *["Lowtide AVX2"] * avx2, *rivals]
    print(f"| Workload | {' | '.join(columns)} | Speed-up |\n|---|{'--:|' * (len(columns) + 1)}")
    results, ratios = {}, []
    for workload in _workloads(names or ["networks"], batch, size, seed):
        others = _peers(workload, rivals, precision, threads)
        engines = _lowtide(workload, precision, threads, avx2) | others
        timed = least_cpu_times if busy else partial(alternate, seconds=0.04 if " on " in workload.name else 0.15)
        times = results[workload.name] = timed(engines, rounds) if rounds else {}
        if times and others:
            ratios.append(min(times[name] for name in others) / times["Lowtide"])
            cells = [f"{times[name] * 1e3:.3g}" if name in times else "fails" for name in columns]
            print(f"| {workload.name} | {' | '.join(cells)} | {ratios[-1]:.2f} |", flush=True)
    if ratios:
        print(f"\nGeometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}, on {threads} threads.")
    if save:
        save.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    typer.run(main)
