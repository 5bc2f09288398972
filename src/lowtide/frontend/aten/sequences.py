"""Operators that sort, search or accumulate along an axis."""

from __future__ import annotations

from functools import partial
from typing import Any

from lowtide.frontend.aten.arithmetic import binary, isnan, sub
from lowtide.frontend.aten.creation import filled
from lowtide.frontend.aten.operands import Value, axis_of, flattened, floating, numeric, promote, tensor
from lowtide.frontend.aten.table import imports
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.dims import Dim, product
from lowtide.ir.search import search
from lowtide.ir.types import INT32, INT64


def _rows(x: Node, dim: int) -> tuple[Node, int]:
    """A tensor that has an axis, and that axis."""
    return build.with_rank(x, max(x.rank, 1)), axis_of(x, dim)


def _shaped(parts: list[Node], result: list[TensorType]) -> list[Node]:
    return [build.reshape(part, type.shape) for part, type in zip(parts, result, strict=True)]


def cumulate(combine: ops.Cumulation, x: Node, axis: int) -> Node:
    return x if x.rank == 0 or x.shape[axis] == 1 else build.apply(ops.Cumulate(combine, axis), numeric(x))


def _total(combine: ops.Cumulation, x: Node, dim: int, *, result: TensorType, **_: Any) -> Node:
    return cumulate(combine, tensor(x, result.dtype), axis_of(x, dim))


imports("cumsum")(partial(_total, "add"))
imports("cumprod")(partial(_total, "mul"))


@imports("logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Node, dim: int) -> Node:
    return cumulate("logaddexp", floating(x), axis_of(x, dim))


def _running_extreme(combine: ops.Cumulation, x: Node, dim: int, *, result: list[TensorType]) -> list[Node]:
    """The position is that of the latest cell to equal the extreme."""
    x, axis = _rows(numeric(x), dim)
    extremes = cumulate(combine, x, axis)
    leads = binary("or", binary("eq", x, extremes), isnan(x))
    places = build.where(leads, build.positions(x.shape[axis], axis, x.rank), 0)
    return _shaped([extremes, cumulate("maximum", places, axis)], result)


imports("cummax")(partial(_running_extreme, "maximum"))
imports("cummin")(partial(_running_extreme, "minimum"))


def in_order(x: Node, axis: int, count: Dim, descending: bool = False, stable: bool = True) -> list[Node]:
    """The first values in order, and their positions."""
    positions = build.apply(ops.ArgSort(axis, count, descending, stable), numeric(x))
    return [build.apply(ops.Gather(axis), x, positions), positions]


@imports("sort")
def sort(x: Node, dim: int = -1, descending: bool = False, *, result: list[TensorType], **_: Any) -> list[Node]:
    x, axis = _rows(x, dim)
    return _shaped(in_order(x, axis, x.shape[axis], descending), result)


@imports("argsort")
def argsort(x: Node, *args: Any, result: TensorType, **options: Any) -> Node:
    return sort(x, *args, result=[result, result], **options)[1]


@imports("topk")
def topk(x: Node, _: Dim, dim: int = -1, largest: bool = True, *__: Any, result: list[TensorType], **___: Any) -> Any:
    x, axis = _rows(x, dim)
    return _shaped(in_order(x, axis, (result[0].shape or (1,))[axis], largest, stable=False), result)


@imports("kthvalue")
def kthvalue(x: Node, k: Dim, dim: int = -1, *_: Any, result: list[TensorType]) -> list[Node]:
    x, axis = _rows(x, dim)
    return _shaped([build.slice_axis(part, axis, k - 1, 1) for part in in_order(x, axis, k)], result)


def _median(skips_nan: bool, x: Node, dim: int | None = None, *_: Any, result: Any) -> Any:
    """The lower of the two middle cells. NaNs sort last, so they shift the middle or else are the result."""
    if dim is None:
        if x.type.size == 0:
            return filled(float("nan"), result=result)
        return _median(skips_nan, flattened(x), 0, result=[result, result])[0]
    x, axis = _rows(x, dim)
    middle = (x.shape[axis] - 1) // 2
    order = in_order(x, axis, middle + 1)[1]
    place = build.slice_axis(order, axis, middle, 1)
    if x.type.real.is_float:
        nans = build.cast(isnan(x), INT32)
        count = build.reduce("sum", nans, [axis])
        if skips_nan:
            rank = binary("floor_div", binary("maximum", sub(x.shape[axis] - 1, count), 0), 2)
            place = build.apply(ops.Gather(axis), order, rank)
        else:
            place = build.where(binary("gt", count, 0), build.apply(ops.ArgReduce("max", axis), nans), place)
    return _shaped([build.apply(ops.Gather(axis), x, place), place], result)


imports("median")(partial(_median, False))
imports("nanmedian")(partial(_median, True))


@imports("mode")
def mode(x: Node, dim: int = -1, *_: Any, result: list[TensorType]) -> list[Node]:
    """The least of the commonest values, and its last position."""
    x, axis = _rows(x, dim)
    values, order = in_order(x, axis, x.shape[axis])
    places = build.positions(x.shape[axis], axis, x.rank)
    starts = cumulate("maximum", build.where(binary("ne", values, build.previous(values, axis)), places, 0), axis)
    end = build.apply(ops.ArgReduce("max", axis), sub(places, starts))
    return _shaped([build.apply(ops.Gather(axis), part, end) for part in (values, order)], result)


@imports("searchsorted")
def searchsorted(
    ordered: Node, values: Value, *, right: bool = False, side: str | None = None, sorter: Node | None = None, **_: Any
) -> Node:
    if sorter:
        ordered = build.apply(ops.Gather(ordered.rank - 1), ordered, sorter)
    ordered, wanted = map(numeric, promote(ordered, values))
    *batch, length = ordered.shape
    table = build.reshape(ordered, (product(batch), length))
    rows = build.reshape(wanted, (product(batch), wanted.shape[-1] if batch else wanted.type.size))
    return build.reshape(build.cast(search(table, rows, right=right or side == "right"), INT64), wanted.shape)


@imports("bucketize")
def bucketize(x: Value, boundaries: Node, **options: Any) -> Node:
    return searchsorted(boundaries, x, **options)
