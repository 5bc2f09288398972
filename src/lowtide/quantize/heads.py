"""Quantizing a graph in which sizes depend on values, as a detector's do.

Rounding changes how many results there are, so they cannot be compared. What is quantized and judged is the head: all
that leads up to the layers that come before any such size. The selection that follows stays in float.
"""

from __future__ import annotations

from lowtide.ir import Graph, Node, topological
from lowtide.ir.rewrite import symbols_in, transform
from lowtide.quantize.roles import PRODUCTS


def head_of(graph: Graph) -> Graph:
    """It has the graph's inputs, and gives what the rest reads of it."""
    given, late = set(graph.symbols), set[Node]()
    for node in graph.operations:
        if not (late.isdisjoint(node.inputs) and given.issuperset(symbols_in((node.op, node.shape)))):
            late.add(node)
    early = set(topological(node for node in graph.operations if isinstance(node.op, PRODUCTS) and node not in late))
    ends = (node for node in graph.operations if node in early and not early.issuperset(graph.users[node]))
    return Graph(graph.inputs, tuple(ends))


def with_head(graph: Graph, head: Graph, replacement: Graph) -> Graph:
    """`replacement` has the inputs and the types of `head`."""
    ends = dict(zip(head.outputs, replacement.outputs, strict=True))
    return transform(graph, lambda node, inputs: ends.get(node) or node.with_inputs(inputs))
