"""Conditions on dynamic sizes, as Python syntax: evaluating them, proving them, and finding sizes that break them."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial, reduce
from typing import Any, TypeAlias

import numpy as np

from lowtide.errors import UnsupportedError
from lowtide.ir import dims
from lowtide.ir.dims import Dim

Condition: TypeAlias = ast.expr
Allowed: TypeAlias = Mapping[str, range]  # the sizes of each of PyTorch's symbols, by its name
Point: TypeAlias = dict[str, int]

SYMBOL = re.compile(r"\b[a-z]+\d+\b")
LONGEST_SCAN = 1 << 24
_QUICK_SCAN = 1 << 16
_ROUNDINGS = ("trunc", "floor", "ceil", "round")
_FIRST_SIZES = 1 << 14
_TYPICAL = 2  # the position of the first size that is neither 1 nor next to it

_ON_ARRAYS: dict[type | str, Callable[..., Any]] = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod, ast.Pow: np.float_power, ast.USub: np.negative, ast.Not: np.logical_not, ast.And: np.logical_and,
    ast.Or: np.logical_or, ast.BitAnd: np.bitwise_and, ast.BitOr: np.bitwise_or, ast.Eq: np.equal,
    ast.NotEq: np.not_equal, ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal,
    "max": np.maximum, "min": np.minimum, "trunc": np.trunc, "floor": np.floor, "ceil": np.ceil, "round": np.rint,
    "abs": np.abs, "sqrt": np.sqrt, "float": partial(np.asarray, dtype=float),
}  # fmt: skip


def _above(a: Dim, b: Dim) -> Dim:
    return dims.smaller(dims.larger(a - b, 0), 1)


def _apart(a: Dim, b: Dim) -> Dim:
    return dims.larger(_above(a, b), _above(b, a))


# Truth is a dimension that is 1 or 0, so a condition is proved where that dimension folds to 1.
_ON_DIMS: dict[type | str, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: partial(dims.combine, "//"),
    ast.Mod: partial(dims.combine, "%"), ast.USub: operator.neg, ast.Not: lambda a: 1 - a, ast.And: dims.smaller,
    ast.Or: dims.larger, ast.Eq: lambda a, b: 1 - _apart(a, b), ast.NotEq: _apart, ast.Gt: _above,
    ast.Lt: lambda a, b: _above(b, a), ast.GtE: lambda a, b: 1 - _above(b, a), ast.LtE: lambda a, b: 1 - _above(a, b),
    "max": dims.larger, "min": dims.smaller,
}  # fmt: skip


def parse(text: str) -> Condition:
    """Equal parts become one node. Each padded layer repeats its input's size, so the text can grow exponentially."""
    known: dict[Any, ast.expr] = {}

    def shared(node: ast.expr) -> ast.expr:
        function, operands = _parts(node)
        operands = list(map(shared, operands))
        match node:
            case ast.BinOp():
                node.left, node.right = operands
            case ast.Compare() if operands:
                node.left, *node.comparators = operands
            case ast.Call() if operands:
                node.args = operands
            case ast.Name(label) | ast.Constant(label):
                return known.setdefault(repr(label), node)
        return known.setdefault((function, *operands), node) if operands else node

    return shared(ast.parse(text, mode="eval").body)


def source(value: Any) -> str:
    """Python for a number, or for one of PyTorch's symbolic numbers or expressions."""
    from torch.utils._sympy.printers import PythonPrinter

    expression = value.node.expr if hasattr(value, "node") else value
    return f"({value if isinstance(value, int) else PythonPrinter().doprint(expression)})"


def names(condition: Condition) -> list[str]:
    parts, seen = [condition], set()
    for part in parts:
        if part not in seen:
            seen.add(part)
            parts += _parts(part)[1]
    leaves = (part for part in seen if not _parts(part)[1])
    return sorted({name for leaf in leaves for name in SYMBOL.findall(ast.unparse(leaf))})


def dimension(name: str, sizes: range) -> Dim:
    if len(sizes) == 1:
        return sizes[0]
    return dims.Symbol(name, sizes[0] // sizes.step, sizes[-1] // sizes.step) * sizes.step + sizes[0] % sizes.step


def _parts(node: ast.expr) -> tuple[Any, list[ast.expr]]:
    """A key of the tables, and the operands."""
    match node:
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return type(op), [left, right]
        case ast.UnaryOp(op, operand):
            return type(op), [operand]
        case ast.BoolOp(op, operands):
            return type(op), operands
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands):
            return name.rpartition("sym_")[2], operands
    return None, []


