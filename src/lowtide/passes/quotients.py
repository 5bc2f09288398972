"""Divisions that must round as in PyTorch: a product with a reciprocal can fall just short of a whole number."""

from __future__ import annotations

import math

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.build import add, mul, sub
from lowtide.ir.ops.elementwise import STAIRS
from lowtide.ir.rewrite import rewrite, transform
from lowtide.ir.types import FLOAT32
from lowtide.passes.decompose import expand_division

_FARTHEST_STEP = 4  # operations after the division


def _has_steps(node: Node) -> bool:
    match node.op:
        case ops.Unary(function) | ops.Binary(function) if function in STAIRS:
            return True
    return isinstance(node.op, ops.Binary | ops.Cast) and not node.type.real.is_float


def before_steps(graph: Graph, outputs: bool = False) -> set[Node]:
    """The float results that are soon rounded or compared, and with `outputs`, those that leave the graph."""
    read = {x for node in graph.operations if _has_steps(node) for x in node.inputs}
    read.update(graph.outputs if outputs else ())
    for _ in range(_FARTHEST_STEP - 1):
        read |= {x for node in read if isinstance(node.op, ops.Elementwise | ops.Movement) for x in node.inputs}
    return {node for node in read if node.type.is_float and not any(x.quant for x in node.inputs)}


def count_exactly(graph: Graph) -> Graph:
    """A target's mean multiplies by a reciprocal, and its sum may be a mean. Over 2 ** n cells, neither rounds."""
    delicate = {node for node in before_steps(graph) if isinstance(node.op, ops.Reduce) and node.dtype == FLOAT32}

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if node not in delicate or not isinstance(op := node.op, ops.Reduce) or op.kind not in ("sum", "mean"):
            return node.with_inputs(inputs)
        lengths = {axis: length for axis in op.axes if isinstance(length := inputs[0].shape[axis], int)}
        if len(lengths) < len(op.axes):
            return node.with_inputs(inputs)
        spare = {axis: (0, (1 << (length - 1).bit_length()) - length) for axis, length in lengths.items()}
        total = build.reduce("sum", build.pad(inputs[0], spare), op.axes)
        return total if op.kind == "sum" else build.binary("div", total, math.prod(lengths.values()))

    return transform(graph, rebuild) if delicate else graph


def refine_quotients(graph: Graph) -> Graph:
    """For a target whose only division is a reciprocal."""
    graph = rewrite(graph, [lambda node: expand_division(node) if node.op == ops.Binary("trunc_div") else None])
    delicate = {node for node in before_steps(graph) if node.op == ops.Binary("div") and node.dtype == FLOAT32}

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        return _refined(*inputs) if node in delicate else node.with_inputs(inputs)

    return transform(graph, rebuild) if delicate else graph


def halves(x: Node) -> tuple[Node, Node]:
    """Veltkamp's split: two parts of 12 bits, so that products of parts are exact."""
    scaled = mul(x, 2**12 + 1)
    high = sub(scaled, sub(scaled, x))
    return high, sub(x, high)


def _refined(a: Node, b: Node) -> Node:
    """One Newton step from the exact residual, unless that overflows."""
    inverse = build.binary("div", 1, b)
    rough = mul(a, inverse)
    residual, divisor_parts = a, halves(b)
    for part in halves(rough):
        for divisor_part in divisor_parts:
            residual = sub(residual, mul(part, divisor_part))
    step = mul(residual, inverse)
    return build.where(build.binary("lt", build.unary("abs", step), math.inf), add(rough, step), rough)
