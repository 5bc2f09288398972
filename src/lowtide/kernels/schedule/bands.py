"""Bands of rows and slices of channels, worked out from a stage's work axes and accesses."""

from __future__ import annotations

from lowtide.ir.dims import Dim, lower_bound, static
from lowtide.ir.memory import align, ceil_div
from lowtide.kernels.deferred import Amount, deferred, least
from lowtide.kernels.plan.stage import Span, Stage
from lowtide.kernels.schedule.steps import most_parts, nth_span


class Banding:
    """How a stage computes a band of rows of one image.

    A band starts at a multiple of `granule` and has at least `minimum` rows. `reads` has the operands that follow the
    rows. Of those, the `mixed` ones are needed in all their channels by any slice of `channels`.
    """

    def __init__(self, stage: Stage) -> None:
        assert stage.row_axis is not None
        self.stage, self.axis = stage, stage.row_axis
        output = stage.output
        self.height = output.shape[self.axis]
        self.row_bytes = output.strides[self.axis] * output.dtype.itemsize if self.height != 1 else output.buffer.size
        self.reads = [(access, reach) for access in stage.reads if (reach := access.following(self.axis))]
        self.channels = stage.axes[stage.sliced_by] if stage.sliced_by else None
        if self.channels and not isinstance(self.channels.size, int):
            self.channels = None
        self.channel_axis = self.channels.axes[-1] if self.channels else None
        self.mixed = [access.view for access, _ in self.reads if not access.following(self.channel_axis)]

        rows = next((work for work in stage.work if self.axis in work.axes), None)
        self._line: Dim
        if rows is None:  # every call computes all of them
            self._line, self._tile, self.granule, self.minimum = 1, 1, 1, static(self.height)
        else:
            inside = rows.axes[rows.axes.index(self.axis) + 1 :]
            self._line, self._tile = output.extent(inside), rows.granule
            self.granule = 1 if inside else static(rows.unit) * rows.granule
            self.minimum = 1 if rows.is_exact else ceil_div(self._tile, max(lower_bound(self._line), 1))

    def overwork(self, rows: int) -> float:
        """Work done over work needed, for a band of this many rows."""
        cells = rows * static(self._line)
        return align(cells, self._tile) / cells

    def spans(self, image: Amount, band: Span) -> dict[str, Span]:
        shape, bounds = list(map(deferred, self.stage.output.shape)), {0: (image, image + 1), self.axis: band}
        result: dict[str, Span] = {}
        for work in self.stage.work:
            if not bounds.keys() & work.axes:
                result[work.name] = 0, work.size
                continue
            first: Amount = 0
            last: Amount = 0
            for axis in work.axes:
                low, end = bounds.get(axis, (0, shape[axis]))
                first, last = first * shape[axis] + low, last * shape[axis] + end - 1
            result[work.name] = first // work.unit, least(last // work.unit + 1, work.size)
        return result

    def most_bands(self, wanted: Amount) -> Amount:
        return most_parts(self.height, self.granule, wanted)

    def band(self, count: Amount, index: Amount) -> Span:
        return nth_span(self.height, self.granule, count, index)
