"""Trigonometric functions and their inverses, on vectors. They are within a few float32 roundings."""

from __future__ import annotations

import math

from lowtide.kernels.emit.series import WIDE_ROUNDER, polynomial
from lowtide.kernels.emit.vectors import builder_of
from lowtide.kernels.ssa.values import SsaValue

_LARGEST_REDUCED = 2.0**26
# A quarter turn in two parts. The first has few enough bits that its multiples are exact, and the second has the digits
# that a double lacks: the cosine of a double's quarter turn is how far that falls short.
_QUARTER_HIGH = math.floor(math.pi / 2 * 2**26) / 2**26
_QUARTER_LOW = (math.pi / 2 - _QUARTER_HIGH) + 6.123233995736766e-17
_SINE = [(-1) ** term / math.factorial(2 * term + 1) for term in range(5)]
_COSINE = [(-1) ** term / math.factorial(2 * term) for term in range(5)]
_ARCTANGENT = [(-1) ** term / (2 * term + 1) for term in range(9)]


def _periodic(x: SsaValue, name: str, quarters: int) -> SsaValue:
    """The sine of `x` plus some quarter turns. Whole quarters are taken off in float64, which keeps every digit."""
    wide = x.convert("fpext", "double")
    shifted = wide.fma(2 / math.pi, WIDE_ROUNDER)
    whole = shifted - WIDE_ROUNDER
    rest = whole.fma(-_QUARTER_LOW, whole.fma(-_QUARTER_HIGH, wide)).convert("fptrunc", "float")
    quadrant = shifted.bitcast("i64").convert("trunc", "i32") + quarters
    value = (quadrant & 1).equals(0).select(rest * polynomial(rest * rest, _SINE), polynomial(rest * rest, _COSINE))
    result = [(value.bitcast("i32") ^ ((quadrant & 2) << 30)).bitcast("float")]
    is_huge = abs(x) >= _LARGEST_REDUCED
    with builder_of(x).when(is_huge.any(), result, rarely=True):
        result[0] = is_huge.select(x.apply(name), result[0])  # the C library's, lane by lane
    return result[0]


def sin(x: SsaValue) -> SsaValue:
    return _periodic(x, "sin", 0)


def cos(x: SsaValue) -> SsaValue:
    return _periodic(x, "cos", 1)


def atan2(y: SsaValue, x: SsaValue) -> SsaValue:
    """By symmetry, from an angle of at most an eighth of a half turn."""
    is_steep = abs(y) > abs(x)
    rise, run = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    slope = rise.equals(run).select(run.equals(0).select(0, x.like(1)), rise / run)  # two zeros, or two infinities
    is_wide = slope > math.tan(math.pi / 8)
    slope = is_wide.select((slope - 1) / (slope + 1), slope)
    angle = slope.fma(polynomial(slope * slope, _ARCTANGENT), is_wide.select(math.pi / 4, x.like(0)))
    angle = is_steep.select(math.pi / 2 - angle, angle)
    return (x.bitcast("i32") < 0).select(math.pi - angle, angle).apply("copysign", y)


def _other_side(x: SsaValue) -> SsaValue:
    return abs(((1 - x) * (1 + x)).apply("sqrt"))


def asin(x: SsaValue) -> SsaValue:
    return atan2(x, _other_side(x))


def acos(x: SsaValue) -> SsaValue:
    return atan2(_other_side(x), x)


def atan(x: SsaValue) -> SsaValue:
    return atan2(x, x.like(1))
