"""The order of work, and its memory.

Stages run one after another where that fits. Elsewhere, consecutive ones form a *chain*, which goes down the image
a row at a time. A tensor that stays within a chain is then a *ring* of the few rows that are still needed. Nothing is
computed twice.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from lowtide.ir.dims import static
from lowtide.ir.memory import Lifetime, align, plan_memory
from lowtide.kernels.abi import Region
from lowtide.kernels.place.views import Buffer, View
from lowtide.micro.code import WORD
from lowtide.micro.plan.stages import BATCH, CACHE_LINE, ROW, Npu, Read, Stage, byte_strides

_LONGEST_CHAIN = 24
_OVERREAD = 16  # bytes past a tensor that a kernel may load and not use
_RETRIES = 8


@dataclass(frozen=True)
class Step:
    """One stage, or a chain with its `calls`: a stage's position and a row. `rings` have so many rows and bytes."""

    stages: Sequence[Stage]
    calls: Sequence[tuple[int, int]] = ()
    rings: Mapping[Buffer, tuple[int, int]] = field(default_factory=dict)

    @property
    def scratch_bytes(self) -> int:
        return align(max(stage.scratch_bytes for stage in self.stages), WORD)


@dataclass(frozen=True)
class Schedule:
    """`offsets` and each step's `scratch` are in an arena of `size` bytes."""

    steps: Sequence[Step]
    offsets: Mapping[Buffer, int]
    scratch: Sequence[int]
    size: int


def _covers_by_rows(view: View, written: View) -> bool:
    """Whether row `n` of the view lies within row `n` of a dense image."""
    pitch = byte_strides(written)[ROW]
    if view.shape[:2] != written.shape[:2] or view.shape[BATCH] != 1 or byte_strides(view)[ROW] != pitch:
        return False
    moves = [(size - 1) * stride for size, stride in zip(view.sizes[2:], byte_strides(view)[2:], strict=True)]
    start = static(view.offset) * view.dtype.itemsize
    is_within = start + sum(min(move, 0) for move in moves) >= 0 and start + sum(max(move, 0) for move in moves) < pitch
    return is_within and written.buffer.size == pitch * written.sizes[ROW]


def arena_alignment(stages: Sequence[Stage]) -> int:
    return CACHE_LINE if any(isinstance(stage.plan, Npu) for stage in stages) else WORD


