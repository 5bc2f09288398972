"""The code that balances a product's rows for the paired microkernel, and that undoes it on their sums."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowtide.ir.dims import static
from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.emit.walks import run_starts
from lowtide.kernels.machine.pairs import PairedMicrokernel
from lowtide.kernels.plan.balancing import Balancing
from lowtide.kernels.plan.walks import Run
from lowtide.kernels.ssa.lanes import fold_lanes
from lowtide.kernels.ssa.values import Index, SsaValue

_MANTISSA_BITS = 23
_BIAS = 127
_MAGNITUDE = (1 << 31) - 1
_SAFE_POWER = 2.0**100  # a row's mean square, or its inverse, up to which no square has left float32's range


class Balancer:
    """`depth` walks a row's terms in the source."""

    def __init__(self, kernel: Kernel, plan: Balancing, microkernel: PairedMicrokernel, depth: Sequence[Run]) -> None:
        self.kernel, self.plan, self.microkernel, self.depth = kernel, plan, microkernel, depth
        self.terms = math.prod(static(run.length) for run in depth)

    def row(self, slot: Index) -> SsaValue:
        return self.kernel.pointer(self.plan.rows, slot * self.plan.rows.strides[0])

    def balance(self, batch: Index, sources: Sequence[SsaValue], slot: Index) -> None:
        """The rows that start at `sources` become the balanced ones from `slot` on.

        A row that has a NaN or an infinity, or whose squares are out of range, is left as it is and gets a size of NaN.
        """
        kernel, plan, first = self.kernel, self.plan, self.row(slot)
        rows = [kernel.address(first, at * plan.rows.strides[0], 4) for at in range(len(sources))]
        squares = self._gather(batch, sources, rows)
        power = squares * (1 / self.terms)
        is_safe = (power > 1 / _SAFE_POWER) & (power < _SAFE_POWER)
        exponent = is_safe.select(((power.bitcast("i32") >> _MANTISSA_BITS) + (1 - _BIAS)) >> 1, 0)
        size, inverse = (((it + _BIAS) << _MANTISSA_BITS).bitcast("float") for it in (exponent, -exponent))
        kernel.store(
            kernel.pointer(plan.sizes, slot), is_safe.select(size, squares.equals(0).select(squares, math.nan))
        )
        kernel.store(kernel.pointer(plan.excesses, slot), self._scale(rows, inverse))

    def _gather(self, batch: Index, sources: Sequence[SsaValue], rows: Sequence[SsaValue]) -> SsaValue:
        """Copy the terms times their factors. A lane for each row has its sum of squares, zero only if it is zeros."""
        kernel, factors, length, count = self.kernel, self.plan.factors, static(self.depth[-1].length), len(rows)
        state = [kernel.floats(0)] * count + [kernel.constant(0, "i32", kernel.lanes)] * count
        for origin, number in run_starts(kernel, self.depth, state):
            for start, used in kernel.tiles(length, kernel.lanes, state=state):
                term = number * length + start
                factor = kernel.read_vector(factors, batch * factors.strides[0] + term)
                for at, (source, row) in enumerate(zip(sources, rows, strict=True)):
                    value = kernel.read_run(kernel.address(source, origin + start, 4), "float", used) * factor
                    kernel.store(kernel.address(row, term, 4), value)
                    state[at] = value.fma(value, state[at])
                    state[count + at] |= value.bitcast("i32") & _MAGNITUDE
        for row in rows:
            kernel.store(kernel.address(row, self.terms, 4), kernel.floats(0))
        marks = (bits.apply("umin", 1 << _MANTISSA_BITS) for bits in state[count:])
        totals = [total.bitcast("i32").apply("umax", mark) for total, mark in zip(state, marks, strict=False)]
        return fold_lanes([total.bitcast("float") for total in totals], SsaValue.__add__)

    def _scale(self, rows: Sequence[SsaValue], inverses: SsaValue) -> SsaValue:
        """Multiply each row by its lane of `inverses`, and give the products of its pairs, times its size."""
        kernel, lanes, depth = self.kernel, self.kernel.lanes, self.microkernel.depth
        gains = [inverses.shuffle(None, [at] * lanes) for at in range(len(rows))]
        state = [*[kernel.floats(0)] * len(rows), kernel.vector([lane % depth for lane in range(lanes)], "i32")]
        for term in kernel.loop(0, self.terms, lanes, state):
            is_first = state[-1].equals(0)
            for at, (row, gain) in enumerate(zip(rows, gains, strict=True)):
                value, following = (kernel.load(kernel.address(row, term + it, 4), "float", lanes) for it in (0, 1))
                value *= gain
                kernel.store(kernel.address(row, term, 4), value)
                state[at] = is_first.select(value.fma(following, state[at]), state[at])
            phase = state[-1] + lanes % depth
            state[-1] = phase.apply("umin", phase - depth)
        return fold_lanes(state[:-1], SsaValue.__add__)

    def restored(self, slot: Index, sums: Sequence[SsaValue], panel: SsaValue) -> list[SsaValue]:
        """A row's sums as they would be without pairs. One that could not be balanced is summed again, term by term."""
        kernel, microkernel, vectors = self.kernel, self.microkernel, len(sums)
        size, excess = (kernel.load(kernel.pointer(it, slot), "float") for it in (self.plan.sizes, self.plan.excesses))
        totals = [total.fma(size.splat(kernel.lanes), -excess.splat(kernel.lanes)) for total in sums]
        with kernel.when(size.is_nan(), totals, rarely=True):
            totals[:] = [kernel.floats(0)] * vectors
            for term in kernel.loop(0, self.terms, 1, totals):
                row, line = (
                    kernel.address(self.row(slot), term, 4),
                    kernel.address(panel, term, 4 * kernel.lanes * vectors),
                )
                value, weights = microkernel.operands(kernel, row, line, vectors, 0)
                totals[:] = [value.fma(weight, total) for weight, total in zip(weights, totals, strict=True)]
        return totals
