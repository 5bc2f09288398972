"""Writing into a tensor at the cells that other tensors name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from lowtide.ir.ops.base import Unquantized, along, checked_indices, replaced
from lowtide.ir.types import BOOL, INT32, INT64, TensorType

Combination: TypeAlias = Literal["set", "add", "mul", "maximum", "minimum"]

_COMBINATIONS = {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


@dataclass(frozen=True)
class Put(Unquantized, name="put"):
    """`x`, with each element of `updates` written to, or combined with, the cell that its indices name.

    The inputs are `x`, `updates`, and int32 or int64 indices for each of `axes`. `updates` has the shape of `x`, but
    any length on the first of `axes` and 1 on the rest. Vectors of that length name whole slices. A single axis may
    instead have indices that stretch to the shape of `updates`. The last write wins. An index out of range is an
    error. With `wraps`, a negative one counts from the end.
    """

    axes: tuple[int, ...]
    combine: Combination = "set"
    wraps: bool = False

    def infer(self, x: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        self.require_axes(self.axes, x)
        self.require_same_dtype(x, updates)
        self.require(self.combine == "set" or x.dtype != BOOL, "cannot {} booleans", self.combine)
        self.require(updates.rank == x.rank and len(indices) == len(self.axes), "{} cannot update {}", updates, x)
        slices = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        self.require(replaced(updates.shape, self.axes[0], 1) == slices, "{} cannot update {}", updates, x)
        for index in indices:
            if index.rank == 1:
                suits = index.shape[0] == updates.shape[self.axes[0]]
            else:
                suits = len(indices) == 1 and self.broadcast(index.shape, updates.shape) == updates.shape
            self.require(suits and index.dtype in (INT32, INT64), "{} cannot place {}", index, updates)
        return x

    def evaluate(self, x: np.ndarray, updates: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        cells = list(np.indices(updates.shape, sparse=True))
        for axis, index in zip(self.axes, indices, strict=True):
            index = along(index, self.axes[0], x.ndim) if index.ndim == 1 else index
            index = np.where(index < 0, index + x.shape[axis], index) if self.wraps else index
            cells[axis] = np.broadcast_to(checked_indices(index, x.shape[axis]), updates.shape)
        result = x.copy()
        if self.combine == "set":
            result[tuple(cells)] = updates
        else:
            _COMBINATIONS[self.combine].at(result, tuple(cells), updates)
        return result
