"""The operators that move or look up elements. An entry takes the model's sizes, the node, its op and the operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.dims import Dim, lower_bound
from lowtide.passes.bounds import integer_bounds
from lowtide.runtime.openvino import import_openvino
from lowtide.targets.openvino.integers import indexed_length
from lowtide.targets.openvino.sizes import Sizes, integers, reshaped

ov = import_openvino()
opset = ov.opset15

REDUCTIONS = {"set": "none", "add": "sum", "mul": "prod"}  # OpenVINO's names for the ways to write


def checked(sizes: Sizes, indices: Any, length: Dim, wraps: bool = False) -> Any:
    """The indices, by way of the one operator that fails on an index out of range. It reads row 1 of a single row."""
    indices, end, zero = (
        opset.convert(indices, ov.Type.i32),
        opset.convert(sizes.scalar(length), ov.Type.i32),
        np.int32(0),
    )
    if wraps:
        indices = opset.select(opset.less(indices, zero), opset.add(indices, end), indices)
    is_outside = opset.logical_or(opset.less(indices, zero), opset.less_equal(end, indices))
    rows = reshaped(opset.convert(is_outside, ov.Type.i32), (1, -1))
    return opset.add(indices, reshaped(opset.embedding_bag_packed(np.zeros((1, 1), np.int32), rows), (1,)))


def _indices(sizes: Sizes, node: Node, indices: Any) -> Any:
    """The last operand."""
    (low, high), length = integer_bounds(node.inputs[-1]), indexed_length(node)
    if low >= 0 and high < lower_bound(length):
        return indices
    return checked(sizes, indices, length, isinstance(node.op, ops.Put) and node.op.wraps)


def _slice(sizes: Sizes, node: Node, op: ops.Slice, x: Any) -> Any:
    """OpenVINO's passes mistake a backward StridedSlice for a split, and drop a leading Slice before a gather."""
    axes = list(zip(op.starts, op.sizes, op.steps, strict=True))
    ends = [start + size * step for start, size, step in axes]
    if min(op.steps) > 0:
        return opset.strided_slice(x, *map(sizes.vector, (op.starts, ends, op.steps)), [0] * node.rank, [0] * node.rank)
    # Counted from the far end, a backward slice's end is negative even where it takes the first cell.
    lengths = node.inputs[0].shape
    ends = [end - length if step < 0 else end for end, length, step in zip(ends, lengths, op.steps, strict=True)]
    return opset.slice(x, *map(sizes.vector, (op.starts, ends, op.steps)))


def _pad(sizes: Sizes, node: Node, op: ops.Pad, x: Any) -> Any:
    before, after = map(sizes.vector, zip(*op.pads, strict=True))
    value = np.array(op.value, np.float32 if node.type.real.is_float else node.dtype)
    return opset.pad(x, before, after, "constant", opset.constant(value))


def _iota(sizes: Sizes, node: Node, op: ops.Iota) -> Any:
    return opset.range(sizes.scalar(op.start), sizes.scalar(op.start + op.size), integers(1), "i64")


def _take(sizes: Sizes, node: Node, op: ops.Take, x: Any, indices: Any) -> Any:
    return opset.gather(x, _indices(sizes, node, indices), integers(op.axis))


def _gather(sizes: Sizes, node: Node, op: ops.Gather, x: Any, indices: Any) -> Any:
    return opset.gather_elements(x, _indices(sizes, node, indices), op.axis)


def _scatter(sizes: Sizes, node: Node, op: ops.Scatter, x: Any, indices: Any) -> Any:
    zeros = opset.broadcast(opset.constant(0, x.get_element_type()), sizes.vector(node.shape))
    return opset.scatter_elements_update(zeros, _indices(sizes, node, indices), x, integers(op.axis))


def _put(sizes: Sizes, node: Node, op: ops.Put, x: Any, updates: Any, indices: Any) -> Any:
    """Element by element, since the operator for whole slices leaves open which of two writes wins."""
    indices = _indices(sizes, node, indices)
    if node.inputs[2].rank == 1:
        indices = reshaped(indices, ops.replaced((1,) * node.rank, op.axes[0], -1))
    cells = opset.broadcast(indices, sizes.vector(node.inputs[1].shape))
    return opset.scatter_elements_update(x, cells, updates, integers(op.axes[0]), REDUCTIONS[op.combine])


MOVEMENTS: dict[type[ops.Op], Callable[..., Any]] = {
    ops.Reshape: lambda sizes, node, op, x: sizes.reshaped(x, op.shape),
    ops.Transpose: lambda sizes, node, op, x: opset.transpose(x, integers(op.order)),
    ops.Slice: _slice,
    ops.Pad: _pad,
    ops.Concat: lambda sizes, node, op, *parts: opset.concat(list(parts), op.axis),
    ops.Broadcast: lambda sizes, node, op, x: opset.broadcast(x, sizes.vector(op.shape)),
    ops.Iota: _iota,
    ops.Take: _take,
    ops.Gather: _gather,
    ops.Scatter: _scatter,
    ops.Put: _put,
}
