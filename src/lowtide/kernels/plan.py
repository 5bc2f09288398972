"""A graph, ready to run: LLVM source, a table of calls, packed weights and the memory that they need.

The table is 64-bit words: the number of steps, where each step's tasks start (and the last one's end), where each
task's calls start (and end), then the calls. A call is its length, its kernel, its operand count, a region and a byte
offset for each operand, and its spans. Positions are indices into the table.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.errors import FormatError
from lowtide.ir import Graph
from lowtide.ir.memory import Lifetime, align, plan_memory
from lowtide.kernels.abi import RUN_TASK, Region, StepSummary
from lowtide.kernels.emit.function import Function
from lowtide.kernels.emit.values import Offset
from lowtide.kernels.lower import lower
from lowtide.kernels.processor import Processor
from lowtide.kernels.schedule import schedule
from lowtide.kernels.steps import Call, Step
from lowtide.kernels.views import Buffer

ALIGNMENT = 64
MAX_ARENA_BYTES = 1 << 38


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
class Plan:
    """`functions` has `void run_task(int64 position, void **bases, void *thread_memory)`."""

    functions: dict[str, str]
    declarations: set[str]
    tables: Constants
    weights: Constants
    arena_bytes: int
    thread_bytes: int
    threads: int
    tasks: range
    steps: list[StepSummary]


def _place(uses: Sequence[dict[Buffer, int]]) -> tuple[dict[Buffer, int], int]:
    """Offsets for buffers, given the size of those in use at each moment. Spare bytes follow for dot products."""
    lifetimes: dict[Buffer, Lifetime] = {}
    for moment, sizes in enumerate(uses):
        for buffer, size in sizes.items():
            lifetimes[buffer] = lifetimes.get(buffer, Lifetime(size, moment, moment))._replace(last=moment)
    offsets, total = plan_memory(list(lifetimes.values()), ALIGNMENT)
    return dict(zip(lifetimes, offsets, strict=True)), total + ALIGNMENT


def _dispatcher(kernels: int, operands: int) -> Function:
    code = Function("i64", "ptr", "ptr")
    task, bases, thread_memory = code.parameters
    table = code.read(code.address(bases, Region.TABLES, 8), "ptr")
    pointers = code.stack(8 * operands)
    end = code.word(table, Offset(task) + 1)
    position = [code.word(table, Offset(task)).value]
    with code.repeat(position) as again:
        call = code.address(table, Offset(position[0]), 8)
        count = code.word(call, 2)
        for operand in code.loop(0, count, entered=True):
            region, offset = code.word(call, operand * 2 + 3), code.word(call, operand * 2 + 4)
            base = region.value.equals(Region.THREAD).select(
                thread_memory, code.read(code.address(bases, region, 8), "ptr")
            )
            code.store(code.address(pointers, operand, 8), code.address(base, offset))
        kernel = code.read(code.address(code.symbol("kernels"), code.word(call, 1), 8), "ptr")
        code.statement(f"call void {kernel.name}({code.address(call, count * 2 + 3, 8)}, {pointers})")
        position[0] += code.word(call, 0).value
        again.append(position[0] < end.value)
    listed = ", ".join(f"ptr @kernel{index}" for index in range(kernels))
    code.declarations.add(f"@kernels = private constant [{kernels} x ptr] [{listed}]")
    return code


def _summarize(step: Step) -> StepSummary:
    main = max(step.stages, key=lambda stage: stage.flops)
    views = {view for stage in step.stages for view in stage.operands if view.buffer not in step.local}
    return StepSummary(
        " + ".join(stage.name for stage in step.stages),
        main.origin.module or main.origin.operator,
        step.stages[-1].output.shape,
        sum(stage.flops for stage in step.stages),
        sum(view.nbytes for view in views if not view.buffer.is_cold),
        main.is_integer,
    )


def make_plan(graph: Graph, processor: Processor, threads: int) -> Plan:
    stages = lower(graph, processor)
    steps = schedule(stages, processor, threads)
    used = dict.fromkeys(view.buffer for stage in stages for view in stage.operands)
    weights = Constants.of(buffer for buffer in used if buffer.region == Region.WEIGHTS)
    calls = [call for step in steps for task in step.tasks for call in task]
    words_before_calls = len(steps) + 3 + sum(len(step.tasks) for step in steps)
    table_bytes = 8 * (words_before_calls + sum(3 + 2 * (len(call.stage.operands) + len(call.spans)) for call in calls))
    tables = Constants.of((buffer for buffer in used if buffer.region == Region.TABLES), table_bytes)
    in_arena = [
        {
            v.buffer: v.buffer.size
            for it in step.stages
            for v in it.operands
            if v.buffer.region == Region.ARENA and v.buffer not in step.local
        }
        for step in steps
    ]
    arena, arena_bytes = _place(in_arena)
    local, thread_bytes = _place(
        [
            {v.buffer: step.local[v.buffer] for v in it.operands if v.buffer in step.local}
            for step in steps
            for it in step.stages
        ]
    )
    if arena_bytes > MAX_ARENA_BYTES:
        raise FormatError(
            f"the model needs {arena_bytes >> 30:,} GiB of working memory; the limit is {MAX_ARENA_BYTES >> 30}"
        )
    kernels = {body: index for index, body in enumerate(dict.fromkeys(stage.body for stage in stages))}
    offsets = weights.offsets | tables.offsets | arena | local

    def words(call: Call) -> list[int]:
        result = [0, kernels[call.stage.body], len(call.stage.operands)]
        for view in call.stage.operands:
            offset = offsets.get(view.buffer, 0) + call.shifts.get(view.buffer, 0) + view.offset * view.dtype.itemsize
            result += [Region.THREAD if view.buffer in local else view.buffer.region, offset]
        result += [bound for span in call.spans for bound in span]
        return [len(result), *result[1:]]

    tasks = [[word for call in task for word in words(call)] for step in steps for task in step.tasks]
    step_starts = np.cumsum([len(steps) + 2, *(len(step.tasks) for step in steps)])
    task_starts = np.cumsum([step_starts[-1] + 1, *map(len, tasks)])
    table = np.concatenate([[len(steps)], step_starts, task_starts, *tasks]).astype(np.int64)
    dispatcher = _dispatcher(len(kernels), max((len(stage.operands) for stage in stages), default=1))
    functions = {f"void @kernel{index}": body for body, index in kernels.items()}
    declarations = dispatcher.declarations.union(*(stage.declarations for stage in stages))
    functions[f"void @{RUN_TASK}"] = dispatcher.body()
    tables.offsets[Buffer(Region.TABLES, table_bytes, lambda: table)] = 0
    threads = min(threads, max((len(step.tasks) for step in steps), default=1))
    positions = range(step_starts[0], step_starts[-1])
    return Plan(
        functions,
        declarations,
        tables,
        weights,
        arena_bytes,
        thread_bytes,
        threads,
        positions,
        list(map(_summarize, steps)),
    )
