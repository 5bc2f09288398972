"""Operators that write the cells that other tensors name."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lowtide.frontend.aten.arithmetic import add, binary
from lowtide.frontend.aten.indexing import held_in_range, integer_indices, put_at_fixed_indices
from lowtide.frontend.aten.operands import Value, axis_of, flattened, moved_axis, tensor
from lowtide.frontend.aten.table import imports
from lowtide.ir import Node, build, ops
from lowtide.ir.dims import Dim, product
from lowtide.ir.types import BOOL, INT8, INT32

_COMBINATIONS: dict[str | None, ops.Combination] = {
    None: "set", "add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul", "amax": "maximum",
    "amin": "minimum",
}  # fmt: skip


def put(
    x: Node,
    updates: Node,
    indices: dict[int, Node],
    combine: ops.Combination = "set",
    wraps: bool = False,
) -> Node:
    """`indices` are by axis, in order."""
    if x.dtype == BOOL and combine != "set":
        logical: ops.Combination = "maximum" if combine in ("add", "maximum") else "minimum"
        return build.cast(put(build.cast(x, INT8), build.cast(updates, INT8), indices, logical, wraps), BOOL)
    return build.apply(ops.Put(tuple(indices), combine, wraps), x, updates, *indices.values())


def _neutral(combine: ops.Combination, x: Node) -> float:
    if combine in ("add", "mul"):
        return int(combine == "mul")
    if x.dtype == BOOL:
        return combine == "minimum"
    low, high = (-math.inf, math.inf) if x.type.real.is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return low if combine == "maximum" else high


def reduced(x: Node, axis: int, index: Node, updates: Node, reduce: str | None, include_self: bool = True) -> Node:
    combine = _COMBINATIONS[reduce]
    if not include_self:
        x = put(x, build.broadcast(build.scalar(_neutral(combine, x), x), updates.shape), {axis: index})
    result = put(x, updates, {axis: index}, combine)
    if reduce != "mean":
        return result
    index = build.reshape(index, ops.replaced((1,) * x.rank, axis, index.type.size)) if index.rank == 1 else index
    own = build.broadcast(build.constant(include_self, INT32), ops.replaced(index.shape, axis, x.shape[axis]))
    counts = put(own, build.broadcast(build.constant(1, INT32), index.shape), {axis: index}, "add")
    return binary("div" if x.type.real.is_float else "floor_div", result, binary("maximum", counts, 1))


def _within(x: Node, corner: dict[int, Dim], change: Callable[[Node], Node]) -> Node:
    """`x`, with `change` applied to the first cells of some axes."""
    if not corner:
        return change(x)
    (axis, size), *rest = corner.items()
    changed = _within(build.slice_axis(x, axis, 0, size), dict(rest), change)
    return build.concat([changed, build.slice_axis(x, axis, size, x.shape[axis] - size)], axis)


@imports("scatter", "scatter_reduce")
def scatter(
    x: Node, dim: int, index: Node, source: Value, reduce: str | None = None, *, include_self: bool = True
) -> Node:
    if index.type.size == 0:
        return x
    axis, rank = axis_of(x, dim), max(x.rank, 1)
    index, updates = build.with_rank(index, rank), build.with_rank(tensor(source, x.type.real.dtype), rank)
    if updates.type.size == 1:
        updates = build.broadcast(updates, index.shape)
    for other, size in enumerate(index.shape):
        updates = build.slice_axis(updates, other, 0, size)
    corner = {other: size for other, size in enumerate(index.shape) if other != axis}
    if isinstance(index.op, ops.Broadcast) and index.inputs[0].shape[axis] == index.shape[axis]:
        (index,) = index.inputs  # so that whole slices move at once
    change = partial(reduced, axis=axis, index=index, updates=updates, reduce=reduce, include_self=include_self)
    return build.reshape(_within(build.with_rank(x, rank), corner, change), x.shape)


imports("scatter_add")(partial(scatter, reduce="add"))


@imports("index_copy", "index_reduce")
def index_reduce(
    x: Node, dim: int, index: Node, source: Node, reduce: str | None = None, *, include_self: bool = True
) -> Node:
    axis, whole = axis_of(x, dim), build.with_rank(x, max(x.rank, 1))
    updates = build.reshape(tensor(source, x.type.real.dtype), ops.replaced(whole.shape, axis, index.type.size))
    index = build.reshape(index, [index.type.size])
    return build.reshape(reduced(whole, axis, index, updates, reduce, include_self), x.shape)


@imports("index_add")
def index_add(x: Node, dim: int, index: Node, source: Node, alpha: float = 1) -> Node:
    return index_reduce(x, dim, index, source if alpha == 1 else binary("mul", source, alpha), "add")


@imports("index_fill")
def index_fill(x: Node, dim: int, index: Node, value: Value) -> Node:
    indices = [*[None] * axis_of(x, dim), index]
    return build.reshape(index_put(build.with_rank(x, max(x.rank, 1)), indices, tensor(value, x.dtype)), x.shape)


@imports("put")
def put_flat(x: Node, index: Node, source: Node, accumulate: bool = False) -> Node:
    cells, index, source = map(flattened, (x, index, source))
    return build.reshape(index_put(cells, [index], source, accumulate), x.shape)


@imports("_unsafe_masked_index_put_accumulate")
def put_where(x: Node, mask: Node, indices: Sequence[Node | None], values: Node) -> Node:
    return index_put(x, held_in_range(x, indices), build.where(mask, values, 0), True) if x.type.size != 0 else x


@imports("index_put", "_unsafe_index_put")
def index_put(x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False) -> Node:
    *skipped, last = indices
    values = tensor(values, x.type.real.dtype)
    if last and last.dtype == BOOL and not any(skipped) and values.type.size == 1:
        mask = build.reshape(last, (*last.shape, *[1] * (x.rank - len(skipped) - last.rank)))
        value = build.reshape(values, ())
        return build.where(mask, add(x, value) if accumulate else value, x)
    by_axis = integer_indices(indices)
    is_fixed = all(index.is_constant and isinstance(x.shape[axis], int) for axis, index in by_axis.items())
    if is_fixed and not accumulate:
        return put_at_fixed_indices(x, by_axis, values)
    return _put_slices(x, by_axis, values, "add" if accumulate else "set")


def _put_slices(x: Node, indices: dict[int, Node], values: Node, combine: ops.Combination) -> Node:
    axes, rank = list(indices), max(index.rank for index in indices.values())
    listed = ops.Put(tuple(axes)).broadcast(*(build.with_rank(index, rank).shape for index in indices.values()))
    others = [size for axis, size in enumerate(x.shape) if axis not in axes]
    place = ops.indexed_place(axes)
    shape = (*others[:place], *listed, *others[place:])
    values = build.broadcast(build.reshape(values, values.shape[-len(shape) :] if shape else ()), shape)
    vector = ops.replaced((1,) * x.rank, axes[0], product(listed))
    values = moved_axis(build.reshape(values, (*others[:place], vector[axes[0]], *others[place:])), place, axes[0])
    updates = build.reshape(values, [vector[axis] if axis in axes else size for axis, size in enumerate(x.shape)])
    vectors = {
        axis: build.reshape(build.broadcast(index, listed), [product(listed)]) for axis, index in indices.items()
    }
    return put(x, updates, vectors, combine, wraps=True)
