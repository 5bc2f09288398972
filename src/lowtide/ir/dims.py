"""Dimensions: an integer, or an expression over bounded symbols.

There is no algebra. An expression carries its value at a few sample points, which can show that two dimensions differ.
They are equal only if they agree at every point that their trends call for, and that is a proof. Where there are too
many such points to try, dimensions count as different and bounds are loose.

Binding the symbols infers every type again, with integers.
"""

from __future__ import annotations

import bisect
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

import numpy as np

from lowtide.ir.trends import Interval, Trend, enclose

_SAMPLES = 62
_MOST_WORK = 1 << 24  # values that one proof may compute
_LARGEST_VALUE = 1 << 62  # so that none of them overflows
OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "//": np.floor_divide,
    "%": np.mod,
    "min": np.minimum,
    "max": np.maximum,
}


class DynamicSizeError(TypeError):
    """Code that needs a number met a dimension that is not known yet."""


def _operator(name: str, *, swapped: bool = False) -> Callable[[Symbolic, Dim], Dim]:
    def operator(self: Symbolic, other: Dim) -> Dim:
        if not isinstance(other, Symbolic | int | np.integer):
            return NotImplemented
        # The layers of a network repeat a few sums and products, and each takes a proof.
        key = (name, swapped, (id(other),) if isinstance(other, Symbolic) else other)
        if key not in self._results:
            self._results[key] = other, combine(name, other, self) if swapped else combine(name, self, other)
        return self._results[key][1]

    return operator


class Symbolic:
    """A dimension that is known only when the program is called."""

    samples: np.ndarray
    ranges: dict[str, Interval]  # of the symbols, by name
    trends: dict[str, Trend]
    enclosure: Interval  # quick to find, and may be loose
    divisor = 1  # of every coefficient
    depth = terms = 1  # of the expression, written out
    usual: int  # the value that speed is planned for
    _identity: object  # shared by dimensions that have been proved equal

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", swapped=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", swapped=True)

    def __neg__(self) -> Dim:
        return 0 - self

    def _needs_number(self, *_: object) -> NoReturn:
        raise DynamicSizeError(f"dimension {self} is dynamic")

    __index__ = __lt__ = __le__ = __gt__ = __ge__ = __truediv__ = __rtruediv__ = _needs_number

    @cached_property
    def _results(self) -> dict[object, tuple[Dim, Dim]]:
        """Of operations on this one, each with the other operand, which so keeps its `id`."""
        return {}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Symbolic):
            return False
        if self._identity is not other._identity:
            if not np.array_equal(self.samples, other.samples) or not _always_equal(self, other):
                return False
            other._identity = self._identity
        return True

    def __hash__(self) -> int:
        return hash(self.samples[:16].tobytes())

    @cached_property
    def bounds(self) -> Interval:
        """No value lies outside these."""
        if not isinstance(self, Expression) or self.enclosure == (self.samples.min(), self.samples.max()):
            return self.enclosure
        values = _values(self, Trend.extreme, self.ranges)
        if values is None:
            return enclose(self.operation, _bounds(self.left), _bounds(self.right))
        return int(values.min()), int(values.max())


class Symbol(Symbolic):
    """A size that the caller chooses, from `low` to `high` inclusive."""

    def __init__(self, name: str, low: int, high: int, usual: int | None = None) -> None:
        self.name, self.low, self.high, self.usual = name, low, high, high if usual is None else usual
        random = np.random.default_rng(zlib.crc32(name.encode()))
        self.samples = np.concatenate([[low, high], random.integers(low, high, _SAMPLES, endpoint=True)])
        self.ranges, self.trends, self.enclosure = {name: (low, high)}, {name: Trend(degree=1, unit=1)}, (low, high)
        self._identity = object()

    def __repr__(self) -> str:
        return self.name


