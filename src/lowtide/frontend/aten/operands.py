"""Decoding arguments: axes, per-axis lists, and PyTorch's type promotion."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import torch

from lowtide.errors import UnsupportedError
from lowtide.frontend.tensors import TORCH_DTYPES, numpy_dtype
from lowtide.ir import Node, build
from lowtide.ir.dims import Dim, Symbolic
from lowtide.ir.types import BOOL, FLOAT32, FLOATS, INT8, INT64, DType

Value: TypeAlias = Node | Symbolic | float
Sizes: TypeAlias = Sequence[int] | int
Axes: TypeAlias = Sequence[int] | int | None


def axis_of(x: Node, dim: int) -> int:
    return dim % max(x.rank, 1)


def axes_of(x: Node, dims: Axes) -> list[int]:
    """Sorted axes. None and an empty list mean all of them."""
    if isinstance(dims, int):
        dims = [dims]
    return sorted({dim % x.rank for dim in dims}) if dims and x.rank else list(range(x.rank))


def per_axis(values: Sizes, count: int) -> list[int]:
    """One static value for each spatial axis, from a number, a one-element list or a full list."""
    values = list(values) if isinstance(values, Sequence) else [values]
    return [fixed(value, "a window") for value in (values * count if len(values) == 1 else values)]


def fixed(dim: Dim, what: str) -> int:
    if isinstance(dim, Symbolic):
        raise UnsupportedError(f"{what} depends on the dynamic size {dim}: make that size static")
    return dim


def without_axes(x: Node, axes: Sequence[int]) -> Node:
    return build.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def with_axis(x: Node, axis: int) -> Node:
    return build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def flattened(x: Node) -> Node:
    return build.reshape(x, [x.type.size])


def moved_axis(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source % x.rank)
    return build.transpose(x, order)


def per_channel(values: Node, like: Node) -> Node:
    """A vector, shaped to broadcast along axis 1."""
    return build.reshape(values, (1, values.type.size, *[1] * (like.rank - 2)))


def _category(dtype: DType) -> int:
    return 2 if dtype in FLOATS else int(dtype != BOOL)


def common_dtype(*values: Value) -> DType:
    """A tensor with axes outranks one without, which outranks a number, unless the lesser is of a wider kind."""
    tiers: list[list[DType]] = [[], [], []]
    for value in values:
        if isinstance(value, Node):
            tiers[value.rank == 0].append(value.type.real.dtype)
        else:
            tiers[2].append(BOOL if isinstance(value, bool) else FLOAT32 if isinstance(value, float) else INT64)
    return max((reduce(_promoted, tier) for tier in tiers if tier), key=_category)


def _promoted(a: DType, b: DType) -> DType:
    return a if a == b else numpy_dtype(torch.promote_types(TORCH_DTYPES[a], TORCH_DTYPES[b]))


def tensor(value: Any, dtype: DType) -> Node:
    if isinstance(value, Node):
        return value if value.type.real.dtype == dtype else build.cast(value, dtype)
    if isinstance(value, Symbolic):
        return build.cast(build.number(value), dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        return build.constant(np.asarray(value).astype(dtype))


def promote(*values: Value, to_float: bool = False) -> list[Node]:
    dtype = common_dtype(*values)
    return [tensor(value, FLOAT32 if to_float and dtype not in FLOATS else dtype) for value in values]


def floating(x: Value) -> Node:
    return promote(x, to_float=True)[0]


def numeric(x: Node) -> Node:
    """Booleans as numbers, which have an order."""
    return build.cast(x, INT8) if x.dtype == BOOL else x
