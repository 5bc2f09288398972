"""Dynamic programs on sizes that they have never seen, beside ONNX Runtime and beside their own static programs."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random
from typing import Annotated

import numpy as np
import torch
import typer
from torch.export import Dim

from benchmarks import peers, workloads
from benchmarks.timing import alternate, geometric_mean
from lowtide import compile as compile_model
from lowtide.ir.rewrite import specialize
from lowtide.ir.serialize import decode_graph
from lowtide.ir.sizes import sizes_of
from lowtide.runtime.cpu import CpuModel
from lowtide.runtime.cpu.payloads import read_cpu_method

_VOCABULARY = 30_000
_PAUSE = 0.15  # seconds, for the other engine's threads to stop spinning


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.model = transformers.DistilBertModel(transformers.DistilBertConfig())

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(ids, mask).last_hidden_state


def _texts(random: Random) -> Iterator[list[np.ndarray]]:
    while True:
        shape = random.choice([1, 1, 2]), round(2 ** random.uniform(2, 8.5))
        yield [np.random.default_rng(0).integers(0, _VOCABULARY, shape), np.ones(shape, np.int64)]


def _images(random: Random) -> Iterator[list[np.ndarray]]:
    while True:
        shape = random.choice([1, 1, 2]), 3, random.randint(96, 480), random.randint(96, 480)
        yield [np.random.default_rng(0).standard_normal(shape, np.float32)]


def _subject(name: str) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...], tuple[dict[int, Dim], ...]]:
    torch.manual_seed(0)  # the peer's file is kept from one run to the next
    batch = Dim("batch", min=1, max=8)
    if name == "distilbert":
        ids = torch.randint(0, _VOCABULARY, (2, 32))
        return Encoder().eval(), (ids, torch.ones_like(ids)), ({0: batch, 1: Dim("length", min=1, max=512)},) * 2
    sides = {axis: Dim(side, min=64, max=640) for axis, side in ((2, "height"), (3, "width"))}
    return workloads.network(name).built[0], (torch.randn(2, 3, 224, 224),), ({0: batch, **sides},)


def _resident_mebibytes() -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _row(name: str, count: int, threads: int) -> str:
    import onnxruntime as ort

    model, example, dynamic = _subject(name)
    graph = decode_graph(read_cpu_method(compile_model(model, example, dynamic_shapes=dynamic).to_bytes()).payload)
    if not (file := peers.FOLDER / f"{name}_dynamic.onnx").exists():
        peers.FOLDER.mkdir(parents=True, exist_ok=True)
        torch.onnx.export(model, example, file, dynamic_shapes=dynamic, external_data=False, verbose=False)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    start = time.perf_counter()
    ours = CpuModel(graph, threads).run  # without a key, so nothing comes from the cache
    load = time.perf_counter() - start

    def theirs(*arrays: np.ndarray) -> list[np.ndarray]:
        return session.run(None, {it.name: x for it, x in zip(session.get_inputs(), arrays, strict=True)})

    source = (_texts if name == "distilbert" else _images)(Random(0))
    largest, *calls = sorted((next(source) for _ in range(count + 1)), key=lambda arrays: -arrays[0].size)
    Random(0).shuffle(calls)
    first: dict[object, list[float]] = {ours: [], theirs: []}
    growth = dict.fromkeys(first, 0.0)
    for arrays, engine in itertools.product(calls, first):
        time.sleep(_PAUSE)
        engine(*largest)  # which wakes its threads
        before = _resident_mebibytes()
        first[engine].append(_seconds(partial(engine, *arrays)))
        growth[engine] += _resident_mebibytes() - before
    against_static, against_peer = [], []
    for arrays in calls:
        static = CpuModel(specialize(graph, sizes_of(graph, arrays)), threads).run
        np.testing.assert_allclose(ours(*arrays)[0], theirs(*arrays)[0], rtol=1e-3, atol=1e-3)
        engines = {"dynamic": ours, "static": static, "peer": theirs}
        times = alternate({label: partial(engine, *arrays) for label, engine in engines.items()}, 3, 0.03)
        against_static.append(times["dynamic"] / times["static"])
        against_peer.append(times["peer"] / times["dynamic"])
    cells = [
        f"{load:.1f}",
        f"{geometric_mean(b / a for a, b in zip(first[ours], first[theirs], strict=True)):.2f}",
        f"{geometric_mean(against_peer):.2f} ({min(against_peer):.2f})",
        f"{geometric_mean(against_static):.2f} ({max(against_static):.2f})",
        f"{growth[ours]:.0f}",
    ]
    return f"| {name} | {' | '.join(cells)} |"


def main(
    names: Annotated[list[str] | None, typer.Argument(help="distilbert, or convolutional networks.")] = None,
    count: Annotated[int, typer.Option(help="Of random sizes.")] = 12,
    threads: int = 2,
) -> None:
    """Print geometric means over the sizes, with the worst in brackets. The largest runs first, and is left out."""
    columns = ["Cold load, s", "Speed-up, first call", "Speed-up, later calls", "Time over static", "Growth, MiB"]
    print(f"| Network | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in names or ["distilbert", "resnet50", "resnet18", "mobilenet_v2"]:
        print(_row(name, count, threads), flush=True)


if __name__ == "__main__":
    typer.run(main)
