"""Inverses, determinants, linear systems and factorizations. Where PyTorch would raise, they give NaN or infinities."""

from __future__ import annotations

import math
from typing import Any

from lowtide.frontend.aten import elimination
from lowtide.frontend.aten.arithmetic import add, binary, div, exp2, mul, sub
from lowtide.frontend.aten.creation import triangle
from lowtide.frontend.aten.elimination import (
    Factors,
    column,
    factor,
    identity,
    on_run_time_values,
    reordered,
    row,
    row_numbers,
    substitute,
    turned,
)
from lowtide.frontend.aten.movement import diagonal, transpose
from lowtide.frontend.aten.operands import with_axis, without_axes
from lowtide.frontend.aten.products import matmul
from lowtide.frontend.aten.table import imports
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.dims import product, smaller
from lowtide.ir.types import INT32, INT64

_EXPONENTIAL_TERMS = 11
_MOST_HALVINGS = 24  # past this, float32 has no digit of the result left


def _diagonal(x: Node) -> Node:
    return diagonal(x, 0, -2, -1, result=x.type.with_shape((*x.shape[:-2], smaller(*x.shape[-2:]))))


def _first_failure(fails: Node) -> Node:
    """LAPACK's `info`: the number of the first step that failed, from 1, or else 0."""
    axis = fails.rank - 1
    flags = build.pad(build.cast(fails, INT32), {axis: (1, 0)})
    return without_axes(build.apply(ops.ArgReduce("max", axis), flags), [axis])


def _solved(factors: Factors, b: Node, *, transposed: bool = False) -> Node:
    packed, _, order = factors
    if not transposed:
        return substitute(packed, substitute(packed, reordered(b, order), upper=False, unit=True), upper=True)
    x = substitute(transpose(packed), substitute(transpose(packed), b, upper=False), upper=True, unit=True)
    return reordered(x, build.apply(ops.ArgSort(order.rank - 2, order.shape[-2], stable=False), order))


def _singularity(factors: Factors) -> Node:
    return _first_failure(binary("eq", _diagonal(factors.packed), 0))


@imports("linalg_inv_ex")
def inverse_and_status(x: Node, **_: Any) -> list[Node]:
    factors = factor(on_run_time_values(x))
    return [_solved(factors, identity(x, *x.shape[-2:])), _singularity(factors)]


@imports("linalg_inv", "inverse")
def inverse(x: Node) -> Node:
    return inverse_and_status(x)[0]


@imports("linalg_solve_ex")
def solve_with_status(a: Node, b: Node, *, left: bool = True, **_: Any) -> list[Node]:
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    factors = factor(a)
    x = turned(
        _solved(factors, turned(with_axis(b, b.rank) if is_vector else b, not left), transposed=not left), not left
    )
    return [without_axes(x, [x.rank - 1]) if is_vector else x, _singularity(factors)]


@imports("linalg_solve")
def solve(a: Node, b: Node, **options: Any) -> Node:
    return solve_with_status(a, b, **options)[0]


@imports("linalg_tensorinv")
def tensor_inverse(x: Node, split: int = 2, *, result: TensorType) -> Node:
    return build.reshape(inverse(build.reshape(x, [product(x.shape[:split])] * 2)), result.shape)


@imports("linalg_tensorsolve")
def tensor_solve(a: Node, b: Node, dims: list[int] | None = None, *, result: TensorType) -> Node:
    last = [dim % a.rank for dim in dims or ()]
    a = build.transpose(a, [*(axis for axis in range(a.rank) if axis not in last), *last])
    return build.reshape(solve(build.reshape(a, [b.type.size] * 2), build.reshape(b, [b.type.size])), result.shape)


def _signed_pivots(x: Node) -> Node:
    """Their product is the determinant."""
    packed, pivots, _ = factor(on_run_time_values(x))
    stays = without_axes(binary("eq", pivots, row_numbers(pivots)), [x.rank - 1])
    return build.where(stays, _diagonal(packed), build.unary("neg", _diagonal(packed)))


def _over_last(kind: Any, x: Node) -> Node:
    return without_axes(build.reduce(kind, x, [x.rank - 1]), [x.rank - 1])


@imports("linalg_det", "det")
def determinant(x: Node) -> Node:
    return _over_last("prod", _signed_pivots(x))


@imports("linalg_slogdet", "slogdet")
def sign_and_log_determinant(x: Node) -> list[Node]:
    pivots = _signed_pivots(x)
    logarithms = build.unary("log", build.unary("abs", pivots))
    return [_over_last("prod", build.unary("sign", pivots)), _over_last("sum", logarithms)]


@imports("logdet")
def log_determinant(x: Node) -> Node:
    sign, logarithm = sign_and_log_determinant(x)
    return build.where(binary("lt", sign, 0), math.nan, logarithm)


@imports("linalg_matrix_power", "matrix_power")
def matrix_power(x: Node, exponent: int) -> Node:
    if exponent == 0:
        return identity(x, *x.shape[-2:])
    result = x = inverse(x) if exponent < 0 else x
    for bit in f"{abs(exponent):b}"[1:]:
        result = matmul(result, result)
        result = matmul(result, x) if bit == "1" else result
    return result


