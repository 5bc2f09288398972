"""Everything that running a graph takes: machine code, its table and its weights."""

from __future__ import annotations

import io
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from lowtide.forking import delaying_fork
from lowtide.ir import Graph
from lowtide.kernels.abi import StepSummary
from lowtide.kernels.processor import Processor
from lowtide.runtime.cores import available_cores
from lowtide.runtime.cpu import cache
from lowtide.runtime.cpu.batches import Batches
from lowtide.runtime.cpu.memory import allocate

if TYPE_CHECKING:
    from lowtide.kernels.emit.constants import Constants
    from lowtide.kernels.generate import Generated

ArraySpec = tuple[list[int], str]  # shape and dtype. A dynamic tensor has its largest shape

# Other methods and other loads of a model mostly pack the same weights.
_weights_in_use: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()


def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(available_cores() - 1, 1))


def _pack(constants: Constants) -> tuple[str, np.ndarray]:
    constants.write(weights := allocate(constants.size))
    return xxhash.xxh3_128_hexdigest(weights.data), weights


@dataclass(frozen=True)
class ImageHeader:
    """It repeats much of `Generated`. The last `state_pairs` inputs are written in place, and are not `outputs`."""

    inputs: list[ArraySpec]
    outputs: list[ArraySpec]
    arena_bytes: int
    thread_bytes: int
    threads: int
    steps: list[StepSummary]
    weights_digest: str
    object_bytes: list[int]
    table_start: int
    state_pairs: int
    measured_words: int
    problems: list[str]


@dataclass(frozen=True)
class Image:
    header: ImageHeader
    objects: list[bytes]
    table: np.ndarray
    weights: np.ndarray

    @staticmethod
    @delaying_fork()
    def build(graph: Graph, processor: Processor, threads: int, name: str | None = None) -> Image:
        """With a `name`, it is also stored in the cache."""
        from lowtide.kernels.generate import emit_kernels, schedule_kernels

        # Compiling and storing need none of Python's locks, so each starts as early as it can, on other threads.
        with _compilers() as compilers, ThreadPoolExecutor(1) as writer:
            batches = Batches(processor, compilers)
            kernels = emit_kernels(graph, processor, threads, batches.add)
            digest, weights = _pack(kernels.weights)
            if name and weights.size and not cache.holds(digest):
                writer.submit(cache.write, digest, weights.data)
            generated = schedule_kernels(kernels, processor, threads)
            image = Image._assemble(graph, generated, batches.finish(generated), digest, weights)
        if name:
            header = json.dumps(asdict(image.header)).encode()
            cache.write(name, b"".join([header, b"\n", *image.objects, image.table.data]))
        return image

    @staticmethod
    @delaying_fork()
    def link(graph: Graph, generated: Generated, processor: Processor) -> Image:
        with _compilers() as compilers:
            objects = Batches(processor, compilers).finish(generated)
        return Image._assemble(graph, generated, objects, *_pack(generated.weights))

    @staticmethod
    def _assemble(graph: Graph, generated: Generated, objects: list[bytes], digest: str, weights: np.ndarray) -> Image:
        generated.tables.write(table := allocate(generated.tables.size))
        inputs, outputs = (
            [(list(n.type.max_sizes), n.dtype.name) for n in nodes] for nodes in (graph.inputs, graph.results)
        )
        header = ImageHeader(
            inputs,
            outputs,
            generated.arena_bytes,
            generated.thread_bytes,
            generated.threads,
            generated.steps,
            digest,
            list(map(len, objects)),
            generated.table_start,
            graph.state_pairs,
            generated.measured_words,
            generated.problems,
        )
        return Image(header, objects, table, _weights_in_use.setdefault(digest, weights))

    @staticmethod
    def fetch(name: str) -> Image | None:
        entry = cache.read(name)
        if entry is None:
            return None
        stream = io.BytesIO(entry.data)
        fields = json.loads(stream.readline())
        header = ImageHeader(**fields | {"steps": [StepSummary(**step) for step in fields["steps"]]})
        objects = list(map(stream.read, header.object_bytes))
        table = allocate(len(entry) - stream.tell())
        stream.readinto(table.data)
        digest = header.weights_digest
        weights = _weights_in_use.get(digest)
        if weights is None:
            weights = cache.read(digest) if digest != xxhash.xxh3_128_hexdigest(b"") else allocate(0)
        return None if weights is None else Image(header, objects, table, _weights_in_use.setdefault(digest, weights))
