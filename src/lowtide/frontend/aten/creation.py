"""Operators that make a tensor from numbers."""

from __future__ import annotations

from functools import partial
from typing import Any

from lowtide.frontend.aten.arithmetic import add, binary
from lowtide.frontend.aten.operands import Value, tensor
from lowtide.frontend.aten.table import Declined, imports
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.build import positions
from lowtide.ir.dims import Dim, Symbolic


def filled(value: Value, *_: Any, result: TensorType, **__: Any) -> Node:
    return build.broadcast(tensor(value, result.dtype), result.shape)


imports("zeros", "zeros_like", "new_zeros", "zero")(partial(filled, 0))
imports("empty", "empty_like", "new_empty", "empty_strided", "empty_permuted")(partial(filled, 0))
imports("ones", "ones_like", "new_ones")(partial(filled, 1))
imports("scalar_tensor")(filled)


@imports("full", "full_like", "fill", "copy")
def full(_: Any, value: Value, *__: Any, result: TensorType, **___: Any) -> Node:
    return filled(value, result=result)


@imports("new_full")
def new_full(_: Node, shape: Any, value: Value, *, result: TensorType, **__: Any) -> Node:
    return filled(value, result=result)


@imports("arange")
def arange(*bounds: Value, result: TensorType, **_: Any) -> Node:
    if all(isinstance(bound, int | float) for bound in bounds):
        raise Declined  # so that PyTorch computes it, with its own rounding
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if step == 1 and isinstance(start, int | Symbolic):
        return build.apply(ops.Iota(start, result.shape[0]))
    return add(binary("mul", positions(result.shape[0]), step), start)


def triangle(comparison: str, x: Node, diagonal: Dim = 0) -> Node:
    offsets = build.binary("sub", positions(x.shape[-1], 1, 2), positions(x.shape[-2], 0, 2))
    return build.where(binary(comparison, offsets, diagonal), x, 0)


imports("triu")(partial(triangle, "ge"))
imports("tril")(partial(triangle, "le"))
