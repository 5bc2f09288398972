"""Bytes that are gathered only when they are written to their place, so that weights are not copied on the way."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Pieces:
    """`size` bytes, which are zero but for each array at its offset. An array may have any strides."""

    arrays: list[tuple[int, np.ndarray]]
    size: int

    def __len__(self) -> int:
        return self.size

    def move_to(self, zeroed: bytearray | memoryview) -> None:
        """It lets go of each array once that is written, so weights that nothing else holds are never there twice."""
        assert self.arrays, "these pieces have been moved already"
        self.arrays.sort(key=lambda piece: piece[1].nbytes)  # the largest are surest to go back to the system
        while self.arrays:
            offset, array = self.arrays.pop()
            np.ndarray(array.shape, array.dtype, zeroed, offset)[...] = array


@dataclass(frozen=True)
class Tail:
    """The bytes of `whole` from `start` on. A file stores `whole` once for all of its tails."""

    whole: Pieces
    start: int

    def __len__(self) -> int:
        return self.whole.size - self.start
