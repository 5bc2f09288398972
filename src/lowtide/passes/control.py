"""Simplifying a graph that holds other graphs."""

from __future__ import annotations

from lowtide.ir import Graph
from lowtide.ir.control import throughout, unrolled
from lowtide.passes.simplify import simplify


def simplify_throughout(graph: Graph) -> Graph:
    return throughout(graph, simplify)


def without_scans(graph: Graph) -> Graph:
    """Those of a dynamic length stay."""
    written_out = unrolled(graph)
    return graph if written_out is graph else without_scans(simplify(written_out))
