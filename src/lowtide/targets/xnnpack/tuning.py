"""XNNPACK's layout, and passes over a partition that make it quicker or more exact."""

from __future__ import annotations

from functools import partial

from lowtide.ir import Graph, Node, Sliding, build, ops
from lowtide.ir.rewrite import Rewriter, rewrite
from lowtide.passes.layout import channels_last
from lowtide.passes.pooling.geometry import sliding_windows
from lowtide.passes.precision import in_float32


def layout(node: Node) -> ops.Order | None:
    if isinstance(node.op, ops.Softmax):
        return (*(axis for axis in range(node.rank) if axis != node.op.axis), node.op.axis)
    return channels_last(node)


def prepare(graph: Graph) -> Graph:
    return rewrite(graph, [partial(_extend_earlier_concat, {})])


def _extend_earlier_concat(earlier: dict[tuple[object, ...], Node], node: Node) -> Node | None:
    """A dense block joins ever more tensors. Joining the last result and one more copies each cell once."""
    if not isinstance(node.op, ops.Concat):
        return None
    key = (node.op, node.quant, *node.inputs)
    if len(node.inputs) > 2 and (start := earlier.get(key[:-1])):
        earlier[key] = Node(node.op, [start, node.inputs[-1]], node.quant)
        return earlier[key]
    earlier[key] = node
    return None


def finish(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    return rewriter.run([_sum_in_float32, _maximum_by_axis, partial(_affine_in_one_pass, rewriter)])


def _sum_in_float32(node: Node) -> Node | None:
    """XNNPACK's float16 averages keep their running sums in float16."""
    return in_float32(node) if isinstance(node.op, ops.Pool | ops.Reduce) and not node.op.selects else None


def _maximum_by_axis(node: Node) -> Node | None:
    """Wide windows that overlap read far fewer cells one axis at a time."""
    if not isinstance(node.op, ops.Pool) or node.op.kind != "max" or len(windows := sliding_windows(node)) != 2:
        return None
    down, across = windows.values()
    if down.size * across.size < 2 * (down.size * across.stride + across.size):
        return None
    return build.pool("max", build.pool("max", node.inputs[0], {1: down}), {2: across})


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
