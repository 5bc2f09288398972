"""Cutting an axis into overlapping windows, and adding windows back together."""

from __future__ import annotations

from typing import Any

from lowtide.frontend.aten.arithmetic import add, binary
from lowtide.frontend.aten.indexing import take
from lowtide.frontend.aten.operands import Sizes, axis_of, moved_axis, per_axis, with_axis, without_axes
from lowtide.frontend.aten.table import imports
from lowtide.ir import Node, TensorType, build
from lowtide.ir.dims import Dim, larger
from lowtide.ir.memory import ceil_div

# Windows that overlap in a few long runs are copied as those runs, and not cell by cell.
_MOST_RUNS = 8
_SHORTEST_RUN = 16


def _regrouped(x: Node, axis: int, count: int, *sizes: Dim) -> Node:
    """With other sizes in place of `count` axes."""
    return build.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + count :]))


def resized(x: Node, axis: int, length: Dim) -> Node:
    """Cut short, or padded with zeros."""
    return build.slice_axis(build.pad(x, {axis: (0, larger(length - x.shape[axis], 0))}), axis, 0, length)


def windows(x: Node, axis: int, size: Dim, step: int, count: Dim) -> Node:
    """An axis of windows and one of their cells replace `axis`."""
    if step == size:
        return _regrouped(build.slice_axis(x, axis, 0, count * size), axis, 1, count, size)
    if not isinstance(size, int) or step < _SHORTEST_RUN or not 0 < size <= _MOST_RUNS * step:
        return take(x, axis, add(binary("mul", build.positions(count, 0, 2), step), build.positions(size)))
    length = count + ceil_div(size, step) - 1
    runs = _regrouped(resized(x, axis, length * step), axis, 1, length, step)
    parts = [
        build.slice_axis(build.slice_axis(runs, axis, start // step, count), axis + 1, 0, min(step, size - start))
        for start in range(0, size, step)
    ]
    return build.concat(parts, axis + 1)


@imports("unfold", "unfold_copy")
def unfold(x: Node, dim: int, size: Dim, step: int, *, result: TensorType) -> Node:
    if x.rank == 0:
        return resized(build.with_rank(x, 1), 0, size)
    axis = axis_of(x, dim)
    return moved_axis(windows(x, axis, size, step, result.shape[axis]), axis + 1, -1)


def overlap_add(x: Node, axis: int, step: int) -> Node:
    """The sum of the windows along `axis`, whose cells are on the next axis, each `step` further on than the last."""
    count, size = x.shape[axis : axis + 2]
    runs = ceil_div(size, step)
    x = moved_axis(_regrouped(resized(x, axis + 1, runs * step), axis + 1, 1, runs, step), axis + 1, axis)
    if runs != 1:  # Read with rows that are one shorter, each row of runs starts one further on.
        length = count + runs - 1
        x = _regrouped(resized(x, axis + 1, length + 1), axis, 2, runs * (length + 1))
        x = build.reduce("sum", _regrouped(build.slice_axis(x, axis, 0, runs * length), axis, 1, runs, length), [axis])
    x = without_axes(x, [axis])
    return build.slice_axis(_regrouped(x, axis, 2, x.shape[axis] * step), axis, 0, (count - 1) * step + size)


@imports("col2im")
def fold(x: Node, _: Any, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes, *, result: TensorType) -> Node:
    sizes, dilations, pads, steps = (per_axis(values, 2) for values in (kernel, dilation, padding, stride))
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, dilations, strict=True)]
    lengths = result.shape[-2:]
    counts = [(lengths[at] + 2 * pads[at] - spans[at]) // steps[at] + 1 for at in range(2)]
    first = result.rank - 2
    x = build.reshape(x, (*result.shape[:first], *sizes, *counts))
    x = build.transpose(x, [*range(first), first + 2, first, first + 3, first + 1])
    for at, axis in enumerate((first, first + 1)):
        spread = _regrouped(
            resized(with_axis(x, axis + 2), axis + 2, dilations[at]), axis + 1, 2, sizes[at] * dilations[at]
        )
        x = overlap_add(build.slice_axis(spread, axis + 1, 0, spans[at]), axis, steps[at])
        x = build.slice_axis(resized(x, axis, pads[at] + lengths[at]), axis, pads[at], lengths[at])
    return x
