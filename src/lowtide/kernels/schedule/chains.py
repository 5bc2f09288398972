"""Running consecutive stages in one task, on a band of rows or a slice of channels.

What passes between the stages then stays in one core's cache, and threads need not meet. Kernels know nothing of
this: a task is a list of calls. Neighbouring bands compute the rows that they both need twice.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from lowtide.ir.dims import Dim, lower_bound, static
from lowtide.ir.memory import align
from lowtide.kernels.abi import Region
from lowtide.kernels.deferred import Amount, deferred, greatest, least
from lowtide.kernels.place.placer import same_place
from lowtide.kernels.place.views import Buffer, View
from lowtide.kernels.plan.stage import Access, Span, Stage
from lowtide.kernels.schedule.bands import Banding
from lowtide.kernels.schedule.steps import StageCall, Step, each_task, most_parts, nth_span

_LONGEST_CHAIN = 10


class Link(NamedTuple):
    """A stage of a chain, which lists them from the last to the first.

    Its result `is_local` if no later step reads it. It is `sliced` if tasks can each compute only their own channels.
    """

    stage: Stage
    banding: Banding
    is_local: bool
    sliced: bool


class Slices(NamedTuple):
    """So many `channels`, cut at granules into `parts`."""

    channels: int
    granule: int
    parts: int


def _geometry(view: View, axis: int) -> list[tuple[Dim, Dim]]:
    """The number of its images and rows, and the distance between them."""
    return [(view.shape[at], view.strides[at] if view.shape[at] != 1 else 0) for at in (0, axis)]


def _stays_in_rows(view: View, axis: int) -> bool:
    """Whether each row of the view lies between its own start in the buffer and the next row's or image's."""
    reach = [(view.shape[other] - 1) * view.strides[other] for other in range(1, view.rank) if other != axis]
    runs_forwards, last = all(lower_bound(it) >= 0 for it in reach), view.offset + sum(reach)
    distances = (distance for count, distance in _geometry(view, axis) if count != 1)
    return all(runs_forwards and lower_bound(distance - last) > 0 for distance in distances)


def _reads_rows_of(writer: Banding, access: Access, reader: Banding) -> bool:
    """Whether the images and rows that an access names are the writer's."""
    reach = access.following(reader.axis)
    if reach is None:
        return False
    read, written = (access.view, reach.axis), (writer.stage.output, writer.axis)
    return _geometry(*read) == _geometry(*written) and _stays_in_rows(*read) and _stays_in_rows(*written)


def _reads_channels_of(writer: Banding, access: Access, reader: Banding) -> bool:
    """Whether a slice of the reader's channels needs just the same slice of the writer's."""
    reach, output = access.following(reader.channel_axis), writer.stage.output
    is_same = access.view.shape == output.shape and same_place(access.view, output)
    return is_same and reach is not None and reach.axis == writer.channel_axis


def _link_before(banding: Banding, later: Sequence[Link], users: int) -> Link | None:
    """A stage as the new first link of a chain, if it can be one. `users` stages touch its result's buffer."""
    output, last = banding.stage.output, later[0].banding if later else banding
    # A step has no tasks when its last result is empty, and no link may be empty otherwise.
    if any(lower_bound(size) < 1 and size not in last.stage.output.shape for size in output.shape):
        return None
    if banding.minimum > max(lower_bound(banding.height), 1) or output.shape[0] != last.stage.output.shape[0]:
        return None
    sliced = bool(banding.channels and last.channels and banding.channels.size == last.channels.size)
    if any(link.stage.output.buffer.is_state and link.stage.output.buffer in banding.stage.traffic for link in later):
        return None  # one task would overwrite what another has yet to read
    readers = 0
    for link in later:
        accesses = [access for access in link.stage.reads if access.view.buffer is output.buffer]
        if accesses and link.stage.output.buffer is not output.buffer:
            readers += 1
        for access in accesses:
            if not _reads_rows_of(banding, access, link.banding):
                return None
            sliced &= link.sliced and _reads_channels_of(banding, access, link.banding)
    is_local = output.buffer.region == Region.ARENA and 0 < readers == users - 1
    return Link(banding.stage, banding, is_local, sliced)