class Expression(Symbolic):
    def __init__(self, operation: str, left: Dim, right: Dim) -> None:
        self.operation, self.left, self.right = operation, left, right
        self.samples = _operate(operation, *(getattr(part, "samples", part) for part in (left, right)))
        self.usual = int(_operate(operation, *(getattr(part, "usual", part) for part in (left, right))))
        parts = [part for part in (left, right) if isinstance(part, Symbolic)]
        self.ranges = parts[0].ranges | parts[-1].ranges
        self.enclosure = enclose(operation, _enclosure(left), _enclosure(right))
        self.divisor = self._divisor()
        self.trends = {name: self._trend(name) for name in self.ranges}
        self.depth = 1 + max(part.depth for part in parts)
        self.terms = 1 + sum(part.terms for part in parts)
        self._identity = object()

    def _divisor(self) -> int:
        a, b = _divisor_of(self.left), _divisor_of(self.right)
        if self.operation == "//":
            return a // b if isinstance(self.right, int) and b and a % b == 0 else 1
        return a * b if self.operation == "*" else math.gcd(a, b)

    def _trend(self, name: str) -> Trend:
        a, b = (getattr(part, "trends", {}).get(name, Trend()) for part in (self.left, self.right))
        match self.operation:
            case "+" | "-":
                return a.plus(b)
            case "*":
                return a.times(b, (_divisor_of(self.left), _divisor_of(self.right)))
            case "//" | "%" if isinstance(self.right, int) and self.right:
                return a.over(self.right) if self.operation == "//" else a.modulo(self.right)
            case "min" | "max" if len(self.ranges) == 1 and a.plus(b).degree <= 1:
                return replace(a.plus(b), start=_last_crossing(Expression("-", self.left, self.right), name))
        return Trend(start=self.ranges[name][1]) if a.degree or b.degree else a.plus(b)  # no trend, or a periodic one

    def __repr__(self) -> str:
        if self.operation in ("min", "max"):
            return f"{self.operation}({self.left}, {self.right})"
        return f"({self.left} {self.operation} {self.right})"


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]


def combine(operation: str, left: Dim, right: Dim) -> Dim:
    """Apply one of `OPERATIONS`. A result that provably never varies is an integer."""
    left, right = (dim if isinstance(dim, Symbolic) else int(dim) for dim in (left, right))
    if not isinstance(left, Symbolic) and not isinstance(right, Symbolic):
        return int(_operate(operation, left, right))
    if operation in ("min", "max"):
        low, high = _bounds(left - right)
        if low >= 0 or high <= 0:
            return left if (low >= 0) == (operation == "max") else right
    if operation in ("//", "%") and isinstance(right, Symbolic) and lower_bound(right) > 0:
        top, bottom = _cancelled(left, right)
        if bottom == 1:
            return top if operation == "//" else 0
        if lower_bound(top) >= 0 and lower_bound(bottom - top) > 0:
            return 0 if operation == "//" else left
    result = Expression(operation, left, right)
    first = int(result.samples[0])
    if (result.samples == first).all() and _always_equal(result, first):
        return first
    undone = left.left if isinstance(left, Expression) else None  # as in (n - 1) + 1
    return next((known for known in (left, right, undone) if known is not None and result == known), result)


def _operate(operation: str, left: Any, right: Any) -> Any:
    with np.errstate(divide="ignore"):
        return OPERATIONS[operation](left, right)


def _bounds(dim: Dim) -> Interval:
    return dim.bounds if isinstance(dim, Symbolic) else (dim, dim)


def _enclosure(dim: Dim) -> Interval:
    return dim.enclosure if isinstance(dim, Symbolic) else (dim, dim)


def _divisor_of(dim: Dim) -> int:
    return dim.divisor if isinstance(dim, Symbolic) else abs(dim)


def _values(
    dim: Symbolic, choose: Callable[[Trend, int, int], list[range]], ranges: Mapping[str, Interval]
) -> np.ndarray | None:
    """The dimension at every combination of the symbols' chosen values, or None if that is too much work."""
    chosen = {name: choose(dim.trends[name], *ranges[name]) for name in ranges}
    counts = {name: sum(map(len, runs)) for name, runs in chosen.items()}
    parts = _parts(dim)
    work = sum(math.prod(counts[name] for name in part.ranges) for part in parts)
    if work > _MOST_WORK or any(abs(end) > _LARGEST_VALUE for part in parts for end in part.enclosure):
        return None
    axes = np.ix_(*(np.concatenate([np.arange(run.start, run.stop) for run in runs]) for runs in chosen.values()))
    values: np.ndarray = tabulate(dim, dict(zip(chosen, axes, strict=True)))
    return values


def tabulate(dim: Dim, grid: Mapping[str, np.ndarray]) -> Any:
    """The dimension's values, for an array of each symbol's."""
    values: dict[int, np.ndarray] = {}
    for part in _parts(dim):
        if isinstance(part, Expression):
            values[id(part)] = _operate(part.operation, *(values.get(id(x), x) for x in (part.left, part.right)))
        elif isinstance(part, Symbol):
            values[id(part)] = grid[part.name]
    return values.get(id(dim), dim)


