"""Pooling, in the layout that the data has.

Rows of the window are combined first, a vector at a time. The innermost pooled axis follows in registers: between
whole vectors when channels lie inside it, otherwise between lanes. There a tile may have several rows of outputs, which
share the work on the rows that their windows have in common.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir import Adaptive, Window, ops
from lowtide.ir.dims import Dim, static, usual
from lowtide.ir.memory import align, ceil_div
from lowtide.ir.ops import Order
from lowtide.kernels.place.views import View, merge_axes
from lowtide.kernels.plan.formula import Formula
from lowtide.kernels.plan.stage import Access, Stage, WorkAxis, in_step
from lowtide.kernels.plan.sweeps import RowTiling, Sweep, even_tile, stretches
from lowtide.kernels.processor import Processor

UNROLLED_ROWS = 9  # of a window

_MAX_STRETCHES = 8
_MAX_ROW_VECTORS = 24
_EDGE_OUTPUTS = 4  # in a tile of channels at the end of a dynamic row, of which some may be wasted
_MOST_WIDE = 4  # tiles at once within such a row; with more, short rows would be all ends
_TALL_TILES = (32, 16, 12, 8, 6, 4, 3, 2)  # the most rows of outputs that are tried
_MOST_UNROLLED_VECTORS = 400  # read or written in all the code of such tiles
_OVERLAP = 1.6  # times that each row is read, from which wide rows gain from them too
_NARROW_VECTORS = 2
_JOINED_SHARE = 0.75  # of the lanes: rows of results that fill no more are joined
_MOST_INDEXED_TAPS, _MOST_INDEXED_VECTORS = 16, 4  # in the unrolled code of a tile of indices
_TRANSPOSING_FACTOR = 4  # times as many lanes must be filled, for moving the channels innermost to pay
_UNTILED_VECTORS = 4  # of channels at once, which hide the latency of the loops over the window


@dataclass(frozen=True)
class PoolAxes:
    """Loops go over the `planes`, then the `sweeps`. The `channels` lie inside every pooled axis."""

    planes: Order
    sweeps: Sequence[Sweep]
    channels: Order


@dataclass(frozen=True)
class TallTiles:
    """The pooled axis next to the innermost one, unrolled. With `joins_rows`, vectors run on from row to row."""

    down: Sweep
    tiling: RowTiling
    joins_rows: bool


@dataclass(frozen=True)
class PoolPlan:
    """`across` is the innermost pooled axis. With a `tiling`, it is unrolled, and is not among the sweeps. Nor is that
    of the `tall` tiles.

    `is_raw` compares stored integers, a whole register of them at a time.
    """

    formula: Formula
    x: View
    op: ops.Pool
    axes: PoolAxes
    across: Sweep
    tiling: RowTiling | None
    along_lanes: bool
    is_raw: bool
    tall: TallTiles | None


@dataclass(frozen=True)
class PoolIndicesPlan:
    """With a `tiling`, the axis `across` lies along the lanes, and is not among the sweeps."""

    formula: Formula
    x: View
    op: ops.PoolIndices
    axes: PoolAxes
    across: Sweep
    tiling: RowTiling | None


def _dynamic_tiling(window: Window, capacity: int, multiple: int) -> RowTiling | None:
    if isinstance(window, Adaptive) or (window.dilation > 1 and window.pad != (0, 0)) or max(window.pad) >= window.span:
        return None
    most = (capacity - window.span) // window.stride + 1
    tile = min(most, multiple if multiple > 1 else _EDGE_OUTPUTS)
    return RowTiling(tile, wide=min(most // tile, _MOST_WIDE) if tile >= multiple else 1) if tile > 0 else None


def _tiled(window: Window, length: Dim, capacity: int, multiple: int) -> RowTiling | None:
    """The widest tile of outputs that reads at most `capacity` cells, unless its code would be too long."""
    if not (isinstance(length, int) and isinstance(window.output_size(length), int)):
        return _dynamic_tiling(window, capacity, multiple)
    firsts, counts = window.cells(length)
    ends = firsts + (counts - 1) * window.dilation + 1
    if counts.min() == 0:
        return None

    def fits(tile: int) -> bool:
        lasts = np.minimum(np.arange(0, len(firsts), tile) + tile - 1, len(firsts) - 1)
        return bool((ends[lasts] - firsts[::tile]).max() <= capacity)

    # Whole multiples from the widest down, then what is narrower than one.
    most = min(capacity // multiple, ceil_div(len(firsts), multiple)) * multiple
    sizes = [*range(most, 0, -multiple), *range(multiple - 1, 0, -1)]
    widest = next(filter(fits, sizes), None)
    if widest is None:
        return None
    tile = even_tile(len(firsts), widest, min(multiple, widest))
    parts = stretches(window, length, tile, window.divisors(length))
    return RowTiling(tile, parts) if len(parts) <= _MAX_STRETCHES else None


def pools_along_lanes(window: Window, length: Dim, processor: Processor) -> bool:
    """Whether this window can be on the innermost axis."""
    return _tiled(window, length, _MAX_ROW_VECTORS * processor.isa.lanes, processor.isa.lanes) is not None


def indices_tiling(x: View, op: ops.PoolIndices, processor: Processor) -> RowTiling | None:
    """Of the innermost axis, if it is pooled, comes last in the order of the indices, and would fill enough lanes."""
    axis, lanes = x.order[-1], processor.isa.lanes
    window, length = op.windows[axis], x.shape[axis]
    if not (window and axis == max(op.axes) and x.is_contiguous_along(axis)):
        return None
    across = Sweep(axis, window, length)
    if not across.columns or not 0 < across.most <= _MOST_INDEXED_TAPS:
        return None
    others = usual(x.extent(other for other in x.order if other not in op.axes))
    if min(static(across.outputs), lanes) * _TRANSPOSING_FACTOR < min(others, lanes):
        return None
    return _tiled(window, length, _MOST_INDEXED_VECTORS * lanes, lanes)


def _tall_tiles(
    formula: Formula, sweeps: Sequence[Sweep], across: Sweep, tiling: RowTiling, lanes: int
) -> TallTiles | None:
    """The tallest whose code is short enough, where rows are narrow or windows overlap."""
    if not (sweeps and tiling.stretches and sweeps[-1].columns and sweeps[-1].fewest):
        return None
    *outer, down = sweeps
    window, length, outputs = down.window, static(down.length), static(down.outputs)
    widths = [ceil_div(max(it.cells(across.window.dilation)) + 1, lanes) for it in tiling.stretches]
    is_narrow = static(across.length) <= _NARROW_VECTORS * lanes
    if outputs < 2 or not (is_narrow or window.cells(length)[1].sum() >= _OVERLAP * length):
        return None
    depth = math.prod(sweep.most for sweep in outer)
    for height in dict.fromkeys(even_tile(outputs, most) for most in _TALL_TILES):
        parts = stretches(window, length, height, window.divisors(length))
        rows = sum(len(part.cells(window.dilation)) * min(depth, UNROLLED_ROWS) + 2 * part.outputs for part in parts)
        if rows * sum(widths) <= _MOST_UNROLLED_VECTORS:
            width = static(across.outputs)
            is_one_run = len(merge_axes((down.axis, across.axis), formula.views)) == 1 and tiling.tile >= width
            return TallTiles(
                down, RowTiling(height, parts), is_one_run and width <= _JOINED_SHARE * align(width, lanes)
            )
    return None


def _axes(formula: Formula, x: View, windows: Sequence[Window | None]) -> PoolAxes:
    sweeps = [Sweep(axis, window, x.shape[axis]) for axis in x.order if (window := windows[axis])]
    inside = x.order[x.order.index(sweeps[-1].axis) + 1 :]
    channels = (merge_axes(inside, [x, *formula.views]) or [()])[-1]
    planes = tuple(axis for axis in x.order if not windows[axis] and axis not in channels)
    return PoolAxes(planes, sweeps, channels)


def _stage(name: str, plan: PoolPlan | PoolIndicesPlan, cells_each: float, lanes: int, processor: Processor) -> Stage:
    """It reads `cells_each` cells for each output."""
    x, output = plan.x, plan.formula.output
    planes, sweeps, channels = plan.axes.planes, plan.axes.sweeps, plan.axes.channels
    tiles, channel_tile, pooled = WorkAxis("tiles", (), 1), lanes, list(sweeps)
    rows = WorkAxis.over("rows", output, (sweeps[0].axis,) if sweeps else ())
    if isinstance(plan, PoolPlan) and (tall := plan.tall):
        rows = (
            rows
            if sweeps
            else replace(tall.tiling.work(tall.down.axis, tall.down.outputs, is_shared=True), name="rows")
        )
        pooled.append(tall.down)
    if plan.tiling:
        tiles = plan.tiling.work(plan.across.axis, plan.across.outputs, is_shared=not pooled)
        pooled.append(plan.across)
    elif isinstance(plan, PoolPlan):
        channel_tile *= _UNTILED_VECTORS
    work = [
        WorkAxis.over("planes", output, planes),
        rows,
        tiles,
        WorkAxis.over("channels", output, channels, channel_tile),
    ]
    source = Access(x, [*in_step((*planes, *channels)), *(sweep.reach for sweep in pooled)])
    planes_are_images = 0 in planes and x.extent(planes) == x.shape[0]
    has_bands = bool(sweeps and sweeps[0].fewest and channels and planes_are_images)
    row_axis = sweeps[0].axis if has_bands else 1 if planes == (0, 1) and not channels else None
    return Stage(
        name,
        plan,
        output,
        work,
        [source, *plan.formula.accesses],
        cycles=(x.nbytes + output.nbytes) / processor.model.private_rate + output.usual_size * cells_each / lanes,
        flops=output.size * round(cells_each),
        row_axis=row_axis,
        sliced_by="channels" if has_bands and channels == (1,) else None,
        lanes=lanes,
    )


def pool_stage(formula: Formula, x: View, op: ops.Pool, processor: Processor) -> Stage:
    axes, isa = _axes(formula, x, op.windows), processor.isa
    across = axes.sweeps[-1]
    keeps_steps = bool(x.quant) and not formula.nodes and x.stores_like(formula.output)
    is_raw = op.kind == "max" and keeps_steps and op.windows[x.order[-1]] is None
    along_lanes = not axes.channels and x.is_contiguous_along(across.axis)
    if along_lanes:
        tiling = _tiled(across.window, across.length, _MAX_ROW_VECTORS * isa.lanes, isa.lanes)
    else:
        tiling = _tiled(across.window, across.length, isa.registers * 5 // 8, 1)
    if tiling:
        axes = replace(axes, sweeps=axes.sweeps[:-1])
    rows = math.prod(sweep.usual_cells for sweep in axes.sweeps)
    per_output = rows * usual(across.length) / usual(across.outputs) + across.usual_cells if tiling else rows
    tall = _tall_tiles(formula, axes.sweeps, across, tiling, isa.lanes) if tiling and along_lanes else None
    if tall:
        axes = replace(axes, sweeps=axes.sweeps[:-1])
    plan = PoolPlan(formula, x, op, axes, across, tiling, along_lanes, is_raw, tall)
    lanes = isa.lanes * 4 // x.dtype.itemsize if is_raw else isa.lanes
    return _stage(f"{op.kind} pool", plan, per_output, lanes, processor)


def pool_indices_stage(formula: Formula, x: View, op: ops.PoolIndices, processor: Processor) -> Stage:
    axes, tiling = _axes(formula, x, op.windows), indices_tiling(x, op, processor)
    # The first of equal cells wins, so they are met in the order of their indices.
    sweeps = sorted(axes.sweeps, key=lambda sweep: sweep.axis)
    plan = PoolIndicesPlan(formula, x, op, replace(axes, sweeps=sweeps[:-1] if tiling else sweeps), sweeps[-1], tiling)
    cells = 3 * math.prod(sweep.usual_cells for sweep in sweeps)
    return _stage("pool indices", plan, cells, processor.isa.lanes, processor)
