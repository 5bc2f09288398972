"""Matrices of 4-bit or 8-bit integers, with a scale for each block of consecutive weights in a row."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lowtide.ir.memory import ceil_div
from lowtide.ir.types import FLOAT32, INT8, UINT8, DType

BLOCK_UNIT = 8  # a block that is less than a whole row is a multiple of this, so that it fills 32-bit words
NIBBLE_ZERO = 8  # the stored nibble that stands for 0
ACTIVATION_BLOCK = 32  # consecutive activations that kernels round with one scale
ROTATION = ACTIVATION_BLOCK  # consecutive terms that one Hadamard transform mixes
ROUNDED_PEAK = 127  # the integer that the largest of a block of activations is rounded to
LEAST_PEAK = 1e-30  # a block of smaller activations is scaled as if it had this one, so that no scale is subnormal


def stored_layout(bits: int, depth: int) -> tuple[int, DType]:
    """The length and the dtype of a stored row of `depth` weights."""
    return (depth, INT8) if bits == 8 else (ceil_div(depth, 2), UINT8)


def stored_values(steps: np.ndarray, bits: int) -> np.ndarray:
    """Rows of integers as they are stored."""
    steps = steps.astype(INT8, copy=False)
    if bits == 8:
        return steps
    nibbles = (np.pad(steps, [(0, 0), (0, steps.shape[1] % 2)]) + NIBBLE_ZERO).view(UINT8)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def in_blocks(rows: np.ndarray, block: int) -> np.ndarray:
    """With the last axis split into blocks, of which zeros fill the last."""
    *leading, depth = rows.shape
    if depth % block:
        rows = np.pad(rows, [*[(0, 0)] * len(leading), (0, -depth % block)])
    return rows.reshape(*leading, ceil_div(depth, block), block)


def from_blocks(blocks: np.ndarray, depth: int) -> np.ndarray:
    *leading, count, block = blocks.shape
    return blocks.reshape(*leading, count * block)[..., :depth]


def rotated(rows: np.ndarray) -> np.ndarray:
    """Each block of the last axis times Sylvester's Hadamard matrix, scaled so that it is its own inverse.

    Rotating both operands keeps their product, and spreads an outlier over its block.
    """
    indices = np.arange(ROTATION)
    signs = (-1.0) ** np.bitwise_count(indices[:, None] & indices)
    return np.reshape(rows.reshape(-1, ROTATION) @ (signs / math.sqrt(ROTATION)).astype(FLOAT32), rows.shape)


def rounded_in_blocks(x: np.ndarray, block: int) -> np.ndarray:
    """Activations, with each block at whole steps of its own scale. One that has NaN or an infinity becomes NaN."""
    blocks = in_blocks(x, block)
    peaks = np.maximum(np.abs(blocks).max(-1, keepdims=True), LEAST_PEAK)
    return from_blocks(np.rint(blocks * (ROUNDED_PEAK / peaks)) * (peaks * (1 / ROUNDED_PEAK)), x.shape[-1])


@dataclass(frozen=True, eq=False)
class BlockMatrix:
    """Rows of `depth` weights, each of which is `step * scale + offset` with the scale and offset of its block.

    With 8 `bits`, `values` has the steps as int8. With 4, each uint8 has two steps from -8 to 7, plus 8, and the
    earlier one is its low half. `scales` and `offsets` are rows by blocks, and a row's last block may be short.
    With `units`, which has a number for each row, the scales are bytes that count their row's unit.
    If it `is_rotated`, all that describes the `rotated` rows.
    """

    bits: int
    depth: int
    block: int
    values: np.ndarray
    scales: np.ndarray
    units: np.ndarray | None = None
    offsets: np.ndarray | None = None
    is_rotated: bool = False

    @property
    def parts(self) -> list[np.ndarray]:
        return [part for part in (self.values, self.scales, self.units, self.offsets) if part is not None]

    def steps(self) -> np.ndarray:
        """The integers, as int8."""
        if self.bits == 8:
            return self.values
        nibbles = np.stack([self.values & 15, self.values >> 4], -1)
        return from_blocks(nibbles, self.depth).view(INT8) - NIBBLE_ZERO

    def real_scales(self) -> np.ndarray:
        return self.scales.astype(FLOAT32) * (1 if self.units is None else self.units[:, None])

    def real(self) -> np.ndarray:
        blocks = in_blocks(self.steps(), self.block) * self.real_scales()[..., None]
        if self.offsets is not None:
            blocks += self.offsets.astype(FLOAT32)[..., None]
        rows = from_blocks(blocks, self.depth)
        return rotated(rows) if self.is_rotated else rows
