"""Sparing the host its views: the reshapes to several dynamic axes, such as a batch and a length."""

from __future__ import annotations

from dataclasses import replace

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.dims import product
from lowtide.ir.rewrite import rewrite
from lowtide.ir.types import FLOAT32
from lowtide.passes.long_sums import staged
from lowtide.targets.xnnpack.dynamic import check_view


def reduce_views(graph: Graph) -> Graph:
    return rewrite(graph, [_norm_by_channel, _on_rows]) if graph.symbols else graph


def _norm_by_channel(node: Node) -> Node | None:
    """A group norm, with the mean of a group taken from those of its channels, so that the image keeps its axes."""
    if not check_view(node) or not isinstance(op := node.inputs[0].op, ops.Normalize) or op.axes != (2,):
        return None
    (grouped,) = node.inputs[0].inputs
    if not isinstance(grouped.op, ops.Reshape) or grouped.rank != 3:
        return None
    (x,), (batch, groups, _) = grouped.inputs, grouped.shape
    is_float32 = all(y.dtype == FLOAT32 for y in (x, grouped, *node.inputs, node))
    channels = x.shape[1] if x.shape == node.shape and x.rank > 2 and x.shape[0] == batch else None
    if not (is_float32 and isinstance(channels, int) and isinstance(groups, int)) or channels % groups:
        return None

    def mean(y: Node) -> Node:
        means, by_group = staged("mean", y, range(2, y.rank)), (batch, groups, channels // groups)
        return build.reshape(
            build.broadcast(staged("mean", build.reshape(means, by_group), [2]), by_group), means.shape
        )

    for _ in range(2):  # the first mean is rounded to its own size, which may dwarf the spread
        x = build.binary("sub", x, mean(x))
    variance = mean(build.binary("mul", x, x))
    return build.binary("mul", x, build.unary("rsqrt", build.binary("add", variance, op.epsilon)))


def _on_rows(node: Node) -> Node | None:
    """A layer that treats each row alike runs on a matrix of all the rows, and the view comes after it.

    In the end it merges with the next one: a transformer's layer is left with those of its queries, keys and values.
    """
    if not any(map(check_view, node.inputs)) or not node.type.real.is_float:
        return None
    operands = node.inputs[:1] if isinstance(node.op, ops.Linear | ops.PackedLinear) else node.inputs
    if not (op := _op_on_matrix(node)) or not all(_has_rows(x, node.shape[:-1]) for x in operands):
        return None
    matrices = [build.reshape(x, (product(x.shape[:-1]), x.shape[-1])) for x in operands]
    return build.reshape(Node(op, [*matrices, *node.inputs[len(operands) :]], node.quant), node.shape)


def _has_rows(x: Node, leading: tuple[object, ...]) -> bool:
    """Whether it has one row for all, or each of the rows, and of a fixed length."""
    return isinstance(x.shape[-1], int) and (x.shape[:-1] == leading or set(x.shape[:-1]) == {1})


def _op_on_matrix(node: Node) -> ops.Op | None:
    last = node.rank - 1
    match node.op:
        case ops.Linear() | ops.PackedLinear() | ops.Elementwise():
            return node.op
        case ops.Normalize(axes=axes) | ops.Reduce(axes=axes) if axes == (last,):
            return replace(node.op, axes=(1,))
        case ops.Softmax(axis) if axis == last:
            return replace(node.op, axis=1)
    return None
