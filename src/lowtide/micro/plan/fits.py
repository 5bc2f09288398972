"""Functions of one value, as straight pieces."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

_SAMPLES = 8  # for each segment of a table, to measure its error
LONGEST_PIECE = 4096  # values, so that the rounding of a slope stays small


@dataclass(frozen=True)
class Fit:
    """A function as `slopes` below and above zero, plus `entries` that are `width` apart from `start` on."""

    slopes: tuple[float, float]
    start: float
    width: float
    entries: np.ndarray
    error: float

    @staticmethod
    def of(
        function: Callable[[np.ndarray], np.ndarray], low: float, high: float, reach: float, segments: int
    ) -> Fit | None:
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
        return Fit(slopes, float(knots[0]), width, entries, error) if is_finite else None


def straight_pieces(values: np.ndarray, tolerance: float) -> Iterator[tuple[int, float]]:
    """The start and the slope of each, which goes on for as long as it stays near the values."""
    start = 0
    while start < len(values):
        rises = values[start + 1 : start + LONGEST_PIECE] - values[start]
        runs = np.arange(1, len(rises) + 1)
        least = np.maximum.accumulate((rises - tolerance) / runs)
        most = np.minimum.accumulate((rises + tolerance) / runs)
        last = int((least <= most).sum()) - 1
        yield start, float(np.clip(rises[last] / runs[last], least[last], most[last])) if last >= 0 else 0.0
        start += last + 2
