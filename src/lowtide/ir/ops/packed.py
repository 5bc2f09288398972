"""Operators on a matrix of small integers, which stays packed: a linear layer and an embedding."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lowtide.ir.blocks import BLOCK_UNIT, ROTATION, BlockMatrix, rotated, rounded_in_blocks, stored_layout
from lowtide.ir.memory import ceil_div
from lowtide.ir.ops.base import Op
from lowtide.ir.ops.movement import Take
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8, TensorType


@dataclass(frozen=True)
class Packed(Op):
    """After its first input come the constants of a `BlockMatrix`: values, scales, and any units and offsets."""

    bits: int
    depth: int
    block: int
    has_units: bool = False
    has_offsets: bool = False
    is_rotated: bool = False

    @property
    def parts(self) -> int:
        """How many inputs hold the matrix."""
        return 2 + self.has_units + self.has_offsets

    def matrix(self, *parts: np.ndarray) -> BlockMatrix:
        units = parts[2] if self.has_units else None
        offsets = parts[self.parts - 1] if self.has_offsets else None
        return BlockMatrix(self.bits, self.depth, self.block, parts[0], parts[1], units, offsets, self.is_rotated)

    def require_matrix(self, *parts: TensorType) -> None:
        self.require(len(parts) == self.parts, "it has {} tensors for its weights", len(parts))
        self.require(self.bits in (4, 8), "weights have 4 or 8 bits, not {}", self.bits)
        self.require(0 < self.block <= self.depth, "a block of {} does not suit rows of {}", self.block, self.depth)
        self.require(self.block == self.depth or self.block % BLOCK_UNIT == 0, "blocks of {} are uneven", self.block)
        is_whole = self.depth % ROTATION == self.block % ROTATION == 0
        self.require(is_whole or not self.is_rotated, "blocks of {} cannot be rotated", self.block)
        (values, scales, *rest), (width, dtype) = parts, stored_layout(self.bits, self.depth)
        fits = values.is_static and values.shape[1:] == (width,) and values.dtype == dtype and values.size
        self.require(fits, "{} is not rows of {} weights", values, self.depth)
        shape = (values.shape[0], ceil_div(self.depth, self.block))
        dtypes = (INT8, UINT8) if self.has_units else (FLOAT32, FLOAT16, BFLOAT16)
        self.require(scales.shape == shape and scales.dtype in dtypes, "scales {} do not suit {}", scales, values)
        wanted = [TensorType(shape[:1], FLOAT32)] * self.has_units + [TensorType(shape, FLOAT32)] * self.has_offsets
        self.require(rest == wanted, "the units or the offsets do not suit {}", values)


@dataclass(frozen=True)
class PackedLinear(Packed, name="packed_linear"):
    """`x @ matrix.T + bias` over the last axis of `x`, in float32. The optional `bias` is the last input.

    With `rounding`, each row of `x` is first rounded to 8 bits as it comes, with a scale for every `rounding`
    consecutive terms. That is dynamic quantization, and implementations differ in where they put the steps. If the
    matrix is rotated, so is `x` while it is rounded.
    """

    rounding: int = 0

    def infer(self, x: TensorType, *rest: TensorType) -> TensorType:
        self.require_matrix(*rest[: self.parts])
        rows, biases = rest[0].shape[0], rest[self.parts :]
        self.require(x.dtype == FLOAT32 and x.shape[-1:] == (self.depth,), "rows of {} do not suit {}", self.depth, x)
        self.require(biases in ((), (TensorType((rows,), FLOAT32),)), "the bias does not suit {} outputs", rows)
        nests = self.rounding in (0, self.depth) or self.block == self.depth or self.block % self.rounding == 0
        is_even = self.rounding == self.depth or self.rounding % BLOCK_UNIT == 0
        valid = 0 <= self.rounding <= self.depth and is_even and nests
        self.require(valid, "rounding by {} does not suit blocks of {}", self.rounding, self.block)
        return x.with_shape((*x.shape[:-1], rows))

    def evaluate(self, x: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        if self.rounding and self.is_rotated:
            x = rotated(rounded_in_blocks(rotated(x), self.rounding))
        elif self.rounding:
            x = rounded_in_blocks(x, self.rounding)
        return np.asarray(sum(rest[self.parts :], x @ self.matrix(*rest).real().T))


@dataclass(frozen=True)
class PackedTake(Packed, name="packed_take"):
    """The rows that a vector of indices names, in float32. An index below zero or past the end is an error."""

    def infer(self, indices: TensorType, *parts: TensorType) -> TensorType:
        self.require_matrix(*parts)
        return Take(0).infer(TensorType((parts[0].shape[0], self.depth), FLOAT32), indices)

    def evaluate(self, indices: np.ndarray, *parts: np.ndarray) -> np.ndarray:
        return self.matrix(*(Take(0).evaluate(part, indices) for part in parts)).real()
