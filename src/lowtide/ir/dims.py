"""Dimensions: an integer, or an expression over bounded symbols.

There is no algebra. An expression carries its value at a fixed set of sample points, and two dimensions are equal
when they agree at all of them. The points cover every value of a symbol whose range has at most `SAMPLES` values.
Binding the symbols infers every type again, with integers.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

SAMPLES = 4096
OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "//": np.floor_divide,
    "%": np.mod,
    "min": np.minimum,
    "max": np.maximum,
}


def _operator(name: str, *, swapped: bool = False) -> Callable[[Symbolic, Dim], Dim]:
    return lambda self, other: combine(name, other, self) if swapped else combine(name, self, other)


class Symbolic:
    """A dimension that is known only when the program is called."""

    samples: np.ndarray
    depth = terms = 1  # of the expression, written out

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", swapped=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", swapped=True)

    def __neg__(self) -> Dim:
        return 0 - self

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Symbolic) and np.array_equal(self.samples, other.samples))

    def __hash__(self) -> int:
        return hash(self.samples[:16].tobytes())


class Symbol(Symbolic):
    """A size that the caller chooses, from `low` to `high` inclusive."""

    def __init__(self, name: str, low: int, high: int) -> None:
        self.name, self.low, self.high = name, low, high
        random = np.random.default_rng(zlib.crc32(name.encode()))
        spread = low + random.permutation(SAMPLES) * (high - low + 1) // SAMPLES
        self.samples = np.concatenate([[low, high], spread])

    def __repr__(self) -> str:
        return self.name


class Expression(Symbolic):
    def __init__(self, operation: str, left: Dim, right: Dim, samples: np.ndarray) -> None:
        self.operation, self.left, self.right, self.samples = operation, left, right, samples
        parts = [part for part in (left, right) if isinstance(part, Symbolic)]
        self.depth = 1 + max((part.depth for part in parts), default=0)
        self.terms = 1 + sum(part.terms for part in parts)

    def __repr__(self) -> str:
        if self.operation in ("min", "max"):
            return f"{self.operation}({self.left}, {self.right})"
        return f"({self.left} {self.operation} {self.right})"


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]


def combine(operation: str, left: Dim, right: Dim) -> Dim:
    """Apply one of `OPERATIONS`. A result that never varies is an integer."""
    values = [dim.samples if isinstance(dim, Symbolic) else dim for dim in (left, right)]
    with np.errstate(divide="ignore"):
        samples = np.atleast_1d(OPERATIONS[operation](*values))
    if (samples == samples[0]).all():
        return int(samples[0])
    result = Expression(operation, left, right, samples)
    return left if result == left else right if result == right else result


def smaller(left: Dim, right: Dim) -> Dim:
    return min(left, right) if isinstance(left, int) and isinstance(right, int) else combine("min", left, right)


def larger(left: Dim, right: Dim) -> Dim:
    return max(left, right) if isinstance(left, int) and isinstance(right, int) else combine("max", left, right)


def lower_bound(dim: Dim) -> int:
    return int(dim.samples.min()) if isinstance(dim, Symbolic) else dim


def upper_bound(dim: Dim) -> int:
    return int(dim.samples.max()) if isinstance(dim, Symbolic) else dim


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def static(dim: Dim) -> int:
    """The dimension as an integer, for code that runs after the symbols are bound."""
    if isinstance(dim, Symbolic):
        raise TypeError(f"dimension {dim} is dynamic")
    return dim


def bind(dim: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(dim, Symbol):
        return sizes[dim.name]
    if isinstance(dim, Expression):
        return int(OPERATIONS[dim.operation](bind(dim.left, sizes), bind(dim.right, sizes)))
    return static(dim)


def symbols_of(dim: Dim) -> list[Symbol]:
    if isinstance(dim, Expression):
        return list(dict.fromkeys(symbols_of(dim.left) + symbols_of(dim.right)))
    return [dim] if isinstance(dim, Symbol) else []
