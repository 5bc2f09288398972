"""XNNPACK's layout, and passes over a partition that make it quicker or more exact."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.dims import product
from lowtide.ir.rewrite import Rewriter, rewrite
from lowtide.ir.types import FLOAT16, FLOAT32
from lowtide.passes.affine import affine_as_convolution
from lowtide.passes.angles import reduce_large_angles
from lowtide.passes.attention import share_heads, unmask_softmaxes
from lowtide.passes.frames import convert_pixels_first, shift_whole_rows
from lowtide.passes.layout import channels_last
from lowtide.passes.long_sums import stage_long_sums
from lowtide.passes.pooling.geometry import sliding_windows
from lowtide.passes.precision import in_float32
from lowtide.passes.quotients import count_exactly
from lowtide.passes.simplify import nest_concats
from lowtide.targets.xnnpack.dynamic import avoid_inferring, can_infer
from lowtide.targets.xnnpack.guards import guard_kernels
from lowtide.targets.xnnpack.packed import rotate_apart, suit_kernels
from lowtide.targets.xnnpack.shuffles import shuffle_channels_last
from lowtide.targets.xnnpack.transposed import transposed_convolution
from lowtide.targets.xnnpack.views import reduce_views

_LANES = (16, 32, 8, 12, 4)  # floats side by side, best first


def layout(node: Node) -> ops.Order | None:
    if isinstance(node.op, ops.Softmax):
        return (*(axis for axis in range(node.rank) if axis != node.op.axis), node.op.axis)
    return channels_last(node)


def prepare(graph: Graph) -> Graph:
    graph = convert_pixels_first(graph, quantizes=False)
    graph = rotate_apart(unmask_softmaxes(graph))
    graph = reduce_views(rewrite(graph, [transposed_convolution, shuffle_channels_last, suit_kernels, share_heads]))
    return stage_long_sums(count_exactly(nest_concats(graph)))


def finish(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    affine = partial(affine_as_convolution, rewriter.is_shared, channels_last=True)
    clamp = partial(_clamp_before_rounding, rewriter.is_shared)
    tuned = rewriter.run([_round_once, clamp, _mean_in_lanes, _maximum_by_axis, affine, shift_whole_rows])
    return avoid_inferring(guard_kernels(reduce_large_angles(tuned)))


def _mean_in_lanes(node: Node) -> Node | None:
    """XNNPACK's mean runs its vectors along the axes that follow. Where none do, lend it some of the cells."""
    if not isinstance(node.op, ops.Reduce) or not node.type.is_float:
        return None
    (x,), first = node.inputs, node.op.axes[0]
    cells = product(x.shape[first:])
    if x.quant or product(node.shape[first:]) != 1 or not isinstance(cells, int) or not can_infer(node.shape):
        return None
    if not (lanes := next((count for count in _LANES if cells % count == 0 and cells > 2 * count), None)):
        return None
    rows = build.reshape(x, (product(x.shape[:first]), 1, cells // lanes, lanes))
    partial_means = Node(ops.Reduce("mean", (1, 2)), [rows])
    return build.reshape(build.reduce("mean", partial_means, [3]), node.shape)


def _round_once(node: Node) -> Node | None:
    """These float16 kernels keep their sums in float16, on Arm and with AVX-512 FP16 even those of a matrix product.

    The softmax also flushes small probabilities to zero, and the GELU loses its tail.
    """
    sums = isinstance(node.op, ops.Conv | ops.Linear | ops.MatMul | ops.Pool | ops.Reduce | ops.Softmax)
    return in_float32(node) if (sums and not node.op.selects) or node.op == ops.Unary("gelu") else None


def _clamp_before_rounding(is_shared: Callable[[Node], bool], node: Node) -> Node | None:
    """The order does not matter, and a widened layer can then clamp as it writes."""
    if not isinstance(node.op, ops.Clamp) or node.dtype != FLOAT16:
        return None
    (x,) = node.inputs
    if not isinstance(x.op, ops.Cast) or x.inputs[0].dtype != FLOAT32 or is_shared(x):
        return None
    return build.cast(Node(node.op, x.inputs), FLOAT16)


def _maximum_by_axis(node: Node) -> Node | None:
    """Wide windows that overlap read far fewer cells one axis at a time."""
    if not isinstance(node.op, ops.Pool) or node.op.kind != "max" or len(windows := sliding_windows(node)) != 2:
        return None
    down, across = windows.values()
    if down.size * across.size < 2 * (down.size * across.stride + across.size):
        return None
    return build.pool("max", build.pool("max", node.inputs[0], {1: down}), {2: across})
