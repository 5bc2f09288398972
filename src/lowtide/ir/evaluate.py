"""The NumPy meaning of a graph: the oracle that kernels and rewrites are tested against."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from lowtide.ir.graph import Graph, Node
from lowtide.ir.ops import Input
from lowtide.ir.types import BFLOAT16, FLOAT16, TensorType


def real_values(stored: np.ndarray, type: TensorType) -> np.ndarray:
    """The numbers that a tensor stands for, with 16-bit floats and quantized integers as float32."""
    if type.quant:
        return type.quant.dequantize(stored)
    return stored.astype(np.float32) if type.dtype in (FLOAT16, BFLOAT16) else stored


def evaluate_node(node: Node, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """A node's stored values, from those of its inputs."""
    if node.is_constant:
        return node.data
    with np.errstate(all="ignore"):
        reals = (real_values(value, source.type) for value, source in zip(inputs, node.inputs, strict=True))
        result = np.asarray(node.op.evaluate(*reals))
        return node.quant.quantize(result) if node.quant else result.astype(node.dtype, copy=False)


def trace(graph: Graph, inputs: Sequence[np.ndarray]) -> Iterator[tuple[Node, np.ndarray]]:
    """Each node of a static graph with its stored values. A value is dropped after its last use."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    waiting = Counter(source for node in graph.nodes for source in node.inputs)
    for node in graph.nodes:
        if not isinstance(node.op, Input):
            values[node] = evaluate_node(node, [values[source] for source in node.inputs])
        yield node, values[node]
        for source in node.inputs:
            waiting[source] -= 1
            if not waiting[source]:
                del values[source]


def evaluate(graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    wanted = set(graph.outputs)
    results = {node: value for node, value in trace(graph, inputs) if node in wanted}
    return [results[node] for node in graph.outputs]
