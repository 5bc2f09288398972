"""Chooses each activation's scale and zero point."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np

from lowtide.ir import Graph, Node, Quant, ops
from lowtide.ir.dims import product, upper_bound
from lowtide.ir.types import FLOAT32, INT16
from lowtide.quantize.calibrate import Statistics
from lowtide.quantize.options import Scheme
from lowtide.quantize.regions import EVERYTHING, Range, has_constant_weights, real_operands, relevant_ranges

_SMALLEST_RANGE = 1e-12
_LARGEST_RANGE = 1e30


@dataclass(frozen=True)
class Scales:
    quants: dict[Node, Quant]  # of every float32 tensor but weights and biases
    sharing: set[Node]  # integer nodes whose operands have the node's own quantization


def quant_for(values: Range, scheme: Scheme) -> Quant:
    """The quantization that covers the range and has an exact zero."""
    low, high = max(min(values.low, 0.0), -_LARGEST_RANGE), min(max(values.high, 0.0), _LARGEST_RANGE)
    if high - low < _SMALLEST_RANGE:
        low, high = -1.0, 1.0
    limits = np.iinfo(scheme.dtype)
    if scheme.symmetric:
        return Quant(scheme.dtype, (float(np.float32(max(-low, high) / limits.max)),))
    scale = float(np.float32((high - low) / (limits.max - limits.min)))
    return Quant(scheme.dtype, (scale,), limits.min + round(-low / scale))


def choose_scales(graph: Graph, integer: Container[Node], statistics: Statistics, scheme: Scheme) -> Scales:
    """Tensors joined by operations that need no arithmetic form a group, with one scale that covers them all."""
    ranges, relevant = _with_headroom(graph, statistics, scheme), relevant_ranges(graph)
    tensors = [node for node in graph.nodes if node.dtype == FLOAT32 and not node.is_constant]
    sharing = {node for node in tensors if node in integer and _shares_scale(node, relevant)}
    group = _groups(tensors, sharing)

    covered: dict[Node, Range] = defaultdict(lambda: Range(0.0, 0.0))
    own = _own_ranges(graph, tensors, ranges)
    for node in tensors:
        covered[group[node]] = Range.hull([covered[group[node]], own[node].within(relevant[node])])

    def step(node: Node) -> float:
        return quant_for(ranges[node] if node.is_constant else covered[group[node]], scheme).scale

    for node in tensors:
        if node in integer and node not in sharing:
            stretch = _finest_useful_step(node, [step(source) for source in real_operands(node)]) / step(node)
            if stretch > 1:
                low, high = covered[group[node]]
                low, high = (low, high) if high - low >= _SMALLEST_RANGE else (-1.0, 1.0)
                covered[group[node]] = Range(low * stretch, high * stretch)
    constants = {node: quant_for(values, scheme) for node, values in ranges.items() if node.is_constant}
    return Scales(constants | {node: quant_for(covered[group[node]], scheme) for node in tensors}, sharing)


def _shares_scale(node: Node, relevant: Mapping[Node, Range]) -> bool:
    match node.op:
        case ops.Clamp(low, high):
            return relevant[node.inputs[0]] == (low, high)
        case ops.Pool("average", _, None) | ops.Resize() | ops.Where():
            return True
    return node.op.selects


def _with_headroom(graph: Graph, statistics: Statistics, scheme: Scheme) -> dict[Node, Range]:
    """What a trained layer gives on new data exceeds what it gave in calibration: the more so, the less was seen.

    Saturating costs far more than a coarser step, above all once pooling has left one value for each feature.
    """
    learned: set[Node] = set()
    for node in graph.operations:
        if has_constant_weights(node) or not learned.isdisjoint(node.inputs):
            learned.add(node)
    ranges = dict(statistics.ranges)
    for node in learned.intersection(ranges):
        is_pooled = all(dim == 1 for dim in node.shape[2:])
        factor = 2.0 if scheme.dtype == INT16 else (1.3 if is_pooled else 1.0) + 0.2 / statistics.samples
        bounds = EVERYTHING
        match node.op:
            case ops.Clamp(low, high):
                bounds = Range(min(low, 0), max(high, 0))
            case ops.Unary("sigmoid" | "hardsigmoid" | "tanh"):
                bounds = Range(-1, 1)
            case ops.Softmax(log=False):  # a mask leaves more to the other cells
                factor, bounds = 4.0, Range(0, 1)
        ranges[node] = Range(*(end * factor for end in ranges[node])).within(bounds)
    return ranges


def _groups(tensors: list[Node], sharing: Container[Node]) -> dict[Node, Node]:
    """Each tensor's representative, by union and find."""
    parent = {node: node for node in tensors}

    def root(node: Node) -> Node:
        while parent[node] is not node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    for node in tensors:
        if node in sharing:
            for source in real_operands(node):
                if not source.is_constant:
                    parent[root(source)] = root(node)
    return {node: root(node) for node in tensors}


def _own_ranges(graph: Graph, tensors: list[Node], measured: Mapping[Node, Range]) -> dict[Node, Range]:
    """The measured ranges, and those that calibration left out because they follow from a neighbour's."""
    ranges = dict(measured)
    for node in tensors:
        if node.op.selects or isinstance(node.op, ops.Where):
            fill = node.op.value if isinstance(node.op, ops.Pad) and abs(node.op.value) < _LARGEST_RANGE else 0.0
            ranges[node] = Range.hull([Range(fill, fill), *(ranges[source] for source in real_operands(node))])
        elif node not in ranges:
            clamp = node
            while clamp not in measured:
                (clamp,) = graph.users[clamp]
            ranges[node] = measured[clamp]
    return ranges


def _finest_useful_step(node: Node, steps: list[float]) -> float:
    """Below this, a step resolves only the operands' rounding noise, and overflows fixed-point multipliers."""
    match node.op:
        case ops.Reduce("mean" | "sum" as kind, axes):
            cells = max(upper_bound(product(node.inputs[0].shape[axis] for axis in axes)), 1)
            return steps[0] * (max(cells**-0.5, 1 / 64) if kind == "mean" else math.sqrt(cells))
        case ops.Pool(_, windows, int(divisor)):
            lengths = node.inputs[0].type.max_sizes
            counts = (min(getattr(w, "size", n), n) for w, n in zip(windows, lengths, strict=True) if w)
            return steps[0] * math.sqrt(math.prod(counts)) / abs(divisor)
        case ops.Conv() | ops.Linear() if has_constant_weights(node):
            weight = node.inputs[1].data
            return steps[0] * float(max(weight.max(initial=0), -weight.min(initial=0))) / 127 / 64
        case ops.Conv() | ops.Linear() | ops.MatMul() | ops.Binary("mul"):
            return math.prod(steps) / 64
        case ops.Clamp() | ops.Binary("add" | "sub" | "maximum" | "minimum"):
            return max(steps) / 64
    return 0.0
