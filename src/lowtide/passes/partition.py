"""Cutting a graph into the fewest delegate calls, with host work between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, replace

from lowtide.ir import build, ops
from lowtide.ir.graph import Graph, Node


@dataclass(frozen=True, eq=False)
class Partition:
    """A part of a larger graph, as a graph of its own. Its constants stay inside."""

    graph: Graph
    delegated: bool
    reads: tuple[Node, ...]  # the larger graph's node behind each input
    writes: tuple[Node, ...]  # and behind each output
    members: tuple[Node, ...]  # the larger graph's operations that it computes


def with_own_outputs(graph: Graph) -> Graph:
    """Copy each output that is an input, a constant or a repeat, so that each is written by an operation of its own."""
    outputs: dict[Node, None] = {}
    for node in graph.outputs:
        is_written = node.inputs and node not in outputs
        outputs[node if is_written else Node(ops.Reshape(node.shape), [node], origin=node.origin)] = None
    return replace(graph, outputs=tuple(outputs))


def partition(graph: Graph, host: Container[Node]) -> list[Partition]:
    """The partitions, in the order that they run. `host` holds the operations that are not delegated.

    Even stages run on the host and odd ones are delegated. Each operation joins the earliest stage of its kind that
    has its inputs, so there are only as many delegated stages as the worst path through the graph forces.
    """
    stage: dict[Node, int] = {}
    members: dict[int, list[Node]] = defaultdict(list)
    for node in graph.operations:
        ready = max((stage.get(source, 0) for source in node.inputs), default=0)
        stage[node] = ready + (ready % 2 == (node in host))
        members[stage[node]].append(node)
    crossing = {source for node in stage for source in node.inputs if stage.get(source) != stage[node]}
    # Partitions keep the model's own inputs and outputs in the model's order.
    in_order = dict.fromkeys([*graph.inputs, *graph.outputs, *(node for node in stage if node in crossing)])
    boundary = {node: position for position, node in enumerate(in_order)}
    return [_extract(members[index], boundary, delegated=index % 2 == 1) for index in sorted(members)]


def _extract(members: list[Node], boundary: dict[Node, int], delegated: bool) -> Partition:
    sources = {source for node in members for source in node.inputs if not source.is_constant}
    reads = sorted(sources.difference(members), key=boundary.__getitem__)
    writes = sorted((node for node in members if node in boundary), key=boundary.__getitem__)
    inside = {
        node: node if isinstance(node.op, ops.Input) else build.placeholder(f"tensor{boundary[node]}", node.type)
        for node in reads
    }
    for node in members:
        inside[node] = node.with_inputs([inside.get(source, source) for source in node.inputs])
    graph = Graph(tuple(inside[node] for node in reads), tuple(inside[node] for node in writes))
    return Partition(graph, delegated, tuple(reads), tuple(writes), tuple(members))
