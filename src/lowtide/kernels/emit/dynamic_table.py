"""The table of a dynamic program, whose calls are worked out from its sizes as it runs.

It has the position of each tape, then the tapes: one for the tasks of each step, and last the call's. `measure` plays
the call's tape once for a set of sizes. `run_task` plays a step's to get a task's calls, as a static table has them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from lowtide.ir import Graph
from lowtide.kernels.abi import MEASURE, RUN_TASK, Measure, Region
from lowtide.kernels.deferred import Amount, greatest_of, if_below
from lowtide.kernels.emit.table import Calls, Table, region_of, task_runner
from lowtide.kernels.emit.tapes import PLAY, Recorder, memory_words, player
from lowtide.kernels.place.sizes import CallSizes, Requirement
from lowtide.kernels.schedule.scratch import Schedule
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import Index, Offset, SsaValue


def _measures(graph: Graph, schedule: Schedule, requirements: Sequence[Requirement]) -> Iterator[Amount]:
    """The words that `Measure` names."""
    ranks = (if_below(it.margin, 0, len(requirements) - at, 0) for at, it in enumerate(requirements))
    yield from (greatest_of(ranks), schedule.arena.size, schedule.local.size, len(schedule.steps))
    yield from itertools.accumulate((step.count for step in schedule.steps if step.count is not None), initial=0)
    yield from (size for node in graph.results for size in node.shape)
    for step in schedule.steps:
        yield from (step.flops, step.bytes, *step.stages[-1].output.shape)


def _play(code: FunctionBuilder, table: SsaValue, tape: Index, *pointers: SsaValue) -> SsaValue:
    """Gives the number of results."""
    start = code.address(table, code.word(table, tape), 8)
    code.statement(f"call void @{PLAY}({start}, {', '.join(map(str, pointers))})")
    return code.word(start, 1).value


def _step_of(code: FunctionBuilder, starts: SsaValue, steps: int, task: SsaValue) -> Offset:
    """The last step that starts no later than the task, by bisection."""
    bounds = [code.integer(0), code.integer(steps)]
    with code.repeat(bounds) as again:
        middle = (bounds[0] + bounds[1]) >> 1
        has_started = code.word(starts, Offset(middle)).value <= task
        bounds[:] = has_started.select(middle, bounds[0]), has_started.select(bounds[1], middle)
        again.append(bounds[0] + 1 < bounds[1])
    return Offset(bounds[0])


def _dispatcher(calls: Calls, tapes: Sequence[Sequence[int]], start: int, measures: int) -> FunctionBuilder:
    code = task_runner()
    task, steps = code.parameters[0], region_of(code, Region.STEPS)
    starts = code.address(steps, 1, 8)
    step = _step_of(code, starts, len(tapes), task)
    number, memory = code.stack(8), code.stack(8 * max(map(memory_words, tapes), default=1))
    code.store(number, task - code.word(starts, step).value)
    call_values = code.address(steps, measures - Measure.STEPS, 8)
    end = _play(code, code.address(region_of(code, Region.TABLES), start), step, number, call_values, memory)
    calls.emit_run(code, memory, code.integer(0), end)
    return code


def _measurer(tape: int, start: int, measures: int) -> FunctionBuilder:
    """`void measure(void *tables, int64 *lengths, int64 *words)`."""
    code = FunctionBuilder("ptr", "ptr", "ptr")
    tables, lengths, words = code.parameters
    _play(code, code.address(tables, start), tape, lengths, code.address(words, measures, 8), words)
    return code


def dynamic_table(graph: Graph, schedule: Schedule, sizes: CallSizes, calls: Calls, start: int) -> Table:
    """It will lie `start` bytes into its region."""
    recorder, measures = Recorder(sizes), list(_measures(graph, schedule, sizes.requirements))
    task_tapes = [recorder.task_tape(calls.words(step.tasks[0])) for step in schedule.steps]
    tapes = [*task_tapes, recorder.call_tape(measures)]
    positions = np.cumsum([len(tapes), *map(len, task_tapes)])
    functions = {
        f"void @{PLAY}": player(),
        f"void @{RUN_TASK}": _dispatcher(calls, task_tapes, start, len(measures)),
        f"void @{MEASURE}": _measurer(len(task_tapes), start, len(measures)),
    }
    return Table(np.concatenate([positions, *tapes]).astype(np.int64), functions, memory_words(tapes[-1]))
