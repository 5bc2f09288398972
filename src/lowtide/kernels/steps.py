"""Sharing stages out as tasks. Threads meet at the end of each step."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from lowtide.kernels.stage import SHARED_CACHE_RATE, Extent, Span, Stage
from lowtide.kernels.views import Buffer

_SMALLEST_SHARED = 10_000  # cycles
_TASK_CYCLES = 40_000
_TASKS_PER_THREAD = 2


class Call(NamedTuple):
    """`shifts` has the task's own buffers, and moves each so that the part that this task uses comes first."""

    stage: Stage
    spans: list[Span]
    shifts: dict[Buffer, int]


@dataclass
class Step:
    """`local` has the bytes of each buffer that never leaves a task."""

    stages: list[Stage]
    tasks: list[list[Call]]
    local: dict[Buffer, int] = field(default_factory=dict)

    @property
    def buffers(self) -> list[Buffer]:
        return [view.buffer for stage in self.stages for view in stage.operands]


def cut(extent: Extent, parts: int) -> list[Span]:
    units = -(-extent.size // extent.granule)
    edges = [min(-(-units * part // parts) * extent.granule, extent.size) for part in range(parts + 1)]
    return [(first, end) for first, end in itertools.pairwise(edges) if first < end]


def _parts(stage: Stage, threads: int, per_thread: int) -> tuple[list[int], float]:
    """Into how many parts to cut each axis, and the share of the work that the busiest thread then has."""
    parts, waiting = [1] * len(stage.work), threads
    options = [(parts.copy(), 1.0)]
    for axis in stage.cuts:
        extent = stage.work[axis]
        units = -(-extent.size // extent.granule)
        largest = max(end - first for first, end in cut(extent, waiting))
        finer = max(count for count in range(1, per_thread + 1) if count == 1 or units >= 2 * waiting * count)
        share = largest / extent.size * waiting / threads
        options.append(([*parts[:axis], min(units, waiting * finer), *parts[axis + 1 :]], share))
        parts[axis] = math.gcd(units, waiting) if extent.size % extent.granule == 0 else 1
        waiting //= parts[axis]
    best = min(share for _, share in options)
    return next(option for option in options if option[1] <= best * 1.08)


def shared_out(stage: Stage, threads: int) -> tuple[list[int], float]:
    if stage.cycles + stage.weight_bytes / SHARED_CACHE_RATE < _SMALLEST_SHARED:
        threads = 1
    per_thread = min(max(int(stage.cycles / threads / _TASK_CYCLES), 1), _TASKS_PER_THREAD) if threads > 1 else 1
    return _parts(stage, threads, per_thread)


def plain_step(stage: Stage, threads: int) -> Step:
    parts, _ = shared_out(stage, threads)
    pieces = [cut(stage.work[axis], parts[axis]) for axis in stage.cuts]
    ordered = ([spans[stage.cuts.index(axis)] for axis in range(len(spans))] for spans in itertools.product(*pieces))
    return Step([stage], [[Call(stage, spans, {})] for spans in ordered])
