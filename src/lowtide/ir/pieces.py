"""Bytes that are gathered only when they are written to their place, so that weights are not copied on the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Pieces:
    """`size` bytes, which are zero but for each array at its offset. An array may have any strides."""

    arrays: Sequence[tuple[int, np.ndarray]]
    size: int

    def __len__(self) -> int:
        return self.size

    def write(self, zeroed: bytearray | memoryview) -> None:
        for offset, array in self.arrays:
            np.ndarray(array.shape, array.dtype, zeroed, offset)[...] = array


@dataclass(frozen=True)
class Tail:
    """The bytes of `whole` from `start` on. A file stores `whole` once for all of its tails."""

    whole: Pieces
    start: int

    def __len__(self) -> int:
        return self.whole.size - self.start
