"""Python numbers that come from a tensor's values, as `item()` gives them, and indexing with them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from lowtide.errors import UnsupportedError
from lowtide.frontend.aliasing import MutableTensor
from lowtide.frontend.aten.arithmetic import binary
from lowtide.frontend.aten.indexing import wrapped
from lowtide.frontend.aten.operands import axis_of, fixed, tensor
from lowtide.frontend.sizes import Sizes
from lowtide.ir import Node, build, ops
from lowtide.ir.dims import Dim
from lowtide.ir.memory import ceil_div
from lowtide.ir.types import BOOL, FLOAT32, INT64

_aten = torch.ops.aten
READS = (_aten.item.default, _aten._local_scalar_dense.default)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DTYPES = {torch.SymInt: INT64, torch.SymFloat: FLOAT32, torch.SymBool: BOOL}


@dataclass(frozen=True)
class Item:
    node: Node  # without axes
    example: Any  # PyTorch's symbolic number

    @staticmethod
    def of(node: Node, example: Any) -> Item:
        return Item(build.cast(build.reshape(node, ()), _DTYPES[type(example)]), example)


def as_node(value: Any) -> Node:
    """A tensor, or any kind of number, as a node."""
    if isinstance(value, Item | MutableTensor):
        return value.node if isinstance(value, Item) else value.read()
    if isinstance(value, bool | float):
        return build.constant(value, BOOL if isinstance(value, bool) else FLOAT32)
    return tensor(value, INT64)


def _rounded(function: str, x: Node) -> Node:
    return build.unary(function, x) if x.type.is_float else x


def _folded(function: str, *operands: Node) -> Node:
    return reduce(partial(binary, function), operands)


_BINARY = {
    operator.add: "add", operator.sub: "sub", operator.mul: "mul", operator.truediv: "div", operator.pow: "pow",
    operator.floordiv: "floor_div", operator.mod: "remainder", operator.and_: "and", operator.or_: "or",
    operator.eq: "eq", operator.ne: "ne", operator.lt: "lt", operator.le: "le", operator.gt: "gt", operator.ge: "ge",
    torch.sym_max: "maximum", torch.sym_min: "minimum",
}  # fmt: skip
_ARITHMETIC: dict[Any, Callable[..., Node]] = {
    **{function: partial(_folded, name) for function, name in _BINARY.items()},
    **{getattr(math, name): partial(_rounded, name) for name in ("floor", "ceil", "trunc")},
    **dict.fromkeys((torch.sym_float, torch.sym_int, operator.pos), lambda x: x),
    round: partial(_rounded, "round"),
    operator.neg: partial(build.unary, "neg"),
    operator.abs: partial(build.unary, "abs"),
    torch._sym_sqrt: lambda x: build.unary("sqrt", build.cast(x, FLOAT32)),
    torch.sym_not: partial(build.unary, "not"),
    torch.sym_ite: build.where,
    torch.sym_sum: partial(_folded, "add"),
}


def computed(function: Any, args: Sequence[Any], example: Any) -> Item:
    """Python's arithmetic on items and sizes."""
    if function not in _ARITHMETIC or (function is round and len(args) > 1):
        raise UnsupportedError("it is not supported on a number that item() gave: compute with the tensor instead")
    operands = args[0] if isinstance(args[0], list) else args
    return Item.of(_ARITHMETIC[function](*map(as_node, operands)), example)


def _cells(x: Node, axis: int, start: Node, size: Dim, step: int = 1) -> Node:
    return build.apply(ops.Take(axis), x, binary("add", binary("mul", build.positions(size), step), start))


def _select(sizes: Sizes, example: torch.Tensor, x: Node, dim: int, index: Any) -> Node:
    axis = axis_of(x, dim)
    return build.reshape(_cells(x, axis, wrapped(index, x.shape[axis]), 1), sizes.type(example).shape)


def _narrow(sizes: Sizes, example: torch.Tensor, x: Node, dim: int, start: Any, length: Any) -> Node:
    axis = axis_of(x, dim)
    size = sizes.counted(example.shape[axis], tensor(length, INT64), x.shape[axis])
    return _cells(x, axis, wrapped(start, x.shape[axis]), size)


def _slice(
    sizes: Sizes, example: torch.Tensor, x: Node, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Node:
    axis, step = axis_of(x, dim), fixed(step, "the step")
    length = x.shape[axis]
    if isinstance(example.shape[axis], int):  # so a slice that would be cut short is an index out of range
        return _cells(x, axis, wrapped(start or 0, length), example.shape[axis], step)
    first, last = (
        binary("minimum", binary("maximum", wrapped(index, length), 0), length)
        for index in (start or 0, length if end is None else end)
    )
    count = binary("trunc_div", binary("add", binary("maximum", binary("sub", last, first), 0), step - 1), step)
    return _cells(x, axis, first, sizes.counted(example.shape[axis], count, ceil_div(length, step)), step)


# These need no bounds on an item, and no section of their own unless the result's size depends on it.
INDEXING: dict[Any, Callable[..., Node]] = {
    _aten.select.int: _select,
    _aten.select_copy.int: _select,
    _aten.narrow.default: _narrow,
    _aten.narrow_copy.default: _narrow,
    _aten.slice.Tensor: _slice,
    _aten.slice_copy.Tensor: _slice,
}


def is_size(target: Any, call: Any, source: Any) -> bool:
    """Whether the call takes `source` as a size or a setting, and not as a number to compute with."""
    schema = target._schema.arguments
    given = {**dict(zip((argument.name for argument in schema), call.args, strict=False)), **call.kwargs}
    kinds = [str(argument.type) for argument in schema if given.get(argument.name) is source]
    is_number = kinds and all(kind.removeprefix("Optional[").startswith(("Tensor", "number")) for kind in kinds)
    return not is_number or target.overloadpacket is _aten.arange
