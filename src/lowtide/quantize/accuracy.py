"""How close quantized results are to float ones. The compiler and `lowtide verify` both go by this."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lowtide.ir import Graph
from lowtide.ir.sizes import sizes_of
from lowtide.ir.types import FLOATS
from lowtide.quantize.channels import Channels
from lowtide.quantize.parts import FILL, Labels, label

EXACT = 200.0  # decibels that stand for no error at all; their negative, for no signal at all
_BAND = 8.0  # channels within this factor of each other are judged together
_NOTHING = 1e-7  # of the largest channel; float32 itself cannot tell less from zero
_LEAST_SHARE = 1 / 32  # fewer small channels than this in a layer are dead ones
_CHANCE = 100  # one output in so many has a channel that looks small by chance
_FLIP_WEIGHT = 10  # flips grow with the noise's amplitude: one in ten is 10 dB, and one in 35 is 21 dB
_OFFSET_WEIGHT = 1e-3  # what a part's mean counts for beside its variation, which is what carries information


def errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Absolute differences. NaN and infinities differ infinitely from all but themselves."""
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    if expected.dtype not in FLOATS:  # large integers can round to the same float
        return np.where(actual == expected, 0, np.maximum(gaps, 1))
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gaps)


def _reordered(actual: np.ndarray, expected: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Near ties swap places in a ranking, so each label's values are paired by size, and indices by presence."""
    if expected.dtype not in FLOATS:
        return np.where(np.isin(expected, actual), expected, actual)
    paired = np.empty(actual.size, actual.dtype)
    paired[np.lexsort((expected.ravel(), labels))] = actual.ravel()[np.lexsort((actual.ravel(), labels))]
    return paired.reshape(actual.shape)


def decibels(noise: float) -> float:
    """Of a ratio of noise to signal."""
    return min(max(-10 * math.log10(noise), -EXACT), EXACT) if noise else EXACT


def noise_at(snr: float) -> float:
    return float(10 ** (-min(max(snr, -EXACT), 2 * EXACT) / 10))


class Part(NamedTuple):
    noise: float  # over the signal, or what stands for that among indices and booleans
    size: float  # the root mean square of its true values


class Tally:
    """Sums over one tensor's values, and over its errors, for any number of calls."""

    def __init__(self, labels: Labels) -> None:
        self.labels, self.calls = labels, 0
        self.count, self.total, self.energy, self.noise = np.zeros((4, len(labels.makers)))

    def add(self, expected: np.ndarray, sizes: Mapping[str, int], actual: np.ndarray | None = None) -> None:
        labels, bins = self.labels.of(expected, sizes), len(self.count)
        values = np.nan_to_num(expected.astype(np.float64).ravel(), posinf=0, neginf=0)
        self.calls += 1
        self.count += np.bincount(labels, minlength=bins)
        self.total += np.bincount(labels, values, bins)
        self.energy += np.bincount(labels, values * values, bins)
        if actual is not None:
            paired = _reordered(actual, expected, labels) if self.labels.is_ranked else actual
            gaps = errors(paired, expected).ravel()
            if expected.dtype in FLOATS and paired.size:  # the lowest integer stands for -inf
                gaps[((expected == -np.inf) & (paired == paired.min())).ravel()] = 0
            self.noise += np.bincount(labels, gaps * gaps if self.labels.is_amount else gaps > 0, bins)

    def parts(self) -> list[Part]:
        if not self.labels.is_amount:
            count = max(self.count.sum(), 1)
            share = self.noise.sum() / count  # less its standard error, since a near tie may flip in any few samples
            return [Part(_FLIP_WEIGHT * (share - math.sqrt(share * (1 - share) / count)) ** 2, 0)]
        bands = self._bands()
        count, energy, noise = (np.bincount(bands, sums) for sums in (self.count, self.energy, self.noise))
        with np.errstate(all="ignore"):
            ratios = np.where(noise > 0, np.minimum(noise / self._signals(bands), noise_at(-EXACT)), 0)
        return [Part(ratios[band], math.sqrt(energy[band] / count[band])) for band in np.flatnonzero(count)]

    def importance(self) -> np.ndarray:
        """For each label, what a squared error of 1 in one call adds to the sum of the parts' noise."""
        bands = self._bands()
        signals = self._signals(bands)[bands] / max(self.calls, 1)
        return np.asarray(np.divide(1, signals, np.zeros_like(signals), where=signals > 0))

    def _signals(self, bands: np.ndarray) -> np.ndarray:
        count, total, energy = (np.bincount(bands, sums) for sums in (self.count, self.total, self.energy))
        count = np.maximum(count, 1)
        weight = np.maximum(_OFFSET_WEIGHT, 1 / count)  # a few values cannot show their variation
        weight[FILL] = 1  # and a fill has none
        return np.asarray(energy - (1 - weight) * total * total / count)

    def _bands(self) -> np.ndarray:
        """A number for each label, which is 1 for the largest values. What a mask fills in is a band of its own."""
        size, makers = self._units(), self.labels.makers
        relative = size / (size.max() or 1.0)
        bands = 1 + (-np.log(np.where(relative > _NOTHING, relative, 1)) // math.log(_BAND)).astype(int)
        for band in range(bands.max(), 1, -1):
            shares = np.bincount(makers, bands == band) / np.bincount(makers)
            if shares.max() < _LEAST_SHARE:
                bands[bands == band] -= 1
        bands[FILL] = 0
        return bands

    def _units(self) -> np.ndarray:
        """How large each label's values can be. A channel is small only if it also varies less than its fellows."""
        count, makers = np.maximum(self.count, 1), self.labels.makers

        def largest(values: np.ndarray) -> np.ndarray:
            found = np.zeros(makers.max() + 1)
            np.maximum.at(found, makers, values)
            return np.maximum(found[makers], np.finfo(float).tiny)

        size = np.sqrt(self.energy / count)
        size[FILL] = 0
        spread = np.sqrt(np.maximum(size**2 - (self.total / count) ** 2, 0)) * (size > 0)
        varies = largest(spread) > largest(size) * _NOTHING * _CHANCE
        size = np.where(varies, np.maximum(size, spread / largest(spread) * largest(size)), size)
        luck = (_CHANCE * len(size)) ** (1 / np.where(varies, np.maximum(count - 1, 1), 1)) / _BAND
        return np.asarray(np.minimum(size * np.maximum(luck, 1), size.max()))


class Judgement:
    """The outputs' accuracy over the calls that are added."""

    def __init__(self, graph: Graph, labels: Sequence[Labels] | None = None) -> None:
        self.graph = graph
        self.tallies = list(map(Tally, label(graph, graph.outputs, Channels(graph)) if labels is None else labels))
        self._noises: np.ndarray | None = None

    def add(self, inputs: Sequence[np.ndarray], actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
        sizes, self._noises = sizes_of(self.graph, inputs), None
        for tally, ours, true in zip(self.tallies, actual, expected, strict=True):
            tally.add(true, sizes, ours)

    def worst_parts(self) -> list[Part]:
        """One for each output."""
        return [max(tally.parts(), default=Part(0, 0)) for tally in self.tallies]

    def noises(self) -> np.ndarray:
        """Of every part of every output."""
        if self._noises is None:
            self._noises = np.array([part.noise for tally in self.tallies for part in tally.parts()] or [0.0])
        return self._noises

    @property
    def snr(self) -> float:
        """Of the worst part, in decibels."""
        return decibels(self.noises().max())
