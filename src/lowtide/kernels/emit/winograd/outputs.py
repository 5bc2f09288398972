"""The transform from products back to the output's tiles.

A tile that the guard distrusts is convolved directly instead. Each output is stored once, and its value does not depend
on how the work was cut, since tasks whose bands overlap write the same places.
"""

from __future__ import annotations

from lowtide.ir.dims import lower_bound, static
from lowtide.ir.types import FLOAT32
from lowtide.kernels.emit.formulas import store_result
from lowtide.kernels.emit.kernel import Kernel, VectorSite
from lowtide.kernels.emit.subroutine import Subroutine, call_apart
from lowtide.kernels.emit.winograd.arithmetic import transform_products
from lowtide.kernels.emit.winograd.guard import Guard
from lowtide.kernels.emit.winograd.mending import Block, mend
from lowtide.kernels.plan.packing import padded_vectors
from lowtide.kernels.plan.winograd.stages import OutputTransformPlan
from lowtide.kernels.ssa.values import Index, SsaValue


class _Emitter:
    def __init__(self, kernel: Kernel, plan: OutputTransformPlan) -> None:
        planes, tiling = plan.planes, plan.tiling
        self.plan, self.planes, self.products, self.kernel = plan, planes, plan.products, kernel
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
                    power = self._least_power(image, top, left)
                    for channel, count in kernel.tiles(self.channels, kernel.lanes, channels):
                        self._emit_block(Block(image, top, left, channel, count), start, power)

    def _least_power(self, *corner: Index) -> SsaValue:
        return call_apart(
            self.kernel, lambda inner: self.guard.within(inner).least_power(*map(inner.take_index, corner))
        )

    def _emit_block(self, block: Block, start: Index, power: SsaValue) -> None:
        kernel, stride, width = self.kernel, self.products.strides[3], self.across.size
        products, columns = [], []
        for column in range(width):
            places = [start + block.channel + (row * width + column) * stride for row in range(self.down.size)]
            products.append([kernel.read_vector(self.products, place) for place in places])
            columns.append(transform_products(self.down, products[-1]))
        grid = [transform_products(self.across, line) for line in zip(*columns, strict=True)]
        size = self.guard.size_of(products, grid)
        is_doubtful = self.guard.distrusts(size, power, block.channel, block.used)
        values = [value for line in grid for value in line]
        with kernel.when(is_doubtful, values, rarely=True):
            values[:] = self._mended(block, values, size, power)
        self._store_all(block, values)

    def _store(self, block: Block, row: Index, column: Index, unbiased: SsaValue) -> None:
        site = VectorSite({(0,): block.image, (2,): row, (3,): column, (1,): block.channel}, 1, block.used)
        store_result(
            self.kernel, self.planes.formula, site, unbiased + self.kernel.read_vector(self.bias, block.channel)
        )

    def _store_all(self, block: Block, values: list[SsaValue]) -> None:
        last_row = lower_bound((self.height - 1) % self.down.outputs)
        last_column = lower_bound((self.width - 1) % self.across.outputs)
        for row in range(self.down.outputs):
            with self.kernel.when_below(block.top + row, self.height, certain=row <= last_row):
                for column in range(self.across.outputs):
                    with self.kernel.when_below(block.left + column, self.width, certain=column <= last_column):
                        value = values[row * self.across.outputs + column]
                        self._store(block, block.top + row, block.left + column, value)

    def _mended(self, block: Block, values: list[SsaValue], size: SsaValue, power: SsaValue) -> list[SsaValue]:
        kernel, vector_bytes = self.kernel, FLOAT32.itemsize * self.kernel.lanes
        spill = kernel.stack(vector_bytes * len(values))
        places = [kernel.address(spill, index, vector_bytes) for index in range(len(values))]
        for place, value in zip(places, values, strict=True):
            kernel.store(place, value)

        def emit(inner: Subroutine) -> None:
            image, top, left, channel = map(inner.take_index, block[:-1])
            taken = Block(image, top, left, channel, block.used)
            mend(inner, self.plan, self.guard.within(inner), taken, *map(inner.take, (spill, size, power)))

        call_apart(kernel, emit)
        return [kernel.load(place, "float", kernel.lanes) for place in places]


def emit_output_transform(kernel: Kernel, plan: OutputTransformPlan) -> None:
    _Emitter(kernel, plan).emit()
