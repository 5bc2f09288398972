"""Data movement and resampling, through reshapes, unit-step slices and concatenation."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from lowtide.ir import Node, Quant, Sampling, build, ops
from lowtide.ir.dims import static
from lowtide.ir.memory import ceil_div
from lowtide.ir.ops.base import checked_indices
from lowtide.ir.types import INT8, INT32
from lowtide.passes.decompose.ranks import around
from lowtide.passes.pooling.movement import subsample

_SHORTEST_HALVED = 32
_MOST_SLICES = 64
_REVERSED_AT_ONCE = 8


def narrow_concat(node: Node, limit: int) -> Node | None:
    if not isinstance(node.op, ops.Concat) or len(node.inputs) <= limit:
        return None
    parts = list(node.inputs)
    while len(parts) > 1:
        parts = [build.concat(parts[i : i + limit], node.op.axis, node.quant) for i in range(0, len(parts), limit)]
    return parts[0]


def unit_step_slices(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Slice) or set(node.op.steps) == {1}:
        return None
    (x,) = node.inputs
    for axis, (start, size, step) in enumerate(zip(node.op.starts, node.op.sizes, node.op.steps, strict=True)):
        if step == 1 or size == 1:
            x = build.slice_axis(x, axis, start, size)
        elif not (isinstance(start, int) and isinstance(size, int) and isinstance(x.shape[axis], int)):
            return None
        elif step > 0:
            x = subsample(x, axis, start, size, step)
        else:
            x = _reversed(subsample(x, axis, start + (size - 1) * step, size, -step), axis)
    return build.quantize(x, node.quant)


def _reversed(x: Node, axis: int) -> Node:
    """Reverse within blocks, then the order of the blocks, so that the graph grows with the length's logarithm."""
    length = static(x.shape[axis])
    if length <= _REVERSED_AT_ONCE:
        return build.concat([build.slice_axis(x, axis, cell, 1) for cell in reversed(range(length))], axis)
    outer, _, inner = around(x.shape, axis)
    blocks = ceil_div(length, _REVERSED_AT_ONCE)
    y = build.pad(build.reshape(x, (outer, length, inner)), {1: (-length % _REVERSED_AT_ONCE, 0)})
    y = _reversed(build.reshape(y, (outer * blocks, _REVERSED_AT_ONCE, inner)), 1)
    y = _reversed(build.reshape(y, (outer, blocks, _REVERSED_AT_ONCE * inner)), 1)
    y = build.reshape(y, (outer, blocks * _REVERSED_AT_ONCE, inner))
    return build.reshape(build.slice_axis(y, 1, 0, length), x.shape)


def broadcast_as_concat(node: Node) -> Node | None:
    """By doubling."""
    if not isinstance(node.op, ops.Broadcast):
        return None
    (x,) = node.inputs
    for axis, size in enumerate(node.shape):
        if size == x.shape[axis]:
            continue
        if not isinstance(size, int) or not size:
            return None
        while (length := static(x.shape[axis])) < size:
            x = build.concat([x, build.slice_axis(x, axis, 0, min(length, size - length))], axis)
    return build.quantize(x, node.quant)


def pad_as_concat(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Pad) or not node.type.is_static:
        return None
    (x,) = node.inputs
    for axis, pads in enumerate(node.op.pads):
        shapes = (ops.replaced(x.type.sizes, axis, static(pad)) for pad in pads)
        before, after = (build.constant(np.full(shape, node.op.value), x.type.real.dtype) for shape in shapes)
        x = build.concat([build.quantize(before, x.quant), x, build.quantize(after, x.quant)], axis)
    return build.quantize(x, node.quant)


def _constant_take(node: Node) -> tuple[Node, int, np.ndarray] | None:
    if not isinstance(node.op, ops.Take) or not node.inputs[1].is_constant or not node.inputs[1].data.size:
        return None
    x, indices = node.inputs
    length = x.shape[node.op.axis]
    return (x, node.op.axis, checked_indices(indices.data, length)) if isinstance(length, int) else None


