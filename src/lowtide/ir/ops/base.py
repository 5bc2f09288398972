"""What every operator defines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from lowtide.errors import GraphError, InputError
from lowtide.ir.dims import Shape
from lowtide.ir.types import TensorType

T = TypeVar("T")
Order = tuple[int, ...]

OPS: dict[str, type[Op]] = {}


@dataclass(frozen=True, eq=False)
class Op:
    """An operator's fields, type rule, NumPy meaning and behaviour under an axis permutation. It has one result.

    Operators speak of real numbers. On quantized tensors they mean: dequantize, compute, quantize to the node's type.
    """

    name: ClassVar[str]

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.name = name
            OPS[name] = cls

    @property
    def selects(self) -> bool:
        """Whether each result element is a copy of an input element, so that the input's quantization suits it."""
        return False

    def infer(self, *inputs: Any) -> TensorType:
        """The result's type, from the inputs' real types. Raises `GraphError`."""
        raise NotImplementedError

    def evaluate(self, *inputs: Any) -> np.ndarray:
        """The result. 16-bit floats arrive as float32, and the caller rounds the result to the node's type."""
        raise NotImplementedError

    def permuted(self, order: Order) -> Op | None:
        """The op that gives `transpose(result, order)` when each input of the result's rank is transposed alike."""
        return None

    def require(self, condition: object, problem: str, *values: object) -> None:
        if not condition:
            raise GraphError(f"{self.name}: {problem.format(*values)}")

    def require_axes(self, axes: Sequence[int], x: TensorType) -> None:
        ordered = list(axes) == sorted(set(axes))
        self.require(axes and ordered and axes[0] >= 0 and axes[-1] < x.rank, "axes {} do not suit {}", axes, x)

    def require_per_axis(self, values: Sequence[object], x: TensorType) -> None:
        self.require(len(values) == x.rank, "{} entries given for the axes of {}", len(values), x)

    def require_float(self, *inputs: TensorType) -> None:
        self.require(inputs[0].is_float, "needs a floating-point tensor, not {}", inputs[0])
        self.require_same_dtype(*inputs)

    def require_same_dtype(self, *inputs: TensorType) -> None:
        for other in inputs[1:]:
            self.require(other.dtype == inputs[0].dtype, "dtypes differ: {} and {}", inputs[0], other)

    def broadcast(self, *shapes: Shape) -> Shape:
        """Shapes of one rank, combined by stretching axes of size 1."""
        self.require(len({len(shape) for shape in shapes}) == 1, "ranks differ: {}", shapes)
        result = []
        for dims in zip(*shapes, strict=True):
            longer = {dim for dim in dims if dim != 1}
            self.require(len(longer) <= 1, "shapes do not broadcast: {}", shapes)
            result.append(longer.pop() if longer else 1)
        return tuple(result)


@dataclass(frozen=True, eq=False)
class Unquantized(Op):
    """An op that no target computes on quantized values, so that the quantizer leaves it in float."""


def checked_indices(indices: np.ndarray, length: int) -> np.ndarray:
    outside = indices[(indices < 0) | (indices >= length)]
    if outside.size:
        raise InputError(f"index {outside[0]} is out of range: it must be from 0 to {length - 1}")
    return indices


def indexed_place(axes: Sequence[int]) -> int:
    """Where NumPy and PyTorch put the axes of the indices into these sorted axes: in front, if they are apart."""
    return axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


def reorder(values: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(values[axis] for axis in order)


def inverse(order: Sequence[int]) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


def moved_axes(axes: Sequence[int], order: Order) -> Order:
    return tuple(sorted(order.index(axis) for axis in axes))


def replaced(values: Sequence[T], axis: int, value: T) -> tuple[T, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """A vector, shaped to broadcast along one axis."""
    return values.reshape(replaced((1,) * rank, axis, -1))
