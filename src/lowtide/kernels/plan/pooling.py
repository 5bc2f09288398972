"""Pooling, in the layout that the data has.

Rows of the window are combined first, a vector at a time. The innermost pooled axis follows in registers: between
whole vectors when channels lie inside it, otherwise between lanes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir import Adaptive, Window, ops
from lowtide.ir.dims import Dim, usual
from lowtide.ir.memory import ceil_div
from lowtide.ir.ops import Order
from lowtide.kernels.place.views import View, merge_axes
from lowtide.kernels.plan.formula import Formula
from lowtide.kernels.plan.stage import Access, Stage, WorkAxis, in_step
from lowtide.kernels.plan.sweeps import RowTiling, Sweep, even_tile, stretches
from lowtide.kernels.processor import Processor

_MAX_STRETCHES = 8
_MAX_ROW_VECTORS = 24
_EDGE_OUTPUTS = 4  # in a tile of channels at the end of a dynamic row, of which some may be wasted
_MOST_WIDE = 4  # tiles at once within such a row; with more, short rows would be all ends
_UNTILED_VECTORS = 4  # of channels at once, which hide the latency of the loops over the window


@dataclass(frozen=True)
class PoolAxes:
    """Loops go over the `planes`, then the `sweeps`. The `channels` lie inside every pooled axis."""

    planes: Order
    sweeps: Sequence[Sweep]
    channels: Order


@dataclass(frozen=True)
class PoolPlan:
    """`across` is the innermost pooled axis. With a `tiling`, it is unrolled, and is not among the sweeps.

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


@dataclass(frozen=True)
class PoolIndicesPlan:
    formula: Formula
    x: View
    op: ops.PoolIndices
    axes: PoolAxes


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
    if isinstance(plan, PoolPlan) and plan.tiling:
        tiles = plan.tiling.work(plan.across.axis, plan.across.outputs, is_shared=not sweeps)
        pooled.append(plan.across)
    elif isinstance(plan, PoolPlan):
        channel_tile *= _UNTILED_VECTORS
    work = [
        WorkAxis.over("planes", output, planes),
        WorkAxis.over("rows", output, (sweeps[0].axis,) if sweeps else ()),
        tiles,
        WorkAxis.over("channels", output, channels, channel_tile),
    ]
    source = Access(x, [*in_step((*planes, *channels)), *(sweep.reach for sweep in pooled)])
    planes_are_images = 0 in planes and x.extent(planes) == x.shape[0]
    has_bands = bool(sweeps and sweeps[0].fewest and channels and planes_are_images)
    return Stage(
        name,
        plan,
        output,
        work,
        [source, *plan.formula.accesses],
        cycles=(x.nbytes + output.nbytes) / processor.model.private_rate + output.usual_size * cells_each / lanes,
        flops=output.size * round(cells_each),
        row_axis=sweeps[0].axis if has_bands else None,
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
    plan = PoolPlan(formula, x, op, axes, across, tiling, along_lanes, is_raw)
    lanes = isa.lanes * 4 // x.dtype.itemsize if is_raw else isa.lanes
    return _stage(f"{op.kind} pool", plan, per_output, lanes, processor)


def pool_indices_stage(formula: Formula, x: View, op: ops.PoolIndices, processor: Processor) -> Stage:
    axes = _axes(formula, x, op.windows)
    # The first of equal cells wins, so they are met in the order of their indices.
    axes = replace(axes, sweeps=sorted(axes.sweeps, key=lambda sweep: sweep.axis))
    cells = 3 * math.prod(sweep.usual_cells for sweep in axes.sweeps)
    return _stage("pool indices", PoolIndicesPlan(formula, x, op, axes), cells, processor.isa.lanes, processor)