class _Planner:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages, self.alignment = stages, arena_alignment(stages)
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        self.readers: dict[Buffer, list[tuple[int, Read]]] = defaultdict(list)
        self.lives: dict[Buffer, tuple[int, int]] = {}
        for at, stage in enumerate(stages):
            self.writers[stage.target.buffer].append(at)
            for read in stage.reads:
                self.readers[read.view.buffer].append((at, read))
            for view in (stage.target, *(read.view for read in stage.reads)):
                if view.buffer.region == Region.ARENA:
                    self.lives[view.buffer] = self.lives.get(view.buffer, (at, at))[0], at
        self.step = cache(self._step)

    def _sources(self, at: int, first: int) -> Iterator[tuple[int, Read]]:
        """The stages from `first` on that write what this one reads."""
        for read in self.stages[at].reads:
            yield from ((writer, read) for writer in self.writers.get(read.view.buffer, ()) if first <= writer < at)

    def _goes_by_rows(self, writer: int, read: Read) -> bool:
        stage = self.stages[writer]
        is_only = len(self.writers[stage.target.buffer]) == 1
        return bool(is_only and stage.has_rows and read.rows and _covers_by_rows(read.view, stage.target))

    def _step(self, first: int, stop: int) -> Step | None:
        """A row is computed when another needs it. None if these stages cannot be a chain."""
        stages = self.stages[first:stop]
        if len(stages) == 1:
            return Step(stages)
        sources = {at: list(self._sources(at, first)) for at in range(first, stop)}
        links = [link for found in sources.values() for link in found]
        if not (links and all(stage.has_rows for stage in stages) and all(self._goes_by_rows(*it) for it in links)):
            return None
        done, kept = dict.fromkeys(sources, 0), dict.fromkeys(sources, 1)
        calls: list[tuple[int, int]] = []

        def advance(at: int, rows: int) -> None:
            for row in range(done[at], rows):
                bins = [(writer, read.rows) for writer, read in sources[at] if read.rows and read.rows.count[row]]
                for writer, each in bins:
                    advance(writer, int(each.first[row] + (each.count[row] - 1) * each.dilation) + 1)
                for writer, each in bins:
                    kept[writer] = max(kept[writer], done[writer] - int(each.first[row]))
                calls.append((at - first, row))
                done[at] = row + 1

        # Stages whose results leave the chain keep pace with each other.
        leaving = [at for at in sources if self.lives.get(self.stages[at].target.buffer, (0, stop))[1] >= stop]
        turns = self.stages[stop - 1].rows
        for turn in range(1, turns + 1):
            for at in reversed(leaving):
                advance(at, self.stages[at].rows * turn // turns)
        inner = [(self.stages[at].target, kept[at]) for at in sources if at not in leaving]
        return Step(stages, calls, {view.buffer: (rows, rows * byte_strides(view)[ROW]) for view, rows in inner})

    def peak(self, first: int, stop: int) -> float:
        if (step := self.step(first, stop)) is None:
            return float("inf")
        live = (buffer for buffer, (born, last) in self.lives.items() if born < stop and last >= first)
        sizes = (step.rings[buffer][1] if buffer in step.rings else static(buffer.size) for buffer in live)
        return sum(align(size, self.alignment) for size in (*sizes, step.scratch_bytes)) + _OVERREAD

    def within(self, limit: float) -> Schedule | None:
        """With the fewest stages in chains, such that no step has more than so many bytes in use."""
        is_over = [self.peak(at, at + 1) > limit for at in range(len(self.stages))]
        best: dict[int, tuple[int, list[int]]] = {0: (0, [0])}
        for stop in range(1, len(self.stages) + 1):
            for first in range(stop - 1, max(stop - _LONGEST_CHAIN, 0) - 1, -1):
                chained = stop - first if stop - first > 1 else 0
                if first not in best or (chained and not any(is_over[first:stop])):
                    continue
                cost = best[first][0] + chained
                if (stop not in best or cost < best[stop][0]) and self.peak(first, stop) <= limit:
                    best[stop] = cost, [*best[first][1], stop]
        return self._placed(best[len(self.stages)][1]) if len(self.stages) in best else None

    def _placed(self, cuts: Sequence[int]) -> Schedule:
        steps = [step for ends in itertools.pairwise(cuts) if (step := self.step(*ends))]
        turn = [number for number, step in enumerate(steps) for _ in step.stages]
        rings = {buffer: size for step in steps for buffer, (_, size) in step.rings.items()}
        lifetimes = [
            Lifetime(rings.get(buffer, static(buffer.size)), turn[born], turn[last])
            for buffer, (born, last) in self.lives.items()
        ]
        lifetimes += [Lifetime(step.scratch_bytes, number, number) for number, step in enumerate(steps)]
        offsets, size = plan_memory(lifetimes, self.alignment) if lifetimes else ([], 0)
        return Schedule(
            steps, dict(zip(self.lives, offsets, strict=False)), offsets[len(self.lives) :], size + _OVERREAD
        )

    def fitting(self, limit: int) -> Schedule | None:
        """Gaps between buffers can take a schedule past the bytes that it has in use."""
        aim = limit
        for _ in range(_RETRIES):
            if (schedule := self.within(aim)) is None or schedule.size <= limit:
                return schedule
            aim -= schedule.size - limit
        return None

    def least(self) -> Schedule:
        peaks = [0.0]
        for stop in range(1, len(self.stages) + 1):
            starts = range(max(stop - _LONGEST_CHAIN, 0), stop)
            peaks.append(min(max(peaks[first], self.peak(first, stop)) for first in starts))
        candidates = [schedule for limit in (float("inf"), peaks[-1]) if (schedule := self.within(limit))]
        return min(candidates, key=lambda schedule: schedule.size)

    def live_activations(self) -> int:
        """The most that an engine holds which runs layer by layer, and has no wider tensors than the model's own."""
        views = [[stage.target, *(read.view for read in stage.reads)] for stage in self.stages]
        tensors = {view.buffer: view for found in views for view in found if view.buffer.fill is None}
        itemsize = min((view.dtype.itemsize for view in tensors.values() if view.quant), default=WORD)

        def held(at: int) -> int:
            live = {buffer for buffer, (born, last) in self.lives.items() if born <= at <= last}
            live |= {view.buffer for view in views[at] if view.buffer in tensors}
            return sum(static(buffer.size) // tensors[buffer].dtype.itemsize for buffer in live)

        return max(map(held, range(len(self.stages))), default=0) * itemsize


def schedule_stages(stages: Sequence[Stage], limit: int | None, reserved: int) -> Schedule:
    """Within `limit` with `reserved` bytes beside it, or else the smallest. The default is the live activations."""
    planner = _Planner(stages)
    aim = (planner.live_activations() if limit is None else limit) - reserved
    if schedule := planner.fitting(aim):
        return schedule
    # The smallest must not depend on the aim, since a refusal quotes it.
    smallest = _Planner([stage.lean() for stage in stages]).least()
    aim = max(aim, smallest.size)
    leaner = [stage.lean() if planner.peak(at, at + 1) > aim else stage for at, stage in enumerate(stages)]
    return _Planner(leaner).fitting(aim) or smallest
