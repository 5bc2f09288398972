"""Convolutions, linear layers and matrix products in their plainest forms."""

from __future__ import annotations

from dataclasses import replace

from lowtide.ir import Node, Sliding, build, ops
from lowtide.ir.dims import static
from lowtide.ir.memory import ceil_div
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32


def separate_computed_bias(node: Node) -> Node | None:
    """A bias is packed with the weights only when both are constants."""
    if not isinstance(node.op, ops.Conv | ops.Linear) or len(node.inputs) < 3:
        return None
    x, weight, bias = node.inputs
    if weight.is_constant and bias.is_constant:
        return None
    axis = node.op.channel_axis if isinstance(node.op, ops.Conv) else node.rank - 1
    bias = build.reshape(bias, ops.replaced((1,) * node.rank, axis, node.shape[axis]))
    if node.dtype in (FLOAT16, BFLOAT16):  # the sum is rounded once, with its bias
        x, weight, bias = (build.cast(it, FLOAT32) for it in (x, weight, bias))
        return build.cast(build.binary("add", Node(node.op, [x, weight]), bias), node.dtype)
    return build.binary("add", Node(node.op, [x, weight]), bias, node.quant)


def channels_first_conv(node: Node) -> Node | None:
    if not (isinstance(node.op, ops.Conv) and node.op.channels_last):
        return None
    order = ops.channels_last_order(node.rank)
    op = node.op.permuted(ops.inverse(order))
    assert op
    inputs = [build.transpose(source, ops.inverse(order)) for source in node.inputs[:2]]
    return build.transpose(Node(op, [*inputs, *node.inputs[2:]], node.quant), order)


def drop_taps_in_padding(node: Node) -> Node | None:
    """A wide or dilated filter on a small image has taps that only ever meet zeros."""
    if not isinstance(node.op, ops.Conv):
        return None
    x, weight, *bias = node.inputs
    for index, (axis, window) in enumerate(zip(node.op.spatial_axes, node.op.windows, strict=True)):
        (before, after), step, length = window.pad, window.dilation, x.shape[axis]
        if not isinstance(length, int):
            continue
        travel = (static(node.shape[axis]) - 1) * window.stride
        # The taps that fall before the data even in the last window, and those that fall after it in the first.
        early = min(max(ceil_div(before - travel, step), 0), before // step)
        late = min(max(ceil_div(window.span - before - length, step), 0), after // step)
        if 0 < early + late < window.size:
            pad = before - early * step, after - late * step
            kept = Sliding(window.size - early - late, window.stride, step, pad)
            op = replace(node.op, windows=ops.replaced(node.op.windows, index, kept))
            return Node(op, [x, build.slice_axis(weight, axis, early, kept.size), *bias], node.quant)
    return None


def constant_matmul_as_linear(node: Node) -> Node | None:
    if not isinstance(node.op, ops.MatMul):
        return None
    a, b = node.inputs
    if not b.is_constant or any(size != 1 for size in b.shape[:-2]):
        return None
    weight = build.transpose(build.reshape(b, b.shape[-2:]), (1, 0))
    return Node(ops.Linear(), [a, weight], node.quant)
