"""Cutting a graph into the fewest delegate calls, with host work between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

from lowtide.ir import build, ops
from lowtide.ir.graph import Graph, Node


@dataclass(frozen=True)
class Partition:
    """A part of a larger graph, as a graph of its own. Its constants stay inside."""

    graph: Graph
    delegated: bool
    reads: tuple[Node, ...]  # the larger graph's node behind each input
    writes: tuple[Node, ...]  # and behind each output


def with_own_outputs(graph: Graph) -> Graph:
    """Copy each output that is an input, a constant or a repeat, so that each is written by an operation of its own."""
    outputs: dict[Node, None] = {}
    for node in graph.outputs:
        is_written = node.inputs and node not in outputs
        outputs[node if is_written else Node(ops.Reshape(node.shape), [node], origin=node.origin)] = None
    return Graph(graph.inputs, tuple(outputs))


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
    needed = set(graph.outputs)
    needed.update(source for node in stage for source in node.inputs if stage.get(source) != stage[node])
    return [_extract(members[index], needed, delegated=index % 2 == 1) for index in sorted(members)]


def _extract(members: list[Node], needed: Container[Node], delegated: bool) -> Partition:
    inside: dict[Node, Node] = {}
    reads: list[Node] = []
    for node in members:
        for source in node.inputs:
            if source not in inside and not source.is_constant:
                label = source.op.label if isinstance(source.op, ops.Input) else f"tensor{len(reads)}"
                inside[source] = build.placeholder(label, source.type)
                reads.append(source)
        inside[node] = node.with_inputs([inside.get(source, source) for source in node.inputs])
    writes = tuple(node for node in members if node in needed)
    graph = Graph(tuple(inside[node] for node in reads), tuple(inside[node] for node in writes))
    return Partition(graph, delegated, tuple(reads), writes)
