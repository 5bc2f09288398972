"""The transform from products back to the output's tiles.

A tile that the guard distrusts is convolved directly instead. Each output is stored once, and its value does not depend
on how the work was cut, since tasks whose bands overlap write the same places.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from lowtide.ir.dims import lower_bound, static
from lowtide.kernels.emit.formulas import store_result
from lowtide.kernels.emit.kernel import PARTIAL_SUMS, Kernel, Position, VectorSite
from lowtide.kernels.emit.winograd.arithmetic import transform_products
from lowtide.kernels.emit.winograd.guard import Guard
from lowtide.kernels.plan.packing import padded_vectors
from lowtide.kernels.plan.winograd.stages import OutputTransformPlan
from lowtide.kernels.ssa import lanes
from lowtide.kernels.ssa.values import Index, SsaValue


class _Block(NamedTuple):
    """One tile of outputs, in one vector of channels, which fill its first `used` lanes."""

    image: Index
    top: Index
    left: Index
    channel: Index
    used: int


class _Emitter:
    def __init__(self, kernel: Kernel, plan: OutputTransformPlan) -> None:
        planes, tiling = plan.planes, plan.tiling
        self.planes, self.products, self.filters, self.kernel = planes, plan.products, plan.filters, kernel
        self.down, self.across, _ = tiling
        _, self.channels, self.height, self.width = planes.formula.output.shape
        self.bias = padded_vectors((static(self.channels),), lambda: planes.bias, kernel.lanes)
        self.guard = Guard(planes, tiling, kernel)

    def emit(self) -> None:
        kernel, (_, tile_rows, tile_columns, *_) = self.kernel, self.products.shape
        image_span, row_span, channels = map(kernel.span, ("images", "rows", "channels"))
        for image in kernel.over(image_span):
            for tile_row in kernel.over(row_span):
                for tile_column in kernel.loop(0, tile_columns):
                    start = ((image * tile_rows + tile_row) * tile_columns + tile_column) * self.products.strides[2]
                    top, left = tile_row * self.down.outputs, tile_column * self.across.outputs
                    power = self.guard.least_power(image, top, left)
                    for channel, count in kernel.tiles(self.channels, kernel.lanes, channels):
                        self._emit_block(_Block(image, top, left, channel, count), start, power)

    def _emit_block(self, block: _Block, start: Index, power: SsaValue) -> None:
        kernel, stride, width = self.kernel, self.products.strides[3], self.across.size
        products, columns = [], []
        for column in range(width):
            places = [start + block.channel + (row * width + column) * stride for row in range(self.down.size)]
            products.append([kernel.read_vector(self.products, place) for place in places])
            columns.append(transform_products(self.down, products[-1]))
        grid = [transform_products(self.across, line) for line in zip(*columns, strict=True)]
        size = self.guard.size_of(products, grid)
        is_doubtful = self.guard.distrusts(size, power, block.channel, block.used)
        with kernel.when(~is_doubtful):
            self._store_all(block, grid)
        with kernel.when(is_doubtful, rarely=True):
            self._store_doubtful(block, grid, size, power)

    def _store(self, block: _Block, row: Index, column: Index, unbiased: SsaValue) -> None:
        site = VectorSite({(0,): block.image, (2,): row, (3,): column, (1,): block.channel}, 1, block.used)
        store_result(
            self.kernel, self.planes.formula, site, unbiased + self.kernel.read_vector(self.bias, block.channel)
        )

    def _store_all(self, block: _Block, grid: list[list[SsaValue]]) -> None:
        last_row = lower_bound((self.height - 1) % self.down.outputs)
        last_column = lower_bound((self.width - 1) % self.across.outputs)
        for row, line in enumerate(grid):
            with self.kernel.when_below(block.top + row, self.height, certain=row <= last_row):
                for column, value in enumerate(line):
                    with self.kernel.when_below(block.left + column, self.width, certain=column <= last_column):
                        self._store(block, block.top + row, block.left + column, value)

    def _store_doubtful(self, block: _Block, grid: list[list[SsaValue]], size: SsaValue, power: SsaValue) -> None:
        """Judge again by the outputs themselves, which takes longer, and convolve directly if that fails too."""
        kernel, guard, (image, top, left, channel, count) = self.kernel, self.guard, block
        values, vector_bytes = [value for line in grid for value in line], 4 * kernel.lanes
        spill = kernel.stack(vector_bytes * len(values))
        for index, value in enumerate(values):
            kernel.store(kernel.address(spill, index, vector_bytes), value)

        def outputs(state: list[SsaValue]) -> Iterator[tuple[Index, Index, SsaValue]]:
            bottom = kernel.smaller(top + self.down.outputs, self.height)
            right = kernel.smaller(left + self.across.outputs, self.width)
            for row in kernel.loop(top, bottom, 1, state, entered=True):
                for column in kernel.loop(left, right, 1, state, entered=True):
                    place = kernel.address(spill, (row - top) * self.across.outputs + column - left, vector_bytes)
                    yield row, column, kernel.load(place, "float", kernel.lanes)

        least = [kernel.floats(math.inf)]
        for *_, value in outputs(least):
            least[0] = kernel.minimum(least[0], guard.power_of_output(value, channel, count))
        is_spoiled = guard.distrusts(size, kernel.maximum(power, least[0]), channel, count)
        for row, column, value in outputs([]):
            result = [value]
            with kernel.when(is_spoiled, result):
                result[0] = self._direct(image, row, column, channel)
            self._store(block, row, column, result[0])

    def _direct(self, image: Index, row: Index, column: Index, channel: Index) -> SsaValue:
        kernel, x, filters, (down, across) = self.kernel, self.planes.x, self.filters, self.planes.windows
        totals, panel = [kernel.floats(0)] * PARTIAL_SUMS, channel * (filters.strides[0] // kernel.lanes)
        for tap in kernel.loop(0, down.size * across.size, 1, totals):
            cell = row + tap // across.size - down.pad[0], column + tap % across.size - across.pad[0]
            inside = [
                kernel.integer(at).below_unsigned(kernel.integer(length))
                for at, length in zip(cell, x.shape[2:], strict=True)
            ]
            pixel: Position = {(0,): image, (2,): cell[0], (3,): cell[1]}
            with kernel.when(inside[0] & inside[1], totals):
                for frame in kernel.loop(0, self.planes.frames, 1, totals):
                    start = panel + frame * x.shape[1] * filters.strides[1] + tap * kernel.lanes
                    for first, count in kernel.tiles(x.shape[1], PARTIAL_SUMS, state=totals):
                        for at in range(count):
                            site = VectorSite({**pixel, (1,): first + at}, None, kernel.lanes)
                            value = kernel.get(x, site, frame * self.planes.frame_stride)
                            factor = kernel.read_vector(filters, start + (first + at) * filters.strides[1])
                            totals[at] = value.fma(factor, totals[at])
        return lanes.fold_tree(totals, SsaValue.__add__)


def emit_output_transform(kernel: Kernel, plan: OutputTransformPlan) -> None:
    _Emitter(kernel, plan).emit()
