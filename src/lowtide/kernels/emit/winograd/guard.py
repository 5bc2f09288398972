"""Telling when a tile's rounding errors are too large for one of its outputs.

Every output of a tile takes errors in proportion to the tile's products, which mix all of its cells. So one large value
spoils outputs whose windows do not hold it, and a NaN or an infinity spreads to them.

An output is trusted if the products are not much larger than its own window would explain. Sizes are compared as
squares. A pixel's *power* is the mean square of its channels, each weighted by how much the filters make of it.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from lowtide.ir.dims import static
from lowtide.kernels.emit.kernel import PARTIAL_SUMS, Kernel, Position, VectorSite
from lowtide.kernels.plan.packing import padded_vectors
from lowtide.kernels.plan.winograd.planes import Planes
from lowtide.kernels.plan.winograd.transform import Tiling, Transform
from lowtide.kernels.ssa import lanes
from lowtide.kernels.ssa.values import Index, SsaValue

# How many times the usual error, about a millionth of an output, is allowed.
_TOLERANCE = 8
# Sums of squares start here, which keeps them from being subnormal and slow.
_TINY = 1e-36


def _probes(transform: Transform) -> list[int]:
    """A few of a tile's cells on one axis, such that each window holds one."""
    last = transform.outputs - 1
    return [min(cell, last) for cell in range(transform.taps - 1, transform.size, transform.taps)]


def _watched(transform: Transform) -> list[int]:
    """Products on one axis that between them mix every cell: the first, the last and one that takes all the rest."""
    return sorted({0, min(1, transform.size - 1), transform.size - 1})


def _corners(tiling: Tiling) -> list[tuple[int, int]]:
    """Between them, these outputs depend on every product."""
    return sorted(set(itertools.product((0, tiling.down.outputs - 1), (0, tiling.across.outputs - 1))))


def _usual_size(tiling: Tiling) -> float:
    """What `Guard.size_of` gives, in squares of an output, when cells and taps are random."""
    return math.prod(it.magnifications()[_watched(it)].sum() for it in tiling[:2]) + len(_corners(tiling))


class Guard:
    def __init__(self, planes: Planes, tiling: Tiling, kernel: Kernel) -> None:
        self.planes, self.tiling, self.kernel = planes, tiling, kernel
        columns, channels = len(planes.weight), static(planes.x.shape[1])
        self.slack = _TOLERANCE**2 * _usual_size(tiling)

        @cache
        def measure() -> np.ndarray:
            return np.einsum("ocyx,ocyx->oc", planes.weight, planes.weight).astype(np.float64)

        def shares() -> np.ndarray:
            with np.errstate(invalid="ignore"):
                own = measure() / (measure().sum(1, keepdims=True) + _TINY)
                return (own.sum(0) / (own.sum() + _TINY)).reshape(planes.frames, channels)

        def limits() -> np.ndarray:
            terms = np.stack([measure().sum(1), np.square(planes.bias, dtype=np.float64)]) * self.slack
            return np.clip(terms, 2 * PARTIAL_SUMS * _TINY, np.finfo(np.float32).max)

        self.shares = padded_vectors((planes.frames, channels), shares, kernel.lanes)
        # For each output channel: the products' size that a unit of power allows, and the size that the bias allows.
        self.limits = padded_vectors((2, columns), limits, kernel.lanes)

    def within(self, kernel: Kernel) -> Guard:
        """The same guard, with the same constants, for a subroutine."""
        guard = copy.copy(self)
        guard.kernel = kernel
        return guard

    def _probed_cells(self, axis: int, first: Index) -> list[Index]:
        """Of the input, for a tile whose outputs start at `first`. A probe in the padding moves to the nearest cell."""
        kernel, transform = self.kernel, (self.tiling.down, self.tiling.across)[axis]
        pad, last = self.planes.windows[axis].pad[0], self.planes.x.shape[2 + axis] - 1
        return [kernel.larger(kernel.smaller(first + cell - pad, last), 0) for cell in _probes(transform)]

    def least_power(self, image: Index, top: Index, left: Index) -> SsaValue:
        """In every lane, a power that some pixel reaches in each window of a tile."""
        kernel, x = self.kernel, self.planes.x
        rows, columns = self._probed_cells(0, top), self._probed_cells(1, left)
        pixels: list[Position] = [{(0,): image, (2,): row, (3,): column} for row in rows for column in columns]
        powers = [kernel.floats(_TINY)] * len(pixels)
        for frame in kernel.loop(0, self.planes.frames, 1, powers):
            for channel, count in kernel.tiles(x.shape[1], kernel.lanes, state=powers):
                share = kernel.read_vector(self.shares, frame * self.shares.strides[0] + channel)
                for at, pixel in enumerate(pixels):
                    value = kernel.get(
                        x, VectorSite({**pixel, (1,): channel}, 1, count), frame * self.planes.frame_stride
                    )
                    powers[at] = (value * share).fma(value, powers[at])
        batches = [powers[first : first + kernel.lanes] for first in range(0, len(powers), kernel.lanes)]
        by_pixel = [lanes.fold_lanes(batch, SsaValue.__add__) for batch in batches]
        return lanes.fold_lanes([lanes.fold_tree(by_pixel, lanes.lesser)], lanes.lesser)

    def power_of_output(self, unbiased: SsaValue, channel: Index, count: int) -> SsaValue:
        """In every lane, the power that would give this output. Filters that match their input make more of it."""
        each = unbiased * unbiased / self.kernel.read_vector(self.limits, channel)
        return lanes.fold_lanes([lanes.keep_first(each, count, 0)], SsaValue.__add__) * (self.slack / count)

    def size_of(self, columns: Sequence[Sequence[SsaValue]], rows: Sequence[Sequence[SsaValue]]) -> SsaValue:
        """The size of a tile's products, from some of their `columns` and some of the `rows` of its outputs."""
        down, across, _ = self.tiling
        values = [columns[column][row] for column in _watched(across) for row in _watched(down)]
        values += [rows[row][column] for row, column in _corners(self.tiling)]
        totals = [self.kernel.floats(_TINY)] * PARTIAL_SUMS
        for index, value in enumerate(values):
            totals[index % PARTIAL_SUMS] = value.fma(value, totals[index % PARTIAL_SUMS])
        return lanes.fold_tree(totals, SsaValue.__add__)

    def distrusts(self, size: SsaValue, power: SsaValue, channel: Index, count: int) -> SsaValue:
        """Whether, in any channel of a vector, products of this size are too large or are not finite."""
        kernel = self.kernel
        gain, bias = (kernel.read_vector(self.limits, row * self.limits.strides[0] + channel) for row in (0, 1))
        return (~(size < gain.fma(power, bias)) & kernel.mask(count)).any()
