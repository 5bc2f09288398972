"""The transforms of the input and of the output.

A NaN or an infinity would spread over its whole tile, so a tile that is not finite is computed again directly.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowtide.ir import Sliding
from lowtide.ir.memory import align
from lowtide.ir.ops import Order
from lowtide.ir.types import FLOAT32
from lowtide.kernels.emit import lanes
from lowtide.kernels.emit.kernel import Kernel, Site
from lowtide.kernels.emit.values import Index, Value
from lowtide.kernels.formula import Formula
from lowtide.kernels.processor import Processor
from lowtide.kernels.stage import Banding, Rows, Span, Stage
from lowtide.kernels.stages.maps import rows_read
from lowtide.kernels.stages.winograd.transform import CYCLES_PER_VECTOR, Tiling
from lowtide.kernels.views import View, weights


def _tile_cycles(view: View, processor: Processor) -> float:
    return view.extent(range(4)) * -(-view.shape[4] // processor.lanes) * CYCLES_PER_VECTOR


def input_stage(x: View, output: View, tiling: Tiling, windows: Sequence[Sliding], processor: Processor) -> Stage:
    kernel = Kernel(processor)

    def cells(axis: int, tile: Index) -> list[tuple[Index, Value | None]]:
        """Each cell of a tile, clamped to the image, and for those that can be padding, whether it is data."""
        transform, pad, length = (tiling.down, tiling.across)[axis - 2], windows[axis - 2].pad[0], x.shape[axis]
        reach = (output.shape[axis - 1] - 1) * transform.outputs - pad
        result: list[tuple[Index, Value | None]] = []
        for step in range(transform.size):
            cell = tile * transform.outputs + (step - pad)
            if step >= pad and reach + step < length:
                result.append((cell, None))
            else:
                inside = kernel.integer(cell).below_unsigned(length).splat(kernel.lanes)
                result.append((kernel.larger(kernel.smaller(cell, length - 1), 0), inside))
        return result

    def masked(value: Value, inside: Value | None) -> Value:
        return inside.select(value, 0) if inside else value

    images, tile_rows, channels = (
        kernel.span(x.shape[0]),
        kernel.span(output.shape[1]),
        kernel.span(x.shape[1], kernel.lanes),
    )
    for image in kernel.over(images):
        for tile_row in kernel.over(tile_rows):
            rows = cells(2, tile_row)
            for tile_column in kernel.loop(0, output.shape[2]):
                columns = cells(3, tile_column)
                for channel, count in kernel.tiles(x.shape[1], kernel.lanes, channels):
                    lines = []
                    for row, row_inside in rows:
                        at: dict[Order, Index] = {(0,): image, (2,): row, (1,): channel}
                        line = [masked(kernel.get(x, Site(at | {(3,): it}, 1, count)), ok) for it, ok in columns]
                        lines.append([masked(value, row_inside) for value in tiling.across.forward(line)])
                    tile: dict[Order, Index] = {
                        (0, 1, 2): (image * output.shape[1] + tile_row) * output.shape[2] + tile_column
                    }
                    for across, column in enumerate(zip(*lines, strict=True)):
                        for down, value in enumerate(tiling.down.forward(column)):
                            place = tile | {(3,): down * tiling.across.size + across, (4,): channel}
                            kernel.put(output, Site(place, 4, kernel.lanes), value)

    reads = {Rows(x, 2): rows_read(x.shape[2], tiling.down.size, tiling.down.outputs, windows[0].pad[0])}
    banding = Banding(
        Rows(output, 1), lambda image, band: [(image, image + 1), band, (0, x.shape[1])], reads, channels=2
    )
    cuts = [0, 1, 2] if output.shape[1] >= 8 else [0, 2, 1]
    return kernel.finish("winograd input", output, _tile_cycles(output, processor), cuts=cuts, banding=banding)


class _OutputEmitter:
    def __init__(
        self,
        formula: Formula,
        x: View,
        filters: View,
        bias: np.ndarray,
        windows: Sequence[Sliding],
        kernel: Kernel,
    ) -> None:
        self.formula, self.x, self.windows, self.kernel = formula, x, windows, kernel
        self.filters = filters
        self.bias = weights(
            (align(len(bias), kernel.lanes),), FLOAT32, lambda: np.pad(bias, (0, -len(bias) % kernel.lanes))
        )

    def _vector(self, view: View, offset: Index) -> Value:
        return self.kernel.read(self.kernel.pointer(view, offset), "float", self.kernel.lanes)

    def _store(self, image: Index, row: Index, column: Index, channel: Index, count: int, value: Value) -> None:
        site = Site({(0,): image, (2,): row, (3,): column, (1,): channel}, 1, count)
        self.formula.store(self.kernel, site, value)

    def emit(self, products: View, tiling: Tiling) -> None:
        kernel, (_, all_channels, height, width) = self.kernel, self.formula.output.shape
        down, across, _ = tiling
        images, tile_rows = kernel.span(products.shape[0]), kernel.span(products.shape[1])
        channels = kernel.span(all_channels, kernel.lanes)
        for image in kernel.over(images):
            for tile_row in kernel.over(tile_rows):
                for tile_column in kernel.loop(0, products.shape[2]):
                    tile = (
                        (image * products.shape[1] + tile_row) * products.shape[2] + tile_column
                    ) * products.strides[2]
                    top, left = tile_row * down.outputs, tile_column * across.outputs
                    poison = [kernel.floats(0)]
                    for channel, count in kernel.tiles(all_channels, kernel.lanes, channels, poison):
                        grid = self._untransform(products, tile + channel, channel, tiling)
                        # Between them, the corners depend on every product.
                        corners = dict.fromkeys([grid[0][0], grid[0][-1], grid[-1][0], grid[-1][-1]])
                        corner_sum = lanes.keep_first(lanes.fold(list(corners), Value.__add__), count, 0)
                        poison[0] = corner_sum.fma(0, poison[0])
                        for row, line in enumerate(grid):
                            with kernel.when_below(top + row, height, certain=row <= (height - 1) % down.outputs):
                                for column, value in enumerate(line):
                                    with kernel.when_below(
                                        left + column, width, certain=column <= (width - 1) % across.outputs
                                    ):
                                        self._store(image, top + row, left + column, channel, count, value)
                    with kernel.when(poison[0].is_nan().any()):
                        for at_row in kernel.over((top, kernel.smaller(top + down.outputs, height))):
                            for at_column in kernel.over((left, kernel.smaller(left + across.outputs, width))):
                                for channel, count in kernel.tiles(all_channels, kernel.lanes, channels):
                                    value = self._direct(image, at_row, at_column, channel)
                                    self._store(image, at_row, at_column, channel, count, value)

    def _untransform(self, products: View, start: Index, channel: Index, tiling: Tiling) -> list[list[Value]]:
        down, across, _ = tiling
        bias, columns = self._vector(self.bias, channel), []
        for column in range(across.size):
            positions = range(column, products.shape[3], across.size)
            columns.append(
                down.backward([self._vector(products, start + at * products.strides[3]) for at in positions])
            )
        return [[value + bias for value in across.backward(line)] for line in zip(*columns, strict=True)]

    def _direct(self, image: Index, row: Index, column: Index, channel: Index) -> Value:
        kernel, x, (down, across) = self.kernel, self.x, self.windows
        total, panel = [self._vector(self.bias, channel)], channel * (self.filters.strides[0] // kernel.lanes)
        for tap in kernel.loop(0, down.size * across.size, 1, total):
            at_row, at_column = row + tap // across.size - down.pad[0], column + tap % across.size - across.pad[0]
            inside = kernel.integer(at_row).below_unsigned(x.shape[2]) & kernel.integer(at_column).below_unsigned(
                x.shape[3]
            )
            with kernel.when(inside, total):
                for source in kernel.loop(0, x.shape[1], 1, total):
                    value = kernel.get(
                        x, Site({(0,): image, (1,): source, (2,): at_row, (3,): at_column}, None, kernel.lanes)
                    )
                    factor = self._vector(self.filters, panel + source * self.filters.strides[1] + tap * kernel.lanes)
                    total[0] = value.fma(factor, total[0])
        return total[0]


def output_stage(
    formula: Formula,
    products: View,
    x: View,
    filters: View,
    bias: np.ndarray,
    windows: Sequence[Sliding],
    tiling: Tiling,
    processor: Processor,
) -> Stage:
    """`x` and `filters` serve to compute a tile again."""
    output, down, columns = formula.output, tiling.down, len(bias)
    kernel = Kernel(processor)
    _OutputEmitter(formula, x, filters, bias, windows, kernel).emit(products, tiling)

    def tile_rows(band: Span) -> Span:
        return band[0] // down.outputs, -(-band[1] // down.outputs)

    reads = {Rows(products, 1): tile_rows, Rows(x, 2): rows_read(x.shape[2], down.taps, 1, windows[0].pad[0])}
    banding = Banding(
        Rows(output, 2),
        lambda image, band: [(image, image + 1), tile_rows(band), (0, columns)],
        formula.row_reads(2) | reads,
        channels=2,
        mixed=x,
        granule=down.outputs,
    )
    cycles = _tile_cycles(products, processor) + output.size / processor.lanes * formula.cost / 2
    return kernel.finish(
        "winograd output", output, cycles, cuts=[0, 1, 2] if products.shape[1] >= 8 else [0, 2, 1], banding=banding
    )
