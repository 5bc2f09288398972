"""Transforms of whole numbers, with which a convolution of bytes gives the very sums that a direct one does.

Transformed cells and filters fit 16 bits. Their products are summed modulo 2**32, so a sum may overflow on the way. The
output transform then gives each result times a `denominator`. Its odd part has an inverse modulo 2**32, and each of its
factors of two costs the result one bit.
"""

from __future__ import annotations

import math

import numpy as np

from lowtide.ir import Quant
from lowtide.ir.types import INT16
from lowtide.kernels.machine.microkernel import LongSums, Microkernel
from lowtide.kernels.plan.winograd.transform import Tiling, Transform
from lowtide.kernels.processor import Processor

_POINTS = (0, 1, -1, 2, -2)
LARGEST_EXACT = len(_POINTS) + 1
SUM_BITS = 32
_LARGEST_CELL = 255  # a byte less its zero point
_LARGEST_WEIGHT = 128


class ExactTransform(Transform):
    @property
    def points(self) -> tuple[float, ...]:
        return _POINTS[: self.size - 1]

    @property
    def denominator(self) -> int:
        return math.lcm(*(round(1 / scale) for scale in super().scales()))

    @property
    def last_factor(self) -> int:
        """The denominator's power of two. It multiplies the product at infinity, whose filter has no room for it."""
        return self.denominator & -self.denominator

    def scales(self) -> np.ndarray:
        *finite, last = np.rint(super().scales() * self.denominator)
        return np.array([*finite, last / self.last_factor])


def word_microkernel(processor: Processor) -> Microkernel | None:
    """The one that takes bytes widened to 16 bits, which leaves them room to be transformed."""
    words = (it for it in processor.microkernels if it.left == it.right == INT16 and not isinstance(it, LongSums))
    return next(words, None)


def spare_bits(steps: np.ndarray, source: Quant) -> int:
    """The high bits that no sum needs, for any input. `steps` are the weights, output channels first."""
    rows = steps.reshape(len(steps), -1)
    total, positive = rows.sum(1, np.int64), np.maximum(rows, 0).sum(1, np.int64)
    low, high = (limit - source.zero_point for limit in source.limits)
    extremes = (a * positive + b * (total - positive) for a, b in ((low, high), (high, low)))
    return SUM_BITS - 1 - max(int(np.abs(it).max()) for it in extremes).bit_length()


def denominator(tiling: Tiling) -> int:
    return math.prod(it.denominator for it in tiling[:2] if isinstance(it, ExactTransform))


def is_exact(tiling: Tiling, spare: int) -> bool:
    """Whether everything fits, if the results have so many `spare` bits."""
    axes, whole = (tiling.down, tiling.across), denominator(tiling)
    filters = math.prod(np.abs(it.filter_matrix()).sum(1).max() for it in axes)
    cells = math.prod(max(sum(map(abs, it.others(point))) for point in (*it.points, None)) for it in axes)
    fits = max(filters * _LARGEST_WEIGHT, cells * _LARGEST_CELL) <= np.iinfo(INT16).max
    return bool(fits and whole & -whole <= 1 << spare)
