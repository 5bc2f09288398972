"""Branches and loops. Each body is planned as a program of its own, whose arguments lie in the outer program's memory.

A branch's stages join the others, each behind a test of the condition. A loop is one stage, which calls its bodies'.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from lowtide.ir import Graph, Node
from lowtide.ir.control import Cond, Scan, While, siblings
from lowtide.ir.dims import Dim, usual
from lowtide.ir.types import BOOL, INT64
from lowtide.kernels.abi import Region
from lowtide.kernels.place.views import View, dense, lookup_table
from lowtide.kernels.plan.context import Context
from lowtide.kernels.plan.stage import Access, Stage, WorkAxis

Planner: TypeAlias = Callable[[Graph], Sequence[Stage]]

TEAM_WORDS = 24  # for what the threads of a loop tell each other
_USUAL_STEPS = 8  # of a loop whose end depends on values


@dataclass(frozen=True)
class Argument:
    """Where one of a body's inputs or outputs lies. It is dense and row-major.

    With a `direction`, 1 or -1, each step has one cell of the first axis, from the first cell on or from the last.
    """

    view: View
    direction: int = 0


@dataclass(frozen=True)
class Body:
    stages: Sequence[Stage]
    arguments: Sequence[Argument]

    def argument(self, view: View) -> Argument | None:
        """The one that a view of its stages is a part of."""
        number = view.buffer.region - Region.ARGUMENTS
        return self.arguments[number] if number >= 0 else None

    def outside(self, view: View) -> View:
        """A view of its stages, in the outer program's buffers. One that moves is at its first cell."""
        if not (argument := self.argument(view)):
            return view
        start = argument.view.offset * argument.view.dtype.itemsize // view.dtype.itemsize
        return replace(view, buffer=argument.view.buffer, offset=view.offset + start)


@dataclass(frozen=True)
class GuardedPlan:
    """The one stage of `body` runs if `flag` is `wanted`."""

    flag: View
    wanted: bool
    body: Body


@dataclass(frozen=True)
class LoopPlan:
    """`step` runs `steps` times, or else for as long as `test` sets `flag`."""

    step: Body
    team: View  # zeros
    shared: frozenset[Stage]  # those that threads share
    steps: Dim | None = None
    test: Body | None = None
    flag: View | None = None


def _dense(context: Context, node: Node) -> View:
    """The node's values as a body takes them."""
    view, real = context.view(node), node.type.real
    wanted = dense(real.shape, real.dtype)
    is_dense = all(size == 1 or a == b for size, a, b in zip(real.shape, view.strides, wanted.strides, strict=True))
    return (
        view if is_dense and view.stores_like(wanted) else context.converted(view, range(node.rank), real.dtype, None)
    )


def _hand_over(context: Context, node: Node, results: Sequence[View]) -> None:
    for index, sibling in siblings(context.graph, node):
        if sibling.quant:
            context.copy(context.allocate(sibling, range(sibling.rank)), results[index])
        else:
            context.views[sibling] = results[index]


def _plan_cond(context: Context, node: Node, plan: Planner) -> None:
    assert isinstance(node.op, Cond)
    flag, *operands = (_dense(context, source) for source in node.inputs)
    results = [dense(it.shape, it.dtype) for it in node.op.bodies[0].outputs]
    for graph, wanted in zip(node.op.bodies, (True, False), strict=True):
        body = Body(plan(graph), [Argument(view) for view in (*operands, *results)])
        context.stages += [_guarded(stage, flag, wanted, body) for stage in body.stages]
    _hand_over(context, node, results)


def _guarded(stage: Stage, flag: View, wanted: bool, body: Body) -> Stage:
    """It has no `row_axis`, so it joins no chain: the two branches write the same results."""
    reads = [*(replace(access, view=body.outside(access.view)) for access in stage.reads), Access(flag)]
    plan = GuardedPlan(flag, wanted, replace(body, stages=[stage]))
    return replace(stage, plan=plan, output=body.outside(stage.output), reads=reads, row_axis=None, sliced_by=None)


