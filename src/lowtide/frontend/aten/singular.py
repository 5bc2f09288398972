"""Singular values and what follows from them, by one-sided Jacobi rotations in a loop.

Singular vectors are not given: their signs would not be PyTorch's.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lowtide.frontend.aten.arithmetic import add, binary, div, hypot, mul, square, sub
from lowtide.frontend.aten.creation import triangle
from lowtide.frontend.aten.elimination import identity, on_run_time_values, steps, turned
from lowtide.frontend.aten.movement import flip, select, transpose
from lowtide.frontend.aten.operands import Value, axis_of, tensor, without_axes
from lowtide.frontend.aten.products import matmul
from lowtide.frontend.aten.reductions import Kind
from lowtide.frontend.aten.sequences import in_order
from lowtide.frontend.aten.table import Declined, imports
from lowtide.ir import Graph, Node, TensorType, build, control, ops
from lowtide.ir.build import unary, where
from lowtide.ir.dims import Dim, larger, smaller
from lowtide.ir.types import FLOAT32, INT32

_LIMITS = np.finfo(FLOAT32)
_ORTHOGONAL = 2 * float(_LIMITS.eps)  # a cosine
_MOST_SWEEPS = 30
_NORMS: dict[str | int, Kind] = {"nuc": "sum", 2: "max", -2: "min"}


def _sum(x: Node) -> Node:
    return build.reduce("sum", x, [x.rank - 1])


def _rotated(rows: Node, length: Dim) -> tuple[Node, Node]:
    """Each row of one half made orthogonal to one of the other, in the first `length` cells; and how many turned.

    The rows then move round, so that all pairs meet in turn.
    """
    axis, half = rows.rank - 2, len(steps(rows.shape[-2])) // 2
    upper, lower = (build.slice_axis(rows, axis, start, half) for start in (0, half))
    a, b = (build.slice_axis(it, axis + 1, 0, length) for it in (upper, lower))
    first, second, shared = _sum(square(a)), _sum(square(b)), _sum(mul(a, b))
    turns = binary("gt", unary("abs", shared), mul(mul(unary("sqrt", first), unary("sqrt", second)), _ORTHOGONAL))
    gap = mul(sub(second, first), 0.5)
    reach = hypot(gap, shared)
    tangent = where(turns, div(shared, where(binary("lt", gap, 0), sub(gap, reach), add(gap, reach))), 0)
    cosine = unary("rsqrt", add(square(tangent), 1))
    parts = [mul(sub(upper, mul(lower, tangent)), cosine), mul(add(lower, mul(upper, tangent)), cosine)]
    ring, order = np.r_[1:half, 2 * half - 1 : half - 1 : -1], np.arange(2 * half)
    order[ring] = np.roll(ring, 1)
    moved = build.apply(ops.Take(axis), build.concat(parts, axis), build.constant(order, INT32))
    return moved, build.reshape(build.reduce("sum", build.cast(turns, INT32), range(turns.rank)), ())


def _orthogonalized(x: Node) -> tuple[Node, Node, Node]:
    """Of a matrix that is no taller than wide: orthogonal rows, and a rotation and a scale that make `x` of them."""
    (height, width), axis = x.shape[-2:], x.rank - 2
    if x.dtype != FLOAT32:
        raise Declined
    if height == 0:
        return x, identity(x, 0, 0), build.scalar(1, x)
    count = len(steps(height)) + len(steps(height)) % 2
    scale = build.clamp(build.reduce("max", unary("abs", x), [axis, axis + 1]), float(_LIMITS.tiny))
    rows = build.pad(build.concat([div(x, scale), identity(x, height, height)], axis + 1), {axis: (0, count - height)})
    start = [rows, build.constant(0, INT32), build.constant(0, INT32)]
    _, taken, quiet = given = control.stand_ins(start)
    goes_on = binary("and", binary("lt", quiet, count - 1), binary("lt", taken, _MOST_SWEEPS * count))
    rows, turns = _rotated(given[0], width)
    step = rows, add(taken, 1), where(binary("gt", turns, 0), 0, add(quiet, 1))
    rows = control.call(control.While(0, (Graph(tuple(given), (goes_on,)), Graph(tuple(given), step))), start)[0]
    return build.slice_axis(rows, axis + 1, 0, width), build.slice_axis(rows, axis + 1, width, height), scale


def _is_tall(x: Node) -> bool:
    return smaller(*x.shape[-2:]) != x.shape[-2]


@imports("linalg_svdvals")
def singular_values(x: Node, **__: Any) -> Node:
    rows, _, scale = _orthogonalized(turned(on_run_time_values(x), _is_tall(x)))
    values = without_axes(mul(unary("sqrt", _sum(square(rows))), scale), [x.rank - 1])
    return in_order(values, x.rank - 2, smaller(*x.shape[-2:]), descending=True, stable=False)[0]


@imports("linalg_matrix_norm")
def spectral_norm(x: Node, order: Any = "fro", dims: Any = (-2, -1), *_: Any, result: TensorType, **__: Any) -> Node:
    if order not in _NORMS or 0 in x.shape:
        raise Declined
    axes = [axis_of(x, dim) for dim in dims]
    values = singular_values(build.transpose(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes]))
    return build.reshape(build.reduce(_NORMS[order], values, [values.rank - 1]), result.shape)


@imports("linalg_cond")
def condition_number(x: Node, order: Any = None) -> Node:
    if order not in (None, 2, -2) or 0 in x.shape:
        raise Declined
    values = singular_values(x)
    largest, least = select(values, -1, 0), select(values, -1, -1)
    return div(least, largest) if order == -2 else div(largest, least)


def _symmetric(x: Node, side: str) -> Node:
    x = turned(x, side.upper() == "U")
    return add(triangle("le", x), transpose(triangle("le", x, -1)))


@imports("linalg_eigvalsh")
def eigenvalues(x: Node, side: str = "L") -> Node:
    """Once none is negative, they are the singular values."""
    x = _symmetric(on_run_time_values(x), side)
    if 0 in x.shape:
        return without_axes(_sum(x), [x.rank - 1])
    shift = build.reduce("max", _sum(unary("abs", x)), [x.rank - 2])
    values = singular_values(add(x, mul(identity(x, *x.shape[-2:]), shift)))
    return sub(flip(values, [-1]), without_axes(shift, [x.rank - 1]))


@imports("linalg_pinv")
def pseudoinverse(
    x: Node,
    cutoff: Value | None = None,
    hermitian: bool = False,
    *,
    atol: Value | None = None,
    rtol: Value | None = None,
) -> Node:
    x = _symmetric(x, "L") if hermitian else x
    if 0 in x.shape:
        return transpose(x)
    rtol = cutoff if rtol is None else rtol
    absolute = tensor(0 if atol is None else atol, FLOAT32)
    usual = where(binary("gt", absolute, 0), 0, mul(larger(*x.shape[-2:]), float(_LIMITS.eps)))
    relative = usual if rtol is None else tensor(rtol, FLOAT32)
    absolute, relative = (build.reshape(it, (*it.shape, 1, 1)) for it in (absolute, relative))
    rows, rotation, scale = _orthogonalized(turned(on_run_time_values(x), _is_tall(x)))
    values = unary("sqrt", _sum(square(rows)))
    floor = binary("maximum", div(absolute, scale), mul(relative, build.reduce("max", values, [x.rank - 2])))
    rows = where(binary("le", values, floor), 0, div(div(rows, values), mul(values, scale)))
    return turned(matmul(transpose(rows), rotation), _is_tall(x))


@imports("pinverse")
def pinverse(x: Node, cutoff: float = 1e-15) -> Node:
    return pseudoinverse(x, cutoff)
