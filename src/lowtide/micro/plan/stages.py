"""A stage is one kernel as data. Most work on images: views whose axes are batch, row, pixel and channel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from lowtide.ir import Sliding, ops
from lowtide.ir.dims import static
from lowtide.ir.graph import Origin
from lowtide.ir.types import DType
from lowtide.ir.windows import Window
from lowtide.kernels.abi import Region
from lowtide.kernels.place.views import View
from lowtide.micro.code import WORD
from lowtide.micro.plan.formula import Formula

BATCH, ROW, PIXEL, CHANNEL = range(4)
POINT = Sliding(1)
NPU_REGION = Region.TABLES  # of the constants that an NPU reads
CACHE_LINE = 32  # bytes. What an NPU reads or writes is whole lines, since its driver invalidates them
_LEAN_CHANNELS = 32


def byte_strides(view: View) -> list[int]:
    return [static(stride) * view.dtype.itemsize for stride in view.strides]


def alignment(view: View) -> int:
    """What is sure of the address of each run along the last axis. The caller aligns only elements."""
    if view.buffer.region >= Region.ARGUMENTS:
        return min(view.dtype.itemsize, WORD)
    strides = [stride for stride, size in zip(byte_strides(view), view.shape[:-1], strict=False) if size != 1]
    return math.gcd(WORD, static(view.offset) * view.dtype.itemsize, *strides)


@dataclass(frozen=True)
class Map:
    """The formula is the whole job."""


@dataclass(frozen=True)
class Copy:
    source: View


@dataclass(frozen=True)
class Filter:
    """A convolution. `padding` is a row of zero points, which stands in for those outside the image."""

    source: View
    weights: View
    padding: View | None
    windows: tuple[Sliding, Sliding]


@dataclass(frozen=True)
class Depthwise(Filter):
    """`weights` are by tile of channels, tap and channel. `together` taps have their products added before widening."""

    lanes: int
    together: int


@dataclass(frozen=True)
class Product(Filter):
    """For a block of pixels, each one's window is gathered into a *patch*, and sums are made for a block of channels.

    `weights` are by group, tile of channels, step of depth, channel and term.
    """

    groups: int
    depth: int  # a whole number of steps
    dtype: DType  # of the terms of a patch
    gathers: bool  # or else the source's pixels are patches as they lie
    widens_words: bool
    tile: tuple[int, int]  # pixels and channels
    block: tuple[int, int]
    shift: int  # if not zero, sums have 64 bits and lose so many

    @property
    def patch_bytes(self) -> int:
        return self.block[0] * self.depth * self.dtype.itemsize * self.gathers

    @property
    def sums_bytes(self) -> int:
        return math.prod(self.block) * WORD


@dataclass(frozen=True)
class Bins:
    """For each output along an axis, the first cell that it reads and how many."""

    first: np.ndarray
    count: np.ndarray
    dilation: int = 1

    @staticmethod
    def of(window: Window, length: int) -> Bins:
        return Bins(*window.cells(length), window.dilation)

    @staticmethod
    def each(length: int) -> Bins:
        return Bins.of(POINT, length)


@dataclass(frozen=True)
class Pool:
    """Cells are combined as they are stored, or with `factors` as what they stand for. `shift` is as for `Product`."""

    source: View
    kind: Literal["sum", "prod", "max", "min"]
    bins: tuple[Bins, Bins]
    tables: tuple[View, View]  # of each axis's bins
    shift: int = 0
    factors: View | None = None  # of each sum


@dataclass(frozen=True)
class Dot:
    """The operands of sums of products. A `shift` is as for `Product`."""

    left: View
    right: View
    is_integer: bool
    shift: int = 0


@dataclass(frozen=True)
class MatMul:
    """Both operands have the stage's axes, and then the one that is summed."""

    dot: Dot


@dataclass(frozen=True)
class DirectFilter:
    """A convolution of any tensors. The right operand is its weights, by output, row, pixel and channel."""

    dot: Dot
    windows: tuple[Sliding, Sliding]
    groups: int


