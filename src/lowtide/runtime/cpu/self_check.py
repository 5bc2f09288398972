"""Trying a processor's matrix unit against plain vectors, before the first program that would use it."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from lowtide.ir import Graph, Node, Quant, TensorType, build, ops
from lowtide.ir.types import BFLOAT16, FLOAT32, INT8
from lowtide.kernels.processor import Processor
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image

# Tiles that step back, a narrow last block of columns, and a last step that is filled up.
_ROWS, _TERMS, _COLUMNS = 56, 500, 72
_LARGEST = 100  # so that every sum is a whole number that float32 holds, in whatever order it is added


def trial_products() -> tuple[Graph, list[np.ndarray]]:
    """One product of integers and one in bfloat16, with their inputs."""
    random = np.random.default_rng(0)
    x, weight = (random.integers(-_LARGEST, _LARGEST, (count, _TERMS)) for count in (_ROWS, _COLUMNS))
    inputs, outputs, steps = [], [], Quant(INT8, (1.0,))
    for dtype, weight_dtype, quant in ((INT8, INT8, steps), (FLOAT32, BFLOAT16, None)):
        inputs.append(build.placeholder(dtype.name, TensorType(x.shape, dtype, quant)))
        outputs.append(Node(ops.Linear(), [inputs[-1], build.constant(weight, weight_dtype, quant)]))
    return Graph(tuple(inputs), tuple(outputs)), [x.astype(node.dtype) for node in inputs]


@cache
def _passes(processor: Processor) -> bool:
    graph, inputs = trial_products()
    real, plain = (
        Executable(Image.build(graph, it, 1)).run(*inputs) for it in (processor, replace(processor, expands=True))
    )
    return all(map(np.array_equal, real, plain))


def trusted(processor: Processor, graph: Graph) -> Processor:
    """The processor, without its matrix unit if that gives wrong results. Products of float32 never use one."""
    without = processor.without_matrix_unit()
    if without == processor or not any(node.quant or node.dtype == BFLOAT16 for node in graph.nodes):
        return processor
    return processor if _passes(processor) else without