def longest_chains(stages: Sequence[Stage]) -> Iterator[list[Link]]:
    """For each stage, the longest chain that ends in it. Any first part of that list is a chain too."""
    users = Counter(buffer for stage in stages for buffer in stage.traffic)
    bandings = [None if stage.row_axis is None else Banding(stage) for stage in stages]
    for end in range(1, len(stages) + 1):
        links: list[Link] = []
        for banding in reversed(bandings[max(end - _LONGEST_CHAIN, 0) : end]):
            link = _link_before(banding, links, users[banding.stage.output.buffer]) if banding else None
            if link is None:
                break
            links.append(link)
        yield links


def channel_slices(links: Sequence[Link], count: int) -> Slices | None:
    """None if the chain cannot be cut into that many. Every task computes the whole of a link that is not sliced."""
    if not (links[0].sliced and all(link.sliced or link.is_local for link in links)):
        return None
    axes = [link.banding.channels for link in links if link.sliced and link.banding.channels]
    slices = Slices(static(axes[0].size), math.lcm(*(axis.granule for axis in axes)), count)
    return slices if most_parts(*slices) == count else None


class Demand:
    """Works back from a band of the last stage to the rows that each earlier stage must compute."""

    def __init__(self, last: Banding, band: Span) -> None:
        self.band, self.height = band, deferred(last.height)
        self.needed: dict[Buffer, Span] = {}

    def _need(self, buffer: Buffer, rows: Span) -> Span:
        if buffer not in self.needed:
            return rows
        first, end = self.needed[buffer]
        return least(first, rows[0]), greatest(end, rows[1])

    def rows(self, link: Link) -> Span:
        banding, buffer = link.banding, link.stage.output.buffer
        height, granule = deferred(banding.height), banding.granule
        if link.is_local:
            first, end = self.needed[buffer]
        else:  # the bands cover it between them
            first, end = (edge * height // self.height for edge in self.band)
            first, end = self._need(buffer, (first, end))
        # Both edges must fall on granules, or a product's last tile would run on past the task's buffer.
        first = first // granule * granule
        end = least(greatest(align(end, granule), first + banding.minimum), height)
        first = least(first, end - banding.minimum) // granule * granule
        for access, reach in banding.reads:
            view = access.view
            self.needed[view.buffer] = self._need(view.buffer, reach.cells((first, end), view.shape[reach.axis]))
        return first, end


def _chain_task(links: Sequence[Link], image: Amount, rows: Sequence[Span], channels: Span | None) -> list[StageCall]:
    shifts: dict[Buffer, Amount] = {}
    calls = []
    for (stage, banding, is_local, sliced), band in zip(links, rows, strict=True):
        if is_local:
            image_bytes = stage.output.strides[0] * stage.output.dtype.itemsize
            shifts[stage.output.buffer] = -(image * deferred(image_bytes) + band[0] * deferred(banding.row_bytes))
        spans = banding.spans(image, band)
        if channels and sliced and stage.sliced_by:
            spans[stage.sliced_by] = channels
        calls.append(StageCall(stage, spans, shifts))
    return calls[::-1]


def chain_step(links: Sequence[Link], band_count: Amount, slices: Slices | None, *, dynamic: bool = False) -> Step:
    """A task for each slice of channels, image and band."""
    last, step = links[0].banding, Step([link.stage for link in reversed(links)], [])
    bands = last.most_bands(band_count)
    count, tasks = each_task([slices.parts if slices else 1, last.stage.output.shape[0], bands], dynamic=dynamic)
    rows_of = cache(lambda band: list(map(Demand(last, last.band(bands, band)).rows, links)))
    for channels, image, band in tasks:
        step.tasks.append(_chain_task(links, image, rows_of(band), slices and nth_span(*slices, channels)))
        for (stage, banding, is_local, _), (first, end) in zip(links, rows_of(band), strict=True):
            if is_local:
                buffer, row_bytes = stage.output.buffer, deferred(banding.row_bytes)
                step.local[buffer] = greatest((end - first) * row_bytes, step.local.get(buffer, 0))
                step.local_limits[buffer] = row_bytes * deferred(banding.height)
    step.count = count * least(last.stage.output.size, 1) if dynamic else None
    return step
