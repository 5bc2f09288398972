"""A graph, made ready to run on the host processor."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np

from lowtide.collector import collector_paused
from lowtide.errors import GraphError, InputError
from lowtide.forking import delaying_fork
from lowtide.ir import Graph
from lowtide.ir.dims import DynamicSizeError
from lowtide.ir.rewrite import specialize
from lowtide.ir.serialize import decode_graph
from lowtide.ir.sizes import bind_sizes
from lowtide.kernels.processor import Processor, host_processor
from lowtide.runtime.cores import available_cores, permitted_cores
from lowtide.runtime.cpu import cache
from lowtide.runtime.cpu.executable import Executable, Shapes
from lowtide.runtime.cpu.image import Image
from lowtide.runtime.cpu.memory import out_of_memory
from lowtide.runtime.cpu.self_check import trusted
from lowtide.runtime.cpu.threads import thread_pool
from lowtide.runtime.delegate import Delegate, Runner

_REMEMBERED_SHAPES = 64

_Encoded = bytes | bytearray | memoryview


def _build(graph: Graph, name: str | None, processor: Processor, threads: int) -> Image:
    try:
        return Image.build(graph, trusted(processor, graph), threads, name)
    except MemoryError as error:
        raise out_of_memory("the program's code and packed weights") from error


@delaying_fork()
def _specialized(graph: Graph, name: str | None, processor: Processor, threads: int, shapes: Shapes) -> Executable:
    """Code for these shapes alone, for a graph in which some kernel needs to know a dynamic size."""
    sizes = bind_sizes(graph.inputs, shapes)
    name = name and cache.entry_name(name, shapes)
    if name and (image := Image.fetch(name)):
        return Executable(image)
    try:
        return Executable(_build(specialize(graph, sizes), name, processor, threads))
    except GraphError as error:
        raise InputError(f"the model cannot take inputs of shapes {[list(s) for s in shapes]}: {error}") from error


def _run_dynamic(executable: Callable[[Shapes], Executable], *inputs: np.ndarray) -> list[np.ndarray]:
    if not all(type(x) is np.ndarray for x in inputs):
        raise InputError("the inputs must be NumPy arrays")
    return executable(tuple(x.shape for x in inputs)).run(*inputs)


def _graph_of(source: Graph | _Encoded | Callable[[], _Encoded]) -> Graph:
    return source if isinstance(source, Graph) else decode_graph(source() if callable(source) else source)


@contextmanager
def _preparing(source: Graph | _Encoded | Callable[[], _Encoded]) -> Iterator[Graph]:
    """Gives the graph. Another thread reads it, and readies the thread pool, while the generator is imported."""
    with ThreadPoolExecutor(1) as pool:
        graph = pool.submit(_graph_of, source)
        pool.submit(thread_pool)
        importlib.import_module("lowtide.kernels.generate")
        yield graph.result()


class CpuModel:
    """`run` takes C-contiguous arrays of exactly the input types, and raises `InputError` for anything else.

    `key` identifies the graph, such as by its file's checksum. With one, generated code is cached on disk, and a
    `source` that is a function is called only if the cache has none.
    """

    run: Callable[..., list[np.ndarray]]

    @delaying_fork()
    @collector_paused()
    def __init__(
        self,
        source: Graph | _Encoded | Callable[[], _Encoded],
        threads: int | None = None,
        key: str | None = None,
        processor: Processor | None = None,
    ) -> None:
        processor = processor or host_processor()
        threads = min(threads, permitted_cores()) if threads else available_cores()
        name = key and cache.entry_name(key, processor.key, threads)
        self.executable: Callable[[Shapes], Executable]
        image = Image.fetch(name) if name else None
        if image is None:
            with _preparing(source) as graph:
                try:
                    image = _build(graph, name, processor, threads)
                except DynamicSizeError:
                    self._choose_by_shapes(partial(_specialized, graph, name, processor, threads))
                    return
        whole = Executable(image)
        if whole.is_dynamic:
            self._choose_by_shapes(whole.at)
        else:
            self.executable, self.run = lambda shapes: whole, whole.run

    def _choose_by_shapes(self, executable: Callable[[Shapes], Executable]) -> None:
        self.executable = lru_cache(_REMEMBERED_SHAPES)(executable)
        self.run = partial(_run_dynamic, self.executable)


def open_delegate(delegate: Delegate) -> Runner:
    return CpuModel(delegate.source, delegate.threads, delegate.key).run
