"""Ranges of values, and what the operators themselves say about them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lowtide.ir import Graph, Node, ops
from lowtide.quantize.roles import function_of

HUGE = 1e30  # a tensor that reaches this has no integer form


class Range(NamedTuple):
    low: float
    high: float

    def within(self, bounds: Range) -> Range:
        return Range(*(min(max(end, bounds.low), bounds.high) for end in self))

    @staticmethod
    def hull(ranges: Iterable[Range]) -> Range:
        lows, highs = zip(*ranges, strict=True)
        return Range(min(lows), max(highs))

    @staticmethod
    def of(values: np.ndarray) -> Range:
        """It includes zero."""
        return Range(float(values.min(initial=0)), float(values.max(initial=0)))


class Bounds(NamedTuple):
    """A range for each channel."""

    lows: np.ndarray
    highs: np.ndarray

    def within(self, bounds: Range) -> Bounds:
        return Bounds(*(np.clip(ends, *bounds) for ends in self))

    def scaled(self, gains: np.ndarray | float) -> Bounds:
        return Bounds(self.lows * gains, self.highs * gains)

    def covering(self, other: Bounds | Range) -> Bounds:
        return Bounds(np.minimum(self.lows, other[0]), np.maximum(self.highs, other[1]))

    @property
    def whole(self) -> Range:
        return Range(float(self.lows.min(initial=0)), float(self.highs.max(initial=0)))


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


def saturates(node: Node) -> bool:
    """Whether it is a function that is flat beyond a threshold, and nowhere steep."""
    return isinstance(node.op, ops.Clamp) or function_of(node) in _SATURATION.keys() - {"exp"}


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


def possible_range(node: Node) -> Range:
    """What the operator itself guarantees, with zero."""
    match node.op:
        case ops.Clamp(low, high):
            return Range(min(low, 0), max(high, 0))
        case ops.Unary("sigmoid" | "hardsigmoid" | "tanh") | ops.Softmax(log=False):
            return Range(-1, 1)
        case ops.Unary("exp") if isinstance(limit := node.inputs[0].op, ops.Clamp) and limit.high <= 0:
            return Range(0, 1)
    return EVERYTHING