def _applied(function: Callable[..., Any], arguments: list[Any]) -> Any:
    with np.errstate(all="ignore"):
        return function(*arguments) if len(arguments) == 1 else reduce(function, arguments)


def evaluate(condition: Condition, values: Mapping[str, Any]) -> Any:
    """The value at sizes that are numbers or arrays."""

    @cache
    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(number):
                return number
            case ast.Name(name) if name in values:
                return values[name]
        function, operands = _parts(node)
        if function not in _ON_ARRAYS:
            raise UnsupportedError(
                f"the export depends on {ast.unparse(node)}, which cannot be checked: make that size static"
            )
        return _applied(_ON_ARRAYS[function], list(map(value, operands)))

    try:
        return value(condition)
    finally:
        value.cache_clear()  # it refers to itself, and the collector may be paused


def _is_proved(condition: Condition, allowed: Allowed) -> bool:
    @cache
    def as_dim(node: ast.expr) -> Dim | None:
        match node:
            case ast.Constant(int(value)):
                return int(value)
            case ast.Name(name) if name in allowed:
                return dimension(name, allowed[name])
            case ast.Call(ast.Attribute(attr="floor" | "ceil" as rounding), [ast.BinOp(top, ast.Div(), bottom)]):
                a, b, sign = as_dim(top), as_dim(bottom), 1 if rounding == "floor" else -1
                if a is not None and b is not None:
                    return sign * dims.combine("//", sign * a, b)
        function, operands = _parts(node)
        if function in _ON_DIMS and None not in (arguments := list(map(as_dim, operands))):
            result: Dim = _applied(_ON_DIMS[function], arguments)
            return result
        # An integer that comes from floats may as well be any integer between its extremes.
        if function in _ROUNDINGS and (points := _whole_grid(node, allowed, LONGEST_SCAN)) is not None:
            values = evaluate(node, points)
            return dimension(f"part{id(node)}", range(int(np.min(values)), int(np.max(values)) + 1))
        return None

    return as_dim(condition) == 1


def grid(allowed: Allowed) -> dict[str, np.ndarray]:
    axes = np.ix_(*(np.arange(sizes.start, sizes.stop, sizes.step) for sizes in allowed.values()))
    return dict(zip(allowed, axes, strict=True))


def _whole_grid(condition: Condition, allowed: Allowed, limit: int) -> dict[str, np.ndarray] | None:
    own = {name: allowed[name] for name in names(condition)}
    return grid(own) if math.prod(map(len, own.values())) <= limit else None


def _failures(condition: Condition, points: Mapping[str, np.ndarray]) -> Iterator[Point]:
    """The first and the last point of the grid at which the condition is false."""
    holds, *sizes = np.broadcast_arrays(np.atleast_1d(evaluate(condition, points)), *points.values())
    if not holds.all():
        for index in (holds.argmin(), holds.size - 1 - holds.ravel()[::-1].argmin()):
            yield {name: int(size.flat[index]) for name, size in zip(points, sizes, strict=True)}


def typical(allowed: Allowed) -> Point:
    return {name: sizes[: _TYPICAL + 1][-1] for name, sizes in allowed.items()}


def small_failures(condition: Condition, allowed: Allowed) -> Iterator[Point]:
    """Points at which the condition is false: one size is among its first, and the others are typical or least."""
    for position in (_TYPICAL, 0):
        others = {name: sizes[: position + 1][-1:] for name, sizes in allowed.items()}
        for name in names(condition):
            yield from _failures(condition, grid(others | {name: allowed[name][:_FIRST_SIZES]}))


def judge(condition: Condition, allowed: Allowed) -> Point | bool:
    """A point at which the condition is false. Failing that, whether it is proved."""
    if _whole_grid(condition, allowed, _QUICK_SCAN) is None and _is_proved(condition, allowed):
        return True
    if (points := _whole_grid(condition, allowed, LONGEST_SCAN)) is not None:
        return next(_failures(condition, points), True)
    return next(small_failures(condition, {name: allowed[name] for name in names(condition)}), False)
