"""The largest graph that a file may hold. The compiler and the loader both refuse anything past it."""

from __future__ import annotations

from collections.abc import Iterator

from lowtide.errors import FormatError
from lowtide.ir.graph import Graph, Node
from lowtide.ir.ops import Conv, Iota, Pool, PoolIndices, Resize
from lowtide.ir.windows import Sliding

MAX_RANK = 16
MAX_NODES = 1_000_000
MAX_TENSOR_BYTES = 1 << 36
MAX_AXIS = 1 << 34
MAX_DIM_TERMS, MAX_DIM_DEPTH = 100_000, 200
MAX_WINDOWED = 1 << 26  # cells of an axis that is pooled, convolved, resized or counted: these get tables


def check_limits(graph: Graph) -> None:
    check_node_count(len(graph.nodes))
    for node in graph.nodes:
        check_node(node)


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise FormatError(f"the graph has {count:,} nodes; the limit is {MAX_NODES:,}")


def check_node(node: Node) -> None:
    if node.rank > MAX_RANK:
        raise FormatError(f"{node.origin} has {node.rank} axes; the limit is {MAX_RANK}")
    if node.type.nbytes > MAX_TENSOR_BYTES or max(node.type.max_sizes, default=0) > MAX_AXIS:
        raise FormatError(
            f"{node.origin} gives {node.type}; the limits are {MAX_TENSOR_BYTES >> 30} GiB for a tensor "
            f"and {MAX_AXIS:,} cells for an axis"
        )
    if max(_windowed_sizes(node), default=0) > MAX_WINDOWED:
        raise FormatError(f"{node.origin} has a window or a windowed axis of over {MAX_WINDOWED:,} cells, the limit")


def _windowed_sizes(node: Node) -> Iterator[int]:
    match node.op:
        case Iota():
            yield from node.type.max_sizes
        case Pool(axes=axes) | PoolIndices(axes=axes) | Resize(axes=axes) | Conv(spatial_axes=axes):
            yield from (tensor.type.max_sizes[axis] for tensor in (node, node.inputs[0]) for axis in axes)
    for window in getattr(node.op, "windows", ()):
        if isinstance(window, Sliding):
            yield from (window.span, window.stride, window.dilation, *window.pad)
