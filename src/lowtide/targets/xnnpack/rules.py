"""The rewrites that lead to what XNNPACK runs, cheapest first."""

from __future__ import annotations

from functools import partial

import numpy as np

from lowtide.formats.xnnpack import MAX_RANK
from lowtide.ir import Node, Quant, build, ops
from lowtide.ir.rewrite import Rule
from lowtide.ir.types import BFLOAT16, FLOAT32, INT8
from lowtide.passes import decompose
from lowtide.passes.decompose.ranks import around
from lowtide.passes.frames import reads_pixels
from lowtide.passes.pooling import pooling_rules
from lowtide.passes.pooling.geometry import active_windows
from lowtide.passes.pooling.movement import repool
from lowtide.passes.precision import in_float32
from lowtide.passes.resampling import blend_by_averaging, repeat_channels_last
from lowtide.targets.xnnpack import nodes
from lowtide.targets.xnnpack.dynamic import can_infer
from lowtide.targets.xnnpack.int8_weights import float_on_int8_weights
from lowtide.targets.xnnpack.support import POOLS


def convert_through_float32(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Cast) or FLOAT32 in (node.dtype, node.inputs[0].dtype):
        return None
    if not reads_pixels(node) and not (node.type.real.is_float and node.inputs[0].type.real.is_float):
        return None
    return Node(node.op, [build.cast(node.inputs[0], FLOAT32)], node.quant)


def broadcast_as_product(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Broadcast) or not node.type.is_float:
        return None
    (x,) = node.inputs
    for axis, size in enumerate(node.shape):
        if size != x.shape[axis] and isinstance(size, int):
            x = build.binary("mul", x, build.constant(ops.along(np.ones(size), axis, x.rank), x.dtype))
    return x if x.shape == node.shape else None


def sign_by_saturation(node: Node) -> Node | None:
    """Two products take even the smallest float32 past 1."""
    if node.op != ops.Unary("sign") or node.dtype != FLOAT32 or node.inputs[0].quant:
        return None
    (x,) = node.inputs
    for _ in range(2):
        x = build.clamp(build.binary("mul", x, 2.0**80), -1, 1)
    return x


def silu_in_integers(node: Node) -> Node | None:
    if node.op != ops.Unary("silu") or not node.quant or not node.inputs[0].quant:
        return None
    (x,) = node.inputs
    return build.binary("mul", x, build.unary("sigmoid", x, quant=Quant(INT8, (1 / 255,), -128)), node.quant)


def merge_reshapes(node: Node) -> Node | None:
    """Once the operators between them have a lower rank, two reshapes need no tensor of too many axes."""
    if isinstance(node.op, ops.Reshape) and node.inputs[0].rank > MAX_RANK and node.quant == node.inputs[0].quant:
        return build.reshape(node.inputs[0], node.shape) if isinstance(node.inputs[0].op, ops.Reshape) else None
    return None


def pool_at_rank_four(node: Node) -> Node | None:
    """One window, on any axis of a tensor that has no room for more axes."""
    if not isinstance(node.op, ops.Pool) or node.rank <= 4 or len(windows := active_windows(node)) != 1:
        return None
    ((axis, window),) = windows.items()
    outer, length, inner = around(node.inputs[0].shape, axis)
    image = build.reshape(node.inputs[0], (outer, 1, length, inner))
    return build.reshape(build.pool(node.op.kind, image, {2: window}, node.op.divisor, node.quant), node.shape)


def pool_without_merging(node: Node) -> Node | None:
    """Axes of size 1 and a transpose make an image of a tensor whose dynamic axes must stay apart."""
    if not isinstance(node.op, ops.Pool) or can_infer(node.inputs[0].shape) or node.rank > 4:
        return None
    x = build.with_rank(node.inputs[0], 4)
    windows = {axis + 4 - node.rank: window for axis, window in active_windows(node).items()}
    others = sorted((axis for axis in range(4) if axis not in windows), key=lambda axis: x.shape[axis] == 1)
    if len(others) < 2 or (node.rank == 4 and min(node.op.axes) >= 2):
        return None
    order = [*others, *windows]  # the longer axes become the batch and the channels
    image = repool(node, build.transpose(x, order), {order.index(axis): window for axis, window in windows.items()})
    return build.reshape(build.transpose(image, ops.inverse(order)), node.shape)


def widen_arithmetic(node: Node) -> Node | None:
    """A rewrite of float16 arithmetic would round at each of its steps, and bfloat16 has no operators."""
    is_exact = node.op.selects and not any(x.dtype == BFLOAT16 for x in node.inputs)
    return None if is_exact else in_float32(node)


RULES: tuple[Rule, ...] = (
    float_on_int8_weights,
    widen_arithmetic,
    convert_through_float32,
    pool_without_merging,
    *pooling_rules(POOLS),
    pool_at_rank_four,
    sign_by_saturation,
    silu_in_integers,
    decompose.expand_activation,
    decompose.expand_power,
    decompose.expand_exact_division,
    decompose.softmax_by_parts,
    partial(decompose.normalize_by_parts, trusted_cells=1024),
    decompose.conv1d_as_2d,
    decompose.conv3d_as_2d,
    decompose.linear_as_matmul,
    decompose.matmul_as_batch,
    partial(decompose.narrow_concat, limit=nodes.MAX_CONCAT),
    decompose.unit_step_slices,
    decompose.take_as_slices,
    repeat_channels_last,
    blend_by_averaging,
    decompose.resize_by_axis,
    decompose.fourier_as_products,
    merge_reshapes,
    partial(decompose.lower_transpose_rank, limit=MAX_RANK),
    partial(decompose.lower_elementwise_rank, limit=MAX_RANK),
    partial(decompose.lower_axis_rank, limit=MAX_RANK),
    broadcast_as_product,
    decompose.broadcast_as_concat,
    decompose.through_float,
)