def _parts(dim: Dim) -> list[Symbolic]:
    """The dimension and all that it is made of, each once, and after its own operands."""
    found: dict[int, Symbolic] = {}
    waiting: list[Dim] = [dim]
    while waiting:
        part = waiting.pop()
        if isinstance(part, Symbolic) and id(part) not in found:
            found[id(part)] = part
            waiting += [part.left, part.right] if isinstance(part, Expression) else []
    return sorted(found.values(), key=lambda part: part.depth)


def _last_crossing(difference: Expression, name: str) -> int:
    """A value of the one symbol from which the difference follows its trend, and keeps its sign."""
    low, high = difference.ranges[name]

    def keeps_sign(start: int) -> bool:
        values = _values(difference, Trend.extreme, {name: (start, high)})
        return values is not None and bool(values.min() >= 0 or values.max() <= 0)

    starts = range(max(low, difference.trends[name].start), high)
    return starts.start + bisect.bisect_left(starts, True, key=keeps_sign)


def _always_equal(left: Symbolic, right: Dim) -> bool:
    if isinstance(left, Expression) and isinstance(right, Expression) and left.operation == right.operation:
        if left.left == right.left and left.right == right.right:
            return True
        if left.operation == "*" and _cancelled(left, right) == (1, 1):
            return True
    difference = Expression("-", left, right)
    values = _values(difference, Trend.fixing, difference.ranges)
    return _bounds(left) == (right, right) if values is None else not values.any()


def _factors(dim: Dim) -> list[Dim]:
    if isinstance(dim, Expression) and dim.operation == "*":
        return _factors(dim.left) + _factors(dim.right)
    return [dim]


def _cancelled(top: Dim, bottom: Dim) -> tuple[Dim, Dim]:
    """Two products without the factors that they share."""
    above, below = ([factor for factor in _factors(dim) if isinstance(factor, Symbolic)] for dim in (top, bottom))
    for factor in list(below):
        if factor in above:
            above.remove(factor)
            below.remove(factor)
    a, b = (math.prod(factor for factor in _factors(dim) if isinstance(factor, int)) for dim in (top, bottom))
    shared = math.gcd(a, b)
    return product([*above, a // shared]), product([*below, b // shared])


def exact_quotient(top: Dim, bottom: Dim) -> Dim | None:
    """None unless `bottom` plainly divides `top` at every size."""
    if isinstance(top, int) and isinstance(bottom, int):
        return None if top % bottom else top // bottom
    if top == bottom:
        return 1
    above, below = _cancelled(top, bottom)
    return above // below if isinstance(below, int) and _divisor_of(above) % below == 0 else None


def smaller(left: Dim, right: Dim) -> Dim:
    return min(left, right) if isinstance(left, int) and isinstance(right, int) else combine("min", left, right)


def larger(left: Dim, right: Dim) -> Dim:
    return max(left, right) if isinstance(left, int) and isinstance(right, int) else combine("max", left, right)


def lower_bound(dim: Dim) -> int:
    return _bounds(dim)[0]


def upper_bound(dim: Dim) -> int:
    return _bounds(dim)[1]


def usual(dim: Dim) -> int:
    """A size to estimate costs with. That of a dynamic dimension is positive, even if no call can have it."""
    return abs(dim.usual) or 1 if isinstance(dim, Symbolic) else dim


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def static(dim: Dim) -> int:
    """The dimension as an integer, for code that runs after the symbols are bound."""
    if isinstance(dim, Symbolic):
        raise DynamicSizeError(f"dimension {dim} is dynamic")
    return dim


def bind(dim: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(dim, Symbol):
        return sizes[dim.name]
    if isinstance(dim, Expression):
        return int(OPERATIONS[dim.operation](bind(dim.left, sizes), bind(dim.right, sizes)))
    return static(dim)


def substitute(dim: Dim, symbols: Mapping[str, Dim]) -> Dim:
    """The same expression over other dimensions."""
    values: dict[int, Dim] = {}
    for part in _parts(dim):
        if isinstance(part, Expression):
            left, right = (values.get(id(operand), operand) for operand in (part.left, part.right))
            values[id(part)] = combine(part.operation, left, right)
        elif isinstance(part, Symbol):
            values[id(part)] = symbols[part.name]
    return values.get(id(dim), dim)


def symbols_of(dim: Dim) -> list[Symbol]:
    if isinstance(dim, Expression):
        return list(dict.fromkeys(symbols_of(dim.left) + symbols_of(dim.right)))
    return [dim] if isinstance(dim, Symbol) else []
