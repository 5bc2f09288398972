"""The driver of every matrix product: it loops over tiles, has the microkernel sum each, and applies the formula."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from lowtide.ir.dims import Dim, static, upper_bound, usual
from lowtide.ir.memory import align, ceil_div
from lowtide.ir.ops import Order
from lowtide.kernels.emit.balancing import Balancer
from lowtide.kernels.emit.formulas import rows_together, store_results, store_sums
from lowtide.kernels.emit.kernel import Kernel, VectorSite, offset_of
from lowtide.kernels.emit.skipping import SkippingSums
from lowtide.kernels.machine.microkernel import Microkernel, Sums
from lowtide.kernels.machine.model import CACHE_LINE
from lowtide.kernels.machine.pairs import PairedMicrokernel
from lowtide.kernels.place.views import merge_axes
from lowtide.kernels.plan.packing import Matrices
from lowtide.kernels.plan.products import ProductPlan, is_resident
from lowtide.kernels.plan.skipping import Skipping
from lowtide.kernels.ssa.lanes import fold_tree
from lowtide.kernels.ssa.values import Index, Offset, SsaValue

_FETCHING_TILES = 4  # the most that share fetching a panel, since a band of rows may have no more
_MANY_BLOCKS = 32  # of columns. Only the first waits for the rows, and all would pay for prefetching them
_PACE_BYTES = 8  # prefetching advances by multiples of this
_INLINE_EPILOGUE = 16  # instructions per vector beyond which the epilogue becomes a loop


def row_chunks(kernel: Kernel, chunk: int) -> Iterator[tuple[Index, Index]]:
    first, end = kernel.span("rows")
    if chunk >= upper_bound(kernel.stage.axes["rows"].size):
        yield first, end
        return
    for start in kernel.over((first, end), chunk):
        yield start, kernel.smaller(start + chunk, end)


class _Driver:
    def __init__(self, kernel: Kernel, plan: ProductPlan) -> None:
        self.kernel, self.product, self.microkernel = kernel, plan.product, plan.microkernel
        self.output, self.left, self.right = plan.product.formula.output, plan.product.left, plan.right
        self.rows, self.columns, self.steps, self.width, self.row_bytes, _ = plan.shape
        self.loops, self.packed = plan.loops, plan.packed
        self.tile, self.block, self.chunk = plan.tile, plan.block, plan.chunk
        self.is_ragged, self.heights, self.skipping = plan.is_ragged, plan.heights, plan.skipping
        # The innermost loop prefetches the next tile's rows, if a line a step is enough for that.
        pace = ceil_div(usual(self.row_bytes) * self.tile.rows, usual(self.loops[-1].length))
        prefetches = self.microkernel.prefetches_rows and pace <= CACHE_LINE and upper_bound(self.rows) > self.tile.rows
        self.left_pace = pace if prefetches and usual(self.columns) < _MANY_BLOCKS * self.block else 0
        self.balancer = None
        if plan.balancing:
            assert isinstance(plan.microkernel, PairedMicrokernel)
            self.balancer = Balancer(kernel, plan.balancing, plan.microkernel, plan.product.depth)

    def _row_position(self, first: Index, row: Index) -> dict[Order, Index]:
        axes = self.product.row_axes
        views = [self.left, *self.product.formula.views]
        if not self.is_ragged and any(len(merge_axes(axes, [view])) > 1 for view in views):
            # A tile stays within one line of the image, so its rows are a constant distance apart.
            return {axes[:-1]: first // self.width, axes[-1:]: first % self.width + row}
        return {axes: first + row}

    def _row_tiles(self, chunk: Index, end: Index, span: tuple[Index, Index]) -> Iterator[tuple[Index, int]]:
        """Where each tile of a chunk would start if none stepped back, and its height."""
        kernel, rows = self.kernel, self.tile.rows
        if len(self.heights) == 1:
            yield from ((row, rows) for row in ([chunk] if self.chunk == rows else kernel.over((chunk, end), rows)))
            return
        done, room = [kernel.integer(chunk)], kernel.integer(span[1] - span[0])
        for height, lower in itertools.pairwise([*self.heights, 0]):
            stop = (room >= height).select(kernel.integer(end - lower), 0)
            for row in kernel.loop(Offset(done[0]), Offset(stop), height, done):
                yield row, height
                done[0] = kernel.integer(row + height)

    def emit(self) -> None:
        kernel = self.kernel
        batches, rows, columns = map(kernel.span, ("batches", "rows", "columns"))
        for batch in kernel.over(batches):
            for chunk, end in row_chunks(kernel, self.chunk):
                base = self._balance(self.balancer, batch, chunk, end, rows) if self.balancer else 0
                for column, count in kernel.vector_tiles(self.columns, self.block, columns):
                    if self.skipping:
                        self._emit_skipping(self.skipping, batch, (chunk, end), column, count)
                        continue
                    for row, height in self._row_tiles(chunk, end, rows):
                        # The last tile steps back over finished rows rather than have code of its own.
                        first = kernel.smaller(row, rows[1] - height) if self.is_ragged else row
                        self._emit_tile(batch, first, height, (row - chunk) // self.tile.rows, column, count, base)

    def _batch_position(self, batch: Index) -> dict[Order, Index]:
        return {self.product.batch_axes: batch} if self.product.batch_axes else {}

    def _source(self, batch: Index, first: Index, row: Index) -> SsaValue:
        """Where a row's terms start in the left operand."""
        start = offset_of(self.left, self._batch_position(batch) | self._row_position(first, row))
        return self.kernel.pointer(self.left, start + batch * self.product.group_stride)

    def _balance(self, balancer: Balancer, batch: Index, chunk: Index, end: Index, span: tuple[Index, Index]) -> Index:
        """Balance the rows that a chunk's tiles read, and give the first of them."""
        kernel, height, is_exact = self.kernel, self.tile.rows, len(self.heights) > 1
        base = kernel.smaller(chunk, end - height) if self.is_ragged else chunk
        base = kernel.larger(base, span[0]) if is_exact else base
        for row in [base] if self.chunk == height else kernel.over((base, end), height):
            if is_exact:
                first, sources = (
                    row,
                    [self._source(batch, kernel.smaller(row + at, end - 1), 0) for at in range(height)],
                )
            else:
                first = kernel.smaller(row, end - height) if self.is_ragged else row
                sources = [self._source(batch, first, at) for at in range(height)]
            balancer.balance(batch, sources, first - base)
        return base

    def _live_taps(self, depth: int, first: Index, height: int) -> tuple[Index, Index]:
        """The part of an outer loop in which some row of the tile meets data."""
        if depth not in self.product.taps:
            return 0, self.loops[depth].length
        kernel, (axis, window, length) = self.kernel, self.product.taps[depth]
        size, within = self.output.shape[axis], self.output.extent(it for it in self.product.row_axes if it > axis)
        start, end = first // within, (first + (height - 1)) // within
        low, high = start % size, start % size + (end - start)
        wraps = kernel.integer(high) >= kernel.integer(size)
        low = Offset(wraps.select(0, kernel.integer(low)))

        def taps_before(cell: Dim, output: Index) -> Index:
            return kernel.larger(cell + window.dilation - 1 - output * window.stride, 0) // window.dilation

        return taps_before(window.pad[0], high), kernel.smaller(taps_before(window.pad[0] + length, low), window.size)

    def _slot(self, batch: Index, column: Index) -> Index:
        """A column's place among the packed ones."""
        return batch * self.packed.padded_columns + column if self.packed else 0

    def _site(
        self, batch: Index, first: Index, column: Index, counts: list[Index], row: Index, vector: int
    ) -> VectorSite:
        axis, group = self.product.column_axis, 0 if self.product.batch_axes else batch
        at = {(axis,): group * self.columns + column + vector * self.kernel.lanes}
        return VectorSite(self._batch_position(batch) | self._row_position(first, row) | at, axis, counts[vector])

    def _initial(self, slot: Index, vectors: int) -> list[SsaValue]:
        kernel = self.kernel
        if start := self.packed and self.packed.initial:
            return [kernel.read_vector(start, slot + at * kernel.lanes) for at in range(vectors)]
        return [kernel.constant(0, self.microkernel.sum_element, kernel.lanes)] * vectors

    def _emit_skipping(
        self, plan: Skipping, batch: Index, rows: tuple[Index, Index], column: Index, count: Index
    ) -> None:
        kernel, slot, counts = self.kernel, self._slot(batch, column), self.kernel.vector_lengths(count)
        summing = SkippingSums(kernel, plan, rows, len(counts), partial(self._source, batch, row=0))
        for row, sums in summing.finished(self.loops, self._panel(slot), self._initial(slot, len(counts))):
            sites = [self._site(batch, row, column, counts, 0, vector) for vector in range(len(counts))]
            store_sums(kernel, self.product.formula, sites, sums, run=len(counts))

    def _emit_tile(
        self, batch: Index, first: Index, height: int, turn: Index, column: Index, count: Index, base: Index
    ) -> None:
        """`height` rows from `first`, in `count` columns from `column`. It is tile number `turn` of its chunk."""
        kernel, product = self.kernel, self.product
        counts = kernel.vector_lengths(count)
        slot, balancer = self._slot(batch, column), self.balancer
        site = partial(self._site, batch, first, column, counts)
        bounds = [self._live_taps(depth, first, height) for depth in range(len(self.loops) - 1)]
        rows = [balancer.row(first - base + at) if balancer else self._source(batch, first, at) for at in range(height)]
        last = self._source(batch, first, height - 1 + (self.chunk - height if balancer else 0))
        initial = self._initial(slot, len(counts))
        sums = partial(self._sum, rows, last, bounds, batch, column, slot, turn, counts, initial)
        totals = sums(self.microkernel)
        if isinstance(product.right, Matrices) and product.right.has_gaps:
            assert isinstance(totals, list)
            # A gap times a NaN or an infinity is NaN, in a group that the value does not belong to.
            with kernel.when(fold_tree(totals, SsaValue.__add__).is_nan().any(), totals, rarely=True):
                guarded = sums(replace(self.microkernel, skips_gaps=True))
                assert isinstance(guarded, list)
                totals[:] = guarded

        def finish(row: Index, vectors: Sequence[SsaValue]) -> None:
            """The sums of some rows, from `row` on."""
            if balancer:
                vectors = balancer.restored(first - base + row, vectors, self._panel(slot))
            cells = [divmod(at, width) for at in range(len(vectors))]
            sums = [
                self._scaled(it, slot + vector * kernel.lanes) for it, (_, vector) in zip(vectors, cells, strict=True)
            ]
            store = store_sums if self.packed else store_results
            store(kernel, product.formula, [site(row + down, vector) for down, vector in cells], sums, run=width)

        width = len(counts)
        together = 1 if balancer else rows_together(width)
        if isinstance(totals, list) and product.formula.cost <= _INLINE_EPILOGUE and not balancer:
            for row in range(0, height, together):
                finish(row, totals[row * width : (row + together) * width])
            return
        size = 4 * kernel.lanes
        if isinstance(totals, list):
            spill, element, lacks_initial = kernel.stack(size * len(totals)), totals[0].element, False
            for index, total in enumerate(totals):
                kernel.store(kernel.address(spill, index, size), total)
        else:
            spill, element = totals, self.microkernel.sum_element
            lacks_initial = bool(self.packed and self.packed.initial)
        for line, lines in kernel.tiles(height, together):
            places = [kernel.address(spill, line * width + at, size) for at in range(lines * width)]
            vectors = [kernel.load(place, element, kernel.lanes) for place in places]
            finish(line, list(map(SsaValue.__add__, vectors, initial * lines)) if lacks_initial else vectors)

    def _panel(self, slot: Index) -> SsaValue:
        return self.kernel.pointer(self.right, slot * (self.steps * self.microkernel.depth))

    def _scaled(self, total: SsaValue, slot: Index) -> SsaValue:
        if self.packed and self.packed.affine:
            scale, offset = (self.kernel.read_vector(view, slot) for view in self.packed.affine)
            total = total.convert("sitofp", "float").fma(scale, offset)
        return total

    def _sum(
        self,
        rows: list[SsaValue],
        last: SsaValue,
        bounds: list[tuple[Index, Index]],
        batch: Index,
        column: Index,
        slot: Index,
        turn: Index,
        counts: list[Index],
        initial: list[SsaValue],
        microkernel: Microkernel,
    ) -> Sums:
        """A tile's sums, row by row. `slot` is its first column among the packed ones; `counts` has each vector's."""
        kernel, right = self.kernel, self.right
        vector_bytes = kernel.lanes * microkernel.depth * right.dtype.itemsize
        step_bytes: Dim
        if self.packed:
            panel = self._panel(slot)
            step_bytes = len(counts) * vector_bytes
        else:
            panel = kernel.pointer(right, offset_of(right, {tuple(range(right.rank - 2)): batch}) + column)
            step_bytes = right.strides[-2] * right.dtype.itemsize
        ahead, pace = self._prefetch_plan(panel, step_bytes, turn, len(rows))
        state = microkernel.start(kernel, initial, len(rows))

        def read_right(place: SsaValue, count: Index) -> SsaValue:
            return microkernel.read_right(kernel, place) if self.packed else kernel.read_run(place, "float", count)

        def accumulate(totals: list[SsaValue], shift: Index, step: Index, group: int) -> None:
            places = [kernel.address(row, shift, self.left.dtype.itemsize) for row in rows]
            for term in range(group):
                base = kernel.address(panel, step + term, step_bytes)
                rights = [read_right(kernel.address(base, at * vector_bytes), count) for at, count in enumerate(counts)]
                for line in range(0, pace, CACHE_LINE):
                    kernel.prefetch(kernel.address(kernel.address(ahead, step + term, pace), line))
                microkernel.accumulate(kernel, totals, places, rights, term, group)

        def descend(depth: int, shift: Index, step: Index) -> None:
            run = self.loops[depth]
            if depth < len(self.loops) - 1:
                for index in kernel.loop(*bounds[depth], 1, state):
                    descend(depth + 1, shift + index * run.stride, step * run.length + index)
                return
            consecutive = run.stride == microkernel.depth
            for index, group, totals in microkernel.turns(kernel, run.length, state, consecutive=consecutive):
                if self.left_pace:
                    following = kernel.address(last, shift * self.left.dtype.itemsize + self.row_bytes)
                    kernel.prefetch(kernel.address(following, index, self.left_pace))
                accumulate(totals, shift + index * run.stride, step * run.length + index, group)

        descend(0, 0, 0)
        return microkernel.finish(kernel, state, len(rows), len(counts))

    def _prefetch_plan(self, panel: SsaValue, step_bytes: Dim, turn: Index, height: int) -> tuple[SsaValue, int]:
        """Where to prefetch from, and how many bytes a step. The tiles that share a panel share fetching the next."""
        tiles = min(ceil_div(min(self.chunk, upper_bound(self.rows)), self.tile.rows), _FETCHING_TILES)
        if not isinstance(self.rows, int):  # a call may have only a tile or two
            tiles = min(tiles, 2) if height == self.tile.rows else 1
        stays = is_resident(self.right, self.kernel.processor.model)
        if not self.packed or stays or static(step_bytes) < CACHE_LINE or height == 1:
            return panel, 0
        needed = static(step_bytes)
        pace = align(ceil_div(needed, tiles), _PACE_BYTES)
        share = self.kernel.smaller(turn * pace, needed - pace)
        return self.kernel.address(panel, (share + needed) * self.steps), pace


def emit_product(kernel: Kernel, plan: ProductPlan) -> None:
    with plan.microkernel.set_up(kernel):
        _Driver(kernel, plan).emit()
