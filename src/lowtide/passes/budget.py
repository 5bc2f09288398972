"""Whether a graph can afford the extra passes that guard a kernel against rare values, such as NaN."""

from __future__ import annotations

import math
from collections.abc import Iterable

from lowtide.ir import Graph, Node, ops

_FREE_CELLS = 1 << 12  # a pass over so few takes less time than a call does


def multiply_adds(node: Node) -> int:
    """Of a convolution or a product of plain matrices, at its largest sizes."""
    if not isinstance(node.op, ops.Conv | ops.Linear | ops.MatMul):
        return 0
    sizes = node.inputs[1].type.max_sizes
    depth = sizes[-2] if isinstance(node.op, ops.MatMul) else math.prod(sizes[1:])
    return math.prod(node.type.max_sizes) * depth


def is_network(graph: Graph) -> bool:
    return any(map(multiply_adds, graph.operations))


def can_afford(graph: Graph, watched: Iterable[Node], products_per_cell: int) -> bool:
    """Whether to look for them in these tensors, given how much other work hides the cost of one cell."""
    cells = sum(math.prod(x.type.max_sizes) for x in watched)
    return cells <= _FREE_CELLS + sum(map(multiply_adds, graph.operations)) // products_per_cell
