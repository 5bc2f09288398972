"""Whole numbers of a schedule that wait for the call: they depend on its sizes, or on which task is running.

A schedule is worked out by the same lines either way. On numbers they give numbers, and otherwise a record of the
arithmetic, which `emit/tapes.py` stores for the generated code to carry out.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Container, Iterable
from typing import TypeAlias

from lowtide.ir.dims import Dim, usual

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "min": min,
    "max": max,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "gcd": math.gcd,
}
_FRACTIONS = 64
_NEUTRAL_ON_THE_RIGHT = {"+": 0, "-": 0, "*": 1, "//": 1}


def _operator(name: str, *, swapped: bool = False) -> Callable[[Deferred, Amount], Amount]:
    return lambda self, other: defer(name, other, self) if swapped else defer(name, self, other)


class Deferred:
    """Unlike a dimension it has no bounds and no proofs, so it costs next to nothing to make."""

    __slots__ = ("left", "operation", "right")

    def __init__(self, operation: str, left: Amount, right: Amount) -> None:
        self.operation, self.left, self.right = operation, left, right

    def __bool__(self) -> bool:
        raise TypeError("this number is not known until the call: use `least`, `greatest` or `if_below`")

    def __neg__(self) -> Amount:
        return 0 - self

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", swapped=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", swapped=True)


Amount: TypeAlias = Dim | Deferred

TASK = Deferred("task", 0, 0)  # the running task's number within its step


def defer(operation: str, left: Amount, right: Amount) -> Amount:
    if isinstance(right, int):
        if isinstance(left, int):
            return OPERATIONS[operation](left, right)
        if _NEUTRAL_ON_THE_RIGHT.get(operation) == right:
            return left
        if (operation, right) in (("*", 0), ("%", 1)):
            return 0
    return Deferred(operation, left, right)


def deferred(amount: Amount) -> Amount:
    """The same number, in the form whose arithmetic is cheap."""
    return amount if isinstance(amount, int | Deferred) else Deferred("+", amount, 0)


def known(amount: Amount) -> int:
    """Of a static schedule."""
    assert isinstance(amount, int)
    return amount


def least(a: Amount, b: Amount) -> Amount:
    return (a if a < b else b) if type(a) is type(b) is int else defer("min", a, b)


def greatest(a: Amount, b: Amount) -> Amount:
    return (b if a < b else a) if type(a) is type(b) is int else defer("max", a, b)


def greatest_of(amounts: Iterable[Amount]) -> Amount:
    """Or zero."""
    result: Amount = 0
    for amount in amounts:
        result = greatest(amount, result)
    return result


def if_below(a: Amount, b: Amount, then: Amount, otherwise: Amount) -> Amount:
    is_below = least(greatest(deferred(b) - a, 0), 1)
    return then if then is otherwise else is_below * (deferred(then) - otherwise) + otherwise


def scaled(amount: float, work: Dim) -> Amount:
    """An estimate for the usual sizes, for those of the call. It is in proportion to `work`."""
    if isinstance(work, int):
        return int(amount)
    return deferred(work) * _FRACTIONS // max(round(usual(work) * _FRACTIONS / max(amount, 1)), 1)


def in_order(amount: Amount, done: Container[int]) -> list[Deferred]:
    """The operations that it needs, each after its operands, but for those whose `id` is `done`."""
    order: dict[int, Deferred] = {}
    waiting = [(amount, False)]
    while waiting:
        part, has_operands = waiting.pop()
        if not isinstance(part, Deferred) or id(part) in done or id(part) in order:
            continue
        if has_operands:
            order[id(part)] = part
        else:
            waiting += [(part, True), (part.right, False), (part.left, False)]
    return list(order.values())


def resolver(size_of: Callable[[Dim], int], task: int = 0) -> Callable[[Amount], int]:
    """Gives each amount's value in one task of a call."""
    values, alive = {id(TASK): task}, []

    def value(amount: Amount) -> int:
        return values[id(amount)] if isinstance(amount, Deferred) else size_of(amount)

    def resolve(amount: Amount) -> int:
        alive.append(amount)
        for part in in_order(amount, values):
            values[id(part)] = OPERATIONS[part.operation](value(part.left), value(part.right))
        return value(amount)

    return resolve
