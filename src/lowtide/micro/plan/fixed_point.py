"""Real numbers as integers with a known step. Each operation bounds its result, so nothing overflows, and its error."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir.types import INT32, Quant
from lowtide.kernels.place.views import View, weights
from lowtide.micro.plan.expressions import Expression, Load, Lookup, Reciprocal, Sum, Term

_LIMIT = 2**31 - 1
_MOST_FRACTION = 20  # bits
_FINE_STEPS = 2**27  # in the magnitude of a value that has no step of its own
_CONSTANT_STEPS = 2**24  # as many as a float32 has
NEGLIGIBLE = 1 / 64  # of a step
_TOLERANCES = {1: 0.3, 2: 2.0}  # the error allowed before a result of so many bytes is rounded, in its steps
_MOST_LISTED = 256  # values of an argument that get a table entry each
_REACHES = (4.0, 8.0, 16.0, 32.0, math.inf)  # from zero, beyond which a function may be a straight line
_MOST_BLENDED_BITS = 16
_MOST_TIED_BITS = 6
_SAMPLES = 8  # for each segment of a table, to measure its error


class Inexact(Exception):
    """32-bit integers cannot do this precisely enough."""


@dataclass(frozen=True)
class Real:
    """`sum(value * factor) + constant`, which lies from `low` to `high` and is within `error` of the truth."""

    terms: tuple[tuple[Expression, np.ndarray], ...]
    constant: float
    low: float
    high: float
    error: float = 0.0

    @staticmethod
    def of(value: Expression, step: float, zero: int = 0, error: float = 0.0) -> Real:
        low, high = (value.low - zero) * step, (value.high - zero) * step
        return Real(((value, np.array(step, np.float64)),), -zero * step, low, high, error)

    @staticmethod
    def number(value: float) -> Real:
        if not math.isfinite(value):
            raise Inexact
        return Real((), value, value, value)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high, 1e-30)

    @property
    def only_term(self) -> tuple[Expression, float] | None:
        if len(self.terms) != 1 or self.terms[0][1].size != 1:
            return None
        return self.terms[0][0], self.terms[0][1].item()

    def __add__(self, other: Real) -> Real:
        low, high = self.low + other.low, self.high + other.high
        return Real(self.terms + other.terms, self.constant + other.constant, low, high, self.error + other.error)

    def __mul__(self, factor: float) -> Real:
        low, high = sorted((self.low * factor, self.high * factor))
        terms = tuple((value, step * factor) for value, step in self.terms if factor)
        return Real(terms, self.constant * factor, low, high, self.error * abs(factor))

    def __sub__(self, other: Real) -> Real:
        return self + other * -1


def _tied_bits(x: Real, step: float) -> int:
    """The few bits of fraction that hold `x / step` exactly, as in a mean of four. Many results are then ties."""
    if any(factors.size > 1 for _, factors in x.terms):
        return 0
    parts = np.array([x.constant, *(factors.item() for _, factors in x.terms)]) / step
    scaled = (np.ldexp(parts, bits) for bits in range(_MOST_TIED_BITS + 1))
    return next((bits for bits, it in enumerate(scaled) if np.allclose(it, np.rint(it), rtol=1e-6, atol=0)), 0)


class FixedPoint:
    """Builds the expressions of one formula, and collects the operands and tables that they read."""

    def __init__(self, shape: tuple[int, ...], segments: int) -> None:
        self.shape, self.segments = shape, segments
        self.operands: list[View] = []
        self.tables: list[View] = []

    def load(self, view: View, low: int, high: int) -> Load:
        if view not in self.operands:
            self.operands.append(view)
        return Load(low, high, self.operands.index(view))

    def integers(self, values: np.ndarray) -> Load:
        """Constants that broadcast to the formula's shape."""
        values = values.reshape((1,) * (len(self.shape) - values.ndim) + values.shape)
        view = weights(values.shape, INT32, lambda: values).broadcast(self.shape)
        return self.load(view, int(values.min()), int(values.max()))

    def constant(self, values: np.ndarray) -> Real:
        values = np.asarray(values, np.float64)
        if (values == values.flat[0]).all():
            return Real.number(float(values.flat[0]))
        if not np.isfinite(values).all():
            raise Inexact
        step = float(np.abs(values).max()) / _CONSTANT_STEPS
        return Real.of(self.integers(np.rint(values / step)), step, error=step / 2)

    def _terms(self, x: Real, unit: float, slack: float) -> tuple[list[tuple[np.ndarray, int | None]], float] | None:
        """Each term's multipliers and shift for a sum in this unit, and their error in it."""
        chosen: list[tuple[np.ndarray, int | None]] = []
        error = 0.0
        for value, factors in x.terms:
            exact = factors / unit
            largest, miss = np.abs(exact).max(), np.abs(exact - np.rint(exact)).max() * value.magnitude
            shift = max(math.frexp(largest)[1] + 1, 0)
            if miss <= slack and largest < _LIMIT:
                chosen.append((np.rint(exact), None))
                error += miss
            elif value.magnitude << shift <= _LIMIT:
                chosen.append((np.clip(np.rint(np.ldexp(exact, 32 - shift)), -_LIMIT, _LIMIT), shift))
                error += 0.5 + math.ldexp(value.magnitude, shift - 33)
            else:
                return None
        return chosen, error

    def rounded(
        self, x: Real, step: float, zero: int = 0, low: float = -math.inf, high: float = math.inf
    ) -> tuple[Sum, float]:
        """`x / step + zero`, rounded and kept within the bounds, and its error in steps before it was rounded."""
        offset = x.constant / step + zero
        # A lone product rounds to whole steps by itself.
        is_lone = len(x.terms) <= 1 and abs(offset - round(offset)) < NEGLIGIBLE**2
        tied = _tied_bits(x, step)
        first_choice = (tied,) if tied else (0,) if is_lone else ()
        for fraction in (*first_choice, *range(_MOST_FRACTION, -1, -1)):
            unit = math.ldexp(step, -fraction)
            fits = math.ldexp(x.magnitude / step + abs(zero) + 2, fraction) < _LIMIT * (1 - 1e-6)
            if fits and (found := self._terms(x, unit, math.ldexp(NEGLIGIBLE, fraction))):
                break
        else:
            raise Inexact
        terms = []
        for (value, _), (multipliers, shift) in zip(x.terms, found[0], strict=True):
            is_uniform = (multipliers == multipliers.flat[0]).all()
            terms.append(Term(value, int(multipliers.flat[0]) if is_uniform else self.integers(multipliers), shift))
        error = math.ldexp(found[1], -fraction)
        if is_lone and not fraction and terms and terms[0].shift is not None:
            error -= 0.5
        margin = error + x.error / step + 0.5 - 1e-6
        least, most = math.ceil(x.low / step + zero - margin), math.floor(x.high / step + zero + margin)
        whole = round(math.ldexp(offset, fraction)) + (1 << fraction >> 1)
        first, last = (int(min(max(end, low), high)) for end in (least, most))
        wrapped = (whole + 2**31) % 2**32 - 2**31
        clamps, parity = (least < low, most > high), zero & 1 if tied and fraction == tied else None
        return Sum(first, last, tuple(terms), wrapped, fraction, clamps, parity), error + x.error / step

    def quantized(self, x: Real, quant: Quant, bounds: tuple[float, float]) -> Sum:
        """Clamped to real `bounds` too."""
        ends = np.clip(np.rint(np.array(bounds) / quant.scale) + quant.zero_point, *quant.limits)
        value, error = self.rounded(x, quant.scale, quant.zero_point, *ends)
        if error > _TOLERANCES.get(quant.dtype.itemsize, math.inf):
            raise Inexact
        return value

    def _as_one(self, x: Real) -> tuple[Expression, float, float]:
        """One integer with no zero point, its step, and its error."""
        step = x.magnitude / _FINE_STEPS
        if (term := x.only_term) and abs(x.constant / term[1] - round(x.constant / term[1])) < NEGLIGIBLE**2:
            step = abs(term[1])
            value, error = self.rounded(x, step)
            return value, step, error * step
        value, error = self.rounded(x, step)
        return value, step, (error + 0.5) * step

    def clamp(self, x: Real, low: float, high: float) -> Real:
        if low <= x.low and x.high <= high:
            return x
        if x.high <= low or high <= x.low:
            return Real.number(low if x.high <= low else high)
        step = x.magnitude / _FINE_STEPS
        value, error = self.rounded(x, step, 0, np.rint(low / step), np.rint(high / step))
        return Real.of(value, step, error=(error + 0.5) * step)

    def product(self, a: Real, b: Real) -> Real:
        if not (a.terms and b.terms):
            return a * b.constant if a.terms else b * a.constant
        (left, left_step, left_error), (right, right_step, right_error) = self._as_one(a), self._as_one(b)
        step, error = left_step * right_step, left_error * b.magnitude + right_error * a.magnitude
        corners = [one * other for one in (left.low, left.high) for other in (right.low, right.high)]
        if left.magnitude * right.magnitude <= 2**30:
            return Real.of(Sum(min(corners), max(corners), (Term(left, right),)), step, error=error)
        shift, other_shift = (max(31 - it.magnitude.bit_length(), 0) for it in (left, right))
        raised = Sum(right.low << other_shift, right.high << other_shift, (Term(right, 1 << other_shift),))
        scale = math.ldexp(1, shift + other_shift - 32)
        value = Sum(math.floor(min(corners) * scale), math.ceil(max(corners) * scale), (Term(left, raised, shift),))
        return Real.of(value, step / scale, error=error + step / scale / 2)

    def reciprocal(self, x: Real, most: float) -> Real:
        """`1 / x`, limited to this magnitude."""
        value, step, error = self._as_one(x)
        unit = most / _FINE_STEPS
        if (numerator := round(1 / (step * unit))) >= 2**63:
            raise Inexact
        result = Reciprocal(-_FINE_STEPS * (value.low < 0), _FINE_STEPS, value, numerator)
        return Real.of(result, unit, error=error * most**2 + 2 * unit)

    def _table(self, entries: np.ndarray, index: Expression, fraction: int) -> Lookup:
        self.tables.append(weights(entries.shape, INT32, lambda: entries))
        return Lookup(int(entries.min()), int(entries.max()), index, len(self.tables) - 1, fraction)

    def function(self, x: Real, function: Callable[[np.ndarray], np.ndarray], quant: Quant | None) -> Real:
        term = x.only_term
        if not x.terms:
            return Real.number(float(function(np.array(x.constant))))
        if not term or x.error or term[0].high - term[0].low >= _MOST_LISTED:
            return self._blended(x, function)
        value, factor = term
        results = function(np.arange(value.low, value.high + 1) * factor + x.constant)
        index = Sum(0, value.high - value.low, (Term(value, 1),), -value.low)
        if quant:
            return Real.of(self._table(quant.quantize(results), index, 0), quant.scale, quant.zero_point)
        if not np.isfinite(results).all():
            raise Inexact
        step = max(float(np.abs(results).max()), 1e-30) / _CONSTANT_STEPS
        return Real.of(self._table(np.rint(results / step), index, 0), step, error=step / 2)

    def _blended(self, x: Real, function: Callable[[np.ndarray], np.ndarray]) -> Real:
        """A slope on each side of zero, and a table of what is left. Activations leave nothing far from zero."""
        fits = [fit for reach in _REACHES if (fit := _Fit.of(function, x.low, x.high, reach, self.segments))]
        if not fits:
            raise Inexact
        fit = min(fits, key=lambda fit: fit.error)
        result = x * fit.slopes[0]
        if fit.slopes[0] != fit.slopes[1]:
            result += self.clamp(x, 0, math.inf) * (fit.slopes[1] - fit.slopes[0])
        if np.ptp(fit.entries) <= fit.error:
            return replace(result + Real.number(float(fit.entries[0])), error=result.error + 2 * fit.error)
        shifted = x - Real.number(fit.start)
        bits = min(_MOST_BLENDED_BITS, math.floor(math.log2(_FINE_STEPS * fit.width / shifted.magnitude)))
        if bits < 1:
            raise Inexact
        index, miss = self.rounded(shifted, math.ldexp(fit.width, -bits), 0, 0, ((len(fit.entries) - 1) << bits) - 1)
        step = float(np.abs(fit.entries).max()) / _FINE_STEPS
        error = fit.error + math.ldexp(miss + 1, -bits) * float(np.abs(np.diff(fit.entries)).max()) + 2 * step
        return result + Real.of(self._table(np.rint(fit.entries / step), index, bits), step, error=error)


