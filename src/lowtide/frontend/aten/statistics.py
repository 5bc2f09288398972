"""Quantiles, histograms and reductions over segments."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from lowtide.frontend.aten.arithmetic import add, binary, div, isnan, mul, sub
from lowtide.frontend.aten.creation import evenly_spaced
from lowtide.frontend.aten.operands import Value, axis_of, flattened, moved_axis, tensor
from lowtide.frontend.aten.sequences import cumulate, in_order
from lowtide.frontend.aten.table import Declined, imports
from lowtide.frontend.aten.updates import reduced
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.dims import Dim
from lowtide.ir.search import search
from lowtide.ir.types import INT64

_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}


def _quantile(
    skips_nan: bool, x: Node, q: Value, dim: int | None = None, *_: Any, interpolation: str = "linear", result: Any
) -> Node:
    x = flattened(x) if dim is None or x.rank == 0 else moved_axis(x, dim, -1)
    axis, dtype = x.rank - 1, x.type.real.dtype
    ordered = in_order(x, axis, x.shape[axis])[0]
    nans, last = build.reduce("sum", build.cast(isnan(x), dtype), [axis]), tensor(x.shape[axis] - 1, dtype)
    shares = flattened(tensor(q, dtype))
    if skips_nan:
        ranks = mul(shares, build.clamp(sub(last, nans), 0))
    else:
        ranks = build.where(binary("gt", nans, 0), last, mul(shares, last))

    def cells(rounding: str) -> Node:
        return build.apply(ops.Gather(axis), ordered, build.cast(build.unary(rounding, ranks), INT64))

    if interpolation in _ROUNDINGS:
        values = cells(_ROUNDINGS[interpolation])
    else:
        weight = 0.5 if interpolation == "midpoint" else sub(ranks, build.unary("floor", ranks))
        values = add(cells("floor"), mul(sub(cells("ceil"), cells("floor")), weight))
    return build.reshape(moved_axis(values, -1, 0), result.shape)


imports("quantile")(partial(_quantile, False))
imports("nanquantile")(partial(_quantile, True))


def _tally(places: Node, counts: Node, weights: Node | None, bins: Dim, like: Node) -> Node:
    """Only the places where `counts` holds."""
    weights = flattened(weights) if weights else build.broadcast(build.scalar(1, like), places.shape)
    slots = build.where(counts, binary("minimum", places, bins - 1), tensor(bins, places.dtype))
    totals = build.apply(ops.Put((0,), "add"), build.broadcast(build.scalar(0, like), [bins + 1]), weights, slots)
    return build.slice_axis(totals, 0, 0, bins)


def _range_of(x: Node, given: Any, margin: float) -> tuple[Node, Node]:
    """The data's own, unless one is given. An empty range is widened."""
    if given or x.type.size == 0:
        low, high = (build.scalar(end, x) for end in given or (0, 1))
    else:
        low, high = build.reduce("min", x, [0]), build.reduce("max", x, [0])
    widening = build.where(binary("eq", low, high), build.scalar(margin, x), 0)
    return sub(low, widening), add(high, widening)


def _within(x: Node, low: Node, high: Node) -> Node:
    return binary("and", binary("ge", x, low), binary("le", x, high))


@imports("histc")
def histc(x: Node, bins: int = 100, low: float = 0, high: float = 0) -> Node:
    x = flattened(x)
    first, last = _range_of(x, (low, high) if low != high else None, 1)
    places = build.cast(div(mul(sub(x, first), bins), sub(last, first)), INT64)
    return _tally(places, _within(x, first, last), None, bins, x)


@imports("histogram")
def histogram(
    x: Node, bins: Node | int = 100, *, range: Any = None, weight: Node | None = None, density: bool = False
) -> list[Node]:
    x = flattened(x)
    if isinstance(bins, int):
        bins = tensor(evenly_spaced(*_range_of(x, range, 0.5), bins + 1), x.type.real.dtype)
    count = bins.shape[0] - 1
    inside = _within(x, build.slice_axis(bins, 0, 0, 1), build.slice_axis(bins, 0, count, 1))
    totals = _tally(sub(search(bins, x, right=True), 1), inside, weight, count, x)
    if density:
        widths = sub(build.slice_axis(bins, 0, 1, count), build.slice_axis(bins, 0, 0, count))
        totals = div(div(totals, build.reduce("sum", totals, [0])), widths)
    return [totals, bins]


_SEGMENT_REDUCTIONS = {
    "sum": ("sum", 0), "mean": ("sum", 0), "prod": ("prod", 1), "max": ("amax", -math.inf), "min": ("amin", math.inf),
}  # fmt: skip


@imports("segment_reduce")
def segment_reduce(
    x: Node, reduce: str, *, lengths: Node | None = None, offsets: Node | None = None, axis: int = 0,
    initial: float | None = None, result: TensorType, **_: Any,
) -> Node:  # fmt: skip
    axis, (combine, neutral) = axis_of(x, axis), _SEGMENT_REDUCTIONS[reduce]
    offsets = offsets or (lengths and build.pad(cumulate("add", lengths, axis), {axis: (1, 0)}))
    if offsets is None:
        raise Declined
    # Cells before the first segment and after the last go to two more.
    count, trailing = result.shape[axis], (1,) * (x.rank - axis - 1)
    cells = build.broadcast(build.cast(build.positions(x.shape[axis]), offsets.dtype), x.shape[: axis + 1])
    places = build.reshape(search(offsets, cells, right=True), (*cells.shape, *trailing))
    start = build.scalar(neutral if initial is None else initial, x)
    totals = reduced(build.broadcast(start, ops.replaced(x.shape, axis, count + 2)), axis, places, x, combine)
    totals = build.slice_axis(totals, axis, 1, count)
    if reduce != "mean":
        return totals
    sizes = sub(build.slice_axis(offsets, axis, 1, count), build.slice_axis(offsets, axis, 0, count))
    sizes = build.reshape(sizes, (*sizes.shape, *trailing))
    return div(totals, sizes if initial is None else binary("maximum", sizes, 1))
