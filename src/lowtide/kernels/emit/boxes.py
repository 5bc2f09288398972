"""The code of non-maximum suppression, and of sampling regions of an image."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from lowtide.ir.ops.boxes import MOST_SAMPLES
from lowtide.ir.types import INT64
from lowtide.kernels.emit import formats
from lowtide.kernels.emit.faults import checked_indices
from lowtide.kernels.emit.kernel import Kernel, Position, VectorSite, offset_of
from lowtide.kernels.emit.rooms import room_of
from lowtide.kernels.emit.walks import sites
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.boxes import RoiAlignPlan, SuppressPlan
from lowtide.kernels.ssa.lanes import greater, lesser
from lowtide.kernels.ssa.values import Index, Offset, SsaValue


def _cell(kernel: Kernel, view: View, *indices: Index) -> SsaValue:
    """In every lane."""
    position: Position = {(axis,): index for axis, index in enumerate(indices)}
    return kernel.get(view, VectorSite(position, None, kernel.lanes))


def _overlap(a: list[SsaValue], b: list[SsaValue]) -> SsaValue:
    """Intersection over union, rounded at the same steps as in torchvision."""
    width, height = (greater(lesser(a[at + 2], b[at + 2]) - greater(a[at], b[at]), 0) for at in (0, 1))
    first, second = ((right - left) * (bottom - top) for left, top, right, bottom in (a, b))
    return width * height / (first + second - width * height)


def emit_suppress(kernel: Kernel, plan: SuppressPlan) -> None:
    """Each box meets the boxes kept so far, a vector at a time, until one of them overlaps it."""
    output, room, lanes = plan.room.output, room_of(kernel, plan.room, {}), kernel.lanes
    threshold = np.float32(plan.op.threshold)
    if float(threshold) > plan.op.threshold:  # it is compared as a double
        threshold = np.nextafter(threshold, np.float32(-np.inf))

    def slots(at: SsaValue) -> list[SsaValue]:
        lists = [kernel.address(room, index * plan.slots, 4) for index in range(5)]
        return [kernel.address(start, Offset(at), size) for start, size in zip(lists, (4, 4, 4, 4, 8), strict=True)]

    kept = [kernel.integer(0)]
    for index in kernel.loop(0, plan.boxes.shape[0], 1, kept):
        own = [*(_cell(kernel, plan.boxes, index, side) for side in range(4)), _cell(kernel, plan.groups, index)]
        # The box fills the rest of the last vector, and is met too. Only a kept box counts.
        for pointer, value in zip(slots(kept[0]), own, strict=True):
            kernel.store(pointer, value)
        at = [kernel.integer(0)]
        with kernel.repeat(at) as again:
            *sides, groups = (kernel.load(p, it.element, lanes) for p, it in zip(slots(at[0]), own, strict=True))
            is_kept = kernel.mask(Offset(kept[0] - at[0]))
            survives = ~((_overlap(sides, own[:4]) > float(threshold)) & groups.equals(own[4]) & is_kept).any()
            at[0] += lanes
            again.append(survives & (at[0] < kept[0]))
        kernel.store(kernel.pointer(output, offset_of(output, {(0,): index})), survives.convert("zext", "i8"))
        kept[0] += survives.convert("zext", "i64")


class _Side:
    """Where a region's samples lie along one axis of the image."""

    def __init__(self, kernel: Kernel, plan: RoiAlignPlan, region: Index, axis: int) -> None:
        self.kernel, self.length, op = kernel, kernel.integer(plan.x.shape[axis]), plan.op
        columns = (2, 4) if axis == 2 else (1, 3)
        self.start, end = (
            _cell(kernel, plan.regions, region, at).lane(0) * op.scale - op.aligned / 2 for at in columns
        )
        self.bin = (end - self.start if op.aligned else greater(end - self.start, 1)) / plan.output.shape[axis]
        self.count = kernel.integer(op.samples)
        if not op.samples:
            pixels = formats.saturate(self.bin, 0, MOST_SAMPLES).apply("ceil")
            self.count = checked_indices(kernel, formats.cast(pixels, INT64), MOST_SAMPLES)

    def samples(self, bin: Index) -> Iterator[list[tuple[Offset, SsaValue]]]:
        """A loop over a bin's samples that are near the image: the two pixels of each, with their shares."""
        kernel, count, length = self.kernel, _real(self.count), _real(self.length)
        for sample in kernel.loop(0, Offset(self.count)):
            within = (_real(kernel.integer(sample)) + 0.5) * self.bin / count
            place = self.start + _real(kernel.integer(bin)) * self.bin + within
            with kernel.when((place >= -1) & (place <= length)):
                place = lesser(greater(place, 0), length - 1)
                near = formats.cast(place, INT64).apply("smin", self.length - 1)
                far, share = (near + 1).apply("smin", self.length - 1), place - _real(near)
                yield [(Offset(near), (1 - share) / count), (Offset(far), share / count)]


def _real(whole: SsaValue) -> SsaValue:
    return whole.convert("sitofp", "float")


def emit_roi_align(kernel: Kernel, plan: RoiAlignPlan) -> None:
    output, x = plan.output, plan.x

    def add_sample(bin: Position, corners: list[tuple[Position, SsaValue]]) -> None:
        for site in sites(kernel, [output], [1], bin):
            total = kernel.get(output, site)
            for pixel, share in corners:
                total = kernel.get(x, VectorSite({**site.position, **pixel}, site.axis, site.count)).fma(share, total)
            kernel.put(output, site, total)

    for region in kernel.over(kernel.span("regions")):
        number = formats.cast(_cell(kernel, plan.regions, region, 0).lane(0), INT64)
        image = Offset(checked_indices(kernel, number, x.shape[0]))
        down, across = (_Side(kernel, plan, region, axis) for axis in (2, 3))
        for row in kernel.loop(0, output.shape[2]):
            for column in kernel.loop(0, output.shape[3]):
                bin: Position = {(0,): region, (2,): row, (3,): column}
                for site in sites(kernel, [output], [1], bin):
                    kernel.put(output, site, kernel.floats(0))
                for rows in down.samples(row):
                    for columns in across.samples(column):
                        corners: list[tuple[Position, SsaValue]] = [
                            ({(0,): image, (2,): y, (3,): at}, (a * b).splat(kernel.lanes))
                            for (y, a), (at, b) in itertools.product(rows, columns)
                        ]
                        add_sample(bin, corners)