@dataclass(frozen=True)
class Index:
    """`view` has the stage's axes. Each of its values is below `length`, and moves `stride` bytes."""

    view: View
    length: int
    stride: int
    wraps: bool = False  # a negative one counts from the end


@dataclass(frozen=True)
class Take:
    """`source` has the stage's axes, and the cells of index zero."""

    source: View
    index: Index


@dataclass(frozen=True)
class Put:
    """The stage's target has the shape of `updates`, and the cells of index zero."""

    updates: View
    indices: Sequence[Index]
    combine: ops.Combination


@dataclass(frozen=True)
class Extreme:
    """The position of the first extreme along the source's last axis."""

    source: View
    kind: Literal["max", "min"]


@dataclass(frozen=True)
class Sort:
    """The first positions in sorted order, along the last axis."""

    source: View
    descending: bool


@dataclass(frozen=True)
class PoolIndices:
    """The last axes have `bins`, and `tables` of them."""

    source: View
    bins: Sequence[Bins]
    tables: Sequence[View]


@dataclass(frozen=True)
class Line:
    """`source` has the stage's axes, of which the last `depth` are a line. With `is_integer`, it is quantized."""

    source: View
    depth: int
    is_integer: bool

    @property
    def cells(self) -> int:
        return math.prod(self.source.sizes[-self.depth :])


@dataclass(frozen=True)
class Normalize(Line):
    """A line's *spread* is the sum of its squared distances from the mean, plus a `floor` that stands for epsilon.

    In integers the spread has `fraction` bits, and a result is `ONE` times a distance over the spread's root.
    """

    SQUARE_BITS: ClassVar[int] = 61
    MOST_FRACTION: ClassVar[int] = 30
    ONE: ClassVar[int] = 2**27
    floor: float
    fraction: int = 0


@dataclass(frozen=True)
class Softmax(Line):
    """In integers, stored values are at most `span` apart, and a result is at most `ONE` of its `step`."""

    ONE: ClassVar[int] = 2**28
    log: bool
    masked: bool
    span: int = 0
    step: float = 1.0


@dataclass(frozen=True)
class Cumulate(Line):
    combine: ops.Cumulation


@dataclass(frozen=True)
class Npu:
    """A call of an Ethos-U. The stage's target is its scratch memory, and the stage's own scratch is its cache."""

    commands: View
    weights: View
    fast_bytes: int


class Mark(Enum):
    """Where a body of stages starts or ends. The stage's target is the boolean that decides."""

    IF = auto()
    UNLESS = auto()
    END = auto()
    REPEAT = auto()
    AGAIN = auto()


Plan: TypeAlias = (
    Map | Copy | Depthwise | Product | DirectFilter | MatMul | Pool | Take | Put | Extreme | Sort | PoolIndices | Line
    | Npu | Mark
)  # fmt: skip


@dataclass(frozen=True)
class Read:
    """With `rows`, the view is an image, and each row of the stage reads those of its bin. Otherwise, any."""

    view: View
    rows: Bins | None = None


@dataclass(frozen=True, eq=False)
class Stage:
    """With `has_rows`, the target is an image and a call can compute some of its rows."""

    name: str
    origin: Origin
    plan: Plan
    target: View
    formula: Formula | None = None
    reads: Sequence[Read] = field(default_factory=list)
    has_rows: bool = False
    uses_floats: bool = False  # other than to convert an input or an output

    @property
    def rows(self) -> int:
        return self.target.sizes[ROW] if self.has_rows else 1

    def lean(self) -> Stage:
        """With the least scratch, and so more loops."""
        if not isinstance(self.plan, Product):
            return self
        block = min(self.plan.tile[0], self.plan.block[0]), min(_LEAN_CHANNELS, self.plan.block[1])
        return replace(self, plan=replace(self.plan, block=block))

    @property
    def scratch_bytes(self) -> int:
        if isinstance(self.plan, Npu):
            return self.plan.fast_bytes
        return self.plan.patch_bytes + self.plan.sums_bytes if isinstance(self.plan, Product) else 0
