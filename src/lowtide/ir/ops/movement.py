"""Operators that move elements without changing them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir.dims import Dim, Shape, lower_bound, product, static
from lowtide.ir.ops.base import Op, Order, checked_indices, reorder, replaced
from lowtide.ir.types import INT32, INT64, TensorType


@dataclass(frozen=True)
class Movement(Op):
    @property
    def selects(self) -> bool:
        return True


@dataclass(frozen=True)
class Reshape(Movement, name="reshape"):
    """The same elements in row-major order."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        self.require(product(self.shape) == x.size, "{} does not fit shape {}", x, self.shape)
        return x.with_shape(self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(tuple(map(static, self.shape)))


@dataclass(frozen=True)
class Transpose(Movement, name="transpose"):
    """Result axis `i` is input axis `order[i]`."""

    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        self.require(sorted(self.order) == list(range(x.rank)), "{} does not order the axes of {}", self.order, x)
        return x.with_shape(reorder(x.shape, self.order))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.order)


@dataclass(frozen=True)
class Slice(Movement, name="slice"):
    """On each axis, `sizes` cells from `starts`, `steps` apart. A negative step walks backwards."""

    starts: Shape
    sizes: Shape
    steps: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        for entries in (self.starts, self.sizes, self.steps):
            self.require_per_axis(entries, x)
        for start, size, step, length in zip(self.starts, self.sizes, self.steps, x.shape, strict=True):
            ends = (start, start + (size - 1) * step)
            # A dynamic slice is checked when its symbols are bound.
            inside = all(0 <= end < length for end in ends if isinstance(end, int) and isinstance(length, int))
            self.require(step != 0 and (inside or lower_bound(size) == 0), "{} reaches outside {}", self, x)
        return x.with_shape(self.sizes)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        x = x[tuple(slice(start, None, step) for start, step in zip(self.starts, self.steps, strict=True))]
        return x[tuple(slice(size) for size in self.sizes)]

    def permuted(self, order: Order) -> Op:
        return Slice(reorder(self.starts, order), reorder(self.sizes, order), reorder(self.steps, order))


@dataclass(frozen=True)
class Pad(Movement, name="pad"):
    """Add cells that hold `value` before and after each axis."""

    pads: tuple[tuple[Dim, Dim], ...]
    value: float = 0.0

    def infer(self, x: TensorType) -> TensorType:
        self.require_per_axis(self.pads, x)
        self.require(all(lower_bound(pad) >= 0 for pair in self.pads for pad in pair), "{} is negative", self.pads)
        return x.with_shape(tuple(dim + low + high for dim, (low, high) in zip(x.shape, self.pads, strict=True)))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.pad(x, [(static(low), static(high)) for low, high in self.pads], constant_values=self.value)

    def permuted(self, order: Order) -> Op:
        return replace(self, pads=reorder(self.pads, order))


@dataclass(frozen=True)
class Concat(Movement, name="concat"):
    """The inputs, one after another along `axis`."""

    axis: int

    def infer(self, first: TensorType, *rest: TensorType) -> TensorType:
        self.require_axes([self.axis], first)
        self.require_same_dtype(first, *rest)
        length = first.shape[self.axis]
        for other in rest:
            alike = replaced(other.shape, self.axis, 0) == replaced(first.shape, self.axis, 0)
            self.require(alike and other.rank == first.rank, "cannot join {} and {}", first, other)
            length = length + other.shape[self.axis]
        return first.with_shape(replaced(first.shape, self.axis, length))

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return np.concatenate(inputs, self.axis)

    def permuted(self, order: Order) -> Op:
        return Concat(order.index(self.axis))


@dataclass(frozen=True)
class Broadcast(Movement, name="broadcast"):
    """Stretch axes of size 1 to `shape`, which has the input's rank."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        self.require(self.broadcast(x.shape, self.shape) == self.shape, "cannot stretch {} to {}", x, self.shape)
        return x.with_shape(self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, tuple(map(static, self.shape)))

    def permuted(self, order: Order) -> Op:
        return Broadcast(reorder(self.shape, order))


@dataclass(frozen=True)
class Indexed(Movement):
    """Takes `x` and int32 or int64 `indices` along `axis`. An index below zero or past the end is an error."""

    axis: int

    def require_indices(self, x: TensorType, indices: TensorType, rank: int) -> None:
        self.require_axes([self.axis], x)
        self.require(indices.dtype in (INT32, INT64) and indices.rank == rank, "{} cannot index {}", indices, x)

    def permuted(self, order: Order) -> Op:
        return replace(self, axis=order.index(self.axis))


@dataclass(frozen=True)
class Take(Indexed, name="take"):
    """The slices that a vector of indices names: `index_select` and embeddings."""

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        self.require_indices(x, indices, 1)
        return x.with_shape(replaced(x.shape, self.axis, indices.shape[0]))

    def evaluate(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return x.take(checked_indices(indices, x.shape[self.axis]), self.axis)


@dataclass(frozen=True)
class Gather(Indexed, name="gather"):
    """One element for each index. On the other axes, `indices` has the shape of `x`."""

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        self.require_indices(x, indices, x.rank)
        alike = replaced(x.shape, self.axis, 0) == replaced(indices.shape, self.axis, 0)
        self.require(alike, "{} cannot index {}", indices, x)
        return x.with_shape(indices.shape)

    def evaluate(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return np.take_along_axis(x, checked_indices(indices, x.shape[self.axis]), self.axis)


@dataclass(frozen=True)
class Scatter(Indexed, name="scatter"):
    """Zeros, `size` long on `axis`, with each element of `x` put at its index: max unpooling. The last write wins."""

    size: Dim

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        self.require_indices(x, indices, x.rank)
        self.require(indices.shape == x.shape, "{} cannot place {}", indices, x)
        return x.with_shape(replaced(x.shape, self.axis, self.size))

    def evaluate(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        result = np.zeros(replaced(x.shape, self.axis, static(self.size)), x.dtype)
        np.put_along_axis(result, checked_indices(indices, static(self.size)), x, self.axis)
        return result
