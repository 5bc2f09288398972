"""Depthwise convolution of bytes, on the dot product: a lane holds one channel's cells in four lines of the window."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.ir import Sliding
from lowtide.ir.memory import ceil_div
from lowtide.ir.types import FLOAT32, INT8
from lowtide.kernels.place.views import View, lookup_table, weights
from lowtide.kernels.plan.depthwise import is_small_image
from lowtide.kernels.plan.filters import Filters
from lowtide.kernels.plan.formula import Formula
from lowtide.kernels.plan.stage import Access, Reach, Stage, WorkAxis, in_step
from lowtide.kernels.processor import Processor

LINES = 4  # in a lane, and so the vectors of sums that a register of bytes feeds
_TEMPORARIES = 6
_MOST_TAPS = 9  # on either axis. All are unrolled
_INTERLEAVING = 3  # instructions for a vector of cells


@dataclass(frozen=True)
class ByteDepthwisePlan:
    """A block of `vectors` of channels walks along a line, and keeps the cells that the next output also needs.

    `taps` is by vector of channels, column of the window and group of lines. `affine` has each vector's scales, then
    its offsets. `padding` is a register's worth of the byte that stands for zero.
    """

    formula: Formula
    x: View
    windows: Sequence[Sliding]
    taps: View
    affine: View
    padding: View
    vectors: int


def suits_bytes(channels: int, windows: Sequence[Sliding], processor: Processor) -> bool:
    dot = processor.isa.integer_microkernel
    has_dot = dot.depth == LINES <= dot.lanes and dot.left.itemsize == dot.right.itemsize == 1
    is_plane = len(windows) == 2 and windows[0].size > 1 and windows[1].dilation == 1
    return has_dot and is_plane and channels % LINES == 0 and max(window.size for window in windows) <= _MOST_TAPS


def _taps(steps: np.ndarray, lanes: int) -> View:
    channels, _, height, width = steps.shape
    shape = (ceil_div(channels, lanes), width, ceil_div(height, LINES), lanes, LINES)

    def content() -> np.ndarray:
        whole = np.pad(steps[:, 0], [(0, -channels % lanes), (0, -height % LINES), (0, 0)])
        return whole.reshape(shape[0], lanes, shape[2], LINES, width).transpose(0, 4, 2, 1, 3)

    return weights(shape, INT8, content)


def _affine(formula: Formula, x: View, filters: Filters, lanes: int) -> View:
    source, (gain, shift) = x.quant, formula.folding
    steps, scales, bias = filters.values, filters.scales, filters.dense_bias
    assert source and scales is not None

    def content() -> np.ndarray:
        factors = (scales * (source.scale * gain)).astype(np.float32)
        offsets = bias * gain + shift - steps.sum((1, 2, 3), np.int64) * source.zero_point * factors.astype(np.float64)
        return np.pad([factors, offsets], [(0, 0), (0, -len(steps) % lanes)]).reshape(2, -1, lanes).swapaxes(0, 1)

    return weights((ceil_div(len(steps), lanes), 2, lanes), FLOAT32, content)


def byte_depthwise_stage(
    formula: Formula, x: View, filters: Filters, windows: Sequence[Sliding], processor: Processor
) -> Stage:
    """`x` is N, C, H, W with contiguous channels, in the dot product's format."""
    assert x.quant
    output, isa, (down, across) = formula.output, processor.isa, windows
    groups = ceil_div(down.size, LINES)
    dots = across.size * groups
    vectors = next((count for count in (LINES, 2) if count * dots + _TEMPORARIES <= isa.registers), 1)
    taps, affine = _taps(filters.values, isa.lanes), _affine(formula, x, filters, isa.lanes)
    padding = lookup_table(np.full(LINES * isa.lanes, x.quant.zero_point, x.dtype))
    work = [
        WorkAxis.over("images", output, (0,)),
        WorkAxis.over("rows", output, (2,)),
        WorkAxis.over("channels", output, (1,), vectors * isa.lanes),
    ]
    reaches = [Reach(axis, axis, window.span, window.stride, window.pad[0]) for axis, window in enumerate(windows, 2)]
    instructions = dots + min(across.stride, across.size) * groups * _INTERLEAVING
    cycles = output.usual_size / isa.lanes * instructions / processor.model.arithmetic_rate
    return Stage(
        "depthwise",
        ByteDepthwisePlan(formula, x, windows, taps, affine, padding, vectors),
        output,
        work,
        [Access(x, [*in_step((0, 1)), *reaches]), Access(taps), Access(affine), *formula.accesses],
        cycles=cycles + formula.cycles(processor) / 2,
        flops=2 * output.size * down.size * across.size,
        sharing=("images", "channels", "rows") if is_small_image(output) else (),
        row_axis=2,
        sliced_by="channels",
        is_integer=True,
    )
