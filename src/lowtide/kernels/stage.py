"""A stage: one kernel with its operands, and how its work divides."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from lowtide.ir import Origin
from lowtide.kernels.abi import Region
from lowtide.kernels.views import View

Span: TypeAlias = tuple[int, int]

CACHE_LINE = 64

# The cost model's picture of one core, in bytes per cycle.
PRIVATE_CACHE_RATE = 32
SHARED_CACHE_RATE = 16
MEMORY_RATE = 4
REMOTE_RATE = 2  # from another core's cache
SHARED_CACHE_BYTES = 20 << 20


class Extent(NamedTuple):
    """An axis of a stage's work, which may be cut at multiples of `granule`."""

    size: int
    granule: int = 1


class Rows(NamedTuple):
    """A view seen as images (axis 0) of rows (`axis`)."""

    view: View
    axis: int


def same_rows(band: Span) -> Span:
    return band


def all_rows(height: int) -> Callable[[Span], Span]:
    return lambda band: (0, height)


@dataclass
class Banding:
    """How a stage computes a band of rows of one image, so that it can share a task with its neighbours.

    `spans` gives the kernel's arguments for an image and a band. `reads` gives the rows of each operand that a band
    needs. `channels` is the axis of the work that covers the output's channels, each of which needs only the same
    channel of the operands, but for the `mixed` one.
    A band starts at a multiple of `granule` and has at least `minimum` rows.
    """

    output: Rows
    spans: Callable[[int, Span], list[Span]]
    reads: dict[Rows, Callable[[Span], Span]]
    channels: int | None = None
    mixed: View | None = None
    granule: int = 1
    minimum: int = 1
    padding: Callable[[int], float] = lambda rows: 1.0  # work done over work needed, for a band of this many rows

    @cached_property
    def height(self) -> int:
        return self.output.view.shape[self.output.axis]

    @cached_property
    def row_bytes(self) -> int:
        view, axis = self.output
        return view.strides[axis] * view.dtype.itemsize if self.height > 1 else view.buffer.size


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

    @cached_property
    def weight_bytes(self) -> int:
        return sum(view.nbytes for view in self.operands if view.buffer.region == Region.WEIGHTS)
