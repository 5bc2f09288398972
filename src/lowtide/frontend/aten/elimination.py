"""Factoring small matrices, such as a camera's. Each step of an elimination is a few operations on whole matrices."""

from __future__ import annotations

from typing import NamedTuple

from lowtide.errors import UnsupportedError
from lowtide.frontend.aten.arithmetic import add, binary, div, mul, square, sub
from lowtide.frontend.aten.movement import transpose
from lowtide.frontend.aten.operands import fixed
from lowtide.frontend.aten.table import Declined
from lowtide.ir import Node, build, ops
from lowtide.ir.build import where
from lowtide.ir.dims import Dim, smaller

MOST_STEPS = 64


def steps(count: Dim) -> range:
    if fixed(count, "the size of a matrix") > MOST_STEPS:
        raise UnsupportedError(
            f"a matrix that is factored at run time has at most {MOST_STEPS} rows, and this one has {count}: "
            "factor it outside the model"
        )
    return range(count)


def on_run_time_values(x: Node) -> Node:
    if x.is_constant:
        raise Declined  # so that PyTorch computes it, at any size
    return x


def turned(x: Node, turns: bool) -> Node:
    return transpose(x) if turns else x


def row(x: Node, at: int) -> Node:
    return build.slice_axis(x, x.rank - 2, at, 1)


def column(x: Node, at: int) -> Node:
    return build.slice_axis(x, x.rank - 1, at, 1)


def row_numbers(x: Node) -> Node:
    return build.positions(x.shape[-2], x.rank - 2, x.rank)


def rows_are(comparison: str, x: Node, at: Node | int) -> Node:
    return binary(comparison, row_numbers(x), at)


def columns_are(comparison: str, x: Node, at: int) -> Node:
    return binary(comparison, build.positions(x.shape[-1], x.rank - 1, x.rank), at)


def identity(like: Node, rows: Dim, columns: Dim) -> Node:
    ones = build.cast(binary("eq", build.positions(rows, 0, 2), build.positions(columns)), like.type.real.dtype)
    return build.broadcast(ones, (*like.shape[:-2], rows, columns))


def reordered(x: Node, order: Node) -> Node:
    """The rows that a column of numbers names."""
    shape = add(x, order).shape
    return build.apply(ops.Gather(len(shape) - 2), build.broadcast(x, shape), build.broadcast(order, shape))


def exchanged(x: Node, first: int, second: Node) -> Node:
    return reordered(
        x, where(rows_are("eq", x, first), second, where(rows_are("eq", x, second), first, row_numbers(x)))
    )


class Factors(NamedTuple):
    """As LAPACK has them, but counting from zero."""

    packed: Node  # the upper factor, above the lower one
    pivots: Node  # a column: the row that each step exchanged its own with
    order: Node  # a column: where each row came from


def factor(x: Node) -> Factors:
    """Gaussian elimination, each step taking the row with the largest leading cell."""
    order = build.broadcast(row_numbers(x), (*x.shape[:-1], 1))
    pivots = [build.slice_axis(order, x.rank - 2, 0, 0)]
    for step in steps(smaller(*x.shape[-2:])):
        sizes = where(rows_are("ge", x, step), build.unary("abs", column(x, step)), -1)
        pivots.append(build.apply(ops.ArgReduce("max", x.rank - 2), sizes))
        x, order = exchanged(x, step, pivots[-1]), exchanged(order, step, pivots[-1])
        pivot = column(row(x, step), step)
        multiples = div(column(x, step), where(binary("eq", pivot, 0), 1, pivot))
        reduced = where(columns_are("eq", x, step), multiples, sub(x, mul(multiples, row(x, step))))
        x = where(binary("and", rows_are("gt", x, step), columns_are("ge", x, step)), reduced, x)
    return Factors(x, build.concat(pivots, x.rank - 2), order)


def substitute(triangle: Node, b: Node, *, upper: bool, unit: bool = False) -> Node:
    """The solution of `triangle @ x = b`. The other side of the diagonal is not read, nor with `unit` the diagonal."""
    b = build.broadcast(b, add(b, build.reduce("sum", triangle, [triangle.rank - 1])).shape)
    for step in steps(triangle.shape[-1])[:: -1 if upper else 1]:
        solved = row(b, step) if unit else div(row(b, step), column(row(triangle, step), step))
        rest = where(rows_are("lt" if upper else "gt", b, step), sub(b, mul(column(triangle, step), solved)), b)
        b = where(rows_are("eq", b, step), solved, rest)
    return b


def cholesky(x: Node) -> Node:
    """From and into the lower triangle. The rest means nothing."""
    for step in steps(x.shape[-1]):
        part = div(column(x, step), build.unary("sqrt", column(row(x, step), step)))
        x = where(
            columns_are("gt", x, step), sub(x, mul(part, transpose(part))), where(columns_are("eq", x, step), part, x)
        )
    return x


def reflected(x: Node, packed: Node, step: int, scale: Node) -> Node:
    """By the Householder reflection whose vector is in a column of `packed`, below a 1 on the diagonal."""
    below = where(rows_are("gt", packed, step), column(packed, step), 0)
    vector = where(rows_are("eq", packed, step), 1, below)
    return sub(x, mul(mul(vector, scale), build.reduce("sum", mul(vector, x), [x.rank - 2])))


def householder(x: Node) -> tuple[Node, Node]:
    """The upper factor above the reflections' vectors, and a row of their scales, with LAPACK's signs."""
    scales = [build.slice_axis(build.reduce("sum", x, [x.rank - 2]), x.rank - 1, 0, 0)]
    for step in steps(smaller(*x.shape[-2:])):
        head, is_below = column(row(x, step), step), rows_are("gt", x, step)
        rest = build.reduce("sum", square(where(is_below, column(x, step), 0)), [x.rank - 2])
        length, is_done = build.unary("sqrt", add(square(head), rest)), binary("eq", rest, 0)
        diagonal = where(is_done, head, where(binary("lt", head, 0), length, build.unary("neg", length)))
        scales.append(where(is_done, 0, div(sub(diagonal, head), diagonal)))
        vector = div(column(x, step), where(is_done, 1, sub(head, diagonal)))
        x = where(columns_are("eq", x, step), where(is_below, vector, where(rows_are("eq", x, step), diagonal, x)), x)
        x = where(columns_are("gt", x, step), reflected(x, x, step, scales[-1]), x)
    return x, build.concat(scales, x.rank - 1)