@imports("linalg_matrix_exp", "matrix_exp")
def matrix_exp(x: Node) -> Node:
    """Halved until its series is short, then squared as often. Keeping the identity apart keeps the small digits."""
    sums = build.reduce("sum", build.unary("abs", on_run_time_values(x)), [x.rank - 2, x.rank - 1])
    halvings = build.clamp(build.unary("ceil", div(build.unary("log", sums), math.log(2))), 0)
    x = series = mul(x, exp2(build.unary("neg", halvings)))
    for term in range(_EXPONENTIAL_TERMS, 1, -1):
        series = add(x, div(matmul(x, series), term))
    for count in range(_MOST_HALVINGS):
        series = build.where(binary("gt", halvings, count), add(matmul(series, series), series, 2), series)
    return build.where(binary("gt", halvings, _MOST_HALVINGS), math.nan, add(series, identity(x, *x.shape[-2:])))


@imports("linalg_solve_triangular")
def solve_triangular(a: Node, b: Node, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Node:
    x = substitute(turned(a, not left), turned(b, not left), upper=upper == left, unit=unitriangular)
    return turned(x, not left)


@imports("triangular_solve")
def triangular_solve(
    b: Node, a: Node, upper: bool = True, turns: bool = False, unit: bool = False, *, result: list[TensorType]
) -> list[Node]:
    return [substitute(turned(a, turns), b, upper=upper != turns, unit=unit), build.broadcast(a, result[1].shape)]


@imports("linalg_cholesky_ex")
def cholesky_and_status(x: Node, *, upper: bool = False, **_: Any) -> list[Node]:
    lower = triangle("le", elimination.cholesky(turned(on_run_time_values(x), upper)))
    return [turned(lower, upper), _first_failure(build.unary("not", binary("gt", _diagonal(lower), 0)))]


@imports("linalg_cholesky", "cholesky")
def cholesky(x: Node, upper: bool = False) -> Node:
    return cholesky_and_status(x, upper=upper)[0]


@imports("cholesky_solve")
def cholesky_solve(b: Node, root: Node, upper: bool = False) -> Node:
    return substitute(turned(root, not upper), substitute(turned(root, upper), b, upper=False), upper=True)


@imports("cholesky_inverse")
def cholesky_inverse(root: Node, upper: bool = False) -> Node:
    return cholesky_solve(identity(on_run_time_values(root), *root.shape[-2:]), root, upper)


@imports("linalg_lu_factor_ex", "_lu_with_info")
def lu_and_status(x: Node, *_: Any, **__: Any) -> list[Node]:
    factors = factor(on_run_time_values(x))
    return [factors.packed, add(without_axes(factors.pivots, [x.rank - 1]), 1), _singularity(factors)]


@imports("linalg_lu_factor")
def lu_factor(x: Node, **_: Any) -> list[Node]:
    return lu_and_status(x)[:2]


def _from_lapack(packed: Node, pivots: Node) -> Factors:
    pivots = sub(build.cast(with_axis(pivots, pivots.rank), INT64), 1)
    order = build.broadcast(row_numbers(packed), (*packed.shape[:-1], 1))
    for step in elimination.steps(pivots.shape[-2]):
        order = elimination.exchanged(order, step, row(pivots, step))
    return Factors(packed, pivots, order)


def _unpacked(factors: Factors) -> list[Node]:
    packed, _, order = factors
    (height, width), axis = packed.shape[-2:], packed.rank - 2
    size = smaller(height, width)
    lower = add(triangle("le", build.slice_axis(packed, axis + 1, 0, size), -1), identity(packed, height, size))
    upper = triangle("ge", build.slice_axis(packed, axis, 0, size))
    return [binary("eq", row_numbers(packed), transpose(order)), lower, upper]


@imports("linalg_lu")
def lu(x: Node, **_: Any) -> list[Node]:
    return _unpacked(factor(on_run_time_values(x)))


@imports("lu_unpack")
def lu_unpack(packed: Node, pivots: Node, *_: Any, result: list[TensorType]) -> list[Node]:
    parts = zip(_unpacked(_from_lapack(packed, pivots)), result, strict=True)
    return [build.empty(type) if 0 in type.shape else part for part, type in parts]


@imports("linalg_lu_solve")
def solve_by_factors(packed: Node, pivots: Node, b: Node, *, left: bool = True, adjoint: bool = False) -> Node:
    return turned(_solved(_from_lapack(packed, pivots), turned(b, not left), transposed=left == adjoint), not left)


@imports("lu_solve")
def lu_solve(b: Node, packed: Node, pivots: Node) -> Node:
    return solve_by_factors(packed, pivots, b)


@imports("geqrf")
def reflections(x: Node) -> list[Node]:
    packed, scales = elimination.householder(on_run_time_values(x))
    return [packed, without_axes(scales, [x.rank - 2])]


@imports("ormqr")
def times_reflections(packed: Node, scales: Node, x: Node, left: bool = True, turns: bool = False) -> Node:
    x, scales = turned(x, not left), with_axis(scales, scales.rank - 1)
    for step in elimination.steps(scales.shape[-1])[:: 1 if left == turns else -1]:
        x = elimination.reflected(x, packed, step, column(scales, step))
    return turned(x, not left)


@imports("linalg_householder_product", "orgqr")
def householder_product(packed: Node, scales: Node) -> Node:
    return times_reflections(packed, scales, identity(packed, *packed.shape[-2:]))


@imports("linalg_qr")
def qr(x: Node, mode: str = "reduced", *, result: list[TensorType]) -> list[Node]:
    packed, scales = reflections(x)
    upper = triangle("ge", build.slice_axis(packed, x.rank - 2, 0, result[1].shape[-2]))
    if mode == "r":
        return [build.empty(result[0]), upper]
    return [times_reflections(packed, scales, identity(x, *result[0].shape[-2:])), upper]
