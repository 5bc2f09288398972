"""What the approximations of functions share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowtide.kernels.ssa.values import SsaValue

# Adding this to a float64 below 2**51 leaves the rounded integer in the low bits.
WIDE_ROUNDER = 1.5 * 2**52


def polynomial(x: SsaValue, coefficients: Sequence[float]) -> SsaValue:
    """Coefficients from the constant term up."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def side_by_side(function: Callable[[SsaValue], SsaValue], vectors: Sequence[SsaValue]) -> list[SsaValue]:
    """The function of each vector, with their instructions taking turns.

    A polynomial is one long chain, and a core looks too short a way ahead to overlap many that follow one another.
    LLVM cuts a vector of them all back into registers, instruction by instruction.
    """
    if len(vectors).bit_count() > 1:
        return [*side_by_side(function, vectors[:-1]), function(vectors[-1])]
    lanes, joined = vectors[0].lanes, list(vectors)
    while len(joined) > 1:
        joined = [a.shuffle(b, list(range(2 * a.lanes))) for a, b in zip(joined[::2], joined[1::2], strict=True)]
    result = function(joined[0])
    return [result.shuffle(None, list(range(at * lanes, (at + 1) * lanes))) for at in range(len(vectors))]
