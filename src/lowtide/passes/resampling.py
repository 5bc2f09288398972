"""Resizing, where the sizes may be dynamic."""

from __future__ import annotations

from lowtide.ir import Node, Sampling, Sliding, build, ops
from lowtide.ir.dims import lower_bound, upper_bound

# A pool's vectors lie along the channels. Below this many, plus one for two cells of its windows, a scalar resize wins.
_LEAST_CHANNELS = 2


def _whole_factors(node: Node, modes: tuple[str, ...]) -> dict[int, int]:
    """For each axis that it resizes, if it only enlarges spatial axes by whole factors, in one of these modes."""
    if not isinstance(node.op, ops.Resize):
        return {}
    factors = {}
    for axis, (sampling, length) in enumerate(zip(node.op.samplings, node.inputs[0].shape, strict=True)):
        if sampling:
            factors[axis] = upper_bound(sampling.outputs) // upper_bound(length)
            if axis < 2 or sampling.mode not in modes or sampling.step or sampling.outputs != length * factors[axis]:
                return {}
    return factors


def blend_by_averaging(node: Node) -> Node | None:
    """Repeated cells, averaged over one cell's width. At an edge, an average that skips padding sees only that cell."""
    factors = _whole_factors(node, ("linear",))
    if not factors or all(isinstance(node.shape[axis], int) for axis in factors) or node.quant or node.inputs[0].quant:
        return None
    if lower_bound(node.shape[1]) < _LEAST_CHANNELS + sum(factors.values()) / 2:
        return None
    repeats = (Sampling(size, "nearest") if axis in factors else None for axis, size in enumerate(node.shape))
    x = Node(ops.Resize(tuple(repeats)), node.inputs)
    for axis, factor in factors.items():
        x = build.pool("average", x, {axis: Sliding(factor, pad=(factor // 2, factor // 2))})
    between_cells = {axis: Sliding(2) for axis, factor in factors.items() if factor % 2 == 0}
    return build.pool("average", x, between_cells) if between_cells else x


def repeat_channels_last(node: Node) -> Node | None:
    """With the channels last, copies side by side on each axis lie as repeated cells of the axis before it do."""
    if not (factors := _whole_factors(node, ("nearest", "nearest_exact"))):
        return None
    order = ops.channels_last_order(node.rank)
    x = build.transpose(node.inputs[0], order)
    for axis, factor in reversed(factors.items()):
        x = build.concat([x] * factor, axis)
    x = build.transpose(build.reshape(x, ops.reorder(node.shape, order)), ops.inverse(order))
    return build.quantize(x, node.quant)


def resize_line_as_image(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Resize) or node.rank != 3 or node.op.axes != (2,):
        return None
    (x,) = node.inputs
    image = build.reshape(x, (*x.shape[:2], 1, x.shape[2]))
    return build.reshape(Node(ops.Resize((None, *node.op.samplings)), [image], node.quant), node.shape)
