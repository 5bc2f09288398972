"""Winograd's products for a handful of tiles, where fetching transformed filters would take longer than using them.

The filters stay in their small form, and are transformed in registers each time that they are read.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.emit.values import Index
from lowtide.kernels.processor import Processor
from lowtide.kernels.stage import CACHE_LINE, Banding, Rows, Stage, all_rows
from lowtide.kernels.stages.winograd.transform import Tiling
from lowtide.kernels.views import View, table


def _tiles_at_once(processor: Processor, tiling: Tiling) -> int:
    return (processor.registers - 8) // tiling.across.size


def live_cycles(processor: Processor, tiling: Tiling, tiles: int, channels: int, columns: int) -> float:
    down, across, _ = tiling
    if tiles > _tiles_at_once(processor, tiling) or down.size == 1:
        return math.inf
    loads, products = down.taps * across.taps + 2, tiles * across.size
    operations = (down.taps - 1) * across.taps + (across.taps - 1) * across.size // 2
    step = max(products + max(loads, operations), 8) / 2 + 2
    return down.size * step * channels * -(-columns // processor.lanes)


def live_stage(output: View, inputs: View, filters: View, tiling: Tiling, processor: Processor) -> Stage:
    """`filters` is vector of output channels, input channel, row, column, lane."""
    kernel, (down, across, _) = Kernel(processor), tiling
    tiles, channels, columns = output.extent(range(3)), inputs.shape[4], output.shape[4]
    # Each row of positions has its point and its scale. The last row, at infinity, takes the filter's last row.
    rows = table(np.array([[*down.points, 0], down.scales()], np.float32).T)
    filter_bytes = 4 * filters.strides[1]
    lines = -(-filter_bytes // (CACHE_LINE * down.size))

    def emit_row(column: Index, row: Index, filter_rows: Sequence[int]) -> None:
        point, scale = (kernel.read(kernel.pointer(rows, row * 2 + at), "float").splat(kernel.lanes) for at in (0, 1))
        panel = column * (filters.strides[0] // kernel.lanes)
        ahead = kernel.address(
            kernel.pointer(filters, panel + filters.strides[0]), row * (channels * filter_bytes // down.size)
        )
        totals = [kernel.floats(0)] * (tiles * across.size)
        for channel in kernel.loop(0, channels, 1, totals):
            taps = []
            for tap in range(across.taps):
                start = panel + channel * filters.strides[1] + tap * kernel.lanes
                values = [
                    kernel.read(kernel.pointer(filters, start + at * filters.strides[2]), "float", kernel.lanes)
                    for at in filter_rows
                ]
                taps.append(reduce(lambda total, value: total.fma(point, value), reversed(values)))
            for line in range(lines):
                kernel.prefetch(kernel.address(ahead, channel * (filter_bytes // down.size) + line * CACHE_LINE))
            for position, factor in enumerate(across.evaluate(taps)):
                for tile in range(tiles):
                    offset = (row * across.size + position) * inputs.strides[3] + channel + tile * inputs.strides[2]
                    value = kernel.read(kernel.pointer(inputs, offset), "float").splat(kernel.lanes)
                    totals[position * tiles + tile] = value.fma(factor, totals[position * tiles + tile])
        for index, total in enumerate(totals):
            position, tile = divmod(index, tiles)
            offset = (row * across.size + position) * output.strides[3] + column + tile * output.strides[2]
            kernel.store(kernel.pointer(output, offset), total * (scale * across.scales()[position]))

    for column in kernel.over(kernel.span(columns, kernel.lanes), kernel.lanes):
        emit_row(column, 0, [0])
        for row in kernel.loop(1, down.size - 1):
            emit_row(column, row, range(down.taps))
        emit_row(column, down.size - 1, [down.taps - 1])
    height, banding = output.shape[1], None
    if output.shape[0] == 1:
        reads = {Rows(inputs, 1): all_rows(height)}
        banding = Banding(Rows(output, 1), lambda *_: [(0, columns)], reads, 0, inputs, minimum=height)
    cycles = live_cycles(processor, tiling, tiles, channels, columns)
    name = f"winograd F({down.outputs}x{across.outputs}) live"
    return kernel.finish(name, output, cycles, 2 * output.size * channels, banding=banding)
