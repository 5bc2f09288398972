"""Sums in a partition that is laid out. The NPU reduces only along channels, and transposes slowly."""

from __future__ import annotations

import numpy as np

from lowtide.ir import Graph, Node, Quant, Sliding, build, ops
from lowtide.ir.dims import static
from lowtide.ir.rewrite import rewrite
from lowtide.ir.types import INT8, INT16, INT32
from lowtide.passes.decompose.ranks import around
from lowtide.targets.ethos_u.limits import CHANNEL_BLOCK, MAX_KERNEL_AREA, MAX_KERNEL_HEIGHT


def arrange_sums(graph: Graph) -> Graph:
    return rewrite(graph, [sum_axis_by_axis, sum_as_convolution, sum_on_last_axes])


def _summed_axes(node: Node) -> tuple[list[int], list[int]] | None:
    """For a sum that is not over the last axes: the axes that it reduces, and the others after the first of those."""
    if not isinstance(node.op, ops.Reduce) or node.op.selects:
        return None
    longer = [axis for axis in range(node.op.axes[0], node.rank) if node.inputs[0].shape[axis] != 1]
    summed, kept = (
        [axis for axis in longer if axis in node.op.axes],
        [axis for axis in longer if axis not in node.op.axes],
    )
    return (summed, kept) if summed and kept else None


def sum_axis_by_axis(node: Node) -> Node | None:
    """Reshaping a tensor that has other readers would copy it, so its axes are summed in turn, into wider integers."""
    if not (found := _summed_axes(node)) or len(found[0]) < 2 or not (quant := node.inputs[0].quant):
        return None
    assert isinstance(node.op, ops.Reduce)
    (x,), kind, axes = node.inputs, node.op.kind, found[0]
    first = next((axis for axis in axes if x.type.sizes[axis] <= MAX_KERNEL_HEIGHT), axes[-1])
    cells = x.type.sizes[first]
    step = quant.scale * (max(cells / 128, 1) if x.dtype == INT8 else 1) / (cells if kind == "mean" else 1)
    partial = build.reduce(kind, x, [first], Quant(INT16 if x.dtype == INT8 else INT32, (step,)))
    return build.reduce(kind, partial, axes, node.quant)


def sum_as_convolution(node: Node) -> Node | None:
    """A depthwise convolution sums across positions as they lie."""
    if not (found := _summed_axes(node)) or len(found[0]) > 1 or not node.inputs[0].quant:
        return None
    assert isinstance(node.op, ops.Reduce)
    (x,), ((axis,), kept) = node.inputs, found
    outer, cells, inner = map(static, around(x.shape, axis))
    if x.dtype == INT32 or cells > MAX_KERNEL_AREA:
        return None
    if outer == 1 and cells <= MAX_KERNEL_HEIGHT:
        # A single output pixel leaves most of the NPU idle, so a lone axis of channels is spread along W.
        channels = CHANNEL_BLOCK if len(kept) == 1 and inner % CHANNEL_BLOCK == 0 else x.type.sizes[kept[-1]]
        shape, kernel = (1, cells, inner // channels, channels), (cells, 1)
    else:
        shape, kernel = (1, outer, cells, inner), (1, cells)
    ones = Quant(INT8, (1 / cells if node.op.kind == "mean" else 1.0,))
    weight = build.constant(np.ones((shape[3], *kernel, 1)), quant=ones)
    op = ops.Conv(tuple(map(Sliding, kernel)), shape[3], channels_last=True)
    return build.reshape(Node(op, [build.reshape(x, shape), weight], node.quant), node.shape)


def sum_on_last_axes(node: Node) -> Node | None:
    if not (found := _summed_axes(node)):
        return None
    order = (*(axis for axis in range(node.rank) if axis not in found[0]), *found[0])
    op = node.op.permuted(order)
    assert op
    return build.reshape(Node(op, [build.transpose(node.inputs[0], order)], node.quant), node.shape)
