"""Arithmetic on 32-bit integers, as data. Each expression knows the least and greatest value that it can have."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Expression:
    low: int
    high: int

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high, 1)


@dataclass(frozen=True, eq=False)
class Seed(Expression):
    """What the stage's own algorithm gives, such as a convolution's sums, with its bias."""


@dataclass(frozen=True, eq=False)
class Load(Expression):
    """The stored value of one of the formula's operands."""

    operand: int


@dataclass(frozen=True)
class Term:
    """`value * multiplier`. With a `shift`, it is `(value << shift) * multiplier / 2**32`, rounded."""

    value: Expression
    multiplier: Expression | int
    shift: int | None = None


@dataclass(frozen=True, eq=False)
class Sum(Expression):
    """`(terms + offset) >> fraction`. It is limited to `low` and to `high` where `clamps` says so.

    The offset holds half a step, so a tie rounds up. With a `parity`, it goes to the neighbour with that lowest bit.
    """

    terms: tuple[Term, ...]
    offset: int = 0
    fraction: int = 0
    clamps: tuple[bool, bool] = (False, False)
    parity: int | None = None


@dataclass(frozen=True, eq=False)
class Lookup(Expression):
    """An entry of one of the formula's tables. The low `fraction` bits of the index blend it with the next."""

    index: Expression
    table: int
    fraction: int = 0


@dataclass(frozen=True, eq=False)
class Search(Expression):
    """`base + slope * (index - start)`, for the last of so many straight pieces whose start is not past the index.

    The table has the starts, then the bases and then the slopes. Their number is a power of two.
    """

    index: Expression
    table: int
    pieces: int


@dataclass(frozen=True, eq=False)
class Quotient(Expression):
    """`dividend * multiplier / (divisor << shift)` in 64 bits, truncated, and limited to `low` and `high`.

    Over zero it is the limit that has the dividend's sign.
    """

    dividend: Expression
    divisor: Expression
    multiplier: int
    shift: int
