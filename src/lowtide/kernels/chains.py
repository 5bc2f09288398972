"""Running consecutive stages in one task, on a band of rows or a slice of channels.

What passes between the stages then stays in one core's cache, and threads need not meet. Kernels know nothing of
this: a task is a list of calls. Neighbouring bands compute the rows that they both need twice.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from lowtide.kernels.abi import Region
from lowtide.kernels.placement import same_place
from lowtide.kernels.stage import Extent, Rows, Span, Stage
from lowtide.kernels.steps import Call, Step, cut
from lowtide.kernels.views import Buffer


class Link(NamedTuple):
    """A stage of a chain. Its result `is_local` if no later step reads it; it is `sliced` if tasks can each compute
    only their own channels."""

    stage: Stage
    is_local: bool
    sliced: bool


def _geometry(rows: Rows) -> tuple[int, ...]:
    view, axis = rows
    return tuple(n for at in (0, axis) for n in (view.shape[at], view.strides[at] * (view.shape[at] > 1)))


def _stays_in_rows(rows: Rows) -> bool:
    """Whether each row of the view lies between its own start in the buffer and the next row's."""
    view, axis = rows
    reach = [(view.shape[other] - 1) * view.strides[other] for other in range(1, view.rank) if other != axis]
    return view.shape[axis] == 1 or (min(reach, default=0) >= 0 and view.offset + sum(reach) < view.strides[axis])


def _channels(stage: Stage) -> Extent | None:
    return stage.work[stage.banding.channels] if stage.banding and stage.banding.channels is not None else None


def link_before(stage: Stage, later: Sequence[Link], users: int) -> Link | None:
    """The stage as the new first link of a chain, if it can be one. `users` stages touch its result's buffer."""
    banding, buffer = stage.banding, stage.output.buffer
    last = later[0].stage if later else stage
    if not banding or banding.minimum > banding.height or stage.output.shape[0] != last.output.shape[0]:
        return None
    own, wanted = _channels(stage), _channels(last)
    sliced, readers = bool(own and wanted and own.size == wanted.size), 0
    for link in later:
        assert link.stage.banding
        reads = [rows for rows in link.stage.banding.reads if rows.view.buffer is buffer]
        readers += bool(reads) and link.stage.output.buffer is not buffer
        for rows in reads:
            if _geometry(rows) != _geometry(banding.output) or not (
                _stays_in_rows(rows) and _stays_in_rows(banding.output)
            ):
                return None
            is_same = rows.view.shape == stage.output.shape and same_place(rows.view, stage.output)
            sliced &= link.sliced and is_same and rows.view != link.stage.banding.mixed
    return Link(stage, buffer.region == Region.ARENA and 0 < readers == users - 1, sliced)


def bands(last: Stage, count: int) -> list[Span]:
    assert last.banding
    return cut(Extent(last.banding.height, last.banding.granule), count)


def slices(links: Sequence[Link], count: int) -> list[Span]:
    extents = [extent for link in links if link.sliced and (extent := _channels(link.stage))]
    return cut(Extent(extents[0].size, math.lcm(*(extent.granule for extent in extents))), count)


class Demand:
    """Works back from a band of the last stage to the rows that each earlier stage must compute."""

    def __init__(self, last: Stage, band: Span) -> None:
        assert last.banding
        self.band, self.height = band, last.banding.height
        self.needed: dict[Buffer, Span] = {}

    def _need(self, buffer: Buffer, rows: Span) -> Span:
        first, end = self.needed.get(buffer, rows)
        return min(first, rows[0]), max(end, rows[1])

    def rows(self, link: Link) -> Span:
        banding, buffer = link.stage.banding, link.stage.output.buffer
        assert banding
        height, granule = banding.height, banding.granule
        if link.is_local:
            first, end = self.needed[buffer]
        else:  # the bands cover it between them
            first, end = self._need(
                buffer, (self.band[0] * height // self.height, self.band[1] * height // self.height)
            )
        end = min(max(-(-end // granule) * granule, first + banding.minimum), height)
        first = min(first, end - banding.minimum) // granule * granule
        for rows, read in banding.reads.items():
            self.needed[rows.view.buffer] = self._need(rows.view.buffer, read((first, end)))
        return first, end


def chain_step(links: Sequence[Link], band_count: int, slice_count: int) -> Step:
    """`links` run from the last stage to the first."""
    last = links[0].stage
    step = Step(
        [link.stage for link in links[::-1]], [], {link.stage.output.buffer: 0 for link in links if link.is_local}
    )
    all_rows = [list(map(Demand(last, band).rows, links)) for band in bands(last, band_count)]
    for channels in slices(links, slice_count) if slice_count > 1 else [None]:
        for image in range(last.output.shape[0]):
            for rows in all_rows:
                shifts: dict[Buffer, int] = {}
                calls = []
                for (stage, is_local, sliced), (first, end) in zip(links, rows, strict=True):
                    view, banding = stage.output, stage.banding
                    assert banding
                    if is_local:
                        shifts[view.buffer] = -image * view.strides[0] * view.dtype.itemsize - first * banding.row_bytes
                        step.local[view.buffer] = max(step.local[view.buffer], (end - first) * banding.row_bytes)
                    spans = banding.spans(image, (first, end))
                    if channels and sliced and banding.channels is not None:
                        spans[banding.channels] = channels
                    calls.append(Call(stage, spans, shifts))
                step.tasks.append(calls[::-1])
    return step
