"""Convolutions and matrix products, as the kinds that targets have. Convolutions are channels-first."""

from __future__ import annotations

from dataclasses import replace

from lowtide.ir import Node, Sliding, build, ops
from lowtide.ir.dims import product, static


def _conv(node: Node, spatial_rank: int | None = None) -> ops.Conv | None:
    op = node.op
    return op if isinstance(op, ops.Conv) and not op.channels_last and spatial_rank in (None, len(op.windows)) else None


def conv1d_as_2d(node: Node) -> Node | None:
    if not (op := _conv(node, 1)):
        return None
    x, weight = (build.reshape(source, (*source.shape[:2], 1, source.shape[2])) for source in node.inputs[:2])
    result = Node(replace(op, windows=(Sliding(1), *op.windows)), [x, weight, *node.inputs[2:]], node.quant)
    return build.reshape(result, node.shape)


def conv3d_as_2d(node: Node) -> Node | None:
    """Output frames become the batch, and the frames in each one's window become channels: one sum, one rounding."""
    if not (op := _conv(node, 3)):
        return None
    x, weight, *bias = node.inputs
    batch, channels, depth, height, width = x.shape
    window, frames = op.windows[0], node.shape[2]
    if all(other.is_identity for other in op.windows[1:]):  # over time alone, a frame is one row and nothing is copied
        x, weight = build.reshape(x, (batch, channels, depth, height * width)), build.reshape(weight, weight.shape[:4])
        return build.reshape(Node(replace(op, windows=op.windows[:2]), [x, weight, *bias], node.quant), node.shape)
    x = build.transpose(build.reshape(x, (batch, channels, depth, height * width)), (0, 2, 1, 3))
    x = build.pad(x, {1: window.pad})
    taps = [build.slice_axis(x, 1, tap * window.dilation, frames, window.stride) for tap in range(window.size)]
    x = build.concat([build.reshape(tap, (batch * frames, channels, 1, height * width)) for tap in taps], 2)
    x = build.reshape(x, (batch * frames, channels * window.size, height, width))
    weight = build.reshape(weight, (weight.shape[0], weight.shape[1] * window.size, *weight.shape[3:]))
    result = Node(replace(op, windows=op.windows[1:]), [x, weight, *bias], node.quant)
    result = build.reshape(result, (batch, frames, node.shape[1], product(node.shape[3:])))
    return build.reshape(build.transpose(result, (0, 2, 1, 3)), node.shape)


def split_groups(node: Node) -> Node | None:
    if not (op := _conv(node)) or op.groups == 1:
        return None

    def part(source: Node, axis: int, group: int) -> Node:
        size = static(source.shape[axis]) // op.groups
        return build.slice_axis(source, axis, group * size, size)

    x, *parameters = node.inputs
    results = [
        Node(replace(op, groups=1), [part(x, 1, group), *(part(p, 0, group) for p in parameters)], node.quant)
        for group in range(op.groups)
    ]
    return build.concat(results, 1)


def linear_as_matmul(node: Node) -> Node | None:
    """A quantized one must have no bias, since the product would be rounded before it."""
    if not isinstance(node.op, ops.Linear) or (node.quant and len(node.inputs) > 2):
        return None
    x, weight, *bias = node.inputs
    rows = build.reshape(x, (1, product(x.shape[:-1]), x.shape[-1]))
    result = Node(ops.MatMul(), [rows, build.with_rank(build.transpose(weight, (1, 0)), 3)], node.quant)
    return build.reshape(build.binary("add", result, bias[0]) if bias else result, node.shape)


def matmul_as_batch(node: Node) -> Node | None:
    """Operands of rank 3 with equal batches."""
    if not isinstance(node.op, ops.MatMul):
        return None
    (a, b), leading = node.inputs, node.shape[:-2]
    if node.rank == 3 and a.shape[0] == b.shape[0]:
        return None
    if product(b.shape[:-2]) == 1:
        a, b = build.reshape(a, (1, product(a.shape[:-1]), a.shape[-1])), build.reshape(b, (1, *b.shape[-2:]))
    else:
        a, b = (build.broadcast(x, (*leading, *x.shape[-2:])) for x in (a, b))
        a, b = (build.reshape(x, (product(leading), *x.shape[-2:])) for x in (a, b))
    return build.reshape(Node(node.op, [a, b], node.quant), node.shape)
