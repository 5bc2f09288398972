"""Chooses each activation's scale and zero point."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from lowtide.ir import Node, Quant, ops
from lowtide.ir.dims import product, upper_bound
from lowtide.ir.types import INT16, DType
from lowtide.passes.frames import reads_pixels
from lowtide.quantize.formats import Formats
from lowtide.quantize.options import Scheme
from lowtide.quantize.ranges import HUGE, Bounds, Range, possible_range
from lowtide.quantize.roles import is_layer, is_tap, real_operands, variables

_SMALLEST_RANGE = 1e-12
_PIXELS = Range(0.0, 255.0)
_OFF_TIES = 255 / 254  # pixels that are normalized to plus and minus one would each lie halfway between two steps
_WIDE_HEADROOM = 2.0  # 16 bits can spare one for values that calibration did not show
_ALIKE = 4.0  # a tensor with other readers shares a concatenation's scale if that is no coarser than this
_LARGEST_MULTIPLIER = 64  # from the operands' steps to the result's


def quant_for(values: Range, dtype: DType, scheme: Scheme) -> Quant:
    """The quantization that covers the range and has an exact zero."""
    low, high = max(min(values.low, 0.0), -HUGE), min(max(values.high, 0.0), HUGE)
    if high - low < _SMALLEST_RANGE:
        low, high = -1.0, 1.0
    limits = np.iinfo(dtype)
    if scheme.is_symmetric(dtype):
        return Quant(dtype, (float(np.float32(max(-low, high) / limits.max)),))
    scale = float(np.float32((high - low) / (limits.max - limits.min)))
    return Quant(dtype, (scale,), limits.min + round(-low / scale))


def is_join(node: Node) -> bool:
    """Whether the operands must come in the result's quantization."""
    return isinstance(node.op, ops.Concat | ops.Where)


def span_of(
    formats: Formats,
    head: Node,
    bounds: Mapping[Node, Bounds],
    gains: Mapping[Node, np.ndarray],
    has_room: bool,
) -> Range:
    """What a group must cover. `has_room` lets one of 16 bits cover more."""
    if reads_pixels(head) and head not in gains and not formats.scheme.is_symmetric(formats.dtypes[head]):
        return _PIXELS.within(formats.relevant[head])  # a step for each level, however dark the calibration was
    spans = []
    for node in formats.groups[head]:
        own = bounds[node]
        if formats.dtypes[node] == INT16 and has_room:
            own = own.scaled(_WIDE_HEADROOM).within(possible_range(node)).within(formats.relevant[node])
        spans.append(own.scaled(gains.get(node, 1.0)).whole)
    low, high = Range.hull(spans)
    if isinstance(head.op, ops.Input) and not formats.scheme.options.integer_io and math.isclose(-low, high):
        return Range(low * _OFF_TIES, high * _OFF_TIES)
    return Range(low, high)


def choose_scales(
    formats: Formats, spans: Mapping[Node, Range], weight_step: Callable[[Node], float]
) -> dict[Node, Quant]:
    """`spans` has each group's. `weight_step` gives a layer's coarsest."""
    covered = dict(spans)
    owners = _join(formats, covered)

    def quant(node: Node) -> Quant:
        if is_tap(node) and formats.is_integer(node) and formats.dtypes[node] == formats.dtypes[node.inputs[0]]:
            node = node.inputs[0]
        return quant_for(covered[owners[formats.heads[node]]], formats.dtypes[node], formats.scheme)

    for node in formats.graph.operations:
        if (
            node in formats.dtypes
            and formats.heads[node] is node
            and formats.is_integer(node)
            and formats.rounded_by_readers.isdisjoint([node, *node.inputs])
        ):
            steps = [
                (quant_for(Range.of(x.data), formats.dtypes[node], formats.scheme) if x.is_constant else quant(x)).scale
                for x in real_operands(node)
            ]
            stretch = _finest_useful_step(node, [*steps, weight_step(node)] if is_layer(node) else steps)
            if formats.dtypes[node] != formats.scheme.dtype:  # widened to show what that noise would have hidden
                stretch /= _LARGEST_MULTIPLIER
            if (stretch := stretch / quant(node).scale) > 1:
                low, high = covered[owners[node]]
                low, high = (low, high) if high - low >= _SMALLEST_RANGE else (-1.0, 1.0)
                covered[owners[node]] = Range(low * stretch, high * stretch)
    return {node: quant(node) for node in formats.dtypes if node not in formats.rounded_by_readers}


def _join(formats: Formats, covered: dict[Node, Range]) -> dict[Node, Node]:
    """For each group, the one whose scale it takes so that a join need not rescale. `covered` grows to match."""
    owners = {head: head for head in covered}
    narrowest = {head: span.high - span.low for head, span in covered.items()}  # of the groups that each one owns

    def owner_of(head: Node) -> Node:
        while owners[head] is not head:
            owners[head] = owners[owners[head]]
            head = owners[head]
        return head

    for node in reversed(formats.graph.operations):
        if not (is_join(node) and node in formats.dtypes and formats.is_integer(node)):
            continue
        for head in (formats.heads[source] for source in variables(node)):
            ours, theirs = owner_of(node), owner_of(head)
            if ours is theirs or formats.dtypes[head] != formats.dtypes[node]:
                continue
            both = Range.hull([covered[ours], covered[theirs]])
            is_alone = formats.readers(head) == [node] and not any(map(formats.is_at_boundary, formats.groups[head]))
            least = narrowest[ours] if is_alone else min(narrowest[ours], narrowest[theirs])
            if is_alone or both.high - both.low <= _ALIKE * least:
                owners[theirs], covered[ours], narrowest[ours] = ours, both, least
    return {head: owner_of(head) for head in covered}


def _finest_useful_step(node: Node, steps: list[float]) -> float:
    """Below this, a step resolves only the operands' rounding noise, and overflows fixed-point multipliers."""
    match node.op:
        case ops.Reduce("mean" | "sum" as kind, axes):
            cells = max(upper_bound(product(node.inputs[0].shape[axis] for axis in axes)), 1)
            return steps[0] * (max(cells**-0.5, 1 / _LARGEST_MULTIPLIER) if kind == "mean" else math.sqrt(cells))
        case ops.Pool(_, windows, int(divisor)):
            lengths = node.inputs[0].type.max_sizes
            counts = (min(getattr(w, "size", n), n) for w, n in zip(windows, lengths, strict=True) if w)
            return steps[0] * math.sqrt(math.prod(counts)) / abs(divisor)
        case ops.Conv() | ops.Linear() | ops.MatMul() | ops.Binary("mul"):
            return math.prod(steps) / _LARGEST_MULTIPLIER
        case ops.Clamp() | ops.Binary("add" | "sub" | "maximum" | "minimum"):
            return max(steps) / _LARGEST_MULTIPLIER
    return 0.0
