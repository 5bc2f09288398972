"""The code of loop nests, and of walks that cover views with vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lowtide.ir.dims import static
from lowtide.ir.ops import Order
from lowtide.kernels.emit.kernel import Kernel, Position, VectorSite
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.walks import Loop, Run, Walk, plan_walk
from lowtide.kernels.ssa import lanes
from lowtide.kernels.ssa.values import Index, SsaValue


def _span(kernel: Kernel, loop: Loop) -> tuple[Index, Index] | None:
    return next((kernel.span(axis.name) for axis in kernel.stage.work if axis.axes == loop.axes), None)


def nest(kernel: Kernel, loops: Sequence[Loop], position: Position) -> Iterator[tuple[Position, list[int]]]:
    """Nested loops, giving each tile's position and lengths. One that is a work axis keeps to the call's span."""
    spans = {loop.axes: _span(kernel, loop) for loop in loops}

    def descend(depth: int, at: Position, lengths: list[int]) -> Iterator[tuple[Position, list[int]]]:
        if depth == len(loops):
            yield at, lengths
            return
        loop = loops[depth]
        for index, length in kernel.tiles(loop.size, loop.tile, spans[loop.axes]):
            yield from descend(depth + 1, {**at, loop.axes: index}, [*lengths, length])

    return descend(0, position, [])


def vector_nest(kernel: Kernel, loops: Sequence[Loop], position: Position) -> Iterator[tuple[Position, Index]]:
    """As `nest`, where the innermost loop runs along the lanes. It gives the length of that loop's tile."""
    *outer, inner = loops
    span = _span(kernel, inner)
    for at, _ in nest(kernel, outer, position):
        for index, count in kernel.vector_tiles(inner.size, inner.tile, span):
            yield {**at, inner.axes: index}, count


def _shifted(position: Position, axes: Order, by: int) -> Position:
    return {**position, axes: position[axes] + by}


def sites(kernel: Kernel, views: Sequence[View], axes: Sequence[int], position: Position) -> Iterator[VectorSite]:
    """Cover `axes` with vectors that are consecutive in the first view."""
    walk = plan_walk(views, axes, kernel.lanes)
    if not walk.loops:
        yield VectorSite(position, None, 1)
        return
    inner = walk.loops[-1]
    if walk.short_row:
        for at, lengths in nest(kernel, walk.loops, position):
            yield from _interleaved(at, inner.axes, lengths[-1], walk.short_row, kernel.lanes)
    elif walk.crossed:
        for at, lengths in nest(kernel, walk.loops, position):
            yield from _transposed(kernel, walk, at, *lengths[-2:])
    else:
        for at, count in vector_nest(kernel, walk.loops, position):
            yield VectorSite(at, inner.axes[-1], count)


def _transposed(kernel: Kernel, walk: Walk, position: Position, rows: int, count: int) -> Iterator[VectorSite]:
    """The rows of a block, with the crossed views already in registers."""
    across, inner = walk.loops[-2:]
    columns = [VectorSite(_shifted(position, inner.axes, lane), across.axes[-1], rows) for lane in range(count)]
    blocks = {view: lanes.transpose([kernel.get_stored(view, it) for it in columns]) for view in walk.crossed}
    for row in range(rows):
        loaded = {view: block[row] for view, block in blocks.items()}
        yield VectorSite(_shifted(position, across.axes, row), inner.axes[-1], count, loaded=loaded)


def _interleaved(position: Position, row_axes: Order, rows: int, inner: Loop, width: int) -> Iterator[VectorSite]:
    """Whole vectors over several short rows."""
    length = static(inner.size)
    for start in range(0, rows * length, width):
        cells = range(start, min(start + width, rows * length))
        row, column = divmod(start, length)
        distances = {
            row_axes[-1]: [cell // length - row for cell in cells],
            inner.axes[-1]: [cell % length - column for cell in cells],
        }
        yield VectorSite({**_shifted(position, row_axes, row), inner.axes: column}, None, len(cells), distances)


def run_starts(kernel: Kernel, depth: Sequence[Run], state: list[SsaValue]) -> Iterator[tuple[Index, Index]]:
    """Loops over the runs of consecutive terms: where each starts in a product's row, and its number."""
    if len(depth) == 1:
        yield 0, 0
        return
    for origin, number in run_starts(kernel, depth[:-1], state):
        for index in kernel.loop(0, depth[-2].length, 1, state):
            yield origin + index * depth[-2].stride, number * depth[-2].length + index
