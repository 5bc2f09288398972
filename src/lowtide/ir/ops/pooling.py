"""Operators that read a window on each axis. An axis whose entry is None passes through."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lowtide.ir.dims import Shape, upper_bound
from lowtide.ir.ops.base import Op, Order, along, reorder
from lowtide.ir.types import INT64, TensorType
from lowtide.ir.windows import Sampling, Window


def _taps(window: Window, length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For the first, second, ... cell of every output's window: where it is, and whether the window has it."""
    first, count = window.cells(length)
    for tap in range(count.max()):
        yield np.minimum(first + tap * window.dilation, length - 1), tap < count


def _pooled_shape(op: Op, windows: tuple[Window | None, ...], x: TensorType) -> Shape:
    op.require_float(x)
    op.require_per_axis(windows, x)
    shape = tuple(w.output_size(dim) if w else dim for w, dim in zip(windows, x.shape, strict=True))
    filled = all(min(upper_bound(x.shape[axis]), upper_bound(shape[axis])) > 0 for axis in _used_axes(windows))
    op.require(filled, "the windows leave no output from {}", x)
    return shape


def _used_axes(entries: tuple[object, ...]) -> Order:
    return tuple(axis for axis, entry in enumerate(entries) if entry)


@dataclass(frozen=True)
class Pool(Op, name="pool"):
    """The maximum or the average of each window. NaN wins a maximum, and a window without cells gives -inf.

    An average divides by `divisor`, or else by the product of each axis's `divisors`.
    """

    kind: Literal["max", "average"]
    windows: tuple[Window | None, ...]
    divisor: int | None = None

    @property
    def selects(self) -> bool:
        return self.kind == "max"

    @property
    def axes(self) -> Order:
        return _used_axes(self.windows)

    def infer(self, x: TensorType) -> TensorType:
        self.require(self.divisor != 0, "the divisor is zero")
        return x.with_shape(_pooled_shape(self, self.windows, x))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        combine, neutral = (np.maximum, -np.inf) if self.kind == "max" else (np.add, 0.0)
        x = x.astype(np.float64)
        for axis, window in enumerate(self.windows):
            if window is None:
                continue
            length = x.shape[axis]
            total = np.full_like(x.take(window.cells(length)[0], axis, mode="clip"), neutral)
            for cell, present in _taps(window, length):
                total = combine(total, np.where(along(present, axis, x.ndim), x.take(cell, axis), neutral))
            if self.kind == "average" and self.divisor is None:
                total /= along(window.divisors(length), axis, x.ndim)
            x = total
        return x / (self.divisor or 1)

    def permuted(self, order: Order) -> Op:
        return replace(self, windows=reorder(self.windows, order))


@dataclass(frozen=True)
class PoolIndices(Op, name="pool_indices"):
    """Where each window's maximum is, as a row-major int64 index over the axes that have a window.

    As in PyTorch, the first of equal values wins, and the last NaN.
    """

    windows: tuple[Window | None, ...]

    @property
    def axes(self) -> Order:
        return _used_axes(self.windows)

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(_pooled_shape(self, self.windows, x), INT64)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        windows = {axis: window for axis, window in enumerate(self.windows) if window}
        index, best = np.array(0), np.array(-np.inf)
        for axis, window in windows.items():
            index = index * x.shape[axis] + along(window.cells(x.shape[axis])[0], axis, x.ndim)
        for taps in itertools.product(*(_taps(window, x.shape[axis]) for axis, window in windows.items())):
            value, position, valid = x, np.array(0), np.array(True)
            for axis, (cell, present) in zip(windows, taps, strict=True):
                value = value.take(cell, axis)
                position = position * x.shape[axis] + along(cell, axis, x.ndim)
                valid = valid & along(present, axis, x.ndim)
            wins = valid & ((value > best) | np.isnan(value))
            index, best = np.where(wins, position, index), np.where(wins, value, best)
        return np.broadcast_to(index, self.infer(TensorType(x.shape, x.dtype)).sizes)

    def permuted(self, order: Order) -> Op | None:
        keeps_numbering = tuple(axis for axis in order if self.windows[axis]) == self.axes
        return PoolIndices(reorder(self.windows, order)) if keeps_numbering else None


@dataclass(frozen=True)
class Resize(Op, name="resize"):
    """Nearest or linear resampling, axis by axis."""

    samplings: tuple[Sampling | None, ...]

    @property
    def selects(self) -> bool:
        return all(sampling.mode.startswith("nearest") for sampling in self.samplings if sampling)

    @property
    def axes(self) -> Order:
        return _used_axes(self.samplings)

    def infer(self, x: TensorType) -> TensorType:
        self.require_per_axis(self.samplings, x)
        self.require(self.selects or x.is_float, "cannot blend {}", x)
        shape = tuple(s.outputs if s else dim for s, dim in zip(self.samplings, x.shape, strict=True))
        lengths = [sizes[axis] for sizes in (shape, x.shape) for axis in self.axes]
        self.require(0 not in lengths, "cannot resample {} to {}", x, shape)
        return x.with_shape(shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        for axis, sampling in enumerate(self.samplings):
            if sampling:
                low, high, weight = sampling.sources(x.shape[axis])
                weight = along(weight, axis, x.ndim)
                near = x.take(low, axis)
                x = near if sampling.mode.startswith("nearest") else near * (1 - weight) + x.take(high, axis) * weight
        return x

    def permuted(self, order: Order) -> Op:
        return Resize(reorder(self.samplings, order))
