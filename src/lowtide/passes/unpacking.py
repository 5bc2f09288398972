"""Packed weights on a target without kernels for them: the program widens those that it needs, when it needs them."""

from __future__ import annotations

from lowtide.ir import Node, build, ops
from lowtide.ir.blocks import NIBBLE_ZERO
from lowtide.ir.build import add, mul, sub
from lowtide.ir.packed import bias_of
from lowtide.ir.types import FLOAT32

_NIBBLE_VALUES = 16


def unpack_when_run(node: Node) -> Node | None:
    """An embedding looks up its rows while they are packed. A linear layer leaves its input unrounded."""
    if not isinstance(op := node.op, ops.Packed) or op.is_rotated:
        return None
    x, parts = node.inputs[0], node.inputs[1 : 1 + op.parts]
    if isinstance(op, ops.PackedTake):
        return _real_rows(op, [build.apply(ops.Take(0), part, x) for part in parts])
    bias = bias_of(node)
    return Node(ops.Linear(), [x, _real_rows(op, list(parts)), *([bias] if bias else [])])


def _real_rows(op: ops.Packed, parts: list[Node]) -> Node:
    """What `BlockMatrix.real` gives. The conversions are built as nodes, so that no constant is folded."""
    steps, scales, *rest = (x if x.dtype == FLOAT32 else Node(ops.Cast(FLOAT32), [x]) for x in parts)
    rows, blocks = scales.shape
    if op.bits == 4:
        high = build.unary("floor", mul(steps, 1 / _NIBBLE_VALUES))
        halves = [build.reshape(x, (rows, 1, x.shape[1])) for x in (sub(steps, mul(high, _NIBBLE_VALUES)), high)]
        nibbles = build.transpose(build.concat(halves, 1), (0, 2, 1))
        steps = sub(build.slice_axis(build.reshape(nibbles, (rows, 2 * steps.shape[1])), 1, 0, op.depth), NIBBLE_ZERO)
    if op.has_units:
        scales = mul(scales, build.reshape(rest[0], (rows, 1)))
    steps = build.reshape(build.pad(steps, {1: (0, -op.depth % op.block)}), (rows, blocks, op.block))
    real = mul(steps, build.reshape(scales, (rows, blocks, 1)))
    if op.has_offsets:
        real = add(real, build.reshape(rest[-1], (rows, blocks, 1)))
    return build.slice_axis(build.reshape(real, (rows, blocks * op.block)), 1, 0, op.depth)
