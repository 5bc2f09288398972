"""Real numbers as integers with a known step. Each operation bounds its result, so nothing overflows, and its error."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir.types import FLOAT32, INT32, Quant
from lowtide.kernels.place.views import View, weights
from lowtide.micro.plan.expressions import Expression, Load, Lookup, Quotient, Search, Sum, Term
from lowtide.micro.plan.fits import LONGEST_PIECE, Fit, straight_pieces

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
_MOST_SEARCHED = 2**16  # values of an argument whose function may be straight pieces
_MOST_PIECES = 1024
_PIECE_FRACTION = 14  # bits
_QUOTIENT_FRACTION = 8  # bits
_TIED = 2**-22  # of their magnitude: values that are so near are equal but for the rounding of a float32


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

    def quotient(self, a: Real, b: Real, quant: Quant) -> Real:
        """Of values that have no error, within the range of `quant`."""
        (dividend, step, error), (divisor, other_step, other_error) = self._as_one(a), self._as_one(b)
        unit, most = math.ldexp(quant.scale, -_QUOTIENT_FRACTION), 2 ** (8 * quant.dtype.itemsize + _QUOTIENT_FRACTION)
        factor = step / other_step / unit
        shift = min(62 - math.ceil(factor * dividend.magnitude).bit_length(), 62 - divisor.magnitude.bit_length(), 32)
        if shift < 0 or other_error > NEGLIGIBLE**2 * other_step or error > NEGLIGIBLE**2 * a.magnitude:
            raise Inexact
        value = Quotient(-most, most, dividend, divisor, round(math.ldexp(factor, shift)), shift)
        return Real.of(value, unit, error=unit * (1 + math.ldexp(dividend.magnitude, -shift)))

    def exceeds(self, a: Real, b: Real) -> Real:
        """One if `a` is above `b`, and otherwise zero."""
        difference = a - b
        step = max(a.magnitude, b.magnitude) / _FINE_STEPS
        value, error = self.rounded(difference, step)
        tied = math.ceil(error + _TIED * _FINE_STEPS)
        return Real.of(Sum(0, 1, (Term(value, 1),), -tied, 0, (True, True)), 1.0)

    def _add_table(self, entries: np.ndarray) -> int:
        self.tables.append(weights(entries.shape, INT32, lambda: entries))
        return len(self.tables) - 1

    def _table(self, entries: np.ndarray, index: Expression, fraction: int) -> Lookup:
        return Lookup(int(entries.min()), int(entries.max()), index, self._add_table(entries), fraction)

    def function(self, x: Real, function: Callable[[np.ndarray], np.ndarray], quant: Quant | None) -> Real:
        """A table of all its values if they are few. Otherwise one to blend, or else straight pieces to search."""
        if not x.terms:
            return Real.number(float(function(np.array(x.constant))))
        term = x.only_term
        count = term[0].high - term[0].low + 1 if term and not x.error else math.inf
        if count > _MOST_LISTED:
            tables = len(self.tables)
            with suppress(Inexact):
                blended = self._blended(x, function)
                if not quant or blended.error < _TOLERANCES[quant.dtype.itemsize] * quant.scale * (1 - 4 * NEGLIGIBLE):
                    return blended
            del self.tables[tables:]
        if not term or count > (_MOST_SEARCHED if quant else _MOST_LISTED):
            raise Inexact
        value, factor = term
        results = function((np.arange(value.low, value.high + 1) * factor + x.constant).astype(FLOAT32))
        index = Sum(0, value.high - value.low, (Term(value, 1),), -value.low)
        if quant and count > _MOST_LISTED:
            return self._searched(index, results, quant)
        if quant:
            return Real.of(self._table(quant.quantize(results), index, 0), quant.scale, quant.zero_point)
        if not np.isfinite(results).all():
            raise Inexact
        step = max(float(np.abs(results).max()), 1e-30) / _CONSTANT_STEPS
        return Real.of(self._table(np.rint(results / step), index, 0), step, error=step / 2)

    def _searched(self, index: Expression, results: np.ndarray, quant: Quant) -> Real:
        low, high = (limit - quant.zero_point for limit in quant.limits)
        steps = np.clip(np.nan_to_num(results.astype(np.float64) / quant.scale), low, high)
        tolerance = _TOLERANCES[quant.dtype.itemsize] / 2
        pieces = list(itertools.islice(straight_pieces(steps, tolerance), _MOST_PIECES + 1))
        if len(pieces) > _MOST_PIECES:
            raise Inexact
        count = 1 << (len(pieces) - 1).bit_length()
        starts, slopes = map(np.array, zip(*pieces, *pieces[-1:] * (count - len(pieces)), strict=True))
        table = self._add_table(np.concatenate([starts, np.rint(np.ldexp([*steps[starts], *slopes], _PIECE_FRACTION))]))
        value = Search((low - 2) << _PIECE_FRACTION, (high + 2) << _PIECE_FRACTION, index, table, count)
        error = tolerance + math.ldexp(LONGEST_PIECE / 2, -_PIECE_FRACTION)
        return Real.of(value, math.ldexp(quant.scale, -_PIECE_FRACTION), error=error * quant.scale)

    def _blended(self, x: Real, function: Callable[[np.ndarray], np.ndarray]) -> Real:
        """A slope on each side of zero, and a table of what is left. Activations leave nothing far from zero."""
        fits = [fit for reach in _REACHES if (fit := Fit.of(function, x.low, x.high, reach, self.segments))]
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
