"""A stage: one kernel with its operands, and how its work divides."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from lowtide.ir import Origin
from lowtide.kernels.views import View

Span: TypeAlias = tuple[int, int]

# The cost model's picture of one core, in bytes per cycle.
PRIVATE_CACHE_RATE = 32
SHARED_CACHE_RATE = 16
MEMORY_RATE = 8


class Extent(NamedTuple):
    """An axis of a stage's work, which may be cut at multiples of `granule`."""

    size: int
    granule: int = 1


class Rows(NamedTuple):
    """A view seen as images (axis 0) of rows (`axis`)."""

    view: View
    axis: int


@dataclass
class Banding:
    """How a stage computes a band of rows of one image, so that it can share a task with its neighbours.

    `spans` gives the kernel's arguments for an image and a band. `reads` gives the rows of each operand that a band
    needs. A band starts at a multiple of `granule` and has at least `minimum` rows.
    """

    output: Rows
    spans: Callable[[int, Span], list[Span]]
    reads: dict[Rows, Callable[[Span], Span]]
    granule: int = 1
    minimum: int = 1
    padding: Callable[[int], float] = lambda rows: 1.0  # work done over work needed, for a band of this many rows


@dataclass
class Stage:
    """`cuts` orders the axes of `work` by how cheaply threads can share them. `cycles` is an estimate for one core."""

    name: str
    body: str
    declarations: set[str]
    operands: list[View]
    output: View
    work: list[Extent]
    cuts: list[int]
    cycles: float
    flops: int = 0
    banding: Banding | None = None
    is_integer: bool = False
    origin: Origin = field(default_factory=Origin)
