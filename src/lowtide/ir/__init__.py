"""The typed graph that every stage of the compiler shares."""

from lowtide.ir.graph import Graph, Node, Origin, originating, topological
from lowtide.ir.types import Quant, TensorType
from lowtide.ir.windows import Adaptive, Sampling, Sliding, Window

__all__ = [
    "Adaptive", "Graph", "Node", "Origin", "Quant", "Sampling", "Sliding", "TensorType", "Window", "originating",
    "topological",
]  # fmt: skip
