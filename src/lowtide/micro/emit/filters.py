"""What products and depthwise convolutions share: the rows under a window, and the pixels that overhang alike."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.emit.kernel import Kernel
from lowtide.micro.plan.stages import PIXEL, ROW, Filter

# For each pixel of a tile and each tap, its cell from the start of the tile's window, or None in the padding.
Columns = tuple[tuple[int | None, ...], ...]


def source_rows(kernel: Kernel, plan: Filter, batch: SsaValue | int, row: SsaValue) -> list[SsaValue]:
    window, height, pointers = plan.windows[0], plan.source.sizes[ROW], []
    for tap in range(window.size):
        first = tap * window.dilation - window.pad[0]
        line = row * window.stride + first
        pointer = kernel.row(plan.source, batch, line)
        if first < 0 or first + (kernel.stage.rows - 1) * window.stride >= height:
            assert plan.padding
            pointer = line.below_unsigned(height).select(pointer, kernel.pointer(plan.padding))
        pointers.append(pointer)
    return pointers


def stretches(plan: Filter, pixels: int, tile: int) -> Iterator[tuple[int, int, Columns]]:
    """The first pixel, the number and the columns of consecutive tiles that are alike."""
    window, width = plan.windows[1], plan.source.sizes[PIXEL]

    def columns(first: int) -> Columns:
        start, taps = first * window.stride - window.pad[0], range(0, window.span, window.dilation)
        cells = ([pixel * window.stride + tap for tap in taps] for pixel in range(min(tile, pixels - first)))
        return tuple(tuple(cell if 0 <= start + cell < width else None for cell in pixel) for pixel in cells)

    for shape, alike in itertools.groupby(range(0, pixels, tile), columns):
        starts = list(alike)
        yield starts[0], len(starts), shape
