"""Puts a float graph into the form that quantizes best."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

import numpy as np

from lowtide.ir import Graph, Node, TensorType, build, ops
from lowtide.ir.rewrite import Rewriter, rewrite, transform
from lowtide.ir.types import FLOAT32, FLOATS, INT8
from lowtide.passes.affine import affine_as_convolution
from lowtide.quantize.frames import fold_normalization
from lowtide.quantize.options import Scheme
from lowtide.quantize.transformers import normalize_after_product, shift_into_bias

_LARGE = 1 << 14  # elements


def precondition(graph: Graph, scheme: Scheme) -> Graph:
    constraints = scheme.constraints
    graph = fold_normalization(tie_equal_weights(widen_floats(graph)))
    if constraints.integer_only:
        # An output that is an input needs a copy, and the target can only copy integers.
        copies = {x: Node(ops.Reshape(x.shape), [x]) for x in graph.inputs}
        graph = Graph(graph.inputs, tuple(copies.get(node, node) for node in graph.outputs))
    rewriter = Rewriter(rewrite(graph, [division_as_product]))
    graph = rewriter.run([partial(affine_as_convolution, rewriter.is_shared)])
    if constraints.integer_only and scheme.dtype == INT8:
        rewriter = Rewriter(graph)
        graph = rewriter.run([partial(normalize_after_product, rewriter.is_shared), shift_into_bias])
    return rewrite(graph, constraints.rules)


def widen_floats(graph: Graph) -> Graph:
    """The inputs and outputs too. Only a foreign operator keeps another float type, between casts."""

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.op, ops.Input) and node.type.is_float:
            return build.placeholder(node.op.label, TensorType(node.shape, FLOAT32))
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
    return Graph(wide.inputs, tuple(map(widened, wide.outputs)))


def tie_equal_weights(graph: Graph) -> Graph:
    """A large matrix that is there twice, as a table and an output layer may be, is then rounded and stored once."""
    earlier: dict[tuple[object, ...], list[Node]] = defaultdict(list)

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if not node.is_constant or node.quant or node.data.size < _LARGE:
            return node.with_inputs(inputs)
        alike = earlier[node.type, node.data.flat[:16].tobytes()]
        alike.append(node)
        return next(other for other in alike if other is node or np.array_equal(other.data, node.data))

    return transform(graph, rebuild)


def division_as_product(node: Node) -> Node | None:
    if node.op != ops.Binary("div") or not node.inputs[1].is_constant:
        return None
    inverse = build.binary("div", 1.0, node.inputs[1])
    return build.binary("mul", node.inputs[0], inverse) if np.isfinite(inverse.data).all() else None
