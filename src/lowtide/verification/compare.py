"""How far a result is from the expected one."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lowtide.ir.types import FLOATS
from lowtide.quantize.accuracy import errors
from lowtide.quantize.layer_errors import signal_to_noise as signal_to_noise

# The error that rounding explains, as a fraction of a tensor's largest value.
ROUNDING = {"float64": 1e-4, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def largest(values: np.ndarray) -> float:
    """The greatest finite magnitude."""
    wide = values.astype(np.float64)
    return float(np.abs(wide[np.isfinite(wide)]).max(initial=0))


def rounding_error(expected: np.ndarray) -> float:
    """What rounding may add. Values that nearly cancel to zero keep the error of their terms."""
    return ROUNDING[expected.dtype.name] * max(largest(expected), 1e-2) if expected.dtype in FLOATS else 0.0


@dataclass
class Statistics:
    """Of the errors in one output, over the calls that are added."""

    count: int = 0
    equal: int = 0
    largest_error: float = 0.0
    total_error: float = 0.0
    largest_value: float = 0.0
    signal: float = 0.0
    noise: float = 0.0

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        gaps = errors(actual, expected)
        self.count += gaps.size
        self.equal += int((gaps == 0).sum())
        self.largest_error = max(self.largest_error, float(gaps.max(initial=0)))
        self.total_error += float(gaps.sum())
        self.largest_value = max(self.largest_value, largest(expected))
        self.signal += float(np.square(np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0)).sum())
        self.noise += float(np.square(gaps).sum())

    @property
    def equal_share(self) -> float:
        return self.equal / max(self.count, 1)

    def __str__(self) -> str:
        ratio = self.signal / self.noise if self.noise else math.inf
        return (
            f"largest error {self.largest_error:.3g}, mean error {self.total_error / max(self.count, 1):.3g}, "
            f"largest value {self.largest_value:.3g}, "
            f"signal to noise {10 * math.log10(ratio) if ratio else -math.inf:.1f} dB"
        )


@dataclass(frozen=True)
class Comparison:
    """`allowed` is the error that each element may have."""

    actual: np.ndarray
    expected: np.ndarray
    allowed: float | np.ndarray

    @property
    def same_type(self) -> bool:
        return (self.actual.shape, self.actual.dtype) == (self.expected.shape, self.expected.dtype)

    @property
    def matches(self) -> bool:
        return self.same_type and bool((errors(self.actual, self.expected) <= self.allowed).all())

    def statistics(self) -> str:
        statistics = Statistics()
        statistics.add(self.actual, self.expected)
        return str(statistics)

    def mismatch(self) -> str:
        if not self.same_type:
            got, wanted = (f"{array.dtype.name}{list(array.shape)}" for array in (self.actual, self.expected))
            return f"it is {got}, not {wanted}"
        excess = errors(self.actual, self.expected) - self.allowed
        worst = np.unravel_index(excess.argmax(), excess.shape)
        allowed = np.broadcast_to(self.allowed, excess.shape)[worst]
        return (
            f"{(excess > 0).sum()} of {excess.size} elements are out of tolerance\n"
            f"  worst element {list(map(int, worst))}: {float(self.actual[worst]):.7g}, "
            f"expected {float(self.expected[worst]):.7g} within {allowed:.3g}\n"
            f"  {self.statistics()}"
        )