def _carried(context: Context, sources: Sequence[Node]) -> list[View]:
    """Copies, which the steps update."""
    views = [dense(source.shape, source.type.real.dtype) for source in sources]
    for source, view in zip(sources, views, strict=True):
        context.copy(view, context.view(source))
    return views


def _step(
    plan: Planner,
    graph: Graph,
    carried: Sequence[View],
    others: Sequence[Argument],
    results: Sequence[Argument] = (),
) -> Body:
    """What a loop carries is its body's state, so a step that writes a few cells of it copies none of the rest."""
    count = len(carried)
    inputs, outputs = ((*nodes[count:], *nodes[:count]) for nodes in (graph.inputs, graph.outputs))
    return Body(plan(Graph(inputs, outputs, count)), [*others, *map(Argument, carried), *results])


def _plan_while(context: Context, node: Node, plan: Planner) -> None:
    assert isinstance(node.op, While)
    asking, stepping = node.op.bodies
    carried, flag = _carried(context, node.inputs[: len(stepping.outputs)]), dense((), BOOL)
    others = [Argument(_dense(context, source)) for source in node.inputs[len(carried) :]]
    test = Body(plan(asking), [*map(Argument, carried), *others, Argument(flag)])
    _add_loop(context, _step(plan, stepping, carried, others), test=test, flag=flag)
    _hand_over(context, node, carried)


def _plan_scan(context: Context, node: Node, plan: Planner) -> None:
    assert isinstance(node.op, Scan)
    op, (graph,), direction = node.op, node.op.bodies, -1 if node.op.backward else 1
    carried, steps = _carried(context, node.inputs[: op.carried]), node.inputs[op.carried].shape[0]
    rest = enumerate(node.inputs[op.carried :])
    others = [Argument(_dense(context, source), direction if at < op.sliced else 0) for at, source in rest]
    stacks = [dense((steps, *it.shape), it.dtype) for it in graph.outputs[op.carried :]]
    _add_loop(context, _step(plan, graph, carried, others, [Argument(it, direction) for it in stacks]), steps)
    _hand_over(context, node, [*carried, *stacks])


def _accesses(body: Body) -> Iterator[Access]:
    """Everything that it touches, so that each buffer lives for as long as the loop does."""
    yield from (Access(argument.view) for argument in body.arguments)
    for stage in body.stages:
        inner = (*stage.reads, Access(stage.output))
        yield from (Access(it.view, charged=it.charged) for it in inner if not body.argument(it.view))


def _add_loop(
    context: Context,
    step: Body,
    steps: Dim | None = None,
    test: Body | None = None,
    flag: View | None = None,
) -> None:
    model, repeated = context.processor.model, [*step.stages, *(test.stages if test else ())]
    shared = frozenset(
        stage
        for stage in repeated
        if context.threads > 1
        and not all(axis.is_whole for axis in stage.work)
        and stage.cycles + stage.weight_bytes / model.shared_rate >= model.least_shared_cycles
    )
    team, threads = dense((TEAM_WORDS,), INT64), context.threads if shared else 1
    if shared:
        context.copy(team, lookup_table(np.zeros(TEAM_WORDS, INT64)))
    count = _USUAL_STEPS if steps is None else max(usual(steps), 1)
    context.add(
        Stage(
            f"loop of {' + '.join(stage.name for stage in repeated)}",
            LoopPlan(step, team, shared, steps, test, flag),
            team,
            [WorkAxis("threads", (0,), threads, unit=-(-TEAM_WORDS // threads))],
            [access for body in (step, test) if body for access in _accesses(body)],
            cycles=count * sum(stage.cycles for stage in repeated) + bool(shared) * model.least_shared_cycles,
            flops=count * sum(stage.flops for stage in repeated),
        )
    )


_PLANNERS: dict[type, Callable[[Context, Node, Planner], None]] = {
    Cond: _plan_cond,
    While: _plan_while,
    Scan: _plan_scan,
}


def plan_control(context: Context, node: Node, plan: Planner) -> None:
    """`plan` gives a body's stages."""
    if node not in context.views:  # as it is once another result of the call has been planned
        _PLANNERS[type(node.op)](context, node, plan)
