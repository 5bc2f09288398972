"""PyTorch's symbolic sizes as the IR's dimensions."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterator, Mapping
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from lowtide.errors import UnsupportedError
from lowtide.frontend import conditions
from lowtide.frontend.tensors import dense_dtype
from lowtide.ir import Node, TensorType, build, dims, topological
from lowtide.ir.dims import Dim, Shape
from lowtide.ir.limits import MAX_AXIS
from lowtide.ir.memory import ceil_div
from lowtide.ir.types import FLOAT32

DATA_DEPENDENT = "its result's size depends on a tensor's values, and has no bound that Lowtide knows. Use a fixed size"
_UNBOUNDED = (
    "it takes a size or a setting from a tensor's values. Give the number bounds, as in torch._check(n >= 0) and "
    "torch._check(n <= 100), or use a fixed one"
)

_FINEST_FRACTION = 1 << 10
_MOST_CORRECTIONS = 128
_DIVISIONS = ("IntTrueDiv", "FloatTrueDiv")
_INTEGER_FUNCTIONS = {
    "Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod, "Max": dims.larger, "Min": dims.smaller,
}  # fmt: skip
_FLOAT_FUNCTIONS = {
    "Add": "add", "Mul": "mul", "IntTrueDiv": "div", "FloatTrueDiv": "div", "FloatPow": "pow", "Pow": "pow",
    "Max": "maximum", "Min": "minimum",
}  # fmt: skip


def _is_exact(real: Any) -> bool:
    """Whether floats round it as fractions do: its numbers are short, and any division comes last."""
    return all(map(_is_never_rounded, real.args if type(real).__name__ in _DIVISIONS else [real]))


def _is_never_rounded(real: Any) -> bool:
    if real.is_Number:
        return (float(real) * _FINEST_FRACTION).is_integer()
    return type(real).__name__ not in _DIVISIONS and all(map(_is_never_rounded, real.args))


def _only_at(symbols: list[dims.Symbol], offsets: np.ndarray) -> Dim:
    """1 where each symbol is this far above its least value, and 0 elsewhere."""
    gaps = (symbol - (symbol.low + int(offset)) for symbol, offset in zip(symbols, offsets, strict=True))
    return dims.product(dims.larger(1 - dims.larger(gap, -gap), 0) for gap in gaps)


def _sum(terms: list[Dim]) -> Dim:
    """In halves, which keeps the expression shallow."""
    return sum(terms) if len(terms) < 2 else _sum(terms[: len(terms) // 2]) + _sum(terms[len(terms) // 2 :])


def _equalities(exported: ExportedProgram) -> Iterator[tuple[Any, Any]]:
    """The sizes that the program asserts to be equal, as it does those of `x[mask] + y[mask]`, in both orders."""
    for call in exported.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        condition = getattr(call.args[0], "meta", {}).get("val")
        if isinstance(condition, torch.SymBool) and condition.node.expr.is_Equality:
            yield from (condition.node.expr.args, condition.node.expr.args[::-1])


class Sizes:
    """The symbols of one exported program."""

    def __init__(self, symbols: Mapping[Any, Dim], exported: ExportedProgram) -> None:
        self._known, self._ranges = dict(symbols), exported.range_constraints
        self._equalities = list(_equalities(exported))
        self._items: dict[Any, Node] = {}  # the symbols that stand for a tensor's value, and have bounds
        self.counts: dict[tuple[Dim, Node], None] = {}  # sizes that depend on values, each with what gives it
        self._by_count: dict[Node, Dim] = {}
        self._by_recipe: dict[Hashable, Node] = {}
        self._firsts: dict[Node, Node] = {}

    def _first_alike(self, count: Node) -> Node:
        """PyTorch gives each use of one mask a size of its own, as in `x[x > 0] = f(x[x > 0])`."""
        for node in topological([count], self._firsts):
            is_scalar = node.is_constant and node.data.size == 1
            key = (node.type, node.data.tobytes()) if is_scalar else (node.op, *map(self._firsts.get, node.inputs))
            self._firsts[node] = self._by_recipe.setdefault(key, node)
        return self._firsts[count]

    def note_item(self, number: Any, value: Node) -> None:
        """It becomes a symbol only if it is used as a size."""
        bounds = self._ranges.get(number.node.expr) if isinstance(number, torch.SymInt) else None
        if bounds and bounds.lower >= 0 and bounds.upper.is_Integer and bounds.upper <= MAX_AXIS:
            self._items.setdefault(number.node.expr, value)

    def counted(self, size: Any, count: Node, most: Dim) -> Dim:
        """The dimension for one of PyTorch's sizes that is equal to `count`, which is at most `most`."""
        expression = None if isinstance(size, int) else size.node.expr
        if expression is None or self._is_known(expression):
            dim = size if expression is None else self.dim(expression)
        elif equals := [other for one, other in self._equalities if one == expression and self._is_known(other)]:
            dim = self._known[expression] = self.dim(equals[0])
        else:
            new = self._new_size(expression, dims.upper_bound(most), count)
            dim = self._known[expression] = self._by_count.setdefault(self._first_alike(count), new)
        if not (count.is_constant and count.data.item() == dim):
            self.counts[dim, build.reshape(count, ())] = None
        return dim

    def _new_size(self, expression: Any, high: int, count: Node) -> Dim:
        if count.is_constant:
            return int(count.data.item())
        low = 0
        if bounds := self._ranges.get(expression):
            high = int(min(bounds.upper, high))
            if bounds.lower != 2 or expression in self._items:  # tracing takes `nms` to keep at least 2 boxes
                low = int(max(bounds.lower, 0))
        return dims.Symbol(f"count{len(self.counts)}", low, high) if low < high else high

    def _is_known(self, expression: Any) -> bool:
        return expression in self._known or all(
            it in self._known or it in self._items for it in expression.free_symbols
        )

    def are_known(self, tensor: torch.Tensor) -> bool:
        """Whether the shape follows from the inputs' shapes and the counts so far."""
        return all(isinstance(size, int) or self._is_known(size.node.expr) for size in tensor.shape)

    def learn(self, tensor: torch.Tensor, shape: Shape) -> None:
        """Record sizes that PyTorch left open, because it does not look at the values of constants."""
        for size, dim in zip(tensor.shape, shape, strict=True):
            if not isinstance(size, int):
                self._known.setdefault(size.node.expr, dim)

    def type(self, tensor: torch.Tensor) -> TensorType:
        shape = tuple(size if isinstance(size, int) else self.dim(size.node.expr) for size in tensor.shape)
        return TensorType((*shape, 2) if tensor.is_complex() else shape, dense_dtype(tensor))

    def dim(self, expression: Any) -> Dim:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._known:
            self._known[expression] = self._integer(expression)
        return self._known[expression]

    def _integer(self, expression: Any) -> Dim:
        if expression.is_Symbol:
            if expression not in self._items:
                raise UnsupportedError(_UNBOUNDED)
            dim = self._new_size(expression, MAX_AXIS, self._items[expression])
            self.counts[dim, self._items[expression]] = None
            return dim
        name, arguments = type(expression).__name__, expression.args
        if name in _INTEGER_FUNCTIONS and all(argument.is_integer for argument in arguments):
            return reduce(_INTEGER_FUNCTIONS[name], map(self.dim, arguments))
        if name in ("Pow", "PowByNatural") and arguments[1].is_Integer and arguments[1] > 0:
            return dims.product([self.dim(arguments[0])] * int(arguments[1]))
        if name in ("FloorToInt", "TruncToInt", "floor", "CeilToInt", "ceiling"):
            numerator, denominator = self._ratio(arguments[0])
            exact = ceil_div(numerator, denominator) if name.lower().startswith("ceil") else numerator // denominator
            return exact if _is_exact(arguments[0]) else self._as_floats_round(expression, exact)
        if name in ("Add", "Mul"):
            return operator.floordiv(*self._ratio(expression))
        raise UnsupportedError(f"the dynamic size {expression} is not supported")

    def _as_floats_round(self, expression: Any, exact: Dim) -> Dim:
        """`int(n * 0.7)` is 62 where `n` is 90, and not 63. Every size is tried, and each such one is corrected."""
        integers = {symbol.name: self.dim(symbol) for symbol in expression.free_symbols}
        symbols = list({symbol.name: symbol for dim in integers.values() for symbol in dims.symbols_of(dim)}.values())
        allowed = {symbol.name: range(symbol.low, symbol.high + 1) for symbol in symbols}
        if math.prod(map(len, allowed.values())) <= conditions.LONGEST_SCAN:
            grid = conditions.grid(allowed)
            sizes = {name: dims.tabulate(dim, grid) for name, dim in integers.items()}
            errors = conditions.evaluate(conditions.parse(conditions.source(expression)), sizes)
            errors = errors - dims.tabulate(exact, grid)
            if len(points := np.argwhere(errors)) <= _MOST_CORRECTIONS:
                return exact + _sum([_only_at(symbols, point) * int(errors[tuple(point)]) for point in points])
        raise UnsupportedError(
            "a dynamic size is computed in floating point, and how it rounds cannot be followed for so many sizes. "
            "Compute it with integers, as in n * 7 // 10, or narrow the bounds in dynamic_shapes"
        )

    def _ratio(self, expression: Any) -> tuple[Dim, Dim]:
        """A real expression as a numerator and a denominator."""
        name = type(expression).__name__
        if expression.is_Number:
            fraction = Fraction(float(expression)).limit_denominator(1 << 20)
            return fraction.numerator, fraction.denominator
        if name == "ToFloat":
            return self._ratio(expression.args[0])
        if name not in ("Add", "Mul", *_DIVISIONS):
            return self.dim(expression), 1
        (top, bottom), *rest = map(self._ratio, expression.args)
        for above, below in rest:
            if name == "Add":
                top, bottom = top * below + above * bottom, bottom * below
            else:
                top, bottom = (top * above, bottom * below) if name == "Mul" else (top * below, bottom * above)
        return top, bottom

    def number(self, expression: Any) -> Node:
        """A real expression as a float32 tensor without axes."""
        name = type(expression).__name__
        if expression.is_Number:
            return build.constant(float(expression), FLOAT32)
        if name == "ToFloat":
            return self.number(expression.args[0])
        if name == "OpaqueUnaryFn_sqrt":
            return build.unary("sqrt", self.number(expression.args[0]))
        if name in _FLOAT_FUNCTIONS:
            return reduce(lambda a, b: build.binary(_FLOAT_FUNCTIONS[name], a, b), map(self.number, expression.args))
        return build.cast(build.number(self.dim(expression)), FLOAT32)
