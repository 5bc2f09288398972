"""Shorthand for building nodes. It skips operations that change nothing and folds those on constants or no data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from lowtide.ir import ops
from lowtide.ir.dims import Dim, Shape, Symbolic, smaller
from lowtide.ir.evaluate import evaluate_node
from lowtide.ir.graph import Node
from lowtide.ir.types import FLOAT32, DType, Quant, TensorType
from lowtide.ir.windows import Window

_VIEWS = ops.Reshape | ops.Transpose | ops.Slice | ops.Broadcast


def placeholder(label: str, type: TensorType) -> Node:
    return Node(ops.Input(label, type))


def constant(values: Any, dtype: DType | None = None, quant: Quant | None = None) -> Node:
    """A constant of stored values: with `quant`, they are the integers."""
    with np.errstate(over="ignore"):
        data = np.asarray(values, quant.dtype if quant else dtype)
    return Node(ops.Constant(data), quant=quant)


def scalar(value: float, like: Node) -> Node:
    """A constant that broadcasts against `like`, in its real dtype."""
    return constant(np.full((1,) * like.rank, value), like.type.real.dtype)


def apply(op: ops.Op, *inputs: Node, quant: Quant | None = None) -> Node:
    node = Node(op, inputs, quant)
    is_view = isinstance(op, _VIEWS)  # these stay attached to their source, so that writes can be traced through them
    if 0 in node.shape and not is_view:
        return empty(node.type)
    if isinstance(op, ops.Put) and 0 in inputs[1].shape:
        return quantize(cast(inputs[0], node.type.real.dtype), quant)
    is_known = all(x.is_constant or (0 in x.shape and x.type.is_static and not is_view) for x in inputs)
    if is_known and node.type.is_static and _can_fold(op):
        values = [x.data if x.is_constant else np.zeros(x.type.sizes, x.dtype) for x in inputs]
        return constant(evaluate_node(node, values), quant=node.quant)
    return node


def empty(type: TensorType) -> Node:
    """The one value of a type that has no elements."""
    sizes = [size if isinstance(size, int) else 1 for size in type.shape]
    return broadcast(constant(np.zeros(sizes), type.dtype, type.quant), type.shape)


def _can_fold(op: ops.Op) -> bool:
    """A result of a static shape may still start at a dynamic position."""
    starts = op.starts if isinstance(op, ops.Slice) else (op.start,) if isinstance(op, ops.Iota) else ()
    return not isinstance(op, ops.Foreign) and not any(isinstance(start, Symbolic) for start in starts)


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    if isinstance(x.op, ops.Reshape) and x.quant == x.inputs[0].quant:
        x = x.inputs[0]
    if tuple(shape) == x.shape:
        return x
    node = Node(ops.Reshape(tuple(shape)), [x])
    if x.is_constant and x.quant:
        return constant(x.data.reshape(node.type.sizes), quant=_reshaped_quant(x.quant, x.type.sizes, node.type.sizes))
    return apply(node.op, x)


def _reshaped_quant(quant: Quant, before: Sequence[int], after: Sequence[int]) -> Quant:
    if quant.axis is None:
        return quant
    outer, length = math.prod(before[: quant.axis]), before[quant.axis]
    (axis, *_) = (axis for axis, size in enumerate(after) if size == length and math.prod(after[:axis]) == outer)
    return quant.along(axis)


def transpose(x: Node, order: Sequence[int]) -> Node:
    if isinstance(x.op, ops.Transpose) and x.quant == x.inputs[0].quant:
        order, x = ops.reorder(x.op.order, order), x.inputs[0]
    if list(order) == list(range(x.rank)):
        return x
    if x.is_constant and x.quant and x.quant.axis is not None:
        return constant(x.data.transpose(order), quant=x.quant.along(order.index(x.quant.axis)))
    return apply(ops.Transpose(tuple(order)), x)


def slice_axis(x: Node, axis: int, start: Dim, size: Dim, step: int = 1) -> Node:
    if start == 0 and size == x.shape[axis]:
        return x
    starts: Shape = ops.replaced((0,) * x.rank, axis, start)
    op = ops.Slice(
        starts, ops.replaced(x.shape, axis, size), ops.replaced((1,) * x.rank, axis, 1 if size == 1 else step)
    )
    if x.is_constant and x.quant and x.quant.axis is not None:
        scales = op.evaluate(np.broadcast_to(x.quant.scale_array(x.rank), x.data.shape))
        kept = np.moveaxis(scales, x.quant.axis, -1)[(0,) * (x.rank - 1)]
        return constant(op.evaluate(x.data), quant=replace(x.quant, scales=tuple(kept.tolist())))
    return apply(op, x)


def pad(x: Node, pads: Mapping[int, tuple[Dim, Dim]], value: float = 0.0) -> Node:
    """Pad the axes that `pads` names."""
    per_axis = tuple(pads.get(axis, (0, 0)) for axis in range(x.rank))
    return apply(ops.Pad(per_axis, value), x) if any(pair != (0, 0) for pair in per_axis) else x


def concat(parts: Sequence[Node], axis: int, quant: Quant | None = None) -> Node:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return quantize(parts[0], quant)
    return apply(ops.Concat(axis), *parts, quant=quant)


def previous(x: Node, axis: int) -> Node:
    """For each cell, the one before it on an axis. The first stands for itself."""
    length = x.shape[axis]
    return slice_axis(concat([slice_axis(x, axis, 0, smaller(length, 1)), x], axis), axis, 0, length)


def positions(length: Dim, axis: int = 0, rank: int = 1) -> Node:
    """0, 1, 2... along one axis."""
    return reshape(apply(ops.Iota(0, length)), ops.replaced((1,) * rank, axis, length))


def number(dim: Dim) -> Node:
    """A dimension as an int64 tensor without axes."""
    return reshape(apply(ops.Iota(dim, 1)), ())


def with_rank(x: Node, rank: int) -> Node:
    """Add leading axes of size 1."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def broadcast(x: Node, shape: Sequence[Dim]) -> Node:
    x = with_rank(x, len(shape))
    return x if x.shape == tuple(shape) else apply(ops.Broadcast(tuple(shape)), x)


