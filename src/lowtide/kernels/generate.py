"""The phases in order: from a graph to LLVM functions, a table of calls, weights and sizes of memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from lowtide.ir import Graph
from lowtide.ir.dims import upper_bound, usual
from lowtide.kernels.abi import Region, StepSummary
from lowtide.kernels.deferred import resolver
from lowtide.kernels.emit.constants import Constants
from lowtide.kernels.emit.dynamic_table import dynamic_table
from lowtide.kernels.emit.stages import emit_stage
from lowtide.kernels.emit.table import Calls, static_table
from lowtide.kernels.emit.text import KernelText
from lowtide.kernels.place.sizes import CallSizes, with_usual_sizes
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.plan.stage import Stage
from lowtide.kernels.processor import Processor
from lowtide.kernels.schedule.scratch import Schedule
from lowtide.kernels.schedule.search import choose_steps
from lowtide.kernels.schedule.steps import Step
from lowtide.kernels.ssa.builder import FunctionBuilder


@dataclass(frozen=True)
class Kernels:
    """What does not depend on the schedule: each stage's kernel, and the constants that they read."""

    graph: Graph
    texts: Mapping[Stage, KernelText]
    weights: Constants
    tables: Constants

    @staticmethod
    def of(graph: Graph, texts: Mapping[Stage, KernelText]) -> Kernels:
        buffers = dict.fromkeys(view.buffer for text in texts.values() for view in text.operands)
        weights = Constants.of(buffer for buffer in buffers if buffer.region == Region.WEIGHTS)
        tables = Constants.of(buffer for buffer in buffers if buffer.region == Region.TABLES)
        return Kernels(graph, texts, weights, tables)


@dataclass(frozen=True)
class Generated:
    """The `entries` have `run_task`, to be called with each task of each step. It can keep `threads` busy.

    For a dynamic graph they have `measure` too, which writes `measured_words` and may find one of the `problems`. The
    bytes are then the most that any call needs.
    """

    kernels: list[KernelText]
    entries: dict[str, FunctionBuilder]
    tables: Constants
    table_start: int
    weights: Constants
    arena_bytes: int
    thread_bytes: int
    threads: int
    steps: list[StepSummary]
    measured_words: int
    problems: list[str]

    @property
    def functions(self) -> dict[str, str]:
        kernels = {f"void @{kernel.name}": kernel.body for kernel in self.kernels}
        return kernels | {head: code.body() for head, code in self.entries.items()}

    @property
    def declarations(self) -> set[str]:
        return set().union(
            *(it.declarations for it in self.kernels), *(it.declarations for it in self.entries.values())
        )


def _summarize(steps: Sequence[Step]) -> list[StepSummary]:
    resolve, result = resolver(usual), []
    for step in steps:
        main = max(step.stages, key=lambda stage: usual(stage.flops))
        names, layer = " + ".join(stage.name for stage in step.stages), main.origin.module or main.origin.operator
        shape = list(map(usual, step.stages[-1].output.shape))
        flops, size = resolve(step.flops), resolve(step.bytes)
        stages = [(tuple(vars(stage.origin).values()), round(stage.cycles)) for stage in step.stages]
        result.append(StepSummary(names, layer, shape, flops, size, main.is_integer, stages))
    return result


def emit_schedule(graph: Graph, schedule: Schedule, processor: Processor) -> Generated:
    texts = {stage: emit_stage(stage, processor) for step in schedule.steps for stage in step.stages}
    return _with_table(Kernels.of(graph, texts), schedule)


def _with_table(kernels: Kernels, schedule: Schedule) -> Generated:
    graph, texts, weights, tables = kernels.graph, kernels.texts, kernels.weights, kernels.tables
    calls = Calls(texts, weights.offsets | tables.offsets | schedule.arena.offsets | schedule.local.offsets)
    sizes = CallSizes.of(graph) if graph.symbols else None
    table = dynamic_table(graph, schedule, sizes, calls, tables.size) if sizes else static_table(schedule.steps, calls)
    most = resolver(upper_bound)
    return Generated(
        kernels=list({text.body: text for text in texts.values()}.values()),
        entries=dict(table.functions),
        tables=tables.followed_by(table.words),
        table_start=tables.size,
        weights=weights,
        arena_bytes=most(schedule.arena.size),
        thread_bytes=most(schedule.local.size),
        threads=schedule.threads,
        steps=_summarize(schedule.steps),
        measured_words=table.measured_words,
        problems=[requirement.problem for requirement in sizes.requirements] if sizes else [],
    )


def emit_kernels(
    graph: Graph, processor: Processor, threads: int, hand_on: Callable[[KernelText], None] | None = None
) -> Kernels:
    """`hand_on` is given each kernel as soon as it is written."""
    graph = with_usual_sizes(graph) if graph.symbols else graph
    texts: dict[Stage, KernelText] = {}
    for stage in plan_stages(graph, processor, threads):
        texts[stage] = emit_stage(stage, processor)
        if hand_on:
            hand_on(texts[stage])
    return Kernels.of(graph, texts)


def schedule_kernels(kernels: Kernels, processor: Processor, threads: int) -> Generated:
    steps = choose_steps(list(kernels.texts), processor.model, threads, dynamic=bool(kernels.graph.symbols))
    return _with_table(kernels, Schedule.of(steps, threads))


def generate(graph: Graph, processor: Processor, threads: int) -> Generated:
    return schedule_kernels(emit_kernels(graph, processor, threads), processor, threads)
