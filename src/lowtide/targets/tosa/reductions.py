"""Reductions over whole axes."""

from __future__ import annotations

import math

from lowtide.ir import Node, ops
from lowtide.ir.types import FLOAT32, INT32
from lowtide.targets.tosa.fixed_point import narrow, requantize, widen
from lowtide.targets.tosa.indices import ArgReduce32
from lowtide.targets.tosa.table import emits, is_quantized, missing, quant_of, shape_of
from lowtide.targets.tosa.tensors import Inexpressible, Tensor, apply, cast, constant, elementwise, reduce, reshape


@emits(ops.Reduce)
def reduction(node: Node, op: ops.Reduce, x: Tensor) -> Tensor:
    (source,) = node.inputs
    if op.selects:
        return requantize(reduce(f"REDUCE_{op.kind.upper()}", x, op.axes), source.quant, node.quant)
    if op.kind == "prod" and not source.type.is_float:
        raise missing(node, "product of cells")
    factor = 1 / math.prod(x.shape[axis] for axis in op.axes) if op.kind == "mean" else 1
    if is_quantized(node):
        total = reduce("REDUCE_SUM", widen(x, quant_of(source)), op.axes)
        return narrow(total, quant_of(source).scale * factor, quant_of(node))
    wide = cast(x, FLOAT32 if node.type.is_float else INT32)
    total = reduce("REDUCE_PRODUCT" if op.kind == "prod" else "REDUCE_SUM", wide, op.axes)
    return cast(total if factor == 1 else elementwise("MUL", total, factor), node.dtype)


@emits(ArgReduce32)
def extreme_position(node: Node, op: ops.ArgReduce, x: Tensor) -> Tensor:
    if x.dtype == INT32:
        raise Inexpressible("an argmax does not take int32", "convert the tensor to float")
    if op.kind == "min":
        zero = constant(0, x.dtype)
        x = apply("NEGATE", x, zero, zero) if node.inputs[0].type.is_float else elementwise("BITWISE_NOT", x)
    outer, inner = math.prod(x.shape[: op.axis]), math.prod(x.shape[op.axis + 1 :])
    rows = reshape(x, (outer, x.shape[op.axis], inner) if inner > 1 else (outer, x.shape[op.axis]))
    return reshape(apply("ARGMAX", rows, shape=(outer, *rows.shape[2:]), dtype=INT32, axis=1), shape_of(node))
