"""Giving each buffer its offset in a region."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.errors import FormatError
from lowtide.ir.memory import Lifetime, align, plan_memory
from lowtide.kernels.abi import Region
from lowtide.kernels.steps import Step
from lowtide.kernels.views import Buffer

ALIGNMENT = 64
MAX_ARENA_BYTES = 1 << 38
_AFFORDABLE_ARENA = 32 << 20


@dataclass(frozen=True)
class Constants:
    """The buffers of a read-only region, with their offsets."""

    offsets: dict[Buffer, int]
    size: int

    @staticmethod
    def of(buffers: Iterable[Buffer], start: int = 0) -> Constants:
        """In the order of use, so that prefetching runs on from one layer into the next."""
        offsets, size = {}, align(start, ALIGNMENT)
        for buffer in sorted(buffers, key=lambda buffer: buffer.is_cold):
            offsets[buffer], size = size, align(size + buffer.size, ALIGNMENT)
        return Constants(offsets, size)

    def write(self, memory: np.ndarray) -> None:
        for buffer, offset in self.offsets.items():
            assert buffer.content
            values = buffer.content()
            memory[offset : offset + buffer.size].view(values.dtype).reshape(values.shape)[...] = values


@dataclass(frozen=True)
class Scratch:
    """The buffers of a region that is written. Its size has spare bytes for dot products to read past a row."""

    offsets: dict[Buffer, int]
    size: int

    @staticmethod
    def of(uses: Sequence[dict[Buffer, int]], *, by_size: bool = False) -> Scratch:
        """From the sizes of the buffers in use at each moment. With `by_size`, only equal sizes share a place."""
        groups: dict[int, dict[Buffer, Lifetime]] = defaultdict(dict)
        for moment, sizes in enumerate(uses):
            for buffer, size in sizes.items():
                lifetimes = groups[size if by_size else 0]
                lifetimes[buffer] = lifetimes.get(buffer, Lifetime(size, moment, moment))._replace(last=moment)
        offsets, start = {}, 0
        for lifetimes in groups.values():
            places, size = plan_memory(list(lifetimes.values()), ALIGNMENT)
            offsets.update({buffer: start + place for buffer, place in zip(lifetimes, places, strict=True)})
            start += size
        return Scratch(offsets, start + ALIGNMENT)


def place_arena(steps: Sequence[Step], threads: int) -> Scratch:
    uses = [
        {it: it.size for it in step.buffers if it.region == Region.ARENA and it not in step.local} for step in steps
    ]
    # Threads cut tensors of one size alike, so each then writes over lines that its own cache holds.
    if threads > 1 and (arena := Scratch.of(uses, by_size=True)).size <= _AFFORDABLE_ARENA:
        return arena
    arena = Scratch.of(uses)
    if arena.size > MAX_ARENA_BYTES:
        raise FormatError(
            f"the model needs {arena.size >> 30:,} GiB of working memory; the limit is {MAX_ARENA_BYTES >> 30}"
        )
    return arena


def place_thread_memory(steps: Sequence[Step]) -> Scratch:
    stages = ((step.local, stage) for step in steps for stage in step.stages)
    return Scratch.of(
        [{it.buffer: local[it.buffer] for it in stage.operands if it.buffer in local} for local, stage in stages]
    )
