"""Operators that read or write the cells that other tensors name."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from lowtide.frontend.aten.arithmetic import add, binary
from lowtide.frontend.aten.creation import positions
from lowtide.frontend.aten.operands import axis_of, moved_axis, tensor, with_axis
from lowtide.frontend.aten.table import Declined, imports
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.dims import Dim, product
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


@imports("gather")
def gather(x: Node, dim: int, indices: Node, **_: Any) -> Node:
    axis, rank = axis_of(x, dim), max(x.rank, 1)
    x, wanted = build.with_rank(x, rank), build.with_rank(indices, rank)
    for other in range(rank):
        x = x if other == axis else build.slice_axis(x, other, 0, wanted.shape[other])
    return build.reshape(build.apply(ops.Gather(axis), x, wanted), indices.shape)


@imports("one_hot")
def one_hot(indices: Node, *_: Any, result: TensorType) -> Node:
    classes = positions(result.shape[-1])
    return build.binary("eq", with_axis(take(classes, 0, indices), indices.rank), classes)


@imports("unfold", "unfold_copy")
def unfold(x: Node, dim: int, size: Dim, step: int, *, result: TensorType) -> Node:
    if x.rank == 0:
        raise Declined
    axis = axis_of(x, dim)
    if step == size:
        windows = build.slice_axis(x, axis, 0, result.shape[axis] * size)
        windows = build.reshape(windows, (*result.shape[: axis + 1], size, *x.shape[axis + 1 :]))
    else:
        windows = take(x, axis, add(binary("mul", positions(result.shape[axis], 0, 2), step), positions(size)))
    return moved_axis(windows, axis + 1, -1)


def _integer_indices(x: Node, indices: Sequence[Node | None]) -> dict[int, Node]:
    """The indices of each indexed axis, with negative ones wrapped and fixed masks turned into positions."""
    per_axis: list[Node | None] = []
    for index in indices:
        if index is None or index.dtype not in (BOOL, UINT8):
            per_axis.append(index and tensor(index, INT64))
        elif index.is_constant and index.rank:
            per_axis += map(build.constant, np.nonzero(index.data))
        else:
            raise Declined
    return {axis: _wrapped(index, x.shape[axis]) for axis, index in enumerate(per_axis) if index}


def _wrapped(index: Node, length: Dim) -> Node:
    if index.is_constant and (index.data >= 0).all():
        return index
    return build.where(build.binary("lt", index, 0), add(index, length), index)


def _merged(x: Node, indices: dict[int, Node]) -> tuple[Node, list[int], int, Node]:
    """`x` with its indexed axes as one, the order that made them adjacent, that axis, and the indices into it."""
    axes = list(indices)
    others = [axis for axis in range(x.rank) if axis not in axes]
    # As in NumPy, indexed axes that are apart move to the front.
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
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
def index(x: Node, indices: Sequence[Node | None]) -> Node:
    merged, _, axis, offsets = _merged(x, _integer_indices(x, indices))
    return take(merged, axis, offsets)


@imports("index_put")
def index_put(x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False) -> Node:
    *skipped, last = indices
    if last and last.dtype == BOOL and not any(skipped) and values.type.size == 1:
        mask = build.reshape(last, (*last.shape, *[1] * (x.rank - len(skipped) - last.rank)))
        value = build.reshape(tensor(values, x.dtype), ())
        return build.where(mask, add(x, value) if accumulate else value, x)
    merged, order, axis, offsets = _merged(x, _integer_indices(x, indices))
    length = merged.shape[axis]
    if accumulate or not offsets.is_constant or not isinstance(length, int):
        raise Declined
    shape = take(merged, axis, offsets).shape
    values = build.reshape(tensor(values, x.dtype), values.shape[-len(shape) :] if shape else ())
    values = build.broadcast(values, shape)
    values = build.reshape(values, ops.replaced(merged.shape, axis, offsets.type.size))
    sources = np.arange(length)
    sources[take(positions(length), 0, offsets).data.reshape(-1)] = length + np.arange(offsets.data.size)
    written = take(build.concat([merged, values], axis), axis, build.constant(sources))
    return build.transpose(build.reshape(written, ops.reorder(x.shape, order)), ops.inverse(order))
