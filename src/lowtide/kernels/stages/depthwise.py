"""Depthwise convolution, with vectors across the channels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowtide.ir import Sliding
from lowtide.kernels.emit import formats
from lowtide.kernels.emit.kernel import Kernel, Site, offset_of
from lowtide.kernels.emit.values import Index, Value
from lowtide.kernels.formula import Formula
from lowtide.kernels.processor import Processor
from lowtide.kernels.stage import PRIVATE_CACHE_RATE, Banding, Rows, Span, Stage
from lowtide.kernels.stages.maps import rows_read
from lowtide.kernels.stages.sweeps import Column, Stretch, Sweep, even_tile, output_rows, stretches, window_cells
from lowtide.kernels.views import View, weights

MAX_WIDTH = 128  # the last axis's taps are unrolled
MAX_PADDING = 24  # and each tile that touches its padding has code of its own


def _skipped_taps(window: Sliding, length: int) -> np.ndarray:
    """For each output, how many of its first taps fall in the padding."""
    firsts, _ = window.cells(length)
    return (firsts + window.pad[0] - np.arange(len(firsts)) * window.stride) // window.dilation


def _pack(weight: np.ndarray, bias: np.ndarray, lanes: int) -> View:
    """For each vector of channels: the bias, then every tap."""
    channels = len(weight)
    rows = np.concatenate([bias.reshape(channels, 1), weight.reshape(channels, -1)], axis=1)
    blocks = np.pad(rows, [(0, -channels % lanes), (0, 0)]).reshape(-1, lanes, rows.shape[1]).swapaxes(1, 2)
    return weights(blocks.shape, np.dtype(np.float32), lambda: blocks)


def depthwise_stage(
    formula: Formula, x: View, weight: np.ndarray, bias: np.ndarray, windows: Sequence[Sliding], processor: Processor
) -> Stage:
    """`x` is N, C, spatial... with contiguous channels. Quantized values are summed as floats, in steps."""
    kernel, output = Kernel(processor), formula.output
    lanes, last, across = kernel.lanes, x.rank - 1, windows[-1]
    weight = weight * x.quant.scale if x.quant else weight
    if formula.integer_limits and output.quant:
        weight, bias = weight / output.quant.scale, bias / output.quant.scale + output.quant.zero_point
    packed = _pack(weight, bias, lanes)
    sweeps = [Sweep(axis, window, x.shape[axis]) for axis, window in enumerate(windows[:-1], 2)]
    skipped = [Column(_skipped_taps(window, x.shape[axis])) for axis, window in enumerate(windows[:-1], 2)]
    skipped_across = _skipped_taps(across, x.shape[last])
    spare = processor.registers - min(across.size, processor.registers // 3) - 3 - 2 * bool(x.quant) - 2 * (lanes == 4)
    tile = even_tile(output.shape[last], min(spare, 8 if processor.is_arm else 16))

    def emit_tile(
        stretch: Stretch, image: Index, rows: list[Index], column: Index, cell: Index, channel: Index, count: int
    ) -> None:
        def constants(index: Index) -> Value:
            return kernel.read(kernel.pointer(packed, channel * packed.shape[1] + index * lanes), "float", lanes)

        readers: dict[int, list[tuple[int, int]]] = {}
        for at, (first, taps) in enumerate(zip(stretch.firsts, stretch.counts, strict=True)):
            for tap in range(taps):
                weight_index = tap + int(skipped_across[stretch.output + at])
                readers.setdefault(first + tap * across.dilation, []).append((at, weight_index))
        totals = [constants(0)] * stretch.outputs
        for steps in window_cells(kernel, sweeps, rows, totals):
            line: Index = 0
            for (step, _), skip, row, window in zip(steps, skipped, rows, windows, strict=False):
                line = line * window.size + step + skip.at(kernel, row)
            position = {(sweep.axis,): row for sweep, (_, row) in zip(sweeps, steps, strict=True)}
            start = offset_of(x, position | {(0,): image, (1,): channel, (last,): cell})
            for distance, uses in sorted(readers.items()):
                stored = kernel.read_lanes(x, start + distance * x.strides[last], range(count))
                value = formats.steps(stored, x.quant) if x.quant else formats.widen(stored, x.dtype)
                for at, index in uses:
                    totals[at] = value.fma(constants(line * across.size + index + 1), totals[at])
        position = {(sweep.axis,): row for sweep, row in zip(sweeps, rows, strict=True)}
        for at, total in enumerate(totals):
            site = Site(position | {(0,): image, (1,): channel, (last,): column + at}, 1, count)
            (formula.store_steps if formula.integer_limits else formula.store)(kernel, site, total)

    all_tiles = -(-output.shape[last] // tile)
    images, row_span = kernel.span(x.shape[0]), kernel.span(sweeps[0].outputs if sweeps else 1)
    tiles, channels = kernel.span(all_tiles, all_tiles if sweeps else 1), kernel.span(x.shape[1], lanes)
    for image in kernel.over(images):
        for rows in output_rows(kernel, sweeps, row_span):
            for stretch in stretches(across, x.shape[last], tile, skipped_across):
                for column, cell in stretch.tiles(kernel, tiles, tile):
                    for channel, count in kernel.tiles(x.shape[1], lanes, channels):
                        emit_tile(stretch, image, rows, column, cell, channel, count)

    def spans(image: int, band: Span) -> list[Span]:
        return [(image, image + 1), band, (0, all_tiles), (0, x.shape[1])]

    reads = {Rows(x, 2): rows_read(x.shape[2], windows[0].span, windows[0].stride, windows[0].pad[0])}
    products = output.size * math.prod(window.size for window in windows)
    return kernel.finish(
        "depthwise",
        output,
        (products + output.size * formula.cost) / lanes / 2 + x.nbytes / PRIVATE_CACHE_RATE,
        flops=2 * products,
        # A small image's producer shared out its channels, which are then in the right core's cache.
        cuts=[0, 3, 1, 2] if output.extent(range(2, x.rank)) <= 256 else [0, 1, 2, 3],
        banding=Banding(Rows(output, 2), spans, formula.row_reads(2) | reads, channels=3) if sweeps else None,
    )
