"""A stretch of a row as one long vector, which LLVM divides among registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowtide.kernels.ssa.lanes import Combine, fold_tree
from lowtide.kernels.ssa.values import SsaValue


def joined(vectors: Sequence[SsaValue]) -> SsaValue:
    return fold_tree(vectors, lambda a, b: a.shuffle(b, list(range(2 * a.lanes))))


def part(vector: SsaValue, first: int, lanes: int) -> SsaValue:
    return vector.shuffle(None, list(range(first, first + lanes)))


def folded(vector: SsaValue, combine: Combine) -> SsaValue:
    """The scalar that combines all the lanes."""
    while (half := vector.lanes // 2) >= 1:
        vector = combine(part(vector, 0, half), part(vector, half, half))
    return vector.lane(0)


def rotated(stretch: SsaValue) -> SsaValue:
    """The fast Hadamard transform, with the meaning of `ir.blocks.rotated`."""
    lanes, stretch = range(stretch.lanes), stretch * (1 / math.sqrt(stretch.lanes))
    for distance in (1 << power for power in range(stretch.lanes.bit_length() - 1)):
        signs = stretch.code.vector([-1 if lane & distance else 1 for lane in lanes], "float")
        stretch = stretch.fma(signs, stretch.shuffle(None, [lane ^ distance for lane in lanes]))
    return stretch
