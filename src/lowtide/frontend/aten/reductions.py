"""Operators that reduce whole axes."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal

from lowtide.errors import UnsupportedError
from lowtide.frontend.aten.arithmetic import isinf, power, square
from lowtide.frontend.aten.creation import filled
from lowtide.frontend.aten.operands import (
    Axes,
    axes_of,
    axis_of,
    floating,
    numeric,
    tensor,
)
from lowtide.frontend.aten.table import Declined, imports
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.dims import product, smaller
from lowtide.ir.types import BOOL, INT8

Kind = Literal["sum", "mean", "max", "min", "prod"]


def reduce(kind: Kind, x: Node, dims: Axes = None, *_: Any, result: TensorType, **__: Any) -> Node:
    return build.reshape(build.reduce(kind, numeric(tensor(x, result.dtype)), axes_of(x, dims)), result.shape)


imports("sum")(partial(reduce, "sum"))
imports("mean")(partial(reduce, "mean"))
imports("prod")(partial(reduce, "prod"))
imports("amax", "max.default")(partial(reduce, "max"))
imports("amin", "min.default")(partial(reduce, "min"))


def _quantifier(kind: Kind, x: Node, dims: Axes = None, *_: Any, result: TensorType) -> Node:
    axes = [] if dims == [] else axes_of(x, dims)
    if 0 in ops.reorder(x.shape, axes):
        return filled(kind == "min", result=result)
    return build.reshape(build.reduce(kind, build.cast(build.cast(x, BOOL), INT8), axes), result.shape)


imports("any")(partial(_quantifier, "max"))
imports("all")(partial(_quantifier, "min"))


def position(kind: Literal["max", "min"], x: Node, dim: int | None = None, *_: Any, result: TensorType) -> Node:
    if dim is None or x.rank == 0:
        x, dim = build.reshape(x, [x.type.size]), 0
    return build.reshape(build.apply(ops.ArgReduce(kind, axis_of(x, dim)), numeric(x)), result.shape)


def extreme(kind: Literal["max", "min"], x: Node, dim: int, *_: Any, result: list[TensorType]) -> tuple[Node, Node]:
    return reduce(kind, x, dim, result=result[0]), position(kind, x, dim, result=result[1])


imports("argmax")(partial(position, "max"))
imports("argmin")(partial(position, "min"))
imports("max.dim")(partial(extreme, "max"))
imports("min.dim")(partial(extreme, "min"))


@imports("aminmax")
def aminmax(x: Node, *, dim: int | None = None, result: list[TensorType], **_: Any) -> list[Node]:
    return [reduce("min", x, dim, result=result[0]), reduce("max", x, dim, result=result[1])]


def _from_first_cell(x: Node, axes: list[int]) -> Node:
    """The same spread about a small mean. The rounding of a large one would swamp it."""
    first = x
    for axis in axes:
        cell = smaller(x.shape[axis], 1)
        first = build.pad(build.slice_axis(first, axis, 0, cell), {axis: (0, 1 - cell)})
    return build.binary("sub", x, first)


def moments(x: Node, axes: list[int], correction: float = 0) -> tuple[Node, Node]:
    """The variance and the mean."""
    x = floating(x)
    offsets = _from_first_cell(x, axes)
    variance = build.reduce("mean", square(build.binary("sub", offsets, build.reduce("mean", offsets, axes))), axes)
    if correction:
        count = tensor(product(x.shape[axis] for axis in axes), variance.dtype)
        freedom = build.clamp(build.binary("sub", count, correction), 0)
        variance = build.binary("mul", variance, build.binary("div", count, freedom))
    return variance, build.reduce("mean", x, axes)


def spread(
    root: bool,
    x: Node,
    dims: Axes = None,
    unbiased: bool = True,
    *_: Any,
    correction: float | None = None,
    result: Any,
    **__: Any,
) -> Node | list[Node]:
    axes = axes_of(x, dims)
    if isinstance(dims, bool):  # the overload that takes no axes
        axes, unbiased = axes_of(x, None), dims
    variance, mean = moments(x, axes, int(unbiased) if correction is None else correction)
    deviation = build.unary("sqrt", variance) if root else variance
    if isinstance(result, TensorType):
        return build.reshape(deviation, result.shape)
    return [build.reshape(moment, result[0].shape) for moment in (deviation, mean)]


imports("var", "var_mean")(partial(spread, False))
imports("std", "std_mean")(partial(spread, True))


@imports("linalg_vector_norm", "norm")
def norm(x: Node, order: float | None = 2, dims: Axes = None, *_: Any, result: TensorType, **__: Any) -> Node:
    axes, x = axes_of(x, dims), tensor(x, result.dtype)
    order = 2 if order is None else order
    if order == 0:
        total = build.reduce("sum", build.cast(build.binary("ne", x, 0), x.type.real.dtype), axes)
    elif math.isinf(order):
        total = build.reduce("max" if order > 0 else "min", build.unary("abs", x), axes)
    else:
        total = power(build.reduce("sum", power(x if order == 2 else build.unary("abs", x), order), axes), 1 / order)
    return build.reshape(total, result.shape)


@imports("multilabel_margin_loss")
def multilabel_margin_loss(x: Node, *_: Any, result: TensorType) -> Node:
    if x.rank < 2 and result.rank:
        raise UnsupportedError("torch.export gives this loss an axis that PyTorch does not: add a batch axis")
    raise Declined


@imports("logsumexp")
def logsumexp(x: Node, dims: Axes, *_: Any, result: TensorType) -> Node:
    axes, x = axes_of(x, dims), floating(x)
    peak = build.reduce("max", x, axes)
    peak = build.where(isinf(peak), 0, peak)
    total = build.reduce("sum", build.unary("exp", build.binary("sub", x, peak)), axes)
    return build.reshape(build.binary("add", build.unary("log", total), peak), result.shape)