def take_as_slices(node: Node) -> Node | None:
    """Constant indices that form a few evenly spaced runs."""
    if not (take := _constant_take(node)):
        return None
    x, axis, indices = take
    runs: list[list[int]] = []
    for index in indices.tolist():
        if runs and (len(runs[-1]) == 1 or index - runs[-1][-1] == runs[-1][1] - runs[-1][0]):
            runs[-1].append(index)
        else:
            runs.append([index])
    if len(runs) > _MOST_SLICES:
        return None

    def piece(run: list[int]) -> Node:
        if step := run[1] - run[0] if len(run) > 1 else 1:
            return build.slice_axis(x, axis, run[0], len(run), step)
        return build.broadcast(build.slice_axis(x, axis, run[0], 1), ops.replaced(x.shape, axis, len(run)))

    return build.quantize(build.concat(list(map(piece, runs)), axis), node.quant)


def take_as_product(node: Node) -> Node | None:
    """Any constant indices, as a product with a matrix of ones and zeros. An infinity turns its row into NaN."""
    if not (take := _constant_take(node)) or not node.type.real.is_float:
        return None
    x, axis, indices = take
    return _blended(x, axis, indices[:, None] == np.arange(static(x.shape[axis])), node.quant)


def _blended(x: Node, axis: int, matrix: np.ndarray, quant: Quant | None) -> Node:
    """Multiply an axis by a matrix whose rows blend at most two cells."""
    if x.quant:
        # Each row gets the denominator that suits it best. Rounding the running sums keeps its total exact.
        totals = np.array([Fraction(float(peak)).limit_denominator(127).denominator for peak in matrix.max(1)])
        steps = np.diff(np.rint(matrix.cumsum(1) * totals[:, None]), axis=1, prepend=0)
        weight = build.constant(steps, quant=Quant(INT8, tuple((1 / totals).tolist()), axis=0))
    else:
        weight = build.constant(matrix, x.dtype)
    rows = build.transpose(build.reshape(x, around(x.shape, axis)), (0, 2, 1))
    result = build.transpose(Node(ops.Linear(), [rows, weight], quant), (0, 2, 1))
    return build.reshape(result, ops.replaced(x.shape, axis, len(matrix)))


def resize_by_axis(node: Node) -> Node | None:
    """Nearest sampling repeats or takes cells. Linear sampling is a matrix product on each axis."""
    if not isinstance(node.op, ops.Resize):
        return None
    (x,) = node.inputs
    for axis, sampling in enumerate(node.op.samplings):
        if sampling is None:
            continue
        if not isinstance(x.shape[axis], int) or not isinstance(sampling.outputs, int):
            return None
        x = _resampled(x, axis, sampling)
    return build.quantize(x, node.quant)


def _resampled(x: Node, axis: int, sampling: Sampling) -> Node:
    outer, length, inner = around(x.shape, axis)
    cells = np.arange(static(length))
    low, high, weight = sampling.sources(len(cells))
    if sampling.mode.startswith("linear") and weight.any():
        matrix = (low[:, None] == cells) * (1 - weight[:, None]) + (high[:, None] == cells) * weight[:, None]
        return _blended(x, axis, matrix, x.quant)
    repeats = len(low) // len(cells)
    if not np.array_equal(low, cells.repeat(repeats)):
        return build.apply(ops.Take(axis), x, build.constant(low, INT32))
    repeated = build.broadcast(build.reshape(x, (outer * length, 1, inner)), (outer * length, repeats, inner))
    return build.reshape(repeated, ops.replaced(x.shape, axis, len(low)))


def halve_transpose(node: Node) -> Node | None:
    """For a target that limits a transpose's size: each half of the longest axis apart."""
    if not isinstance(node.op, ops.Transpose) or not node.type.is_static or max(node.type.sizes) < _SHORTEST_HALVED:
        return None
    length = max(node.type.sizes)
    place = node.type.sizes.index(length)
    ends = ((0, length // 2), (length // 2, length - length // 2))
    halves = (build.slice_axis(node.inputs[0], node.op.order[place], start, size) for start, size in ends)
    return build.concat([build.transpose(half, node.op.order) for half in halves], place, node.quant)
