"""Operators that make a tensor from numbers."""

from __future__ import annotations

from functools import partial
from typing import Any

from lowtide.frontend.aten.arithmetic import add, binary, sub
from lowtide.frontend.aten.operands import Value, tensor
from lowtide.frontend.aten.table import Declined, imports
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.build import positions
from lowtide.ir.dims import Dim, Symbolic, larger
from lowtide.ir.types import FLOAT32, FLOAT64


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


def evenly_spaced(start: Value, end: Value, count: Dim) -> Node:
    """Each value counts from the nearer end, as in PyTorch."""
    start, end, numbers = tensor(start, FLOAT32), tensor(end, FLOAT32), positions(count)
    step = binary("div", sub(end, start), larger(count - 1, 1))
    early, late = add(start, binary("mul", step, numbers)), sub(end, binary("mul", step, sub(count - 1, numbers)))
    return build.where(binary("lt", numbers, larger(count // 2, 1)), early, late)


@imports("linspace")
def linspace(start: Value, end: Value, count: Dim, *, result: TensorType, **_: Any) -> Node:
    is_known = all(isinstance(it, int | float) for it in (start, end, count))
    if is_known or not result.is_float or result.dtype == FLOAT64:
        raise Declined  # so that PyTorch computes it, with its own rounding
    return evenly_spaced(start, end, count)


@imports("logspace")
def logspace(start: Value, end: Value, count: Dim, base: float = 10.0, *, result: TensorType, **_: Any) -> Node:
    return binary("pow", base, linspace(start, end, count, result=result))


def triangle(comparison: str, x: Node, diagonal: Dim = 0) -> Node:
    offsets = build.binary("sub", positions(x.shape[-1], 1, 2), positions(x.shape[-2], 0, 2))
    return build.where(binary(comparison, offsets, diagonal), x, 0)


imports("triu")(partial(triangle, "ge"))
imports("tril")(partial(triangle, "le"))
