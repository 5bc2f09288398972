"""Operators over whole axes. Axes are sorted and not negative; a reduced axis stays, with size 1."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lowtide.ir.ops.base import Op, Order, moved_axes, replaced
from lowtide.ir.types import BOOL, INT64, TensorType

_REDUCTIONS: dict[str, Callable[..., np.ndarray]] = {"sum": np.sum, "max": np.max, "min": np.min, "prod": np.prod}


@dataclass(frozen=True)
class Reduce(Op, name="reduce"):
    """Combine the cells along `axes`, in at least 32 bits. NaN wins a maximum and a minimum."""

    kind: Literal["sum", "mean", "max", "min", "prod"]
    axes: tuple[int, ...]

    @property
    def selects(self) -> bool:
        return self.kind in ("max", "min")

    def infer(self, x: TensorType) -> TensorType:
        self.require_axes(self.axes, x)
        self.require(x.is_float if self.kind == "mean" else x.dtype != BOOL, "cannot take the {} of {}", self.kind, x)
        self.require(not self.selects or all(x.shape[axis] != 0 for axis in self.axes), "{} is empty", x)
        return x.with_shape(tuple(1 if axis in self.axes else dim for axis, dim in enumerate(x.shape)))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        wide = x.astype(np.float64) if x.dtype.kind == "f" else x
        if self.kind == "mean":
            return wide.sum(self.axes, keepdims=True) / np.prod([x.shape[axis] for axis in self.axes])
        return _REDUCTIONS[self.kind](wide, self.axes, keepdims=True)

    def permuted(self, order: Order) -> Op:
        return replace(self, axes=moved_axes(self.axes, order))


@dataclass(frozen=True)
class ArgReduce(Op, name="arg_reduce"):
    """The int64 position of the first extreme along `axis`. NaN is the extreme."""

    kind: Literal["max", "min"]
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        self.require_axes([self.axis], x)
        self.require(x.dtype != BOOL and x.shape[self.axis] != 0, "{} has no extreme", x)
        return TensorType(replaced(x.shape, self.axis, 1), INT64)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.argmax(self.axis, keepdims=True) if self.kind == "max" else x.argmin(self.axis, keepdims=True)

    def permuted(self, order: Order) -> Op:
        return replace(self, axis=order.index(self.axis))


@dataclass(frozen=True)
class Softmax(Op, name="softmax"):
    """Softmax along `axis`, or its logarithm. A row of -inf gives NaN, or zeros if `masked`, as attention needs."""

    axis: int
    log: bool = False
    masked: bool = False

    def infer(self, x: TensorType) -> TensorType:
        self.require_float(x)
        self.require_axes([self.axis], x)
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        peak = x.max(self.axis, keepdims=True, initial=-np.inf)
        shifted = (x - peak).astype(np.float64)
        total = np.exp(shifted).sum(self.axis, keepdims=True)
        result = shifted - np.log(total) if self.log else np.exp(shifted) / total
        return np.where(self.masked & (peak == -np.inf), 0, result)

    def permuted(self, order: Order) -> Op:
        return replace(self, axis=order.index(self.axis))


@dataclass(frozen=True)
class Normalize(Op, name="normalize"):
    """`(x - mean) / sqrt(variance + epsilon)` over `axes`: layer, group and instance norm, less their affine part."""

    axes: tuple[int, ...]
    epsilon: float

    def infer(self, x: TensorType) -> TensorType:
        self.require_float(x)
        self.require_axes(self.axes, x)
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        wide = x.astype(np.float64)
        return (wide - wide.mean(self.axes, keepdims=True)) / np.sqrt(wide.var(self.axes, keepdims=True) + self.epsilon)

    def permuted(self, order: Order) -> Op:
        return replace(self, axes=moved_axes(self.axes, order))
