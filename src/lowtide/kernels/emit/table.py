"""The table of calls, and the function that runs one task of it.

The table is 64-bit words: the number of steps, where each step's tasks start (and the last one's end), where each
task's calls start (and end), then the calls. A call is its length, its kernel, its operand count, a region and a byte
offset for each operand, its spans, and the sizes that its kernel reads. Positions are indices into the table.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowtide.kernels.abi import RUN_TASK, Region
from lowtide.kernels.deferred import Amount, deferred
from lowtide.kernels.emit.text import KernelText
from lowtide.kernels.place.views import Buffer
from lowtide.kernels.plan.stage import Stage
from lowtide.kernels.schedule.steps import StageCall, Step
from lowtide.kernels.ssa.builder import FunctionBuilder, name_of
from lowtide.kernels.ssa.values import Offset, SsaValue


@dataclass(frozen=True)
class Calls:
    """What a call of each stage needs: its kernel, and where each buffer lies in its region."""

    texts: Mapping[Stage, KernelText]
    offsets: Mapping[Buffer, Amount]

    @cached_property
    def kernels(self) -> dict[str, int]:
        """The number of each distinct body."""
        return {body: index for index, body in enumerate(dict.fromkeys(text.body for text in self.texts.values()))}

    def _words(self, call: StageCall) -> list[Amount]:
        text = self.texts[call.stage]
        result: list[Amount] = [self.kernels[text.body], len(text.operands)]
        for view in text.operands:
            start = self.offsets.get(view.buffer, 0) + call.shifts.get(view.buffer, 0)
            region = Region.THREAD if view.buffer in call.shifts else view.buffer.region
            result += [region, start + deferred(view.offset) * view.dtype.itemsize]
        result += [bound for axis in call.stage.work for bound in call.spans[axis.name]]
        return [len(result) + len(text.sizes) + 1, *result, *text.sizes]

    def words(self, task: Sequence[StageCall]) -> list[Amount]:
        return [word for call in task for word in self._words(call)]

    def emit_run(self, code: FunctionBuilder, words: SsaValue, first: SsaValue, end: SsaValue) -> None:
        """In `run_task`, make the calls that lie between two positions of `words`."""
        _, bases, thread_memory = code.parameters
        pointers = code.stack(8 * max((len(text.operands) for text in self.texts.values()), default=1))
        position = [first]
        with code.repeat(position) as again:
            call = code.address(words, Offset(position[0]), 8)
            count = code.word(call, 2)
            for operand in code.loop(0, count, entered=True):
                region, offset = code.word(call, operand * 2 + 3), code.word(call, operand * 2 + 4)
                shared = code.read(code.address(bases, region, 8), "ptr")
                base = region.value.equals(Region.THREAD).select(thread_memory, shared)
                code.store(code.pointer_at(pointers, operand), code.address(base, offset))
            kernel = code.read(code.pointer_at(code.symbol("kernels"), code.word(call, 1)), "ptr")
            code.statement(f"call void {kernel.name}({code.address(call, count * 2 + 3, 8)}, {pointers})")
            position[0] += code.word(call, 0).value
            again.append(position[0] < end)
        listed = ", ".join(f"ptr @{name_of(body)}" for body in self.kernels)
        code.declarations.add(f"@kernels = private constant [{len(self.kernels)} x ptr] [{listed}]")


@dataclass(frozen=True)
class Table:
    """Its words, and the functions that read it, by their result type and name.

    A dynamic one's `MEASURE` writes `measured_words`.
    """

    words: np.ndarray
    functions: Mapping[str, FunctionBuilder]
    measured_words: int = 0


def region_of(code: FunctionBuilder, region: Region) -> SsaValue:
    """In `run_task`."""
    return code.read(code.address(code.parameters[1], region, 8), "ptr")


def task_runner() -> FunctionBuilder:
    """`void run_task(int64 task, void **bases, void *thread_memory)`, as yet empty."""
    return FunctionBuilder("i64", "ptr", "ptr")


def static_table(steps: Sequence[Step], calls: Calls) -> Table:
    tasks = [calls.words(task) for step in steps for task in step.tasks]
    step_starts = np.cumsum([len(steps) + 2, *(len(step.tasks) for step in steps)])
    task_starts = np.cumsum([step_starts[-1] + 1, *map(len, tasks)])
    words = np.concatenate([[len(steps)], step_starts, task_starts, *tasks]).astype(np.int64)

    code = task_runner()
    task, table = Offset(code.parameters[0]), region_of(code, Region.STEPS)
    calls.emit_run(code, table, code.word(table, task).value, code.word(table, task + 1).value)
    return Table(words, {f"void @{RUN_TASK}": code})
