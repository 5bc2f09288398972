"""Sharing stages out as tasks. Threads meet at the end of each step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

from lowtide.ir.dims import Symbolic
from lowtide.ir.memory import ceil_div
from lowtide.kernels.deferred import TASK, Amount, defer, deferred, greatest, if_below, known, least, scaled
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.place.views import Buffer
from lowtide.kernels.plan.stage import Span, Stage

WHOLE = 10_000  # a stage's work, as the unit of its shares
_TASKS_PER_THREAD = 2
_TOLERATED_IMBALANCE = 108  # percent, for the sake of cutting an axis that is cheaper to share


class StageCall(NamedTuple):
    """`shifts` has the task's own buffers, and moves each so that the part that this task uses comes first."""

    stage: Stage
    spans: dict[str, Span]
    shifts: dict[Buffer, Amount]


@dataclass
class Step:
    """`local` has the bytes of each buffer that never leaves a task.

    A step of a dynamic program has a `count` of tasks, and lists one that stands for them all. `local` then depends on
    the task, and is no more than `local_limits`.
    """

    stages: list[Stage]
    tasks: list[list[StageCall]]
    local: dict[Buffer, Amount] = field(default_factory=dict)
    count: Amount | None = None
    local_limits: dict[Buffer, Amount] = field(default_factory=dict)

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for stage in self.stages for buffer in stage.traffic]

    @property
    def flops(self) -> Amount:
        return sum(deferred(stage.flops) for stage in self.stages)

    @property
    def bytes(self) -> Amount:
        """What it reads and writes outside a task's own buffers."""
        traffic = dict.fromkeys(pair for stage in self.stages for pair in stage.traffic.items())
        return sum(scaled(size, buffer.size) for buffer, size in traffic if buffer not in self.local)


def nth_span(size: Amount, granule: int, parts: Amount, index: Amount) -> Span:
    """It is not empty if there are no more `parts` than granules."""
    size = deferred(size)
    if parts == 1:
        return 0, size
    granules = ceil_div(size, granule)
    return ceil_div(granules * index, parts) * granule, least(ceil_div(granules * (index + 1), parts) * granule, size)


def most_parts(size: Amount, granule: int, wanted: Amount) -> Amount:
    return least(ceil_div(deferred(size), granule), wanted)


def each_task(counts: Sequence[Amount], *, dynamic: bool) -> tuple[Amount, list[list[Amount]]]:
    """The number of tasks, and each one's index under each of these counts."""
    total: Amount = 1
    for count in counts:
        total = total * deferred(count)

    def indices(task: Amount) -> list[Amount]:
        result = []
        for count in map(deferred, reversed(counts)):
            result.append(task % count)
            task //= count
        return result[::-1]

    return total, [indices(TASK)] if dynamic else list(map(indices, range(known(total))))


class Division(NamedTuple):
    """Into how many parts each work axis is cut, and how much of `WHOLE` the busiest thread then has."""

    parts: dict[str, Amount]
    busiest: Amount


def _divisions(stage: Stage, threads: Amount, per_thread: Amount) -> Iterator[Division]:
    """Each axis in turn takes all the threads that the axes before it could not keep evenly busy."""
    parts: dict[str, Amount] = dict.fromkeys(stage.axes, 1)
    waiting = threads
    yield Division(parts.copy(), WHOLE)
    for name, axis in stage.axes.items():
        if axis.is_whole:
            continue
        size = deferred(axis.size)
        granules = ceil_div(size, axis.granule)
        largest = least(ceil_div(granules, waiting) * axis.granule, size)
        finer = least(greatest(granules // (2 * waiting), 1), 1 if axis.setup else per_thread)
        yield Division(parts | {name: least(granules, waiting * finer)}, largest * waiting * WHOLE // (size * threads))
        parts[name] = if_below(0, size % axis.granule, 1, defer("gcd", granules, waiting))
        waiting //= parts[name]


def cycles_of(stage: Stage) -> Amount:
    return scaled(stage.cycles, stage.flops if isinstance(stage.flops, Symbolic) else stage.output.size)


def divide(stage: Stage, model: MachineModel, threads: int, weight_rate: float) -> Division:
    if threads == 1:
        return Division(dict.fromkeys(stage.axes, 1), WHOLE)
    cycles, reading = cycles_of(stage), int(stage.weight_bytes / weight_rate)
    used = if_below(cycles + reading, int(model.least_shared_cycles), 1, threads)
    long_tasks = least(greatest(cycles // int(threads * model.least_task_cycles), 1), _TASKS_PER_THREAD)
    *earlier, chosen = divisions = list(_divisions(stage, used, if_below(1, used, long_tasks, 1)))
    best = reduce(least, (division.busiest for division in divisions))
    for division in reversed(earlier):  # so the first that is good enough wins
        pick: Callable[[Amount, Amount], Amount] = partial(
            if_below, best * _TOLERATED_IMBALANCE, division.busiest * 100
        )
        parts = {name: pick(chosen.parts[name], division.parts[name]) for name in stage.axes}
        chosen = Division(parts, pick(chosen.busiest, division.busiest))
    return chosen


def plain_step(stage: Stage, parts: Mapping[str, Amount], *, dynamic: bool = False) -> Step:
    """One stage, with a task for each combination of its axes' parts."""
    axes = list(stage.axes.values())
    counts = [1 if axis.is_whole else most_parts(axis.size, axis.granule, parts[axis.name]) for axis in axes]
    total, tasks = each_task(counts, dynamic=dynamic)

    def call(indices: Sequence[Amount]) -> StageCall:
        cuts = zip(axes, counts, indices, strict=True)
        return StageCall(stage, {axis.name: nth_span(axis.size, axis.granule, n, at) for axis, n, at in cuts}, {})

    count = total * least(stage.output.size, 1) if dynamic else None
    return Step([stage], [[call(indices)] for indices in tasks], count=count)