def cast(x: Node, dtype: DType) -> Node:
    """Convert to `dtype`. A quantized tensor gives its real values."""
    return x if x.dtype == dtype and not x.quant else apply(ops.Cast(dtype), x)


def quantize(x: Node, quant: Quant | None) -> Node:
    """Quantize a float tensor, or move a quantized one to another quantization. None leaves it as it is."""
    return x if quant is None or x.quant == quant else apply(ops.Cast(FLOAT32), x, quant=quant)


def unary(function: str, x: Node, alpha: float = 0.0, quant: Quant | None = None) -> Node:
    return apply(ops.Unary(function, alpha), x, quant=quant)


def clamp(x: Node, low: float = -math.inf, high: float = math.inf, quant: Quant | None = None) -> Node:
    return apply(ops.Clamp(float(low), float(high)), x, quant=quant)


def _aligned(*operands: Node) -> list[Node]:
    rank = max(operand.rank for operand in operands)
    return [with_rank(operand, rank) for operand in operands]


def _operand_pair(a: Node | float, b: Node | float) -> tuple[Node, Node]:
    like = a if isinstance(a, Node) else b
    assert isinstance(like, Node)
    return (a if isinstance(a, Node) else scalar(a, like), b if isinstance(b, Node) else scalar(b, like))


def binary(function: str, a: Node | float, b: Node | float, quant: Quant | None = None) -> Node:
    """Ranks are aligned as NumPy aligns them, and a number takes the other operand's dtype."""
    return apply(ops.Binary(function), *_aligned(*_operand_pair(a, b)), quant=quant)


add, sub, mul, div = (partial(binary, function) for function in ("add", "sub", "mul", "div"))


def where(condition: Node, a: Node | float, b: Node | float, quant: Quant | None = None) -> Node:
    return apply(ops.Where(), *_aligned(condition, *_operand_pair(a, b)), quant=quant)


def pool(
    kind: Literal["max", "average"],
    x: Node,
    windows: Mapping[int, Window],
    divisor: int | None = None,
    quant: Quant | None = None,
) -> Node:
    """Pool the axes that `windows` names."""
    return apply(ops.Pool(kind, tuple(windows.get(axis) for axis in range(x.rank)), divisor), x, quant=quant)


def reduce(
    kind: Literal["sum", "mean", "max", "min", "prod"], x: Node, axes: Sequence[int], quant: Quant | None = None
) -> Node:
    """Reduce `axes` to size 1."""
    longer = tuple(sorted(axis for axis in set(axes) if x.shape[axis] != 1))
    if not longer:
        return quantize(x, quant)
    return apply(ops.Reduce(kind, longer), x, quant=quant)


def as_type_of(node: Node, value: Node) -> Node:
    return quantize(value, node.quant) if node.quant else cast(value, node.dtype)
