"""The transform from products back to the output's tiles.

A NaN or an infinity would spread over its whole tile, so a tile that is not finite is computed again directly.
"""

from __future__ import annotations

import numpy as np

from lowtide.ir.memory import align
from lowtide.ir.types import FLOAT32
from lowtide.kernels.emit import lanes
from lowtide.kernels.emit.kernel import Kernel, Site, coordinates
from lowtide.kernels.emit.values import Index, Value
from lowtide.kernels.processor import Processor
from lowtide.kernels.stage import Banding, Rows, Span, Stage
from lowtide.kernels.stages.maps import rows_read
from lowtide.kernels.stages.winograd.planes import Planes
from lowtide.kernels.stages.winograd.transform import Tiling, transform_cycles
from lowtide.kernels.views import View, weights


class _Emitter:
    def __init__(self, planes: Planes, products: View, filters: View, tiling: Tiling, kernel: Kernel) -> None:
        self.planes, self.products, self.filters, self.kernel = planes, products, filters, kernel
        self.down, self.across, _ = tiling
        _, self.channels, self.height, self.width = planes.formula.output.shape
        padded = align(self.channels, kernel.lanes)
        self.bias = weights((padded,), FLOAT32, lambda: np.pad(planes.bias, (0, padded - len(planes.bias))))

    def emit(self) -> None:
        kernel, (images, tile_rows, tile_columns, *_) = self.kernel, self.products.shape
        image_span, row_span = kernel.span(images), kernel.span(tile_rows)
        channels = kernel.span(self.channels, kernel.lanes)
        for image in kernel.over(image_span):
            for tile_row in kernel.over(row_span):
                for tile_column in kernel.loop(0, tile_columns):
                    start = ((image * tile_rows + tile_row) * tile_columns + tile_column) * self.products.strides[2]
                    top, left = tile_row * self.down.outputs, tile_column * self.across.outputs
                    poison = [kernel.floats(0)]
                    for channel, count in kernel.tiles(self.channels, kernel.lanes, channels, poison):
                        grid = self._untransform(start, channel)
                        # Between them, the corners depend on every product.
                        corners = list(dict.fromkeys([grid[0][0], grid[0][-1], grid[-1][0], grid[-1][-1]]))
                        poison[0] = lanes.keep_first(lanes.fold(corners, Value.__add__), count, 0).fma(0, poison[0])
                        self._store_tile(image, top, left, channel, count, grid)
                    with kernel.when(poison[0].is_nan().any()):
                        self._repair(image, top, left, channels)

    def _vector(self, view: View, offset: Index) -> Value:
        return self.kernel.read(self.kernel.pointer(view, offset), "float", self.kernel.lanes)

    def _untransform(self, start: Index, channel: Index) -> list[list[Value]]:
        bias, stride, columns = self._vector(self.bias, channel), self.products.strides[3], []
        for column in range(self.across.size):
            positions = range(column, self.products.shape[3], self.across.size)
            columns.append(
                self.down.backward([self._vector(self.products, start + channel + at * stride) for at in positions])
            )
        return [[value + bias for value in self.across.backward(line)] for line in zip(*columns, strict=True)]

    def _store(self, image: Index, row: Index, column: Index, channel: Index, count: int, value: Value) -> None:
        site = Site({(0,): image, (2,): row, (3,): column, (1,): channel}, 1, count)
        self.planes.formula.store(self.kernel, site, value)

    def _store_tile(
        self, image: Index, top: Index, left: Index, channel: Index, count: int, grid: list[list[Value]]
    ) -> None:
        last_row, last_column = (self.height - 1) % self.down.outputs, (self.width - 1) % self.across.outputs
        for row, line in enumerate(grid):
            with self.kernel.when_below(top + row, self.height, certain=row <= last_row):
                for column, value in enumerate(line):
                    with self.kernel.when_below(left + column, self.width, certain=column <= last_column):
                        self._store(image, top + row, left + column, channel, count, value)

    def _repair(self, image: Index, top: Index, left: Index, channels: tuple[Index, Index]) -> None:
        kernel = self.kernel
        for row in kernel.over((top, kernel.smaller(top + self.down.outputs, self.height))):
            for column in kernel.over((left, kernel.smaller(left + self.across.outputs, self.width))):
                for channel, count in kernel.tiles(self.channels, kernel.lanes, channels):
                    self._store(image, row, column, channel, count, self._direct(image, row, column, channel))

    def _direct(self, image: Index, row: Index, column: Index, channel: Index) -> Value:
        kernel, x, (down, across) = self.kernel, self.planes.x, self.planes.windows
        total, panel = [self._vector(self.bias, channel)], channel * (self.filters.strides[0] // kernel.lanes)
        for tap in kernel.loop(0, down.size * across.size, 1, total):
            cell = row + tap // across.size - down.pad[0], column + tap % across.size - across.pad[0]
            inside = [kernel.integer(at).below_unsigned(length) for at, length in zip(cell, x.shape[2:], strict=True)]
            with kernel.when(inside[0] & inside[1], total):
                for source in kernel.loop(0, self.filters.shape[1], 1, total):
                    frame, own = coordinates(source, [self.planes.frames, x.shape[1]])
                    site = Site({(0,): image, (1,): own, (2,): cell[0], (3,): cell[1]}, None, kernel.lanes)
                    factor = self._vector(self.filters, panel + source * self.filters.strides[1] + tap * kernel.lanes)
                    total[0] = kernel.get(x, site, frame * self.planes.frame_stride).fma(factor, total[0])
        return total[0]


def output_stage(planes: Planes, products: View, filters: View, tiling: Tiling, processor: Processor) -> Stage:
    """`filters` serves to compute a tile again."""
    kernel, formula, x, down = Kernel(processor), planes.formula, planes.x, tiling.down
    output, columns = formula.output, products.shape[4]
    _Emitter(planes, products, filters, tiling, kernel).emit()

    def tile_rows(band: Span) -> Span:
        return band[0] // down.outputs, -(-band[1] // down.outputs)

    def spans(image: int, band: Span) -> list[Span]:
        return [(image, image + 1), tile_rows(band), (0, columns)]

    reads = {Rows(products, 1): tile_rows, Rows(x, 2): rows_read(x.shape[2], down.taps, 1, planes.windows[0].pad[0])}
    banding = Banding(Rows(output, 2), spans, formula.row_reads(2) | reads, channels=2, mixed=x, granule=down.outputs)
    cycles = (
        transform_cycles(products.extent(range(4)), columns, processor) + output.size / kernel.lanes * formula.cost / 2
    )
    cuts = [0, 1, 2] if products.shape[1] >= 8 else [0, 2, 1]
    stage = kernel.finish("winograd output", output, cycles, cuts=cuts, banding=banding)
    stage.weight_bytes = 0  # finite tiles never read the filters
    return stage
