"""The transform from products back to the output's tiles.

A tile that the guard distrusts is convolved directly instead. Each output is stored once, and its value does not depend
on how the work was cut, since tasks whose bands overlap write the same places.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from lowtide.ir.dims import lower_bound, static
from lowtide.ir.types import FLOAT32
from lowtide.kernels.emit.formulas import store_results, store_sums
from lowtide.kernels.emit.kernel import Kernel, Position, VectorSite
from lowtide.kernels.emit.subroutine import Subroutine, call_apart
from lowtide.kernels.emit.winograd.arithmetic import transform_products
from lowtide.kernels.emit.winograd.guard import Guard
from lowtide.kernels.emit.winograd.mending import Block, mend
from lowtide.kernels.plan.packing import padded_vectors
from lowtide.kernels.plan.winograd.exact import SUM_BITS, denominator
from lowtide.kernels.plan.winograd.stages import OutputTransformPlan
from lowtide.kernels.ssa.values import Index, SsaValue

Grid = list[list[SsaValue]]
Store = Callable[[list[VectorSite], list[SsaValue]], None]


class _Tiles:
    """What floats and integers have in common."""

    def __init__(self, kernel: Kernel, plan: OutputTransformPlan) -> None:
        self.plan, self.planes, self.products, self.kernel = plan, plan.planes, plan.products, kernel
        self.down, self.across, _ = plan.tiling
        _, self.channels, self.height, self.width = plan.planes.formula.output.shape
        self.image_span, self.row_span, self.channel_span = map(kernel.span, ("images", "rows", "channels"))

    def tiles(self) -> Iterator[tuple[tuple[Index, Index, Index], Index]]:
        """Loops over them: the image, top and left of each, and where its products start."""
        kernel, (_, tile_rows, tile_columns, *_) = self.kernel, self.products.shape
        for image in kernel.over(self.image_span):
            for tile_row in kernel.over(self.row_span):
                for tile_column in kernel.loop(0, tile_columns):
                    start = ((image * tile_rows + tile_row) * tile_columns + tile_column) * self.products.strides[2]
                    yield (image, tile_row * self.down.outputs, tile_column * self.across.outputs), start

    def blocks(self, corner: tuple[Index, Index, Index]) -> Iterator[Block]:
        for channel, count in self.kernel.tiles(self.channels, self.kernel.lanes, self.channel_span):
            yield Block(*corner, channel, count)

    def transformed(self, block: Block, start: Index) -> tuple[Grid, Grid]:
        """The block's products by column, and its outputs by row."""
        kernel, stride, width = self.kernel, self.products.strides[3], self.across.size
        products, columns = [], []
        for column in range(width):
            places = [start + block.channel + (row * width + column) * stride for row in range(self.down.size)]
            products.append([kernel.read_vector(self.products, place) for place in places])
            columns.append(transform_products(self.down, products[-1]))
        return products, [transform_products(self.across, line) for line in zip(*columns, strict=True)]

    def store_all(self, block: Block, values: list[SsaValue], store: Store) -> None:
        """Those of the block's outputs that lie within the image."""
        kernel, (image, top, left, channel, used) = self.kernel, block
        last_row = lower_bound((self.height - 1) % self.down.outputs)
        width = self.across.outputs
        certain = lower_bound((self.width - 1) % width) + 1
        # Columns that are stored or left out together.
        edges = sorted({0, certain, width} if isinstance(self.width, int) else {0, *range(certain, width + 1)})
        for row in range(self.down.outputs):
            with kernel.when_below(top + row, self.height, certain=row <= last_row):
                position: Position = {(0,): image, (2,): top + row, (1,): channel}
                sites = [VectorSite({**position, (3,): left + column}, 1, used) for column in range(width)]
                line = values[row * width : (row + 1) * width]
                for first, end in itertools.pairwise(edges):
                    with kernel.when_below(left + first, self.width, certain=first == 0):
                        store(sites[first:end], line[first:end])


class _FloatTiles(_Tiles):
    def __init__(self, kernel: Kernel, plan: OutputTransformPlan) -> None:
        super().__init__(kernel, plan)
        self.bias = padded_vectors((static(self.channels),), lambda: plan.planes.bias, kernel.lanes)
        self.guard = Guard(plan.planes, plan.tiling, kernel)

    def emit(self) -> None:
        for corner, start in self.tiles():
            power = self._least_power(*corner)
            for block in self.blocks(corner):
                self._emit_block(block, start, power)

    def _least_power(self, *corner: Index) -> SsaValue:
        return call_apart(
            self.kernel, lambda inner: self.guard.within(inner).least_power(*map(inner.take_index, corner))
        )

    def _emit_block(self, block: Block, start: Index, power: SsaValue) -> None:
        kernel, (products, grid) = self.kernel, self.transformed(block, start)
        size = self.guard.size_of(products, grid)
        is_doubtful = self.guard.distrusts(size, power, block.channel, block.used)
        values = [value for line in grid for value in line]
        with kernel.when(is_doubtful, values, rarely=True):
            values[:] = self._mended(block, values, size, power)

        def store(sites: list[VectorSite], unbiased: list[SsaValue]) -> None:
            bias = kernel.read_vector(self.bias, block.channel)
            store_results(kernel, self.planes.formula, sites, [it + bias for it in unbiased], run=1)

        self.store_all(block, values, store)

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


class _IntegerTiles(_Tiles):
    def __init__(self, kernel: Kernel, plan: OutputTransformPlan) -> None:
        super().__init__(kernel, plan)
        whole, source, scales = denominator(plan.tiling), self.planes.x.quant, self.planes.scales
        assert source and scales is not None
        twos, (gain, shift), shape = whole & -whole, self.planes.formula.folding, (static(self.channels),)
        self.inverse = pow(whole // twos, -1, 1 << SUM_BITS)
        self.scales = padded_vectors(shape, lambda: scales * (source.scale * gain) / twos, kernel.lanes)
        self.offsets = padded_vectors(shape, lambda: plan.planes.bias * gain + shift, kernel.lanes)

    def emit(self) -> None:
        for corner, start in self.tiles():
            for block in self.blocks(corner):
                self._emit_block(block, start)

    def _emit_block(self, block: Block, start: Index) -> None:
        kernel, (_, grid) = self.kernel, self.transformed(block, start)

        def store(sites: list[VectorSite], multiples: list[SsaValue]) -> None:
            scale, offset = (kernel.read_vector(view, block.channel) for view in (self.scales, self.offsets))
            totals = (it * self.inverse if self.inverse > 1 else it for it in multiples)
            sums = [total.convert("sitofp", "float").fma(scale, offset) for total in totals]
            store_sums(kernel, self.planes.formula, sites, sums, run=1)

        self.store_all(block, [value for line in grid for value in line], store)


def emit_output_transform(kernel: Kernel, plan: OutputTransformPlan) -> None:
    (_FloatTiles if plan.filters else _IntegerTiles)(kernel, plan).emit()
