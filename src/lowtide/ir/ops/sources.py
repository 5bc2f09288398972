"""Operators that bring values into a graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from lowtide.errors import UnsupportedError
from lowtide.ir.dims import Dim, static
from lowtide.ir.ops.base import Op, Unquantized
from lowtide.ir.types import INT64, DType, TensorType


@dataclass(frozen=True)
class Input(Op, name="input"):
    """A tensor that the caller supplies."""

    label: str
    type: TensorType

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False)
class Constant(Op, name="constant"):
    """Stored values, never written to. With a quantization on the node, they are the stored integers."""

    data: np.ndarray

    def infer(self) -> TensorType:
        return TensorType(self.data.shape, self.data.dtype)

    def evaluate(self) -> np.ndarray:
        return self.data


@dataclass(frozen=True)
class Iota(Op, name="iota"):
    """`size` consecutive int64 values from `start`. It turns a dynamic dimension into data."""

    start: Dim
    size: Dim

    def infer(self) -> TensorType:
        return TensorType((self.size,), INT64)

    def evaluate(self) -> np.ndarray:
        return np.arange(static(self.size)) + static(self.start)


@dataclass(frozen=True)
class Operand:
    """In a foreign operator's arguments, the node's input at this position."""

    position: int


Argument: TypeAlias = "Operand | DType | bool | int | float | str | tuple[Argument, ...] | None"


@dataclass(frozen=True)
class Foreign(Unquantized, name="foreign"):
    """Result `index` of an ATen operator outside the IR, such as `aten.masked_scatter.default`.

    `arguments` has every argument of the operator's schema, in order. Only a stock kernel can run it.
    """

    operator: str
    arguments: tuple[Argument, ...]
    results: tuple[TensorType, ...]
    index: int = 0

    def infer(self, *inputs: TensorType) -> TensorType:
        self.require(0 <= self.index < len(self.results), "has no result {}", self.index)
        return self.results[self.index]

    def arguments_with(self, operands: Sequence[Any]) -> list[Any]:
        """The arguments, with these in the operands' places, and lists for tuples."""

        def resolved(argument: Argument) -> Any:
            if isinstance(argument, Operand):
                return operands[argument.position]
            return list(map(resolved, argument)) if isinstance(argument, tuple) else argument

        return list(map(resolved, self.arguments))

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        raise UnsupportedError(f"{self.operator} runs only as a stock ExecuTorch kernel")
