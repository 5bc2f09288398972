"""Decides which nodes compute in integers, and which values of each tensor matter."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lowtide.errors import LowtideError
from lowtide.ir import Graph, Node, ops
from lowtide.ir.types import FLOAT32
from lowtide.quantize.options import Constraints

PRODUCTS = (ops.Conv, ops.Linear, ops.MatMul)
_MASK_FILL = -1e4  # attention masks add this or less to the scores
_HUGE = 1e30


class Range(NamedTuple):
    low: float
    high: float

    def within(self, bounds: Range) -> Range:
        return Range(*(min(max(end, bounds.low), bounds.high) for end in self))

    @staticmethod
    def hull(ranges: Iterable[Range]) -> Range:
        lows, highs = zip(*ranges, strict=True)
        return Range(min(lows), max(highs))


EVERYTHING = Range(-math.inf, math.inf)

# Outside these, a function is constant to 16 bits.
_SATURATION = {
    "hardsigmoid": Range(-3, 3),
    "hardswish": Range(-3, math.inf),
    "sigmoid": Range(-11, 11),
    "tanh": Range(-6, 6),
    "silu": Range(-14, math.inf),
    "gelu": Range(-5, math.inf),
    "gelu_tanh": Range(-5, math.inf),
    "exp": Range(-88, math.inf),
}


def relevant_ranges(graph: Graph) -> dict[Node, Range]:
    """For each node, the range that it can be clipped to without changing the graph's outputs."""
    outputs = set(graph.outputs)
    relevant: dict[Node, Range] = {}

    def read_by(user: Node) -> Range:
        match user.op:
            case ops.Clamp(low, high):
                return Range(low, high)
            case ops.Unary(function):
                return _SATURATION.get(function, EVERYTHING)
        return relevant[user] if user.op.selects else EVERYTHING

    for node in reversed(graph.nodes):
        users = graph.users[node]
        relevant[node] = Range.hull(map(read_by, users)) if users and node not in outputs else EVERYTHING
    return relevant


def real_operands(node: Node) -> list[Node]:
    """The float inputs that are quantized as activations: not indices, conditions, constant weights or biases."""
    operands = node.inputs
    if isinstance(node.op, ops.Conv | ops.Linear):
        operands = operands[: 1 if has_constant_weights(node) else 2]
    return [source for source in operands if source.type.is_float]


def has_constant_weights(node: Node) -> bool:
    return isinstance(node.op, ops.Conv | ops.Linear) and node.inputs[1].is_constant


def is_float_cast(node: Node) -> bool:
    return isinstance(node.op, ops.Cast) and node.type.is_float and node.inputs[0].type.is_float


def nodes_within(graph: Graph, modules: Iterable[str]) -> set[Node]:
    found: set[Node] = set()
    for path in modules:
        inside = {node for node in graph.operations if f"{node.origin.module}.".startswith(f"{path}.")}
        if not inside:
            raise LowtideError(f"the model has no layer {path!r} to keep in float: `lowtide verify` lists the layers")
        found |= inside
    return found


def integer_nodes(graph: Graph, ranges: Mapping[Node, Range], kept: set[Node], constraints: Constraints) -> set[Node]:
    """The operations that read quantized operands and, if their result is a float, give a quantized one.

    On a target with a float unit, only a product leaves a float region: cheaper operations gain nothing by it.
    """
    unbounded = _unbounded(graph, ranges)
    magnified = _magnified(graph)
    integer: set[Node] = set()
    at_hand = set(graph.inputs)  # costs nothing more to have as integers
    for node in graph.operations:
        operands = real_operands(node)
        if is_float_cast(node) and operands[0] in at_hand:
            at_hand.add(node)
        needs_float = node in kept or not unbounded.isdisjoint([node, *operands])
        if needs_float or not operands or isinstance(node.op, ops.Cast | ops.Foreign):
            continue
        follows_integers = all(source in at_hand or source.is_constant for source in operands)
        worthwhile = isinstance(node.op, PRODUCTS) or (follows_integers and node not in magnified)
        if constraints.integer_only or (worthwhile and not constraints.keeps_float(node)):
            integer.add(node)
            at_hand.add(node)
    return integer


def _magnified(graph: Graph) -> set[Node]:
    """The nodes that lead only to a root, a logarithm or a normalization, which magnify small values' rounding."""
    magnified: set[Node] = set()

    def magnifies(user: Node) -> bool:
        is_steep = isinstance(user.op, ops.Unary | ops.Binary) and user.op.function in ("sqrt", "rsqrt", "pow", "log")
        return is_steep or isinstance(user.op, ops.Normalize) or user in magnified

    for node in reversed(graph.operations):
        if graph.users[node] and all(map(magnifies, graph.users[node])) and not isinstance(node.op, PRODUCTS):
            magnified.add(node)
    return magnified


def _unbounded(graph: Graph, ranges: Mapping[Node, Range]) -> set[Node]:
    """Tensors that no scale can cover: those with infinities, and attention scores once they are masked.

    A mask is known by its fill value, so calibration data that masks nothing does not hide it.
    """
    scores: set[Node] = set()
    for node in reversed(graph.operations):
        if isinstance(node.op, ops.Softmax) or (node in scores and isinstance(node.op, ops.Elementwise | ops.Movement)):
            scores.update(node.inputs)
    unbounded: set[Node] = set()
    for node in graph.nodes:
        if node.dtype != FLOAT32:
            continue
        low, high = ranges.get(node, Range(0, 0))
        is_mask = node in scores and low <= _MASK_FILL and not isinstance(node.op, PRODUCTS)
        passes_on = node.op.selects or isinstance(node.op, ops.Binary | ops.Where)
        if is_mask or max(-low, high) > _HUGE or (passes_on and not unbounded.isdisjoint(node.inputs)):
            unbounded.add(node)
    return unbounded
