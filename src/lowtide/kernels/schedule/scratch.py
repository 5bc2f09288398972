"""Giving each buffer that is written its place in working memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lowtide.errors import FormatError
from lowtide.ir.dims import static, usual
from lowtide.ir.memory import Lifetime, align, plan_memory
from lowtide.kernels.abi import BUFFER_ALIGNMENT, Region
from lowtide.kernels.deferred import Amount, deferred, greatest, greatest_of, if_below, least
from lowtide.kernels.place.views import Buffer
from lowtide.kernels.schedule.steps import Step

_LARGEST_ARENA = 1 << 38
_AFFORDABLE_ARENA = 32 << 20


def _stack(
    lifetimes: Sequence[Lifetime], places: Sequence[int], sizes: Sequence[Amount]
) -> tuple[list[Amount], Amount]:
    """Buffers of any sizes keep the order of these places: each lies on top of those below it that it meets."""
    _, firsts, lasts = np.array(lifetimes).T
    offsets: list[Amount] = [0] * len(places)
    tops: list[Amount] = [0] * len(places)
    is_placed = np.zeros(len(places), bool)
    for index in np.argsort(places, kind="stable").tolist():
        below = np.flatnonzero(is_placed & (firsts <= lasts[index]) & (lasts >= firsts[index]))
        offsets[index] = greatest_of(tops[other] for other in below)
        tops[index], is_placed[index] = offsets[index] + align(deferred(sizes[index]), BUFFER_ALIGNMENT), True
    return offsets, greatest_of(tops)


def _place(
    moments: Mapping[Buffer, tuple[int, int]], sizes: Mapping[Buffer, Amount]
) -> tuple[Sequence[Amount], Amount]:
    lifetimes = [
        Lifetime(size if isinstance(size := sizes[buffer], int) else usual(buffer.size), *moments[buffer])
        for buffer in moments
    ]
    places, total = plan_memory(lifetimes, BUFFER_ALIGNMENT)
    if all(isinstance(sizes[buffer], int) for buffer in moments):
        return places, total
    return _stack(lifetimes, places, [sizes[buffer] for buffer in moments])


@dataclass(frozen=True)
class Scratch:
    """The buffers of a region that is written. Its size has spare bytes for dot products to read past a row."""

    offsets: dict[Buffer, Amount]
    size: Amount

    @staticmethod
    def of(uses: Sequence[Mapping[Buffer, Amount]], *, by_size: bool = False) -> Scratch:
        """From the sizes of the buffers in use at each moment. With `by_size`, only equal sizes share a place."""
        sizes = {buffer: size for used in uses for buffer, size in used.items()}
        groups: dict[Amount, dict[Buffer, tuple[int, int]]] = defaultdict(dict)
        for moment, used in enumerate(uses):
            for buffer, size in used.items():
                moments = groups[size if by_size else 0]
                moments[buffer] = moments.get(buffer, (moment,))[0], moment
        offsets: dict[Buffer, Amount] = {}
        start: Amount = 0
        for moments in groups.values():
            places, size = _place(moments, sizes)
            offsets.update({buffer: place + start for buffer, place in zip(moments, places, strict=True)})
            start += size
        return Scratch(offsets, start + BUFFER_ALIGNMENT)


def _place_arena(steps: Sequence[Step], threads: int) -> Scratch:
    uses = [
        {it: it.size for it in step.buffers if it.region == Region.ARENA and it not in step.local} for step in steps
    ]
    if threads == 1:
        return Scratch.of(uses)
    # Threads cut tensors of one size alike, so each then writes over lines that its own cache holds.
    roomy = Scratch.of(uses, by_size=True)
    if isinstance(roomy.size, int):
        return roomy if roomy.size <= _AFFORDABLE_ARENA else Scratch.of(uses)
    tight, pick = Scratch.of(uses), partial(if_below, _AFFORDABLE_ARENA, roomy.size)
    offsets = {buffer: pick(tight.offsets[buffer], offset) for buffer, offset in roomy.offsets.items()}
    return Scratch(offsets, greatest(tight.size, least(roomy.size, _AFFORDABLE_ARENA)))


def _place_thread_memory(steps: Sequence[Step]) -> Scratch:
    def uses(step: Step, sizes: Mapping[Buffer, Amount]) -> list[dict[Buffer, Amount]]:
        return [{buffer: sizes[buffer] for buffer in stage.traffic if buffer in sizes} for stage in step.stages]

    # What a kernel needs only during a call comes first, and so has no offset.
    rooms = (static(it.size) for step in steps for it in step.buffers if it.region == Region.THREAD)
    start = align(max(rooms, default=0), BUFFER_ALIGNMENT)
    offsets: dict[Buffer, Amount] = {}
    size: Amount = BUFFER_ALIGNMENT
    for step in (step for step in steps if step.local):
        own = Scratch.of(uses(step, step.local))
        # A task stacks its buffers as tightly as its own band allows. The most that it can need is all of them whole.
        most = (
            own.size
            if isinstance(own.size, int)
            else BUFFER_ALIGNMENT + sum(align(it, BUFFER_ALIGNMENT) for it in step.local_limits.values())
        )
        offsets |= {buffer: offset + start for buffer, offset in own.offsets.items()}
        size = greatest(size, most)
    return Scratch(offsets, size + start)


@dataclass(frozen=True)
class Schedule:
    """Steps with their memory: one `arena`, and `local` for each of the `threads` that they can keep busy."""

    steps: Sequence[Step]
    threads: int
    arena: Scratch
    local: Scratch

    @staticmethod
    def of(steps: Sequence[Step], threads: int) -> Schedule:
        counts = (len(step.tasks) if step.count is None else step.count for step in steps)
        threads = min(threads, max((count if isinstance(count, int) else threads for count in counts), default=1))
        arena = _place_arena(steps, threads)
        if isinstance(arena.size, int) and arena.size > _LARGEST_ARENA:
            raise FormatError(
                f"the model needs {arena.size >> 30:,} GiB of working memory; the limit is {_LARGEST_ARENA >> 30}"
            )
        return Schedule(steps, threads, arena, _place_thread_memory(steps))
