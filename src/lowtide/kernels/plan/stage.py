"""A stage: one kernel as data. It says how its work divides, and what each part of the work reads and writes.

Work axes lead from a call's spans to cells of the output, and accesses from those to cells of each operand. Bands,
slices and the verifier's proofs all follow from these two.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from lowtide.ir import Origin
from lowtide.ir.dims import Dim, upper_bound
from lowtide.ir.memory import ceil_div
from lowtide.ir.ops import Order
from lowtide.kernels.abi import Region
from lowtide.kernels.deferred import Amount, greatest, least
from lowtide.kernels.place.views import Buffer, View

Span: TypeAlias = tuple[Amount, Amount]  # the first, and the one after the last


@dataclass(frozen=True)
class WorkAxis:
    """An axis of a stage's work, which may be cut at multiples of `granule`.

    A cell of the output belongs to index `flat // unit % size`, where `flat` is its row-major index over `axes`.
    With `steps_back`, a span may start and end anywhere: its last granule moves back to end where the span does.
    If it `is_exact` too, it never moves back past the span's start. Every span repeats `setup` of its stage's cycles.
    """

    name: str
    axes: Order
    size: Dim
    granule: int = 1
    unit: Dim = 1
    steps_back: bool = False
    is_exact: bool = False
    setup: float = 0

    @property
    def is_whole(self) -> bool:
        """Whether it is never cut."""
        return upper_bound(self.size) <= self.granule and not self.is_exact

    @staticmethod
    def over(name: str, output: View, axes: Order, granule: int = 1) -> WorkAxis:
        """An index for each cell of these axes."""
        return WorkAxis(name, axes, output.extent(axes), granule)


@dataclass(frozen=True)
class Reach:
    """Cell `i` of `output_axis` needs `span` cells of the operand's `axis`, from `i // unit * stride - pad` on."""

    axis: int
    output_axis: int
    span: Dim = 1
    stride: int = 1
    pad: Dim = 0
    unit: int = 1

    def cells(self, outputs: Span, length: Dim) -> Span:
        """Held to an axis of `length` cells, and never empty."""
        first = outputs[0] // self.unit * self.stride - self.pad
        last = (outputs[1] - 1) // self.unit * self.stride - self.pad + self.span - 1
        return least(greatest(first, 0), length - 1), least(greatest(last, 0), length - 1) + 1


@dataclass(frozen=True)
class BinReach:
    """The operand's `axis` is shared evenly among the `bins` cells of `output_axis`, as in adaptive pooling."""

    axis: int
    output_axis: int
    bins: Dim

    def cells(self, outputs: Span, length: Dim) -> Span:
        return outputs[0] * length // self.bins, ceil_div(outputs[1] * length, self.bins)


def in_step(axes: Iterable[int]) -> list[Reach]:
    """On these axes, an operand is read where the output is written, or at its only cell."""
    return [Reach(axis, axis) for axis in axes]


@dataclass(frozen=True)
class Access:
    """What a stage reads of one operand. An axis without a reach is read whole.

    `charged` replaces the view's size in the estimates of traffic.
    """

    view: View
    reaches: Sequence[Reach | BinReach] = ()
    charged: int | None = None

    @property
    def traffic(self) -> int:
        return self.view.nbytes if self.charged is None else self.charged

    def following(self, output_axis: int | None) -> Reach | BinReach | None:
        return next((reach for reach in self.reaches if reach.output_axis == output_axis), None)


@dataclass(frozen=True, eq=False)
class Stage:
    """`plan` has the algorithm's own choices, and its type selects the emitter. `cycles` estimates the usual sizes.

    `reads` has every operand but the small or seldom read constants that an emitter makes for itself.
    `sharing` names the work axes by how cheaply threads share them, if that is not their own order.
    With a `row_axis`, a call can compute a band of the output's rows in one image (axis 0). It can then also keep to a
    slice of channels, if `sliced_by` names their work axis.
    `lanes` is the length of its vectors, if they hold something narrower than 32 bits.
    """

    name: str
    plan: object
    output: View
    work: Sequence[WorkAxis]
    reads: Sequence[Access]
    cycles: float
    flops: Dim = 0
    sharing: Sequence[str] = ()
    row_axis: int | None = None
    sliced_by: str | None = None
    lanes: int | None = None
    is_integer: bool = False
    origin: Origin = field(default_factory=Origin)

    @cached_property
    def axes(self) -> dict[str, WorkAxis]:
        """The work axes by name, in the order of `sharing`."""
        by_name = {axis.name: axis for axis in self.work}
        return {name: by_name[name] for name in self.sharing or by_name}

    @cached_property
    def traffic(self) -> dict[Buffer, int]:
        """The bytes that it moves of each buffer that it touches."""
        result: dict[Buffer, int] = {}
        for access in (*self.reads, Access(self.output)):
            result.setdefault(access.view.buffer, access.traffic)
        return result

    @cached_property
    def weight_bytes(self) -> int:
        return sum(size for buffer, size in self.traffic.items() if buffer.region == Region.WEIGHTS)
