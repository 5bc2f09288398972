"""Operators in which a cell of the result depends on much of an axis: sorting, running totals and spectra."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from lowtide.ir.dims import Dim, lower_bound, static, upper_bound
from lowtide.ir.ops.base import Op, Order, Unquantized, replaced
from lowtide.ir.types import BOOL, INT64, TensorType

Cumulation: TypeAlias = Literal["add", "mul", "maximum", "minimum", "logaddexp"]

_LONGEST_SORT = (1 << 31) - 1


@dataclass(frozen=True)
class ArgSort(Unquantized, name="arg_sort"):
    """The int64 positions of the first `count` cells of `axis`, once it is sorted. NaN is the greatest value.

    Equal cells keep their order. Without `stable` they need not, as in `topk`.
    """

    axis: int
    count: Dim
    descending: bool = False
    stable: bool = True

    def infer(self, x: TensorType) -> TensorType:
        self.require_axes([self.axis], x)
        length = x.shape[self.axis]
        self.require(x.dtype != BOOL and lower_bound(self.count - length) <= 0, "cannot sort {} of {}", self.count, x)
        self.require(upper_bound(length) <= _LONGEST_SORT, "sorts at most {:,} cells", _LONGEST_SORT)
        return TensorType(replaced(x.shape, self.axis, self.count), INT64)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        if self.descending:  # from the far end, so that reversing the order again leaves ties as they were
            order = x.shape[self.axis] - 1 - np.flip(np.flip(x, self.axis).argsort(self.axis, "stable"), self.axis)
        else:
            order = x.argsort(self.axis, "stable")
        return order.take(np.arange(static(self.count)), self.axis)

    def permuted(self, order: Order) -> Op:
        return replace(self, axis=order.index(self.axis))


@dataclass(frozen=True)
class Cumulate(Unquantized, name="cumulate"):
    """Each cell combined with all before it on `axis`. Floats are combined in float64, and NaN wins."""

    combine: Cumulation
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        self.require_axes([self.axis], x)
        self.require(x.is_float if self.combine == "logaddexp" else x.dtype != BOOL, "cannot {} {}", self.combine, x)
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        function: np.ufunc = getattr(np, "multiply" if self.combine == "mul" else self.combine)
        return function.accumulate(x.astype(np.float64) if x.dtype.kind == "f" else x, self.axis)

    def permuted(self, order: Order) -> Op:
        return replace(self, axis=order.index(self.axis))


@dataclass(frozen=True)
class Fourier(Unquantized, name="fourier"):
    """The discrete Fourier transform of `length` points along the last axis, unscaled.

    The axis before it has the real part, and then the imaginary part if there is one. `from_real` gives the first
    `length // 2 + 1` frequencies. `to_real` is the inverse transform of those.
    """

    kind: Literal["complex", "from_real", "to_real"]
    length: int

    def infer(self, x: TensorType) -> TensorType:
        self.require_float(x)
        signal, half = (1, self.length), (2, self.length // 2 + 1)
        ends = {"complex": [(2, self.length)] * 2, "from_real": [signal, half], "to_real": [half, signal]}
        given, result = ends[self.kind]
        self.require(self.length > 0 and x.shape[-2:] == given, "{} does not suit {}", self, x)
        return x.with_shape((*x.shape[:-2], *result))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        real, *imaginary = np.moveaxis(x.astype(np.float64), -2, 0)
        if self.kind == "to_real":
            return np.fft.irfft(real + 1j * imaginary[0], self.length, norm="forward")[..., None, :]
        spectrum = np.fft.fft(real + 1j * imaginary[0]) if imaginary else np.fft.rfft(real)
        return np.stack([spectrum.real, spectrum.imag], -2)
