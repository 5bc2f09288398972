"""XNNPACK's layout, and passes over a partition that make it quicker or more exact."""

from __future__ import annotations

from functools import partial

from lowtide.ir import Graph, Node, Sliding, build, ops
from lowtide.ir.rewrite import Rewriter
from lowtide.passes.layout import channels_last
from lowtide.passes.precision import in_float32


def layout(node: Node) -> ops.Order | None:
    if isinstance(node.op, ops.Softmax):
        return (*(axis for axis in range(node.rank) if axis != node.op.axis), node.op.axis)
    return channels_last(node)


def finish(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    return rewriter.run([_sum_in_float32, partial(_affine_in_one_pass, rewriter)])


def _sum_in_float32(node: Node) -> Node | None:
    """XNNPACK's float16 averages keep their running sums in float16."""
    return in_float32(node) if isinstance(node.op, ops.Pool | ops.Reduce) and not node.op.selects else None


def _affine_in_one_pass(rewriter: Rewriter, node: Node) -> Node | None:
    """A scale and a shift per channel, as a batch norm leaves, are one 1x1 depthwise convolution."""
    if node.op != ops.Binary("add") or node.rank != 4 or node.quant:
        return None
    scaled, shift = node.inputs
    if scaled.op != ops.Binary("mul") or rewriter.is_shared(scaled):
        return None
    x, factor = scaled.inputs
    channels = x.shape[3]
    if not isinstance(channels, int) or any(
        not c.is_constant or c.shape != (1, 1, 1, channels) for c in (factor, shift)
    ):
        return None
    conv = ops.Conv((Sliding(1), Sliding(1)), groups=channels, channels_last=True)
    return Node(conv, [x, build.reshape(factor, (channels, 1, 1, 1)), build.reshape(shift, (channels,))])
