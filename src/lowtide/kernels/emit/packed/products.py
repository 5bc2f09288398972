"""The product with a packed matrix. Weights are unpacked in registers, once for all the rows of a tile."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowtide.ir.memory import ceil_div
from lowtide.ir.types import UINT8
from lowtide.kernels.emit.formulas import store_result
from lowtide.kernels.emit.kernel import Kernel, Position, VectorSite, offset_of
from lowtide.kernels.emit.packed.panels import Columns
from lowtide.kernels.emit.products import row_chunks
from lowtide.kernels.machine.model import CACHE_LINE
from lowtide.kernels.plan.packed.panels import STRETCH, WORD_BITS
from lowtide.kernels.plan.packed.stages import PackedProductPlan
from lowtide.kernels.ssa.values import Index, SsaValue

_AHEAD = 4096  # bytes by which a short tile, which waits for memory, prefetches its weights
_TALL = 5  # rows from which a tile only takes its share of prefetching the next panel
_SHARE = 4  # of a stretch's lines: each tall tile prefetches one in so many


class _Tile:
    """Some rows against one panel. Its real sums are on the stack, row by row, which leaves registers for more rows."""

    def __init__(
        self, kernel: Kernel, plan: PackedProductPlan, sums: SsaValue, first: Index, height: int, column: Index
    ):
        self.kernel, self.plan, self.panels, self.microkernel = kernel, plan, plan.panels, plan.microkernel
        self.sums, self.first, self.height, self.column = sums, first, height, column
        starts = range(0, plan.panels.width, kernel.lanes)
        self.vectors = [Columns(kernel, plan.panels, column // plan.panels.width, it, kernel.lanes) for it in starts]

    def _sum(self, row: Index, vector: int) -> SsaValue:
        return self.kernel.address(self.sums, row * len(self.vectors) + vector, 4 * self.kernel.lanes)

    def _cells(self) -> list[tuple[int, int]]:
        return [(row, vector) for row in range(self.height) for vector in range(len(self.vectors))]

    def _records(self, stretch: Index) -> list[SsaValue]:
        kernel, size = self.kernel, self.plan.record.size
        first = kernel.pointer(self.plan.records, (self.first * self.panels.stretches + stretch) * size)
        return [kernel.address(first, row * self.panels.stretches * size) for row in range(self.height)]

    def _fields(self, word: SsaValue, shift: int) -> SsaValue:
        """One step's weights, each in its own part of a lane."""
        bits, depth = self.panels.matrix.bits, self.microkernel.depth
        if bits * depth == WORD_BITS:
            return word
        mask = sum((1 << bits) - 1 << at for at in range(0, WORD_BITS, WORD_BITS // depth))
        return (word >> bits * shift if shift else word) & mask

    def _accumulate(self, totals: list[SsaValue], records: Sequence[SsaValue], stretch: Index) -> None:
        """In a long run of code that needs temporaries, LLVM computes them all early and runs out of registers."""
        microkernel, at_once = self.microkernel, self.microkernel.steps_at_once(consecutive=True)
        is_plain = microkernel.is_integer and microkernel.instructions == 1
        terms = STRETCH if is_plain or self.height == 1 else max(self.panels.word_terms, at_once * microkernel.depth)
        for first in self.kernel.loop(0, STRETCH, terms, totals):
            rows = [self.kernel.address(record, first, self.plan.record.dtype.itemsize) for record in records]
            self._add_terms(totals, rows, stretch * STRETCH + first, terms)

    def _add_terms(self, totals: list[SsaValue], rows: Sequence[SsaValue], first: Index, count: int) -> None:
        kernel, microkernel, shifts = self.kernel, self.microkernel, self.panels.word_terms // self.microkernel.depth
        at_once = microkernel.steps_at_once(consecutive=True)
        for step in range(count // microkernel.depth):
            word = first // self.panels.word_terms + step // shifts
            weights = [self._fields(columns.word(word), step % shifts) for columns in self.vectors]
            if not microkernel.is_integer:
                term = first + self._first_alike(step)
                weights = [columns.real(it, term) for columns, it in zip(self.vectors, weights, strict=True)]
            for number, row in enumerate(rows):
                place = kernel.address(
                    row, (step - step % at_once) * microkernel.depth, self.plan.record.dtype.itemsize
                )
                terms = microkernel.read_left(kernel, place, step % at_once, at_once)
                for index, weight in enumerate(weights, number * len(weights)):
                    # It is the weights that are unsigned, where one operand must be.
                    operands = (weight, terms) if microkernel.left == UINT8 else (terms, weight)
                    totals[index] = microkernel.multiply_add(totals[index], *operands)

    def _first_alike(self, term: int) -> int:
        """The first term of a stretch that is sure to share this one's scale."""
        matrix = self.panels.matrix
        return term - term % (STRETCH if matrix.block == matrix.depth else math.gcd(matrix.block, STRETCH))

    def _add_rounded(self, stretch: Index) -> None:
        kernel, layout, records = self.kernel, self.plan.record, self._records(stretch)

        def field(row: int, at: int, element: str) -> SsaValue:
            return kernel.read(kernel.address(records[row], at), element).splat(kernel.lanes)

        zero = kernel.constant(0, "i32", kernel.lanes)
        initial = [field(row, layout.start_at, "i32") if layout.zero else zero for row, _ in self._cells()]
        state = self.microkernel.start(kernel, initial, 1)
        self._accumulate(state, records, stretch)
        totals = self.microkernel.finish(kernel, state, self.height, len(self.vectors))
        assert isinstance(totals, list)
        for (row, vector), total in zip(self._cells(), totals, strict=True):
            columns, place = self.vectors[vector], self._sum(row, vector)
            scaled = total.convert("sitofp", "float") * columns.scales(stretch * STRETCH)
            real = scaled.fma(field(row, layout.scale_at, "float"), kernel.load(place, "float", kernel.lanes))
            if (offsets := columns.offsets(stretch * STRETCH)) is not None:
                real = offsets.fma(field(row, layout.sum_at, "float"), real)
            kernel.store(place, real)

    def _add_exact(self, stretch: Index) -> None:
        kernel = self.kernel
        totals = [kernel.floats(0)] * len(self._cells())
        self._accumulate(totals, self._records(stretch), stretch)
        for cell, total in zip(self._cells(), totals, strict=True):
            kernel.store(self._sum(*cell), total + kernel.load(self._sum(*cell), "float", kernel.lanes))

    def _prefetch(self, stretch: Index, turn: Index) -> None:
        kernel, panels, columns = self.kernel, self.panels, self.vectors[0]
        lines = ceil_div(panels.stretch_words * panels.width * 4, CACHE_LINE)
        if self.height < _TALL:
            start = kernel.address(columns.address(panels.words, stretch * panels.stretch_words), _AHEAD)
        else:
            lines = ceil_div(lines, _SHARE)
            following = columns.address(panels.words, panels.stretches * panels.stretch_words)
            start = kernel.address(following, turn * panels.stretches + stretch, lines * CACHE_LINE)
        for line in range(lines):
            kernel.prefetch(kernel.address(start, line, CACHE_LINE))

    def _position(self, line: Index, column: int) -> Position:
        last = self.plan.formula.output.rank - 1
        return {tuple(range(last)): self.first + line, (last,): self.column + column}

    def _prefetch_results(self) -> None:
        """A tile has a line or two of each row, which is no pattern that the processor follows by itself."""
        kernel, formula = self.kernel, self.plan.formula
        views = [
            view
            for view in formula.views
            if view.strides[-1] == 1 and view.nbytes > kernel.processor.model.nearest_cache
        ]
        for line in kernel.loop(0, self.height) if views else ():
            for view in views:
                for column in range(0, self.panels.width, CACHE_LINE // view.dtype.itemsize):
                    kernel.prefetch(kernel.pointer(view, offset_of(view, self._position(line, column))))

    def emit(self, turn: Index, count: int) -> None:
        """It is tile number `turn` of its chunk, and the panel has `count` columns."""
        kernel, bias, formula = self.kernel, self.plan.bias, self.plan.formula
        for row, vector in self._cells():
            start = kernel.read_vector(bias, self.column + vector * kernel.lanes) if bias else kernel.floats(0)
            kernel.store(self._sum(row, vector), start)
        if self.height >= _TALL:
            self._prefetch_results()
        for stretch in kernel.loop(0, self.panels.stretches):
            self._prefetch(stretch, turn)
            (self._add_rounded if self.microkernel.is_integer else self._add_exact)(stretch)
        last = formula.output.rank - 1
        for line in kernel.loop(0, self.height):
            for vector, first in enumerate(range(0, count, kernel.lanes)):
                site = VectorSite(self._position(line, first), last, min(kernel.lanes, count - first))
                store_result(kernel, formula, site, kernel.load(self._sum(line, vector), "float", kernel.lanes))


def emit_packed_product(kernel: Kernel, plan: PackedProductPlan) -> None:
    sums = kernel.stack(4 * plan.heights[0] * plan.panels.width)
    for first, end in row_chunks(kernel, plan.chunk):
        for column, count in kernel.tiles(len(plan.panels.matrix.values), plan.panels.width, kernel.span("columns")):
            start = first
            for height in plan.heights:
                stop = end - (end - start) % height
                for row in kernel.loop(start, stop, height):
                    _Tile(kernel, plan, sums, row, height, column).emit((row - first) // height, count)
                start = stop