@dataclass(frozen=True)
class _Fit:
    """A function as `slopes` below and above zero, plus `entries` that are `width` apart from `start` on."""

    slopes: tuple[float, float]
    start: float
    width: float
    entries: np.ndarray
    error: float

    @staticmethod
    def of(
        function: Callable[[np.ndarray], np.ndarray], low: float, high: float, reach: float, segments: int
    ) -> _Fit | None:
        first, last = max(low, -reach), min(high, reach)
        if first >= last:
            return None

        def slope(near: float, far: float) -> float:
            found = float(np.diff(function(np.array([near, far])))[0] / (far - near)) if near != far else 0.0
            return float(np.round(found, 7))

        slopes = slope(first, low), slope(last, high)

        def rest(x: np.ndarray) -> np.ndarray:
            return function(x) - np.where(x < 0, *slopes) * x

        # A power of two, so that a function's corners at whole numbers fall on entries.
        width = 2.0 ** math.ceil(math.log2((last - first) / segments))
        knots = np.arange(math.floor(first / width), math.ceil(last / width) + 1) * width
        samples = np.concatenate([np.linspace(*ends, _SAMPLES * segments + 3) for ends in ((first, last), (low, high))])
        entries = rest(knots)
        error = float(np.abs(np.interp(samples, knots, entries) - rest(samples)).max())
        is_finite = math.isfinite(error) and np.isfinite(entries).all()
        return _Fit(slopes, float(knots[0]), width, entries, error) if is_finite else None
