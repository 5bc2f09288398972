"""Loops that cover the axes of several views at once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lowtide.ir.dims import Dim, usual
from lowtide.ir.ops import Order
from lowtide.kernels.place.views import View, merge_axes
from lowtide.kernels.plan.stage import WorkAxis

_ENOUGH_TILES = 16  # an outer loop with this many is shared, however long the inner ones are
_LEAST_BANDED_ROWS = 4
_LEAST_TRANSPOSED = 4  # cells on each side of a block that is worth transposing in registers


class Run(NamedTuple):
    """One loop of the sum: `length` elements of the left operand, `stride` apart."""

    length: Dim
    stride: Dim


class Loop(NamedTuple):
    """Over the `size` cells of some axes, a `tile` at a time."""

    axes: Order
    size: Dim
    tile: int = 1


class Walk(NamedTuple):
    """Loops whose innermost takes a vector at a time.

    With `short_row`, each of its cells is a whole row, and vectors run on from one row into the next. The `crossed`
    views are contiguous along the loop before it, so they are read in square blocks and transposed.
    """

    loops: list[Loop]
    short_row: Loop | None = None
    crossed: Sequence[View] = ()


def loops_over(axes: Iterable[int], views: Sequence[View]) -> list[Loop]:
    return [Loop(group, views[0].extent(group)) for group in merge_axes(axes, views)]


def plan_walk(views: Sequence[View], axes: Sequence[int], lanes: int) -> Walk:
    """Cover `axes` with vectors that are consecutive in the first view, in a way that suits the others."""
    output, loops = views[0], loops_over(axes, views)
    if not loops:
        return Walk([])
    *outer, inner = loops
    axis = inner.axes[-1]
    rows_adjoin = outer and output.strides[outer[-1].axes[-1]] == inner.size * output.strides[axis]
    if rows_adjoin and isinstance(inner.size, int) and inner.size <= lanes // 2:
        return Walk([*outer[:-1], outer[-1]._replace(tile=lanes)], short_row=inner)
    inner = inner._replace(tile=lanes)
    strided = [view for view in views[1:] if abs(usual(view.strides[axis])) > _LEAST_TRANSPOSED]
    for across in outer:
        crossed = [view for view in strided if view.strides[across.axes[-1]] == 1]
        if crossed and usual(across.size) >= _LEAST_TRANSPOSED:
            others = [loop for loop in outer if loop is not across]
            return Walk([*others, across._replace(tile=lanes), inner], crossed=crossed)
    return Walk([*outer, inner])


def shared_loop(loops: Sequence[Loop]) -> list[WorkAxis]:
    """The work of a nest, in which threads share one loop. Where that may turn out short, they can share any."""
    ranked = sorted(loops, key=lambda loop: -min(usual(loop.size) // loop.tile, _ENOUGH_TILES))
    shared = ranked[:1] if all(isinstance(loop.size, int) for loop in loops) else ranked
    return [WorkAxis(f"part{rank or ''}", loop.axes, loop.size, loop.tile) for rank, loop in enumerate(shared)]


def outermost_in_image(view: View) -> int | None:
    """That axis, if the images lie outside it and it has enough rows to make bands of."""
    longer = [axis for axis in view.order if view.shape[axis] != 1 or axis == 0]
    has_rows = len(longer) > 1 and longer[0] == 0 and usual(view.shape[longer[1]]) >= _LEAST_BANDED_ROWS
    return longer[1] if has_rows else None


def banded_axis(work: Sequence[WorkAxis], output: View) -> int | None:
    """The outermost axis within an image, if the work of a nest can be cut into bands along it."""
    axis = outermost_in_image(output)
    rows = next((it for it in work if axis in it.axes), None)
    if rows is None or (rows.granule > 1 and len(rows.axes) > 1):
        return None
    cuts_images = output.shape[0] == 1 or any(0 in it.axes and it.granule == 1 for it in work)
    return axis if cuts_images else None
