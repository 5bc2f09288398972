"""Placing short-lived buffers in one arena.

No arena is smaller than the bytes that are in use at the busiest step. Finding the smallest is NP-hard, so the planner
places the buffers greedily in one order after another, and stops when it meets that bound or has spent its effort.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

_Whole = TypeVar("_Whole")  # an integer, a dimension, an array of them or the like

_MAX_RETRIES = 40
_EFFORT = 100_000  # buffers and neighbours that all retries together may visit


class Lifetime(NamedTuple):
    """`size` bytes, in use from step `first` to step `last` inclusive."""

    size: int
    first: int
    last: int


def ceil_div(dividend: _Whole, divisor: _Whole | int) -> _Whole:
    return -(-dividend // divisor)  # type: ignore[operator]


def align(size: _Whole, alignment: _Whole | int) -> _Whole:
    return ceil_div(size, alignment) * alignment  # type: ignore[operator, return-value]


class _Packer:
    def __init__(self, buffers: Sequence[Lifetime], alignment: int) -> None:
        self.sizes = [align(buffer.size, alignment) for buffer in buffers]
        self.by_birth = sorted(range(len(buffers)), key=lambda index: (buffers[index].first, -buffers[index].size))
        self.neighbours: list[list[int]] = [[] for _ in buffers]
        self.bound = 0
        live: list[int] = []
        for index in self.by_birth:
            live = [other for other in live if buffers[other].last >= buffers[index].first]
            for other in live:
                self.neighbours[other].append(index)
            self.neighbours[index] += live
            live.append(index)
            self.bound = max(self.bound, sum(self.sizes[other] for other in live))

    def place(self, order: Iterable[int], ceiling: int = 0) -> list[int]:
        offsets: dict[int, int] = {}
        for index in order:
            placed = (other for other in self.neighbours[index] if other in offsets)
            taken = sorted((offsets[other], offsets[other] + self.sizes[other]) for other in placed)
            offsets[index] = _tightest_place(self.sizes[index], taken, ceiling)
        return [offsets[index] for index in range(len(self.sizes))]

    def attempts(self) -> Iterator[list[int]]:
        yield self.place(self.by_birth)
        yield self.place(self.by_birth, self.bound)
        order = sorted(self.by_birth, key=lambda index: -self.sizes[index])
        visits = len(order) + sum(map(len, self.neighbours))
        for retry in range(min(_EFFORT // visits + 1, _MAX_RETRIES)):
            offsets = self.place(order, self.bound if retry % 2 else 0)
            yield offsets
            # The buffer that stuck out furthest chooses first next time.
            highest = max(order, key=lambda index: offsets[index] + self.sizes[index])
            order.remove(highest)
            order.insert(0, highest)


def _tightest_place(size: int, taken: Iterable[tuple[int, int]], ceiling: int) -> int:
    """In the smallest gap that fits, or else on top. One that hangs from the ceiling leaves the gap whole."""
    gaps, top = [], 0
    for start, end in taken:
        gaps.append((start - top, top))
        top = max(top, end)
    gaps.append((ceiling - top, ceiling - size if top else 0))
    return min((gap for gap in gaps if gap[0] >= size), default=(0, top))[1]


def plan_memory(buffers: Sequence[Lifetime], alignment: int = 64) -> tuple[list[int], int]:
    """Each buffer's offset, and the arena's size."""
    packer, results = _Packer(buffers, alignment), []
    for offsets in packer.attempts():
        total = max((offset + size for offset, size in zip(offsets, packer.sizes, strict=True)), default=0)
        results.append((offsets, total))
        if total == packer.bound:
            break
    return min(results, key=lambda result: result[1])
