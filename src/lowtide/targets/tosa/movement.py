"""Operators that move or pick elements."""

from __future__ import annotations

import math

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.dims import static
from lowtide.ir.types import BOOL, INT8, INT32
from lowtide.targets.tosa import tensors
from lowtide.targets.tosa.fixed_point import requantize
from lowtide.targets.tosa.table import emits, shape_of
from lowtide.targets.tosa.tensors import Inexpressible, Tensor, apply, cast, constant, reshape, shape_constant

MAX_CONCAT = 64


def _requantized(node: Node, x: Tensor, position: int = 0) -> Tensor:
    return requantize(x, node.inputs[position].quant, node.quant)


@emits(ops.Reshape)
def reshaped(node: Node, op: ops.Reshape, x: Tensor) -> Tensor:
    return reshape(_requantized(node, x), shape_of(node))


@emits(ops.Transpose)
def transposed(node: Node, op: ops.Transpose, x: Tensor) -> Tensor:
    return tensors.transpose(_requantized(node, x), op.order or (0,))


@emits(ops.Broadcast)
def broadcast(node: Node, op: ops.Broadcast, x: Tensor) -> Tensor:
    return tensors.tile(_requantized(node, x), shape_of(node))


@emits(ops.Slice)
def sliced(node: Node, op: ops.Slice, x: Tensor) -> Tensor:
    if any(step != 1 and size != 1 for step, size in zip(op.steps, op.sizes, strict=True)):
        raise Inexpressible(f"a slice has steps of 1, and this one has {op.steps}", "slice without a step")
    return _requantized(node, tensors.cut(x, list(map(static, op.starts)), shape_of(node)))


@emits(ops.Pad)
def padded(node: Node, op: ops.Pad, x: Tensor) -> Tensor:
    with np.errstate(over="ignore"):
        value = constant(node.quant.quantize(np.array(op.value)) if node.quant else op.value, node.dtype)
    pads = shape_constant([static(pad) for pair in op.pads for pad in pair])
    return apply("PAD", _requantized(node, x), pads, value, shape=shape_of(node))


@emits(ops.Concat)
def concatenated(node: Node, op: ops.Concat, *parts: Tensor) -> Tensor:
    if len(parts) > MAX_CONCAT:
        raise Inexpressible(f"a concatenation has at most {MAX_CONCAT} parts, and this one {len(parts)}", "join fewer")
    alike = (_requantized(node, part, position) for position, part in enumerate(parts))
    return apply("CONCAT", *alike, shape=shape_of(node), axis=op.axis)


def _gathered(rows: Tensor, indices: Tensor) -> Tensor:
    """From N, K, C by indices N, W to N, W, C."""
    stored = cast(rows, INT8) if rows.dtype == BOOL else rows
    return cast(apply("GATHER", stored, indices, shape=(*indices.shape, rows.shape[2])), rows.dtype)


@emits(ops.Take)
def taken(node: Node, op: ops.Take, x: Tensor, indices: Tensor) -> Tensor:
    outer, inner = math.prod(x.shape[: op.axis]), math.prod(x.shape[op.axis + 1 :])
    rows = reshape(x, (outer, x.shape[op.axis], inner))
    # With the axis first, one row of indices serves all of the tensor.
    rows = reshape(tensors.transpose(rows, (1, 0, 2)), (1, x.shape[op.axis], outer * inner))
    picked = reshape(
        _gathered(rows, reshape(cast(indices, INT32), (1, *indices.shape))), (*indices.shape, outer, inner)
    )
    return _requantized(node, reshape(tensors.transpose(picked, (1, 0, 2)), shape_of(node)))


@emits(ops.Gather)
def gathered(node: Node, op: ops.Gather, x: Tensor, indices: Tensor) -> Tensor:
    order = (*(axis for axis in range(x.rank) if axis != op.axis), op.axis)
    x, indices = tensors.transpose(x, order), tensors.transpose(indices, order)
    outer = math.prod(x.shape[:-1])
    picked = _gathered(reshape(x, (outer, x.shape[-1], 1)), reshape(indices, (outer, indices.shape[-1])))
    return _requantized(node, tensors.transpose(reshape(picked, indices.shape), ops.inverse(order)))
