"""The rare path, for a tile that the guard distrusts. It knows nothing of the epilogue, so layers can share it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from lowtide.ir.types import FLOAT32
from lowtide.kernels.emit.kernel import PARTIAL_SUMS, Kernel, Position, VectorSite
from lowtide.kernels.emit.winograd.guard import Guard
from lowtide.kernels.plan.winograd.stages import OutputTransformPlan
from lowtide.kernels.ssa import lanes
from lowtide.kernels.ssa.values import Index, SsaValue


class Block(NamedTuple):
    """One tile of outputs, in one vector of channels, which fill its first `used` lanes."""

    image: Index
    top: Index
    left: Index
    channel: Index
    used: int


def mend(
    kernel: Kernel,
    plan: OutputTransformPlan,
    guard: Guard,
    block: Block,
    tile: SsaValue,
    size: SsaValue,
    power: SsaValue,
) -> None:
    """Judge again by the outputs at `tile`, which takes longer. If that fails too, replace them by direct sums."""
    (image, top, left, channel, count), (down, across, _) = block, plan.tiling
    *_, height, width = plan.planes.formula.output.shape

    def outputs(state: list[SsaValue]) -> Iterator[tuple[Index, Index, SsaValue]]:
        bottom, right = kernel.smaller(top + down.outputs, height), kernel.smaller(left + across.outputs, width)
        for row in kernel.loop(top, bottom, 1, state, entered=True):
            for column in kernel.loop(left, right, 1, state, entered=True):
                cell = (row - top) * across.outputs + column - left
                yield row, column, kernel.address(tile, cell, FLOAT32.itemsize * kernel.lanes)

    least = [kernel.floats(math.inf)]
    for *_, place in outputs(least):
        value = kernel.load(place, "float", kernel.lanes)
        least[0] = kernel.minimum(least[0], guard.power_of_output(value, channel, count))
    with kernel.when(guard.distrusts(size, kernel.maximum(power, least[0]), channel, count)):
        for row, column, place in outputs([]):
            kernel.store(place, _direct_sum(kernel, plan, image, row, column, channel))


def _direct_sum(
    kernel: Kernel, plan: OutputTransformPlan, image: Index, row: Index, column: Index, channel: Index
) -> SsaValue:
    planes, x, filters, (down, across) = plan.planes, plan.planes.x, plan.filters, plan.planes.windows
    assert filters
    totals, panel = [kernel.floats(0)] * PARTIAL_SUMS, channel * (filters.strides[0] // kernel.lanes)
    for tap in kernel.loop(0, down.size * across.size, 1, totals):
        cell = row + tap // across.size - down.pad[0], column + tap % across.size - across.pad[0]
        inside = [
            kernel.integer(at).below_unsigned(kernel.integer(length))
            for at, length in zip(cell, x.shape[2:], strict=True)
        ]
        pixel: Position = {(0,): image, (2,): cell[0], (3,): cell[1]}
        with kernel.when(inside[0] & inside[1], totals):
            for frame in kernel.loop(0, planes.frames, 1, totals):
                start = panel + frame * x.shape[1] * filters.strides[1] + tap * kernel.lanes
                for first, count in kernel.tiles(x.shape[1], PARTIAL_SUMS, state=totals):
                    for at in range(count):
                        site = VectorSite({**pixel, (1,): first + at}, None, kernel.lanes)
                        value = kernel.get(x, site, frame * planes.frame_stride)
                        factor = kernel.read_vector(filters, start + (first + at) * filters.strides[1])
                        totals[at] = value.fma(factor, totals[at])
    return lanes.fold_tree(totals, SsaValue.__add__)
