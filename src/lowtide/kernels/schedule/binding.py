"""What dynamic stages and schedules declare at one set of sizes. Costs and proofs need plain numbers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from lowtide.ir.dims import Dim
from lowtide.kernels.deferred import resolver
from lowtide.kernels.place.views import Buffer, View
from lowtide.kernels.plan.stage import Access, BinReach, Reach, Stage
from lowtide.kernels.schedule.scratch import Schedule, Scratch
from lowtide.kernels.schedule.steps import StageCall, Step


class Binding:
    """Each stage and buffer has one static twin. A twin keeps the dynamic plan, so no code is made from it."""

    def __init__(self, size_of: Callable[[Dim], int]) -> None:
        self.size_of = cache(size_of)
        self.buffer, self.stage = cache(self._buffer), cache(self._stage)

    def _buffer(self, buffer: Buffer) -> Buffer:
        return replace(buffer, size=self.size_of(buffer.size))

    def _view(self, view: View) -> View:
        shape, strides = (tuple(map(self.size_of, dims)) for dims in (view.shape, view.strides))
        return View(self.buffer(view.buffer), self.size_of(view.offset), shape, strides, view.dtype, view.quant)

    def _reach(self, reach: Reach | BinReach) -> Reach | BinReach:
        if isinstance(reach, BinReach):
            return replace(reach, bins=self.size_of(reach.bins))
        return replace(reach, span=self.size_of(reach.span), pad=self.size_of(reach.pad))

    def _access(self, access: Access) -> Access:
        return Access(self._view(access.view), list(map(self._reach, access.reaches)), access.charged)

    def _stage(self, stage: Stage) -> Stage:
        work = [replace(axis, size=self.size_of(axis.size), unit=self.size_of(axis.unit)) for axis in stage.work]
        reads = list(map(self._access, stage.reads))
        return replace(stage, output=self._view(stage.output), work=work, reads=reads, flops=self.size_of(stage.flops))

    def _task(self, calls: list[StageCall], local: Scratch, task: int) -> list[StageCall]:
        """The place of a task's own buffer depends on the task, so it becomes a part of the shift."""
        resolve = resolver(self.size_of, task)
        return [
            StageCall(
                self.stage(stage),
                {name: (resolve(first), resolve(end)) for name, (first, end) in spans.items()},
                {self.buffer(buffer): resolve(shift + local.offsets[buffer]) for buffer, shift in shifts.items()},
            )
            for stage, spans, shifts in calls
        ]

    def schedule(self, schedule: Schedule) -> Schedule:
        resolve, steps = resolver(self.size_of), []
        room = resolve(schedule.local.size)
        for step in schedule.steps:
            assert step.count is not None
            tasks = [self._task(step.tasks[0], schedule.local, task) for task in range(resolve(step.count))]
            steps.append(Step(list(map(self.stage, step.stages)), tasks, {self.buffer(it): room for it in step.local}))
        offsets = {self.buffer(buffer): resolve(offset) for buffer, offset in schedule.arena.offsets.items()}
        local = Scratch(dict.fromkeys(map(self.buffer, schedule.local.offsets), 0), room)
        return Schedule(steps, schedule.threads, Scratch({**offsets}, resolve(schedule.arena.size)), local)
