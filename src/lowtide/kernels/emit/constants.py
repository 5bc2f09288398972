"""Laying out a region that is only read, and filling it. Weights are packed here, one buffer at a time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lowtide.ir.dims import static
from lowtide.ir.memory import align
from lowtide.kernels.abi import BUFFER_ALIGNMENT
from lowtide.kernels.place.views import Buffer, lookup_table


@dataclass(frozen=True)
class Constants:
    """The buffers of a read-only region, with their offsets."""

    offsets: dict[Buffer, int]
    size: int

    @staticmethod
    def of(buffers: Iterable[Buffer]) -> Constants:
        """In the order of use, so that prefetching runs on from one layer into the next."""
        offsets, size = {}, 0
        for buffer in sorted(buffers, key=lambda buffer: buffer.is_cold):
            offsets[buffer], size = size, align(size + static(buffer.size), BUFFER_ALIGNMENT)
        return Constants(offsets, size)

    def followed_by(self, words: np.ndarray) -> Constants:
        buffer = lookup_table(words).buffer
        return Constants(self.offsets | {buffer: self.size}, self.size + words.nbytes)

    def write(self, memory: np.ndarray) -> None:
        for buffer, offset in self.offsets.items():
            assert buffer.fill
            buffer.fill(memory[offset : offset + static(buffer.size)])
