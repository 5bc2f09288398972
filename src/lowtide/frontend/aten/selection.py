"""Operators whose result's size depends on values. Each computes as many cells as there could be, and a count."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from lowtide.errors import UnsupportedError
from lowtide.frontend.aten.arithmetic import add, binary, sub
from lowtide.frontend.aten.operands import axis_of, flattened, with_axis
from lowtide.frontend.aten.sequences import cumulate, in_order
from lowtide.frontend.aten.table import Declined, imports
from lowtide.frontend.counted import Counted
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.dims import Dim, Shape, larger, product
from lowtide.ir.types import BOOL, INT32, INT64, UINT8


def _zeros(length: Dim) -> Node:
    return build.broadcast(build.constant(0, INT64), [length])


def true_positions(mask: Node) -> tuple[Node, Node]:
    """The row-major positions of the true cells, then zeros; and the number of those cells."""
    mask = flattened(build.cast(mask, BOOL))
    (length,), ones = mask.shape, build.cast(mask, INT32)
    slots = build.where(mask, cumulate("add", ones, 0), 0)  # the others all go to a first slot, which is dropped
    packed = build.apply(ops.Put((0,)), _zeros(length + 1), build.positions(length), slots)
    return build.slice_axis(packed, 0, 1, length), build.cast(build.reshape(build.reduce("sum", ones, [0]), ()), INT64)


def _unravelled(places: Node, shape: Shape) -> list[Node]:
    coordinates = []
    for size in shape[:0:-1]:
        rest = binary("trunc_div", places, size)
        coordinates.append(sub(places, binary("mul", rest, size)))
        places = rest
    return [places, *reversed(coordinates)]


def _coordinates(x: Node) -> tuple[list[Node], Node]:
    if x.is_constant:
        raise Declined  # so that PyTorch computes it
    places, count = true_positions(x)
    return _unravelled(places, x.shape), count


def is_computed_mask(index: Node | None) -> bool:
    return index is not None and index.dtype in (BOOL, UINT8) and not index.is_constant


def without_masks(indices: Sequence[Node | None]) -> tuple[list[Node | None], Node | None]:
    """With coordinates in place of each computed mask. If no other index fixes their number, also gives a count."""
    masks = {it: true_positions(it) for it in indices if it and is_computed_mask(it)}
    others = [it for it in indices if it and it not in masks]
    if not all(mask.rank for mask in masks) or any(it.dtype in (BOOL, UINT8) for it in others):
        raise Declined
    lengths = [it.shape[-1] for it in others if it.rank and it.shape[-1] != 1]
    if lengths:
        length, count = lengths[0], build.number(lengths[0])
    else:
        length = reduce(larger, (mask.type.size for mask in masks))
        count = reduce(lambda a, b: build.where(binary("eq", a, 1), b, a), (own for _, own in masks.values()))
    result: list[Node | None] = []
    for index in indices:
        if index not in masks:
            result.append(index)
            continue
        # One true cell serves for all. Any other number but the count is an index out of range.
        (places, own), cells = masks[index], build.positions(length)
        cells = build.where(binary("lt", cells, own), cells, 0)
        cells = build.where(binary("or", binary("eq", own, count), binary("eq", own, 1)), cells, -1)
        result += _unravelled(build.apply(ops.Take(0), places, cells), index.shape)
    return result, None if lengths else count


def _as_columns(coordinates: list[Node], rank: int) -> Node:
    return build.slice_axis(build.concat([with_axis(it, 1) for it in coordinates], 1), 1, 0, rank)


@imports("nonzero", "argwhere")
def nonzero(x: Node) -> Counted:
    coordinates, count = _coordinates(x)
    return Counted(_as_columns(coordinates, x.rank), count)


@imports("nonzero_numpy", "where.default")
def nonzero_by_axis(x: Node) -> list[Counted]:
    coordinates, count = _coordinates(x)
    return [Counted(it, count) for it in coordinates]


@imports("nonzero_static")
def nonzero_static(x: Node, *, result: TensorType, fill_value: int = -1, **_: Any) -> Node:
    (coordinates, count), size = _coordinates(x), result.shape[0]
    rows = build.slice_axis(build.pad(_as_columns(coordinates, x.rank), {0: (0, size)}), 0, 0, size)
    return build.where(binary("lt", build.positions(size, 0, 2), count), rows, fill_value)


def selected(x: Node, axis: int, mask: Node) -> Node | Counted:
    """The cells that a mask picks of the axes from `axis` on."""
    x = build.reshape(x, (*x.shape[:axis], mask.type.size, *x.shape[axis + mask.rank :]))
    if mask.is_constant:
        return build.apply(ops.Take(axis), x, build.constant(np.flatnonzero(mask.data)))
    places, count = true_positions(mask)
    return Counted(build.apply(ops.Take(axis), x, places), count, axis)


@imports("masked_select")
def masked_select(x: Node, mask: Node) -> Node | Counted:
    shape = build.where(mask, x, x).shape
    if shape != build.with_rank(x, len(shape)).shape and not mask.is_constant:
        raise UnsupportedError("torch.export bounds its result too low if the mask is the larger: expand() the tensor")
    return selected(build.broadcast(x, shape), 0, build.broadcast(mask, shape))


def _runs(rows: Node) -> tuple[Node, Node, Node, Node]:
    """Of runs of equal rows: the position of each, its length, each row's run, and the number of runs."""
    length = rows.shape[0]
    places = build.positions(length)
    differs = build.cast(binary("ne", rows, build.previous(rows, 0)), INT32)
    starts = binary("or", binary("gt", flattened(build.reduce("sum", differs, [1])), 0), binary("eq", places, 0))
    runs = sub(cumulate("add", build.cast(starts, INT64), 0), 1)
    firsts, count = true_positions(starts)
    return firsts, build.apply(ops.Put((0,), "add"), _zeros(length), add(_zeros(length), 1), runs), runs, count


