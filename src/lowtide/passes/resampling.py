"""Resizing, where the sizes may be dynamic."""

from __future__ import annotations

from functools import partial

from lowtide.ir import Node, Sampling, Sliding, build, ops
from lowtide.ir.dims import Dim, larger, lower_bound, upper_bound
from lowtide.ir.types import FLOAT32, INT32

add, sub, mul, div = (partial(build.binary, function) for function in ("add", "sub", "mul", "div"))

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


def resize_by_taking(node: Node) -> Node | None:
    """The program works out which cells to read, as `Sampling.sources` does for a fixed size."""
    if not isinstance(node.op, ops.Resize) or node.quant or node.inputs[0].quant:
        return None
    (x,) = node.inputs
    for axis, sampling in enumerate(node.op.samplings):
        if sampling:
            x = _resampled(x, axis, sampling)
    return x


def _numbers(start: Dim, count: Dim = 1) -> Node:
    return build.cast(build.apply(ops.Iota(start, count)), FLOAT32)


def _positions(sampling: Sampling, length: Dim) -> Node:
    index = _numbers(0, sampling.outputs)
    step = sampling.step or div(_numbers(length), _numbers(sampling.outputs))
    match sampling.mode:
        case "nearest":
            return mul(index, step)
        case "nearest_exact":
            return mul(add(index, 0.5), step)
        case "linear":
            return build.clamp(sub(mul(add(index, 0.5), step), 0.5), low=0)
    return mul(index, div(_numbers(length - 1), _numbers(larger(sampling.outputs - 1, 1))))


def _resampled(x: Node, axis: int, sampling: Sampling) -> Node:
    length = x.shape[axis]
    positions, last = _positions(sampling, length), _numbers(length - 1)

    def cells(numbers: Node) -> Node:
        inside = build.clamp(build.binary("minimum", numbers, last), 0, upper_bound(length))
        return build.apply(ops.Take(axis), x, build.cast(inside, INT32))

    low = build.unary("floor", positions)
    if sampling.mode.startswith("nearest"):
        return cells(low)
    shape = ops.replaced((1,) * x.rank, axis, sampling.outputs)
    weight = build.cast(build.reshape(sub(positions, low), shape), x.dtype)
    return add(mul(cells(low), sub(1, weight)), mul(cells(add(low, 1)), weight))
