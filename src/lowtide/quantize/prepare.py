"""Puts a float graph into the form that quantizes best."""

from __future__ import annotations

from functools import partial

import numpy as np

from lowtide.ir import Graph, Node, Sliding, build, ops
from lowtide.ir.rewrite import Rewriter, rewrite, transform
from lowtide.ir.types import FLOAT32, FLOATS
from lowtide.quantize.options import Constraints


def prepare(graph: Graph, constraints: Constraints) -> Graph:
    if constraints.integer_only:
        # An output that is an input needs a copy, and the target can only copy integers.
        copies = {x: Node(ops.Reshape(x.shape), [x]) for x in graph.inputs}
        graph = Graph(graph.inputs, tuple(copies.get(node, node) for node in graph.outputs))
    rewriter = Rewriter(rewrite(in_float32(graph), [division_as_product]))
    graph = rewriter.run([partial(affine_as_convolution, rewriter)])
    return rewrite(graph, constraints.rules)


def in_float32(graph: Graph) -> Graph:
    """Compute in float32, with casts where the inputs, the outputs and foreign operators have another float type."""

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.op, ops.Foreign):
            return node.with_inputs([build.cast(new, old.dtype) for new, old in zip(inputs, node.inputs, strict=True)])
        inputs = [widened(source) for source in inputs]
        if isinstance(node.op, ops.Cast) and node.op.dtype in FLOATS:
            return build.cast(inputs[0], FLOAT32)
        return node.with_inputs(inputs)

    def widened(node: Node) -> Node:
        if node not in casts:
            casts[node] = build.cast(node, FLOAT32) if node.type.is_float else node
        return casts[node]

    casts: dict[Node, Node] = {}
    wide = transform(graph, rebuild)
    outputs = (build.cast(new, old.dtype) for new, old in zip(wide.outputs, graph.outputs, strict=True))
    return Graph(wide.inputs, tuple(outputs))


def division_as_product(node: Node) -> Node | None:
    if node.op != ops.Binary("div") or not node.inputs[1].is_constant or not node.inputs[1].data.all():
        return None
    return build.binary("mul", node.inputs[0], build.binary("div", 1.0, node.inputs[1]))


def affine_as_convolution(rewriter: Rewriter, node: Node) -> Node | None:
    """A batch norm that had no convolution to fold into becomes a depthwise one: one rounding, a scale per channel."""
    if node.op != ops.Binary("add") or node.rank != 4:
        return None
    product, shift = node.inputs
    if product.op != ops.Binary("mul") or rewriter.is_shared(product):
        return None
    x, factor = product.inputs
    channels = x.shape[1]
    per_channel = all(operand.is_constant and operand.shape == (1, channels, 1, 1) for operand in (factor, shift))
    if not per_channel or not isinstance(channels, int) or not np.isfinite([factor.data, shift.data]).all():
        return None
    weight, bias = build.reshape(factor, (channels, 1, 1, 1)), build.reshape(shift, (channels,))
    return Node(ops.Conv((Sliding(1), Sliding(1)), groups=channels), [x, weight, bias])