def _distinct(x: Node, dim: int | None, wants: Sequence[bool], *, sorts: bool) -> list[Node | Counted]:
    """The distinct cells or slices, then if they are wanted, which of them each one is, and how many each has."""
    if x.is_constant:
        raise Declined
    whole, axis = (flattened(x), 0) if dim is None else (x, axis_of(x, dim))
    length, others = whole.shape[axis], [other for other in range(whole.rank) if other != axis]
    width = product(ops.reorder(whole.shape, others))
    if not isinstance(width, int):
        raise Declined
    rows, order = build.reshape(build.transpose(whole, [axis, *others]), (length, width)), build.positions(length)
    for column in reversed(range(width)) if sorts else ():
        keys = build.apply(ops.Take(0), flattened(build.slice_axis(rows, 1, column, 1)), order)
        order = build.apply(ops.Take(0), order, in_order(keys, 0, length)[1])
    firsts, sizes, runs, count = _runs(build.apply(ops.Take(0), rows, order))
    inverse = build.reshape(build.apply(ops.Put((0,)), runs, runs, order), x.shape if dim is None else [length])
    values = build.apply(ops.Take(axis), whole, build.apply(ops.Take(0), order, firsts))
    extras: list[Node | Counted] = [inverse, Counted(sizes, count)]
    return [
        Counted(values, count, axis),
        *(it if wanted else _zeros(0) for it, wanted in zip(extras, wants, strict=True)),
    ]


@imports("_unique2")
def unique(x: Node, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> list[Any]:
    return _distinct(x, None, (return_inverse, return_counts), sorts=True)


@imports("unique_dim")
def unique_slices(x: Node, dim: int, *_: Any, **__: Any) -> list[Any]:
    return _distinct(x, dim, (True, True), sorts=True)


@imports("unique_consecutive")
def unique_consecutive(
    x: Node, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> list[Any]:
    if dim is not None and dim < 0:
        raise UnsupportedError("torch.export gives its result a wrong shape for a negative dim: use a positive one")
    return _distinct(x, dim, (return_inverse or dim is not None, return_counts or dim is not None), sorts=False)
