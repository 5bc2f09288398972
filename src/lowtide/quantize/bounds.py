"""The values that each tensor, and each of its channels, must be able to hold."""

from __future__ import annotations

import math

import numpy as np

from lowtide.ir import Graph, Node, ops
from lowtide.quantize.calibrate import Extremes, Statistics
from lowtide.quantize.masks import idle_mask, unseen_range
from lowtide.quantize.ranges import EVERYTHING, HUGE, Bounds, Range, possible_range, relevant_ranges
from lowtide.quantize.roles import variables

_SURE = 0.9  # the share of channels whose disagreement between two halves of the data sets the margin of all
_POOLED_FACTOR = 1.3
_FEW_VALUES, _LARGEST_EXCESS = 3.0, 0.5  # a range grows by the first over the root of its values, up to the second
_FEW_SAMPLES = 0.2  # and by this over its samples
_SOFTMAX_FACTOR = 4.0  # a mask leaves more to the other cells


def expected_bounds(statistics: Statistics) -> dict[Node, Bounds]:
    """What each float32 tensor is expected to reach on new data, as far as it matters. NaN if it was ever NaN."""
    graph, axes = statistics.graph, statistics.channels.axes
    bounds: dict[Node, Bounds] = {}
    unseen: dict[Node, Range] = {}
    with np.errstate(all="ignore"):
        for node, extremes in statistics.extremes.items():
            own = _with_margins(extremes, statistics)
            source = node.inputs[0] if node.inputs else node
            if isinstance(node.op, ops.Unary | ops.Clamp) and node in axes and axes.get(source) == axes[node]:
                # A channel that was rarely active is as large as what lies just below its threshold suggests.
                reached = [np.nan_to_num(node.op.evaluate(ends)) for ends in bounds[source]]
                own = own.covering(Bounds(np.minimum(*reached), np.maximum(*reached)).within(own.whole))
            if node.op.selects and not isinstance(node.op, ops.Pad | ops.Concat) and source in bounds:
                own = own.within(bounds[source].whole)  # the -inf of a window that holds only padding saturates
            if _is_padding_of_maximum(graph, node):
                own = bounds[source] if axes.get(source) == axes.get(node) else own.within(bounds[source].whole)
            if mask := idle_mask(node, bounds, unseen, statistics):
                unseen |= dict.fromkeys([node, *mask], EVERYTHING)
            elif reach := unseen_range(node, bounds, unseen, statistics):
                unseen[node] = reach
            bounds[node] = own
    relevant = relevant_ranges(graph)
    return {
        node: _with_excess(node, own, statistics).covering(unseen.get(node, Range(0, 0))).within(relevant[node])
        for node, own in bounds.items()
    }


def _with_margins(extremes: Extremes, statistics: Statistics) -> Bounds:
    """A channel's range is less certain than the whole tensor's, within which it is stretched accordingly."""
    lows, highs = extremes.halves()
    seen = Bounds(lows.min(0), highs.max(0)) if extremes.values else Bounds(*np.zeros((2, lows.shape[1])))
    whole = seen.whole
    if len(seen.lows) == 1 or not whole.high - whole.low < HUGE:
        return seen
    width = seen.highs - seen.lows
    disagreement = np.maximum(np.ptp(lows, axis=0), np.ptp(highs, axis=0)) / np.where(width > 0, width, 1)
    doubt = float(np.quantile(disagreement, _SURE)) if statistics.calls > 1 else 0.0
    least = (whole.high - whole.low) / (statistics.samples * max(extremes.values, 1))
    margin = max(1 / (1 - min(doubt, 0.99)) - 1, 2 / statistics.samples) * width + least
    return Bounds(seen.lows - margin, seen.highs + margin).within(whole)


def _with_excess(node: Node, bounds: Bounds, statistics: Statistics) -> Bounds:
    """What a trained layer gives on new data exceeds what it gave in calibration: the more so, the less was seen.

    Saturating costs far more than a coarser step, above all once pooling has left one value for each feature.
    """
    if node not in statistics.learned:
        return bounds
    is_pooled = all(dim == 1 for dim in node.shape[2:])
    values = max(statistics.extremes[node].values * len(bounds.lows), 1)
    factor = max(_POOLED_FACTOR if is_pooled else 1.0, 1 + min(_FEW_VALUES / math.sqrt(values), _LARGEST_EXCESS))
    factor += _FEW_SAMPLES / statistics.samples
    if isinstance(node.op, ops.Softmax) and not node.op.log:
        factor = _SOFTMAX_FACTOR
    return bounds.scaled(factor).within(possible_range(node))


def _is_padding_of_maximum(graph: Graph, node: Node) -> bool:
    """Such padding only has to be no greater than any value, which the lowest integer is."""
    if not isinstance(node.op, ops.Pad) or node.op.value > -HUGE or node in graph.outputs or not variables(node):
        return False
    return all(isinstance(user.op, ops.Pool | ops.Reduce) and user.op.kind == "max" for user in graph.users[node])
