"""What the approximations of functions share."""

from __future__ import annotations

from collections.abc import Sequence

from lowtide.kernels.ssa.values import SsaValue

# Adding this to a float64 below 2**51 leaves the rounded integer in the low bits.
WIDE_ROUNDER = 1.5 * 2**52


def polynomial(x: SsaValue, coefficients: Sequence[float]) -> SsaValue:
    """Coefficients from the constant term up."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result
