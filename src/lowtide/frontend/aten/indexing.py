"""Operators that read the cells that other tensors name."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from lowtide.errors import UnsupportedError
from lowtide.frontend.aten.arithmetic import add, binary, clamp
from lowtide.frontend.aten.creation import filled
from lowtide.frontend.aten.operands import Value, axis_of, flattened, tensor, with_axis
from lowtide.frontend.aten.selection import is_computed_mask, selected, without_masks
from lowtide.frontend.aten.table import Declined, imports
from lowtide.frontend.counted import Counted
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.build import positions
from lowtide.ir.dims import Dim, product, static, upper_bound
from lowtide.ir.types import BOOL, INT64, UINT8


def take(x: Node, axis: int, indices: Node) -> Node:
    """The axes of `indices` replace `axis`."""
    taken = build.apply(ops.Take(axis), x, build.reshape(indices, [indices.type.size]))
    return build.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@imports("embedding")
def embedding(table: Node, indices: Node, *_: Any) -> Node:
    return take(table, 0, indices)


@imports("index_select")
def index_select(x: Node, dim: int, indices: Node, *, result: TensorType) -> Node:
    return build.reshape(take(build.with_rank(x, max(x.rank, 1)), axis_of(x, dim), indices), result.shape)


@imports("take")
def take_flat(x: Node, indices: Node) -> Node:
    return take(flattened(x), 0, wrapped(indices, x.type.size))


@imports("gather")
def gather(x: Node, dim: int, indices: Node, **_: Any) -> Node:
    if indices.type.size == 0:
        return build.empty(x.type.with_shape(indices.shape))
    axis, rank = axis_of(x, dim), max(x.rank, 1)
    x, wanted = build.with_rank(x, rank), build.with_rank(indices, rank)
    for other in range(rank):
        x = x if other == axis else build.slice_axis(x, other, 0, wanted.shape[other])
    return build.reshape(build.apply(ops.Gather(axis), x, wanted), indices.shape)


@imports("one_hot")
def one_hot(indices: Node, *_: Any, result: TensorType) -> Node:
    classes = positions(result.shape[-1])
    return build.binary("eq", with_axis(take(classes, 0, indices), indices.rank), classes)


def _strided_cells(x: Node, sizes: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None) -> Node:
    """Row-major positions in `x`, which is known to be dense."""
    reach = (offset or 0) + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if 0 not in sizes and upper_bound(reach - x.type.size) >= 0:
        raise UnsupportedError("it reaches past the end of its argument")
    terms = (binary("mul", positions(size, axis, len(sizes)), strides[axis]) for axis, size in enumerate(sizes))
    return reduce(add, terms, build.number(offset or 0))


@imports("as_strided", "as_strided_copy")
def as_strided(x: Node, sizes: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None = None) -> Node:
    return take(flattened(x), 0, _strided_cells(x, sizes, strides, offset))


@imports("as_strided_scatter")
def as_strided_scatter(x: Node, part: Node, sizes: Sequence[Dim], strides: Sequence[Dim], offset: Any = None) -> Node:
    cells = flattened(_strided_cells(x, sizes, strides, offset))
    return build.reshape(build.apply(ops.Put((0,)), flattened(x), flattened(part), cells), x.shape)


def integer_indices(indices: Sequence[Node | None]) -> dict[int, Node]:
    """The indices of each indexed axis, with fixed masks turned into positions."""
    per_axis: list[Node | None] = []
    for index in indices:
        if index is None or index.dtype not in (BOOL, UINT8):
            per_axis.append(index and tensor(index, INT64))
        elif index.is_constant and index.rank:
            per_axis += map(build.constant, np.nonzero(index.data))
        else:
            raise Declined
    return {axis: index for axis, index in enumerate(per_axis) if index}


def wrapped(index: Value, length: Dim) -> Node:
    """A negative index counts from the end."""
    index = tensor(index, INT64)
    if index.is_constant and (index.data >= 0).all():
        return index
    return build.where(build.binary("lt", index, 0), add(index, length), index)


def _merged(x: Node, indices: dict[int, Node]) -> tuple[Node, list[int], int, Node]:
    """`x` with its indexed axes as one, the order that made them adjacent, that axis, and the indices into it."""
    indices = {axis: wrapped(index, x.shape[axis]) for axis, index in indices.items()}
    axes = list(indices)
    others = [axis for axis in range(x.rank) if axis not in axes]
    place = ops.indexed_place(axes)
    order = [*others[:place], *axes, *others[place:]]
    lengths = ops.reorder(x.shape, axes)
    merged = build.reshape(
        build.transpose(x, order),
        (*ops.reorder(x.shape, others[:place]), product(lengths), *ops.reorder(x.shape, others[place:])),
    )
    if len(axes) == 1:
        return merged, order, place, indices[axes[0]]
    # Looking each offset up, not multiplying, keeps an index that is out of its own axis's range an error.
    offsets = [
        take(binary("mul", positions(length), product(lengths[position + 1 :])), 0, indices[axis])
        for position, (axis, length) in enumerate(zip(axes, lengths, strict=True))
    ]
    return merged, order, place, reduce(add, offsets)


@imports("index.Tensor", "_unsafe_index")
def index(x: Node, indices: Sequence[Node | None]) -> Node | Counted:
    *skipped, last = indices
    if last and is_computed_mask(last) and not any(skipped):
        return selected(x, len(skipped), last)
    indices, count = without_masks(indices) if any(map(is_computed_mask, indices)) else (indices, None)
    merged, _, axis, offsets = _merged(x, integer_indices(indices))
    taken = take(merged, axis, offsets)
    return Counted(taken, count, axis + offsets.rank - 1) if count else taken


def held_in_range(x: Node, indices: Sequence[Node | None]) -> list[Node | None]:
    return [it and clamp(it, -size, size - 1) for it, size in zip(indices, x.shape, strict=False)]


@imports("_unsafe_masked_index")
def index_where(x: Node, mask: Node, indices: Sequence[Node | None], fill: float, *, result: TensorType) -> Node:
    if x.type.size == 0:
        return filled(fill, result=result)
    merged, _, axis, offsets = _merged(x, integer_indices(held_in_range(x, indices)))
    return build.where(mask, take(merged, axis, offsets), tensor(fill, x.dtype))


def put_at_fixed_indices(x: Node, indices: dict[int, Node], values: Node) -> Node:
    """As a lookup at fixed indices, which every target can do. The indexed axes are static."""
    merged, order, axis, offsets = _merged(x, indices)
    length = static(merged.shape[axis])
    shape = take(merged, axis, offsets).shape
    values = build.reshape(values, values.shape[-len(shape) :] if shape else ())
    values = build.broadcast(values, shape)
    values = build.reshape(values, ops.replaced(merged.shape, axis, offsets.type.size))
    sources = np.arange(length)
    sources[take(positions(length), 0, offsets).data.reshape(-1)] = length + np.arange(offsets.data.size)
    written = take(build.concat([merged, values], axis), axis, build.constant(sources))
    return build.transpose(build.reshape(written, ops.reorder(x.shape, order)), ops.inverse(order))
