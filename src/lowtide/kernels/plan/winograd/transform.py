"""The Toom-Cook transforms."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np

from lowtide.ir.dims import Dim
from lowtide.ir.memory import ceil_div
from lowtide.kernels.processor import Processor

# By the transform's size. Of the symmetric sets, which take fewest operations, these magnify rounding errors least.
_POINTS: dict[int, tuple[float, ...]] = {
    1: (),
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 0.75, -0.75, 2),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0, 0.5, -0.5, 1.125, -1.125, 2.5),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}
LARGEST = max(_POINTS)

_Size = TypeVar("_Size", int, Dim)


def transform_cycles(positions: int, channels: int, processor: Processor) -> float:
    return positions * ceil_div(channels, processor.isa.lanes) * processor.model.transform_cycles


@cache
def _other_roots(points: tuple[float, ...], point: float | None) -> list[float]:
    return np.atleast_1d(np.poly([other for other in points if other != point]))[::-1].tolist()


@dataclass(frozen=True)
class Transform:
    """Toom-Cook on one axis: `outputs` results of a filter with `taps` taps, from `size` products."""

    outputs: int
    taps: int

    @property
    def size(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def points(self) -> tuple[float, ...]:
        """Where the polynomials are evaluated, besides at infinity."""
        return _POINTS[self.size]

    @property
    def last_factor(self) -> int:
        """What the product at infinity has yet to be multiplied by."""
        return 1

    def others(self, point: float | None) -> list[float]:
        """The polynomial, constant term first, whose roots are the other points."""
        return _other_roots(self.points, point)

    def scales(self) -> np.ndarray:
        """What each value of the filter's polynomial is multiplied by."""
        return np.array([*(1 / math.prod(at - it for it in self.points if it != at) for at in self.points), 1])

    def filter_matrix(self) -> np.ndarray:
        powers = [[point**tap for tap in range(self.taps)] for point in self.points]
        return np.array([*powers, np.eye(self.taps)[-1]]) * self.scales()[:, None]

    def magnifications(self) -> np.ndarray:
        """Each product's square over an output's square, when cells and taps are random."""
        cells = [np.square(self.others(point)).sum() for point in (*self.points, None)]
        return np.square(self.filter_matrix()).mean(1) * cells


class Tiling(NamedTuple):
    """With `live_filters`, filters are stored as they are and transformed in registers."""

    down: Transform
    across: Transform
    live_filters: bool = False

    @property
    def positions(self) -> int:
        return self.down.size * self.across.size

    def tiles(self, height: _Size, width: _Size) -> tuple[_Size, _Size]:
        return ceil_div(height, self.down.outputs), ceil_div(width, self.across.outputs)
