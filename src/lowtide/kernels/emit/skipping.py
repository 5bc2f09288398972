"""The code of a product that skips zeros. A row's other terms are the bits of a mask, which a loop takes one by one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lowtide.ir.dims import product, static
from lowtide.ir.memory import ceil_div
from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.emit.walks import run_starts
from lowtide.kernels.machine.model import CACHE_LINE
from lowtide.kernels.plan.skipping import MASK_BITS, Skipping
from lowtide.kernels.plan.walks import Run
from lowtide.kernels.ssa.values import Index, Offset, SsaValue

_MASK = f"i{MASK_BITS}"
_BLOCKS_AHEAD = 2  # of weights, that are prefetched
_PREFETCHES = 4  # in a turn of their loop


class _Block(NamedTuple):
    """`length` terms, from `offset` in each row, and their `weights`."""

    offset: Index
    length: Index
    weights: SsaValue


class SkippingSums:
    """Of some `rows`, in the `vectors` of one panel's columns. `source` gives where a row starts."""

    def __init__(
        self,
        kernel: Kernel,
        plan: Skipping,
        rows: tuple[Index, Index],
        vectors: int,
        source: Callable[[Index], SsaValue],
    ) -> None:
        self.kernel, self.plan, self.vectors, self.source = kernel, plan, vectors, source
        self.first, self.end = rows
        self.line_bytes = 4 * kernel.lanes * vectors  # of one term's weights

    def _places(self, row: Index) -> list[SsaValue]:
        start, lanes = (row - self.first) * self.vectors, self.kernel.lanes
        return [self.kernel.pointer(self.plan.sums, (start + at) * lanes) for at in range(self.vectors)]

    def _store(self, row: Index, totals: Sequence[SsaValue]) -> None:
        for place, total in zip(self._places(row), totals, strict=True):
            self.kernel.store(place, total)

    def _look_at(self, block: _Block, row: Index) -> list[SsaValue]:
        """Where the row's terms are, and a bit for each that is not zero. A NaN has one too."""
        kernel, mask = self.kernel, self.kernel.constant(0, _MASK)
        terms = kernel.address(self.source(row), block.offset, 4)
        for first in range(0, self.plan.terms, kernel.lanes):
            length = kernel.smaller(block.length - first, kernel.lanes)
            values = kernel.read_run(kernel.address(terms, first, 4), "float", length)
            mask |= values.differs(0).bitcast(f"i{kernel.lanes}", 0).convert("zext", _MASK) << first
        return [terms, mask]

    def _add(self, totals: list[SsaValue], block: _Block, terms: SsaValue, mask: SsaValue) -> None:
        kernel = self.kernel
        with kernel.when(mask.differs(0), totals):
            state = [*totals, mask]
            with kernel.repeat(state) as again:
                term = Offset(kernel.intrinsic(f"llvm.cttz.{_MASK}", _MASK, 0, [state[-1], kernel.constant(1, "i1")]))
                value = kernel.read(kernel.address(terms, term, 4), "float").splat(kernel.lanes)
                line = kernel.address(block.weights, term, self.line_bytes)
                for at in range(self.vectors):
                    weights = kernel.read(kernel.address(line, at, 4 * kernel.lanes), "float", kernel.lanes)
                    state[at] = value.fma(weights, state[at])
                state[-1] &= state[-1] - 1
                again.append(state[-1].differs(0))
            totals[:] = state[:-1]

    def _prefetch(self, block: _Block, row: Index, turns: Offset) -> None:
        """A row's share of a later block's weights."""
        kernel, first = self.kernel, turns * (row - self.first)
        later = kernel.address(block.weights, _BLOCKS_AHEAD * self.plan.terms * self.line_bytes)
        for turn in kernel.over((first, first + turns)):
            for line in range(_PREFETCHES):
                kernel.prefetch(kernel.address(later, turn * _PREFETCHES + line, CACHE_LINE))

    def _blocks(self, depth: Sequence[Run], panel: SsaValue) -> Iterator[tuple[_Block, SsaValue]]:
        """A loop over them, and whether each is the last."""
        kernel, length, most = self.kernel, static(depth[-1].length), self.plan.terms
        for origin, number in run_starts(kernel, depth, []):
            for start in kernel.loop(0, length, most):
                term, count = number * length + start, kernel.smaller(length - start, most) if length % most else most
                is_last = kernel.integer(term + count).equals(static(product(run.length for run in depth)))
                yield _Block(origin + start, count, kernel.address(panel, term, self.line_bytes)), is_last

    def finished(
        self, depth: Sequence[Run], panel: SsaValue, initial: Sequence[SsaValue]
    ) -> Iterator[tuple[Index, list[SsaValue]]]:
        """A loop over the rows and their sums."""
        kernel, all_turns = self.kernel, ceil_div(self.plan.terms * self.line_bytes, _PREFETCHES * CACHE_LINE)
        turns = Offset(kernel.integer(all_turns - 1) / kernel.integer(self.end - self.first) + 1)
        for row in kernel.over((self.first, self.end)):
            self._store(row, initial)
        for block, is_last in self._blocks(depth, panel):
            # Each row looks at the next, whose terms are then in the nearest cache in time.
            state = self._look_at(block, self.first)
            for row in kernel.loop(self.first, self.end, 1, state, entered=True):
                terms, mask = state
                state[:] = self._look_at(block, kernel.smaller(row + 1, self.end - 1))
                if self.plan.prefetches:
                    self._prefetch(block, row, turns)
                totals = [kernel.load(place, "float", kernel.lanes) for place in self._places(row)]
                self._add(totals, block, terms, mask)
                with kernel.when(~is_last):
                    self._store(row, totals)
                with kernel.when(is_last):
                    yield row, totals
