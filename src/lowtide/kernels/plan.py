"""A graph, ready to run: LLVM functions, a table of calls, packed weights and the memory that they need."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.ir import Graph
from lowtide.kernels.abi import RUN_TASK, Region, StepSummary
from lowtide.kernels.lower import lower
from lowtide.kernels.processor import Processor
from lowtide.kernels.regions import Constants, place_arena, place_thread_memory
from lowtide.kernels.schedule import schedule
from lowtide.kernels.steps import Step
from lowtide.kernels.table import dispatcher, make_table, table_bytes, task_positions
from lowtide.kernels.views import Buffer


@dataclass(frozen=True)
class Plan:
    """`functions` has `run_task`, to be called with each of `tasks`. `threads` is how many it can keep busy."""

    functions: dict[str, str]
    declarations: set[str]
    tables: Constants
    weights: Constants
    arena_bytes: int
    thread_bytes: int
    threads: int
    tasks: range
    steps: list[StepSummary]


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
    threads = min(threads, max((len(step.tasks) for step in steps), default=1))

    buffers = dict.fromkeys(buffer for step in steps for buffer in step.buffers)
    weights = Constants.of(buffer for buffer in buffers if buffer.region == Region.WEIGHTS)
    tables = Constants.of((buffer for buffer in buffers if buffer.region == Region.TABLES), table_bytes(steps))
    arena, local = place_arena(steps, threads), place_thread_memory(steps)

    kernels = {body: index for index, body in enumerate(dict.fromkeys(stage.body for stage in stages))}
    table = make_table(steps, kernels, weights.offsets | tables.offsets | arena.offsets | local.offsets)
    tables.offsets[Buffer(Region.TABLES, table.nbytes, lambda: table)] = 0
    run_task = dispatcher(len(kernels), max((len(stage.operands) for stage in stages), default=1))
    return Plan(
        functions={f"void @kernel{index}": body for body, index in kernels.items()}
        | {f"void @{RUN_TASK}": run_task.body()},
        declarations=run_task.declarations.union(*(stage.declarations for stage in stages)),
        tables=tables,
        weights=weights,
        arena_bytes=arena.size,
        thread_bytes=local.size,
        threads=threads,
        tasks=task_positions(steps),
        steps=list(map(_summarize, steps)),
    )
