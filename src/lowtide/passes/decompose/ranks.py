"""Rules that merge axes, for targets that limit a tensor's rank. Only reshapes see the full rank afterwards."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

from lowtide.ir import Node, build, ops
from lowtide.ir.dims import Dim, Shape, product


def around(shape: Shape, axis: int) -> Shape:
    """Three axes: all that comes before `axis`, the axis, and all that comes after."""
    return (product(shape[:axis]), shape[axis], product(shape[axis + 1 :]))


def lower_transpose_rank(node: Node, limit: int = 4) -> Node | None:
    """Merge the axes that stay neighbours. If too many remain, move one at a time, which takes rank 4."""
    if not isinstance(node.op, ops.Transpose) or node.rank <= limit:
        return None
    (x,) = node.inputs
    longer = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    order = [longer.index(axis) for axis in node.op.order if axis in longer]
    runs = [[axis for _, axis in run] for _, run in groupby(enumerate(order), lambda pair: pair[1] - pair[0])]
    current = sorted(runs)

    def length(*some: list[int]) -> Dim:
        return product(node.inputs[0].shape[longer[axis]] for run in some for axis in run)

    if len(runs) <= limit:
        x = build.transpose(build.reshape(x, list(map(length, current))), list(map(current.index, runs)))
    else:
        for place, run in enumerate(runs):
            if (now := current.index(run)) != place:
                parts = (current[:place], current[place:now], [run], current[now + 1 :])
                x = build.transpose(build.reshape(x, [length(*part) for part in parts]), (0, 2, 1, 3))
                current.insert(place, current.pop(now))
    return build.quantize(build.reshape(x, node.shape), node.quant)


def lower_elementwise_rank(node: Node, limit: int = 4) -> Node | None:
    """Merge the axes that every operand broadcasts alike. If too many remain, stretch the operands first."""
    if not isinstance(node.op, ops.Elementwise) or node.rank <= limit:
        return None
    inputs = list(node.inputs)
    longer = [axis for axis in range(node.rank) if node.shape[axis] != 1]
    runs = [list(run) for _, run in groupby(longer, lambda axis: [x.shape[axis] == 1 for x in node.inputs])]
    if len(runs) > limit:
        inputs, runs = [build.broadcast(x, node.shape) for x in inputs], [longer]
    inputs = [build.reshape(x, [product(x.shape[axis] for axis in run) for run in runs] or [1]) for x in inputs]
    return build.reshape(Node(node.op, inputs, node.quant), node.shape)


def lower_axis_rank(node: Node, limit: int = 4) -> Node | None:
    """Operators that work along some axes take one axis at a time, at rank 3."""
    if node.rank <= max(limit, 3):
        return None
    x = node.inputs[0]
    match node.op:
        case ops.Concat(axis) | ops.Softmax(axis) | ops.ArgReduce(_, axis) | ops.Gather(axis) | ops.Take(axis):
            inputs = [build.reshape(s, around(s.shape, axis)) if s.rank == node.rank else s for s in node.inputs]
            return build.reshape(Node(replace(node.op, axis=1), inputs, node.quant), node.shape)
        case ops.Slice() | ops.Pad() | ops.Broadcast() if x.quant == node.quant:
            for axis, size in enumerate(node.shape):
                flat = _along(node.op, axis, build.reshape(x, around(x.shape, axis)))
                x = build.reshape(flat, ops.replaced(x.shape, axis, size))
            return x
    return None


def _along(op: ops.Slice | ops.Pad | ops.Broadcast, axis: int, x: Node) -> Node:
    """What `op` does to `axis`, done to the middle axis of `x`."""
    if isinstance(op, ops.Slice):
        return build.slice_axis(x, 1, op.starts[axis], op.sizes[axis], op.steps[axis])
    if isinstance(op, ops.Pad):
        return build.pad(x, {1: op.pads[axis]}, op.value)
    return build.broadcast(x, ops.replaced(x.shape, 1, op.shape[axis]))
