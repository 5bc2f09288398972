"""The code of running totals."""

from __future__ import annotations

import math

from lowtide.kernels.emit import elementwise, formats
from lowtide.kernels.emit.kernel import Kernel, VectorSite
from lowtide.kernels.emit.reductions import Reducer
from lowtide.kernels.emit.walks import nest, vector_nest
from lowtide.kernels.plan.sequences import CumulatePlan
from lowtide.kernels.ssa.values import SsaValue

_REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "max", "minimum": "min"}


class _Totals:
    """A total is a list of vectors. Sums and products of floats are doubles, as in PyTorch."""

    def __init__(self, kernel: Kernel, combine: str, element: str) -> None:
        self.reducer, self.element = Reducer(kernel, _REDUCTIONS[combine], element), element
        self.wide = "double" if element == "float" and combine in ("add", "mul") else element
        self.neutral = [kernel.constant(self.reducer.identity, self.wide, kernel.lanes)]

    def of(self, value: SsaValue) -> list[SsaValue]:
        return [value.convert("fpext", self.wide)]

    def join(self, a: list[SsaValue], b: list[SsaValue]) -> list[SsaValue]:
        return [self.reducer.combine(a[0], b[0])]

    def value(self, total: list[SsaValue]) -> SsaValue:
        return total[0].convert("fptrunc", self.element)


class _Exponentials(_Totals):
    """A total is the greatest term, and the sum of the terms' exponentials over that of the greatest."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, "maximum", "float")
        self.neutral = [kernel.floats(-math.inf), kernel.constant(0, "double", kernel.lanes)]

    def of(self, value: SsaValue) -> list[SsaValue]:
        return [value, self.neutral[1].like(1)]

    def join(self, a: list[SsaValue], b: list[SsaValue]) -> list[SsaValue]:
        gap = a[0].equals(b[0]).select(0, -abs(a[0] - b[0]))  # equal infinities have no difference
        ratio, rises = elementwise.exp(gap).convert("fpext", "double"), a[0] < b[0]
        return [*super().join(a, b), rises.select(a[1], b[1]).fma(ratio, rises.select(b[1], a[1]))]

    def value(self, total: list[SsaValue]) -> SsaValue:
        return total[0] + elementwise.UNARY["log1p"]((total[1] - 1).convert("fptrunc", "float"))


def _over_lanes(totals: _Totals, total: list[SsaValue]) -> list[SsaValue]:
    """Each lane joined with all before it, by doubling the distance."""
    lanes = total[0].lanes
    for distance in (1 << power for power in range(lanes.bit_length() - 1)):
        picks: list[int | None] = list(range(lanes - distance, 2 * lanes - distance))
        total = totals.join([a.shuffle(b, picks) for a, b in zip(totals.neutral, total, strict=True)], total)
    return total


def emit_cumulate(kernel: Kernel, plan: CumulatePlan) -> None:
    output, x, axis, combine = plan.output, plan.x, plan.op.axis, plan.op.combine
    element = "float" if x.quant else formats.working_element(x.dtype)
    totals = _Exponentials(kernel) if combine == "logaddexp" else _Totals(kernel, combine, element)
    if plan.lane_axis == axis:
        for row, _ in nest(kernel, plan.loops, {}):
            total = list(totals.neutral)
            for at, count in kernel.vector_tiles(x.shape[axis], kernel.lanes, state=total):
                site = VectorSite({**row, (axis,): at}, axis, count)
                joined = totals.join(total, _over_lanes(totals, totals.of(kernel.get(x, site))))
                kernel.put(output, site, totals.value(joined))
                total[:] = [part.shuffle(None, [kernel.lanes - 1] * kernel.lanes) for part in joined]
    else:
        for row, count in vector_nest(kernel, plan.loops, {}):
            total = list(totals.neutral)
            for at in kernel.loop(0, x.shape[axis], 1, total):
                site = VectorSite({**row, (axis,): at}, plan.lane_axis, count)
                total[:] = totals.join(total, totals.of(kernel.get(x, site)))
                kernel.put(output, site, totals.value(total))
