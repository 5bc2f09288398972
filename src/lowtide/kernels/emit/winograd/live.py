"""Winograd's products for a handful of tiles, where fetching transformed filters would take longer than using them.

The filters stay in their small form, and are transformed in registers each time that they are read.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from lowtide.ir.dims import static
from lowtide.ir.memory import ceil_div
from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.emit.winograd.arithmetic import transform_filter
from lowtide.kernels.machine.model import CACHE_LINE
from lowtide.kernels.place.views import lookup_table
from lowtide.kernels.plan.sweeps import even_tile
from lowtide.kernels.plan.winograd.stages import LivePlan
from lowtide.kernels.ssa.values import Index

_BLOCKS_AHEAD = 2  # of filters, that are prefetched


def emit_live(kernel: Kernel, plan: LivePlan) -> None:
    output, inputs, filters, (down, across, _) = plan.output, plan.inputs, plan.filters, plan.tiling
    total_tiles, tiles, channels = output.extent(range(3)), plan.group, static(inputs.shape[4])
    # Each row of positions has its point and its scale. The last row, at infinity, takes the filter's last row.
    rows = lookup_table(np.array([[*down.points, 0], down.scales()], np.float32).T)
    filter_bytes = 4 * static(filters.strides[1])
    lines = ceil_div(filter_bytes, CACHE_LINE * down.size)
    # Every row of positions reads the same filters, so a block of channels stays in the nearest cache for them all.
    block = even_tile(channels, max(kernel.processor.model.nearest_cache // 2 // filter_bytes, 1))

    def emit_row(column: Index, group: Sequence[Index], start: Index, row: Index, filter_rows: Sequence[int]) -> None:
        """One row of positions, for the block of channels from `start`."""
        point, scale = (kernel.read(kernel.pointer(rows, row * 2 + at), "float").splat(kernel.lanes) for at in (0, 1))
        panel = column * (filters.strides[0] // kernel.lanes)
        later_block = kernel.pointer(filters, panel + (start + _BLOCKS_AHEAD * block) * filters.strides[1])
        ahead = kernel.address(
            later_block, row * (block * filter_bytes // down.size) - start * (filter_bytes // down.size)
        )
        totals = [kernel.floats(0)] * (tiles * across.size)
        for channel in kernel.loop(start, kernel.smaller(start + block, channels), 1, totals, entered=True):
            taps = []
            for tap in range(across.taps):
                place = panel + channel * filters.strides[1] + tap * kernel.lanes
                values = [
                    kernel.read(kernel.pointer(filters, place + at * filters.strides[2]), "float", kernel.lanes)
                    for at in filter_rows
                ]
                taps.append(reduce(lambda total, value: total.fma(point, value), reversed(values)))
            for line in range(lines):
                kernel.prefetch(kernel.address(ahead, channel * (filter_bytes // down.size) + line * CACHE_LINE))
            for position, factor in enumerate(transform_filter(across, taps)):
                for tile in range(tiles):
                    offset = (
                        (row * across.size + position) * inputs.strides[3] + channel + group[tile] * inputs.strides[2]
                    )
                    value = kernel.read(kernel.pointer(inputs, offset), "float").splat(kernel.lanes)
                    totals[position * tiles + tile] = value.fma(factor, totals[position * tiles + tile])
        is_first = kernel.integer(start).equals(0).splat(kernel.lanes)
        for position in range(across.size):
            offset = (row * across.size + position) * output.strides[3] + column
            places = [kernel.pointer(output, offset + tile * output.strides[2]) for tile in group]
            earlier = [is_first.select(0, kernel.load(it, "float", kernel.lanes)) for it in places]
            for target, total, before in zip(places, totals[position * tiles :], earlier, strict=False):
                kernel.store(target, total.fma(scale * across.scales()[position], before))

    for column in kernel.over(kernel.span("columns"), kernel.lanes):
        for first in kernel.loop(0, total_tiles, tiles):
            # The last group repeats its last tile.
            group = [kernel.smaller(first + tile, total_tiles - 1) for tile in range(tiles)]
            for start in kernel.loop(0, channels, block):
                emit_row(column, group, start, 0, [0])
                for row in kernel.loop(1, down.size - 1):
                    emit_row(column, group, start, row, range(down.taps))
                emit_row(column, group, start, down.size - 1, [down.taps - 1])
