"""Strided views of buffers. Transposes, slices, broadcasts and most reshapes cost nothing on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lowtide.ir.dims import Dim, Shape, exact_quotient, lower_bound, product, static, upper_bound, usual
from lowtide.ir.ops import Order, reorder, replaced
from lowtide.ir.types import DType, Quant
from lowtide.kernels.abi import Region


@dataclass(eq=False)
class Buffer:
    """`size` bytes in a region. `fill` writes a constant buffer's bytes, once their memory exists."""

    region: int
    size: Dim
    fill: Callable[[np.ndarray], None] | None = None
    is_cold: bool = False  # read only for unusual values
    is_state: bool = False  # an input that the call also writes

    def content(self) -> np.ndarray:
        """The bytes of a constant buffer, in memory of their own."""
        assert self.fill
        self.fill(memory := np.zeros(static(self.size), np.uint8))
        return memory


@dataclass(frozen=True)
class View:
    """Strides and the offset count elements."""

    buffer: Buffer
    offset: Dim
    shape: Shape
    strides: Shape
    dtype: DType
    quant: Quant | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of a static view."""
        return tuple(map(static, self.shape))

    @cached_property
    def usual_size(self) -> int:
        return math.prod(map(usual, self.shape))

    @cached_property
    def nbytes(self) -> int:
        """The bytes of its distinct elements, at the usual sizes."""
        moving = (usual(size) for size, stride in zip(self.shape, self.strides, strict=True) if stride != 0)
        return math.prod(moving) * self.dtype.itemsize

    @cached_property
    def order(self) -> Order:
        """The axes from outermost to innermost in memory. Those that do not move come first."""
        farthest = [max(upper_bound(stride), -lower_bound(stride)) for stride in self.strides]
        moves = [stride if size not in (0, 1) else 0 for size, stride in zip(self.shape, farthest, strict=True)]
        return tuple(sorted(range(self.rank), key=lambda axis: -(moves[axis] or math.inf)))

    def is_contiguous_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def stores_like(self, other: View) -> bool:
        return (self.dtype, self.quant) == (other.dtype, other.quant)

    def transposed(self, order: Sequence[int]) -> View:
        return replace(self, shape=reorder(self.shape, order), strides=reorder(self.strides, order))

    def sliced(self, axis: int, start: Dim, size: Dim, step: int = 1) -> View:
        return replace(
            self,
            offset=self.offset + start * self.strides[axis],
            shape=replaced(self.shape, axis, size),
            strides=replaced(self.strides, axis, self.strides[axis] * step),
        )

    def broadcast(self, shape: Sequence[Dim]) -> View:
        strides = tuple(0 if size in (0, 1) else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=tuple(shape), strides=strides)

    def unstretched(self) -> View:
        """Without the repeats of a broadcast."""
        return replace(
            self, shape=tuple(size if step else 1 for size, step in zip(self.shape, self.strides, strict=True))
        )

    def reshaped(self, shape: Sequence[Dim]) -> View | None:
        """The same elements in row-major order, if strides can express that."""
        if 0 in self.shape:
            return replace(self, shape=tuple(shape), strides=(0,) * len(shape))
        runs = [(self.extent(group), self.strides[group[-1]]) for group in merge_axes(range(self.rank), [self])]
        strides: list[Dim] = []
        left: Dim | None = 1
        stride: Dim = 0
        for size in reversed(shape):
            if left == 1 and size != 1 and runs:
                left, stride = runs.pop()
            strides.append(stride)
            stride *= size
            # The outermost run takes all the axes that remain, whatever the form of their sizes.
            if runs and left is not None and (left := exact_quotient(left, size)) is None:
                return None
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def extent(self, axes: Iterable[int]) -> Dim:
        return product(self.shape[axis] for axis in axes)


def merge_axes(axes: Iterable[int], views: Sequence[View]) -> list[Order]:
    """Group consecutive `axes` that every view walks with a single stride. Axes of size 1 are left out."""
    shape = views[0].shape
    groups: list[Order] = []
    for axis in axes:
        if shape[axis] == 1:
            continue
        if groups and all(view.strides[groups[-1][-1]] == view.strides[axis] * shape[axis] for view in views):
            groups[-1] += (axis,)
        else:
            groups.append((axis,))
    return groups


def dense(
    shape: Sequence[Dim],
    dtype: DType,
    quant: Quant | None = None,
    order: Sequence[int] | None = None,
    region: int = Region.ARENA,
) -> View:
    """A view of a new buffer, with its axes in memory in `order`."""
    strides: list[Dim] = [0] * len(shape)
    size: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = size
        size *= shape[axis]
    return View(Buffer(region, size * dtype.itemsize), 0, tuple(shape), tuple(strides), dtype, quant)


def filled_weights(
    shape: Sequence[int],
    dtype: DType,
    fill: Callable[[np.ndarray], None],
    quant: Quant | None = None,
    region: int = Region.WEIGHTS,
) -> View:
    """Constants that `fill` writes into an array of this shape and type, so that they never exist twice."""
    view = dense(shape, dtype, quant, region=region)
    view.buffer.fill = lambda memory: fill(memory.view(dtype).reshape(shape))
    return view


def weights(
    shape: Sequence[int],
    dtype: DType,
    content: Callable[[], np.ndarray],
    quant: Quant | None = None,
    region: int = Region.WEIGHTS,
) -> View:
    def fill(array: np.ndarray) -> None:
        array[...] = np.reshape(content(), shape)

    return filled_weights(shape, dtype, fill, quant, region)


def lookup_table(values: np.ndarray) -> View:
    return weights(values.shape, values.dtype, lambda: values, region=Region.TABLES)
