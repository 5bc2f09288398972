"""Walks a graph, and gives each tensor a view and each group of nodes a stage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from lowtide.ir import Graph, Node, ops
from lowtide.ir.control import Control
from lowtide.kernels.abi import Region
from lowtide.kernels.place.fusion import Group, fuse
from lowtide.kernels.place.views import View, dense
from lowtide.micro.machine.dsp import Dsp
from lowtide.micro.plan.control import place_control
from lowtide.micro.plan.limits import check_graph
from lowtide.micro.plan.lines import line_algorithm, place_positions
from lowtide.micro.plan.moves import place_move
from lowtide.micro.plan.npu import NpuCalls, NpuResult
from lowtide.micro.plan.pools import pool_algorithm
from lowtide.micro.plan.products import product_algorithm
from lowtide.micro.plan.rules import reduce_to_stages
from lowtide.micro.plan.stages import Map, Stage
from lowtide.micro.plan.tensors import Algorithm, Tensors, each_of

_POSITIONS = ops.ArgReduce | ops.ArgSort | ops.PoolIndices


def _touches_reals(node: Node) -> bool:
    return any(it.type.real.is_float for it in (node, *node.inputs))


def _unfused(graph: Graph) -> Iterator[Node]:
    """Fixed point and the arithmetic of integer tensors have separate formulas, so what passes between is stored."""
    for node in graph.operations:
        kinds = set(map(_touches_reals, (node, *graph.users[node])))
        if isinstance(node.op, _POSITIONS) or (len(kinds) > 1 and not node.type.real.is_float):
            yield node


def _cut_after_integers(group: Group) -> tuple[Group, Group] | None:
    """The nodes up to the last quantized one, and the rest, so that a float output leaves the first in integers."""
    members = [node for node in (group.seed, *group.nodes) if node]
    last = max((at for at, node in enumerate(members) if node.quant), default=None)
    if last is None or not group.root.type.is_float:
        return None
    early, late = members[: last + 1], members[last + 1 :]
    if any(source in early[:-1] for node in late for source in node.inputs):
        return None
    return Group(early[-1], group.seed, early[bool(group.seed) :]), Group(group.root, None, late)


def _algorithm(tensors: Tensors, group: Group, isa: Dsp) -> Algorithm:
    if (seed := group.seed) is None:
        order = tensors.order(group.root, group.operands)
        return Algorithm("map", each_of(order), lambda _: Map(), has_rows=len(order) == 4)
    if isinstance(seed.op, ops.Pool | ops.Reduce):
        return pool_algorithm(tensors, seed)
    if isinstance(seed.op, ops.Conv | ops.Linear | ops.MatMul):
        return product_algorithm(tensors, seed, isa)
    return line_algorithm(tensors, seed)


def _place_group(tensors: Tensors, group: Group, isa: Dsp) -> None:
    for part in (group.root in tensors.homes and _cut_after_integers(group)) or [group]:
        origins = (node.origin for node in (part.seed, *part.nodes) if node and node.origin.operator)
        tensors.origin = next(origins, tensors.origin)
        tensors.compute(part, _algorithm(tensors, part, isa))


def _update_state(tensors: Tensors) -> None:
    """A next value may be a view of some state, which must not be overwritten before it is read."""
    pairs = [(tensors.view(value), tensors.view(state)) for state, value in tensors.graph.state]
    states = {target.buffer for _, target in pairs}
    changed = ((view, target) for view, target in pairs if view != target)
    for view, target in [(tensors.copied(it, None) if it.buffer in states else it, target) for it, target in changed]:
        tensors.copy(view, target)


def _place(stages: list[Stage], isa: Dsp, graph: Graph, inputs: Sequence[View], results: Sequence[View]) -> None:
    graph = reduce_to_stages(graph)
    check_graph(graph)
    tensors = Tensors(graph, inputs, stages)
    for node, view in zip(graph.results, results, strict=True):
        tensors.give_home(node, view)
    groups, npu = fuse(replace(graph, outputs=(*graph.outputs, *_unfused(graph)))), NpuCalls(tensors)
    for node in graph.operations:
        tensors.origin = node.origin
        if 0 in node.shape:
            tensors.new(node)
        elif isinstance(node.op, NpuResult):
            npu.place(node.op.invocation)
        elif isinstance(node.op, Control):
            place_control(tensors, node, partial(_place, stages, isa))
        elif isinstance(node.op, ops.Movement | ops.Put):
            place_move(tensors, node)
        elif isinstance(node.op, _POSITIONS):
            place_positions(tensors, node)
        elif (group := groups.get(node, Group(node, node))).root is node:
            _place_group(tensors, replace(group, lookups=[]), isa)  # which have stages of their own
    for node, view in zip(graph.results, results, strict=True):
        tensors.deliver(node, view)
    _update_state(tensors)


def plan_stages(graph: Graph, isa: Dsp) -> list[Stage]:
    """Of a static graph. Its inputs, and then the outputs that are not state, are the regions from `ARGUMENTS` on."""
    arguments = [
        dense(node.shape, node.dtype, node.quant, region=region)
        for region, node in enumerate((*graph.inputs, *graph.results), Region.ARGUMENTS)
    ]
    stages: list[Stage] = []
    _place(stages, isa, graph, arguments[: len(graph.inputs)], arguments[len(graph.inputs) :])
    return stages
