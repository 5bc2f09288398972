"""A kernel under construction: a function that reads and writes views, a vector at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from lowtide.ir.dims import Dim, Symbolic, static
from lowtide.ir.ops import Order
from lowtide.kernels.abi import Region
from lowtide.kernels.emit import formats
from lowtide.kernels.emit.vectors import VectorBuilder
from lowtide.kernels.place.views import Buffer, View, merge_axes
from lowtide.kernels.plan.stage import Stage
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.lanes import assemble
from lowtide.kernels.ssa.values import Index, Offset, SsaValue

PARTIAL_SUMS = 4  # independent of one another, to hide an instruction's latency

Position: TypeAlias = Mapping[Order, Index]  # for each group of axes, a row-major index over them


def coordinates(index: Index, sizes: Sequence[Dim]) -> list[Index]:
    """Split a row-major index."""
    result: list[Index] = []
    for size in reversed(sizes[1:]):
        result.append(index % size)
        index = index // size
    return [index, *reversed(result)][: len(sizes)]


def offset_of(view: View, position: Position) -> Index:
    """The element offset at a position."""
    total: Index = 0
    for axes, index in position.items():
        if len(axes) == 1:  # as most are
            total = total + index * view.strides[axes[0]] if view.shape[axes[0]] != 1 else total
            continue
        groups = merge_axes(axes, [view])
        for group, at in zip(groups, coordinates(index, [view.extent(group) for group in groups]), strict=True):
            total = total + at * view.strides[group[-1]]
    return total


@dataclass(frozen=True)
class VectorSite:
    """Where one vector lies among the elements of a shape, for every view of that shape.

    Its first `count` lanes run along `axis` from `position`, unless `lanes` gives each one's distance on each axis.
    `loaded` has stored vectors that are already in registers.
    """

    position: Position
    axis: int | None
    count: Index
    lanes: Mapping[int, Sequence[int]] | None = None
    loaded: Mapping[View, SsaValue] = field(default_factory=dict)

    def distances(self, count: int) -> Mapping[int, Sequence[int]]:
        return self.lanes or ({} if self.axis is None else {self.axis: range(count)})

    def lane_offsets(self, view: View) -> Sequence[int] | None:
        """None if they or their number are dynamic."""
        count = self.count
        if not isinstance(count, int) or any(isinstance(view.strides[it], Symbolic) for it in self.distances(count)):
            return None
        moves = [(static(view.strides[axis]), at) for axis, at in self.distances(count).items()]
        if len(moves) == 1:
            return [moves[0][0] * distance for distance in moves[0][1]]
        return [sum(stride * at[lane] for stride, at in moves) for lane in range(count)]

    def stride_in(self, view: View) -> Dim | None:
        """From each lane to the next, if the lanes lie along one axis."""
        return None if self.lanes else 0 if self.axis is None else view.strides[self.axis]


class Kernel(VectorBuilder):
    """The function of one stage: `void kernel(int64 *words, void **operands)`. The words are spans, then `sizes`."""

    def __init__(self, stage: Stage, processor: Processor) -> None:
        super().__init__(processor, stage.lanes or processor.isa.lanes, "ptr", "ptr")
        self.stage = stage
        self.sizes: dict[Symbolic, SsaValue] = {}
        self._operands: dict[Buffer, tuple[View, SsaValue]] = {}

    @property
    def operands(self) -> list[View]:
        """Where each of the pointers that a call passes must point."""
        return [view for view, _ in self._operands.values()]

    def size(self, dim: Symbolic) -> SsaValue:
        if dim not in self.sizes:
            word = 2 * len(self.stage.work) + len(self.sizes)
            slot = self.at_entry("ptr", f"getelementptr i64, {self.parameters[0]}, i64 {word}")
            self.sizes[dim] = self.at_entry("i64", f"load i64, {slot}")
        return self.sizes[dim]

    def span(self, name: str) -> tuple[Index, Index]:
        """The part of a work axis that a call does, which is never empty."""
        axis = self.stage.axes[name]
        if axis.is_whole:
            return 0, axis.size
        first = 2 * self.stage.work.index(axis)
        return self.word(self.parameters[0], first), self.word(self.parameters[0], first + 1)

    def over(self, span: tuple[Index, Index], step: int = 1) -> Iterator[Index]:
        return self.loop(*span, step, entered=True)

    def pointer(self, view: View, offset: Index = 0) -> SsaValue:
        """Each buffer is one operand, so kernels that differ only in where their views start share their code."""
        if view.buffer not in self._operands:
            is_own = view.buffer.fill or view.buffer.region == Region.STATUS
            assert is_own or view.buffer in self.stage.traffic, f"{self.stage.name} reads what it has not declared"
            slot = self.at_entry("ptr", f"getelementptr ptr, {self.parameters[1]}, i64 {len(self._operands)}")
            self._operands[view.buffer] = view, self.at_entry("ptr", f"load ptr, {slot}")
        first, pointer = self._operands[view.buffer]
        return self.address(pointer, offset + (view.offset - first.offset), view.dtype.itemsize)

    def read_vector(self, view: View, offset: Index) -> SsaValue:
        """A whole vector of stored elements, from a view that is padded for it."""
        return self.read(self.pointer(view, offset), formats.stored_element(view.dtype), self.lanes)

    def read_lanes(self, view: View, base: Index, offsets: Sequence[int]) -> SsaValue:
        """The stored elements at `base` plus each offset, from as few runs as cover them."""
        element = formats.stored_element(view.dtype)
        if list(offsets) == list(range(len(offsets))):
            return self.read_run(self.pointer(view, base), element, len(offsets))
        runs: list[list[int]] = []
        for offset in sorted(set(offsets)):
            if runs and offset < runs[-1][0] + self.lanes:
                runs[-1].append(offset)
            else:
                runs.append([offset])
        picks: dict[int, tuple[SsaValue, int]] = {}
        for run in runs:
            pointer, length = self.pointer(view, base + run[0]), run[-1] - run[0] + 1
            if length == 1:
                vector = self.read(pointer, element).splat(self.lanes)
                if len(runs) == 1:
                    return vector
            else:
                vector = self.read_run(pointer, element, length)
            picks.update({offset: (vector, offset - run[0]) for offset in run})
        return assemble([*(picks[offset] for offset in offsets), *[None] * (self.lanes - len(offsets))])

    def get_stored(self, view: View, site: VectorSite, shift: Index = 0) -> SsaValue:
        if view in site.loaded:
            return site.loaded[view]
        base, offsets = offset_of(view, site.position) + shift, site.lane_offsets(view)
        if offsets is not None:
            return self.read_lanes(view, base, offsets)
        element, stride = formats.stored_element(view.dtype), site.stride_in(view)
        if stride == 0:
            return self.read_lanes(view, base, [0] * self.lanes)
        if stride == 1:
            return self.read_run(self.pointer(view, base), element, site.count)
        if not isinstance(site.count, int):
            return self.read_masked(
                self.pointers(view, base, self.lane_vector(view, site)), element, self.mask(site.count)
            )
        picks: dict[int, tuple[SsaValue, int]] = {}
        for start, offsets_by_lane in self._lane_groups(view, site):
            vector = self.read_lanes(view, base + start, list(offsets_by_lane.values()))
            picks |= {lane: (vector, at) for at, lane in enumerate(offsets_by_lane)}
        return assemble([picks.get(lane) for lane in range(self.lanes)])

    def _lane_groups(self, view: View, site: VectorSite) -> Iterator[tuple[Index, dict[int, int]]]:
        """The lanes of a site, in groups that are a static distance apart: each one's start, and its lanes' offsets."""
        assert isinstance(site.count, int)
        distances = site.distances(site.count)
        dynamic = [axis for axis in distances if isinstance(view.strides[axis], Symbolic)]
        lines: dict[tuple[int, ...], dict[int, int]] = {}
        for lane in range(site.count):
            offset = sum(at[lane] * static(view.strides[axis]) for axis, at in distances.items() if axis not in dynamic)
            lines.setdefault(tuple(distances[axis][lane] for axis in dynamic), {})[lane] = offset
        strides = [Offset(self.integer(view.strides[axis])) for axis in dynamic]
        for line, offsets in lines.items():
            yield sum(stride * at for stride, at in zip(strides, line, strict=True)), offsets

    def lane_vector(self, view: View, site: VectorSite) -> SsaValue:
        """Each lane's distance from the first, as int64. Those past the site's `count` may lie outside the view."""
        if (offsets := site.lane_offsets(view)) is not None:
            return self.vector([*offsets, *[0] * (self.lanes - len(offsets))], "i64")
        total = self.constant(0, "i64", self.lanes)
        for axis, at in site.distances(self.lanes).items():
            stride = self.integer(view.strides[axis]).splat(self.lanes)
            total += self.vector([*at, *[0] * (self.lanes - len(at))], "i64") * stride
        return total

    def pointers(self, view: View, base: Index, offsets: SsaValue) -> SsaValue:
        """A vector of them, to the elements at `base` plus each offset."""
        element = formats.stored_element(view.dtype)
        return self.pure("ptr", self.lanes, f"getelementptr {element}, {self.pointer(view, base)}, {offsets}")

    def get(self, view: View, site: VectorSite, shift: Index = 0) -> SsaValue:
        """The values at a site, or `shift` elements further on, in their working form."""
        return formats.decode(self.get_stored(view, site, shift), view.dtype, view.quant)

    def put_stored(self, view: View, site: VectorSite, vector: SsaValue) -> None:
        base, offsets = offset_of(view, site.position), site.lane_offsets(view)
        if site.stride_in(view) == 1 or (offsets is not None and list(offsets) == list(range(len(offsets)))):
            self.write_run(self.pointer(view, base), vector, site.count)
        elif not isinstance(site.count, int):
            self.write_masked(self.pointers(view, base, self.lane_vector(view, site)), vector, self.mask(site.count))
        else:
            for start, offsets_by_lane in self._lane_groups(view, site):
                for lane, offset in offsets_by_lane.items():
                    self.store(self.pointer(view, base + start + offset), vector.lane(lane))

    def put(self, view: View, site: VectorSite, vector: SsaValue) -> None:
        self.put_stored(view, site, formats.encode(vector, view.dtype, view.quant))
