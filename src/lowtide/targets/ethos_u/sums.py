"""Rewrites of a partition that is laid out."""

from __future__ import annotations

import math

import numpy as np

from lowtide.ir import Graph, Node, Quant, Sliding, build, ops
from lowtide.ir.rewrite import rewrite
from lowtide.ir.types import INT8, INT32
from lowtide.targets.ethos_u.limits import MAX_KERNEL_HEIGHT


def finish(graph: Graph) -> Graph:
    return rewrite(graph, [sum_as_convolution, sum_on_last_axes])


def _summed_axes(node: Node) -> tuple[list[int], list[int]] | None:
    """A sum's longer axes from its first reduced one: those that it reduces, and the others."""
    if not isinstance(node.op, ops.Reduce) or node.op.selects:
        return None
    longer = [axis for axis in range(node.op.axes[0], node.rank) if node.inputs[0].shape[axis] != 1]
    return [axis for axis in longer if axis in node.op.axes], [axis for axis in longer if axis not in node.op.axes]


def sum_as_convolution(node: Node) -> Node | None:
    """A depthwise convolution sums across positions in one pass, where a reduction would need a transpose first."""
    x = node.inputs[0] if node.inputs else node
    if not (found := _summed_axes(node)) or not all(found) or not x.quant or x.dtype == INT32:
        return None
    (summed, kept), sizes = found, x.type.sizes
    if summed[-1] > kept[0]:
        return None
    outer, channels = math.prod(sizes[: summed[0]]), math.prod(sizes[kept[0] :])
    cells = math.prod(sizes[axis] for axis in summed)
    rows = sizes[summed[0]] if outer == 1 and len(summed) > 1 and sizes[summed[0]] <= MAX_KERNEL_HEIGHT else 1
    assert isinstance(node.op, ops.Reduce)
    ones = Quant(INT8, (1 / cells if node.op.kind == "mean" else 1.0,))
    weight = build.constant(np.ones((channels, rows, cells // rows, 1)), quant=ones)
    op = ops.Conv((Sliding(rows), Sliding(cells // rows)), channels, channels_last=True)
    image = build.reshape(x, (1, outer * rows, cells // rows, channels))
    return build.reshape(Node(op, [image, weight], node.quant), node.shape)


def sum_on_last_axes(node: Node) -> Node | None:
    if not (found := _summed_axes(node)) or not all(found):
        return None
    order = (*(axis for axis in range(node.rank) if axis not in found[0]), *found[0])
    op = node.op.permuted(order)
    assert op
    return build.reshape(Node(op, [build.transpose(node.inputs[0], order)], node.quant), node.shape)
