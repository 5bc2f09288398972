"""Softmax, normalization and running totals. Each goes over a line a few times, and needs no memory between."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lowtide.kernels.emit import elementwise
from lowtide.kernels.place.views import View
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.emit.formulas import Site, formula_views, lanes_of, read_real
from lowtide.micro.emit.kernel import Kernel
from lowtide.micro.machine.dsp import Cells, reduced
from lowtide.micro.plan.stages import Cumulate, Line, Normalize, Softmax

_POINT = 29  # the bits of fraction of a power, a logarithm or a reciprocal root
_EXPONENT_POINT = 23
_MOST_EXPONENT = 31
_FIRST_GUESS = 2.2, -1.33  # a line within 14% of the reciprocal root, from a quarter to one
_NEWTON_STEPS = 4


def _coefficients(function: Callable[[np.ndarray], np.ndarray], degree: int) -> list[int]:
    """Of a polynomial that is within about 1e-7 of the function from zero to one, the highest first."""
    fit = np.polynomial.Chebyshev.interpolate(function, degree, domain=[0, 1]).convert(kind=np.polynomial.Polynomial)
    return [round(math.ldexp(coefficient, _POINT)) for coefficient in reversed(fit.coef)]


_HALVING = _coefficients(lambda x: 2.0**-x, 5)
_LOGARITHM = _coefficients(lambda x: np.log2(1 + x), 8)


def _wide(value: SsaValue) -> SsaValue:
    return value.convert("sext", "i64")


def _like(scalar: SsaValue, cell: SsaValue) -> SsaValue:
    return scalar.splat(cell.lanes) if cell.lanes else scalar


class _Passes:
    """Over one line, whose first cell in the source, the target and each operand is at `starts`."""

    def __init__(self, kernel: Kernel, plan: Line, starts: Sequence[SsaValue]) -> None:
        self.kernel, self.plan, self.source, self.starts = kernel, plan, plan.source, starts

    def _cells(self, pointer: SsaValue, count: int) -> Cells:
        if self.plan.is_integer:
            return self.kernel.isa.load(self.kernel, pointer, self.source.dtype, count)
        return [read_real(self.kernel, self.source, pointer)]

    def _runs(
        self, views: Sequence[View], lanes: int, state: list[SsaValue]
    ) -> Iterator[tuple[list[SsaValue], int, list[int]]]:
        kernel, axes = self.kernel, range(self.source.rank - self.plan.depth, self.source.rank)
        for pointers, length, strides in kernel.nest(views, self.starts[: len(views)], axes, state):
            is_dense = all(stride in (0, view.dtype.itemsize) for stride, view in zip(strides, views, strict=True))
            width = lanes if is_dense and strides[0] and self.plan.is_integer else 1
            for current, count in kernel.vectors(length, width, pointers, strides, state):
                yield current, count, strides

    def first(self) -> SsaValue:
        return self._cells(self.starts[0], 1)[0]

    def read(self, state: list[SsaValue]) -> Iterator[SsaValue]:
        """A loop over the cells, as scalars or vectors."""
        for (pointer,), count, _ in self._runs([self.source], self.kernel.isa.lanes, state):
            yield from self._cells(pointer, count)

    def write(self, seed: Callable[[SsaValue], SsaValue], state: list[SsaValue] | None = None) -> None:
        """With a `state`, cells come one by one."""
        views, lanes = [self.source, *formula_views(self.kernel)], 1 if state else lanes_of(self.kernel)
        for (pointer, *places), count, strides in self._runs(views, lanes, state or []):
            Site(self.kernel, places, count, strides[1:]).finish(list(map(seed, self._cells(pointer, count))))

    def high(self, a: SsaValue, b: SsaValue | int) -> SsaValue:
        return self.kernel.isa.multiply_high(self.kernel, a, a.like(b))

    def polynomial(self, fraction: SsaValue, coefficients: Sequence[int]) -> SsaValue:
        """`fraction` has 31 bits."""
        result = fraction.like(coefficients[0])
        for coefficient in coefficients[1:]:
            result = self.high(result << 1, fraction) + coefficient
        return result

    def leading_zeros(self, value: SsaValue) -> SsaValue:
        return self.kernel.intrinsic("llvm.ctlz.i64", "i64", 0, [value, self.kernel.constant(1, "i1")])


def _lines(kernel: Kernel, plan: Line) -> Iterator[_Passes]:
    for starts in kernel.cells([plan.source, *formula_views(kernel)], plan.source.rank - plan.depth):
        yield _Passes(kernel, plan, starts)


def _reciprocal_root(line: _Passes, value: SsaValue) -> SsaValue:
    """Of a fraction of 31 bits that is a quarter or more."""
    offset, slope = (round(math.ldexp(it, _POINT)) for it in _FIRST_GUESS)
    guess = line.high(value, 2 * slope) + offset
    for _ in range(_NEWTON_STEPS):  # guess * (3 - value * guess**2) / 2
        square = line.high(line.high(value, guess) << 2, guess) << 2
        guess = line.high(guess, (3 << _POINT) - square) << 2
    return guess


def _normalize_integers(line: _Passes, plan: Normalize) -> None:
    kernel, fraction = line.kernel, plan.fraction
    sums = [kernel.constant(0, "i64")] * 2
    for cell in line.read(sums):
        sums[:] = sums[0] + reduced("add", _wide(cell)), sums[1] + reduced("add", _wide(cell) * _wide(cell))
    total, squares = sums
    # The mean is `whole + part / 2**30`. A core divides 32 bits by a constant without calling its library.
    is_short = plan.cells << 8 * plan.source.dtype.itemsize < 2**31
    whole = _wide(total.convert("trunc", "i32" if is_short else "i64") / plan.cells)
    rest = total - whole * plan.cells
    part = (rest * round(2**62 / plan.cells)) >> 32
    spread = ((squares - whole * (total + rest)) << fraction) - ((rest * part) >> (30 - fraction))
    # Cells that differ at all have a spread of a half or more.
    spread = (spread + round(math.ldexp(plan.floor, fraction))).apply("smax", 1 << (fraction - 2))
    zeros = line.leading_zeros(spread) & -2
    factor = _reciprocal_root(line, ((spread << zeros) >> 33).convert("trunc", "i32") & (2**31 - 1))
    # This shift takes the root of the spread, and so each cell's distance from the mean, to just under 2**30.
    shift = (((zeros + fraction) >> 1) - 2).convert("trunc", "i32")
    mean = (whole.convert("trunc", "i32") << shift) + (part.convert("trunc", "i32") >> (30 - shift))
    line.write(lambda cell: line.high((cell << _like(shift, cell)) - _like(mean, cell), _like(factor, cell)))


def _normalize_floats(line: _Passes, plan: Normalize) -> None:
    first, total, spread = line.first(), [line.kernel.floats(0)], [line.kernel.floats(0)]
    for cell in line.read(total):
        total[0] += cell - first  # which keeps a large mean from swamping the differences
    mean = total[0] / plan.cells
    for cell in line.read(spread):
        spread[0] += (cell - first - mean) * (cell - first - mean)
    factor = (plan.cells / (spread[0] + plan.floor)).apply("sqrt")
    line.write(lambda cell: (cell - first - mean) * factor)


def emit_normalize(kernel: Kernel, plan: Normalize) -> None:
    for line in _lines(kernel, plan):
        (_normalize_integers if plan.is_integer else _normalize_floats)(line, plan)


def _scaled(line: _Passes, value: SsaValue, most: int, factor: float) -> SsaValue:
    """`value * factor`, for a value from zero to `most` and a result below 2**29."""
    shift = 31 - most.bit_length()
    return line.high(value << shift, round(math.ldexp(factor, 32 - shift)))


def _softmax_integers(line: _Passes, plan: Softmax) -> None:
    assert plan.source.quant
    scale, peak, total = plan.source.quant.scale, [line.first()], [line.kernel.constant(0, "i64")]
    halvings = min(scale / math.log(2), _MOST_EXPONENT)  # for each step below the peak
    reach = min(math.ceil(_MOST_EXPONENT / halvings), plan.span)

    def below(cell: SsaValue) -> SsaValue:
        return _like(peak[0], cell) - cell

    def power(cell: SsaValue) -> SsaValue:
        exponent = _scaled(line, below(cell).apply("smin", reach), reach, math.ldexp(halvings, _EXPONENT_POINT))
        fraction = (exponent & (2**_EXPONENT_POINT - 1)) << (31 - _EXPONENT_POINT)
        return line.polynomial(fraction, _HALVING) >> (exponent >> _EXPONENT_POINT).apply("smin", _MOST_EXPONENT)

    for cell in line.read(peak):
        peak[0] = peak[0].apply("smax", reduced("smax", cell))
    for cell in line.read(total):
        total[0] += reduced("add", _wide(power(cell)))
    if not plan.log:
        share = ((Softmax.ONE << 31) / total[0]).convert("trunc", "i32")
        line.write(lambda cell: line.high(power(cell) << 1, _like(share, cell)))
        return
    zeros = line.leading_zeros(total[0])
    fraction = ((total[0] << zeros) >> 32).convert("trunc", "i32") & (2**31 - 1)
    bits = ((63 - _POINT - zeros) << _POINT) + _wide(line.polynomial(fraction, _LOGARITHM))
    logarithm = ((bits * round(math.ldexp(math.log(2) / plan.step, 32 - _POINT))) >> 32).convert("trunc", "i32")
    line.write(lambda cell: -_scaled(line, below(cell), plan.span, scale / plan.step) - _like(logarithm, cell))


def _softmax_floats(line: _Passes, plan: Softmax) -> None:
    peak, total = [line.first()], [line.kernel.floats(0)]
    for cell in line.read(peak):
        peak[0] = line.kernel.maximum(peak[0], cell)
    for cell in line.read(total):
        total[0] += elementwise.exp(cell - peak[0])
    divisor = elementwise.log(total[0]) if plan.log else 1 / total[0]

    def seed(cell: SsaValue) -> SsaValue:
        result = cell - peak[0] - divisor if plan.log else elementwise.exp(cell - peak[0]) * divisor
        return peak[0].equals(-math.inf).select(0, result) if plan.masked else result

    line.write(seed)


def emit_softmax(kernel: Kernel, plan: Softmax) -> None:
    for line in _lines(kernel, plan):
        (_softmax_integers if plan.is_integer else _softmax_floats)(line, plan)


def _log_add_exp(a: SsaValue, b: SsaValue) -> SsaValue:
    gap = a.equals(b).select(0, abs(a - b))  # equal infinities have no difference
    return elementwise.BINARY["maximum"](a, b) + elementwise.UNARY["log1p"](elementwise.exp(-gap))


def _cumulate(line: _Passes, plan: Cumulate) -> None:
    zero = plan.source.quant.zero_point if plan.is_integer and plan.source.quant else 0
    combine = _log_add_exp if plan.combine == "logaddexp" else elementwise.BINARY[plan.combine]
    first = line.first() - zero
    neutral = {"add": 0, "mul": 1, "logaddexp": -math.inf}.get(plan.combine)
    total = [first if neutral is None else first.like(neutral)]

    def seed(cell: SsaValue) -> SsaValue:
        total[0] = combine(total[0], cell - zero)
        return total[0]

    line.write(seed, total)


def emit_cumulate(kernel: Kernel, plan: Cumulate) -> None:
    for line in _lines(kernel, plan):
        _cumulate(line, plan)
