"""Placing short-lived buffers in one arena."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple


class Lifetime(NamedTuple):
    """`size` bytes, in use from step `first` to step `last` inclusive."""

    size: int
    first: int
    last: int


def align(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def plan_memory(buffers: Sequence[Lifetime], alignment: int = 64) -> tuple[list[int], int]:
    """Each buffer's offset, and the arena's size. A buffer takes the tightest gap that is free when it is born."""
    offsets = [0] * len(buffers)
    live: list[tuple[int, int, int]] = []  # offset, end and last step, by offset
    total = 0
    for index in sorted(range(len(buffers)), key=lambda index: (buffers[index].first, -buffers[index].size)):
        size, first, last = buffers[index]
        size = align(size, alignment)
        live = [entry for entry in live if entry[2] >= first]
        starts = [0, *(end for _, end, _ in live)]
        gaps = [(offset - start, start) for start, (offset, _, _) in zip(starts, live, strict=False)]
        _, offsets[index] = min((gap for gap in gaps if gap[0] >= size), default=(0, starts[-1]))
        bisect.insort(live, (offsets[index], offsets[index] + size, last))
        total = max(total, offsets[index] + size)
    return offsets, total
