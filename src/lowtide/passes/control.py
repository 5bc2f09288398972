"""Simplifying a graph that holds other graphs."""

from __future__ import annotations

from lowtide.ir import Graph
from lowtide.ir.control import unrolled, with_bodies
from lowtide.passes.simplify import simplify


def simplify_throughout(graph: Graph) -> Graph:
    return simplify(with_bodies(graph, simplify_throughout))


def without_scans(graph: Graph) -> Graph:
    """Those of a dynamic length stay."""
    written_out = unrolled(graph)
    return graph if written_out is graph else without_scans(simplify(written_out))
