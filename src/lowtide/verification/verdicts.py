"""Whether one output is right, over any number of calls."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lowtide.errors import MIN_SNR
from lowtide.ir.types import FLOATS
from lowtide.quantize.accuracy import Tally, decibels
from lowtide.quantize.parts import Labels
from lowtide.verification.compare import ROUNDING, Comparison, Statistics, largest, rounding_error


@dataclass(frozen=True)
class Standard:
    """What a program of this precision is held to."""

    precision: str
    tolerance: float | None = None  # as a fraction of an output's largest value
    min_snr: float = MIN_SNR

    def allowed(self, expected: np.ndarray) -> float:
        if expected.dtype not in FLOATS:
            return 0.0
        if self.tolerance is not None:
            return self.tolerance * largest(expected)
        coarse = ROUNDING["bfloat16"] * largest(expected) if self.precision == "bfloat16" else 0.0
        return max(rounding_error(expected), coarse)


@dataclass(frozen=True)
class Verdict:
    name: str
    passed: bool
    detail: str

    def __str__(self) -> str:
        return f"  {self.name}: {self.detail}"


class OutputJudge:
    """A float program must match in every call. Any other is judged by its noise over all of them."""

    def __init__(self, name: str, labels: Labels, standard: Standard) -> None:
        self._name, self._standard = name, standard
        self._tally, self._statistics = Tally(labels), Statistics()
        self._calls = self._mismatches = self._failures = 0
        self._first_failure = self._failed_call = ""

    def add(self, call: str, actual: np.ndarray, expected: np.ndarray, sizes: Mapping[str, int]) -> None:
        comparison = Comparison(actual, expected, self._standard.allowed(expected))
        is_exact, matches = self._standard.precision == "float", comparison.matches
        self._calls += 1
        self._mismatches += not matches
        if comparison.same_type:
            self._statistics.add(actual, expected)
            if not is_exact:
                self._tally.add(expected, sizes, actual)
        if not matches and (is_exact or not comparison.same_type):
            self._failures += 1
            if not self._first_failure:
                self._first_failure, self._failed_call = comparison.mismatch(), call

    def verdict(self) -> Verdict:
        if self._failures:
            among = f"{self._failures:,} of {self._calls:,} calls differ. In the first, {self._failed_call}, "
            return Verdict(self._name, False, among * (self._calls > 1) + self._first_failure)
        if not self._mismatches:
            return Verdict(self._name, True, str(self._statistics))
        parts, floor = self._tally.parts(), self._standard.min_snr
        worst = max(parts)
        snr = decibels(worst.noise)
        if not self._tally.labels.is_amount:
            return Verdict(self._name, snr >= floor, f"{self._statistics.equal_share:.1%} of the elements are equal")
        where = f"in its values of about {worst.size:.3g}" if len(parts) > 1 else "about its mean"
        detail = f"{self._statistics}, {snr:.1f} dB {where} (at least {floor:g} dB is required)"
        return Verdict(self._name, snr >= floor, detail)
