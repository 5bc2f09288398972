"""Depthwise convolution, with vectors across the channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.ir import Sliding
from lowtide.ir.dims import Symbolic, static, usual
from lowtide.ir.memory import ceil_div
from lowtide.ir.types import FLOAT32
from lowtide.kernels.machine.instruction_set import InstructionSet
from lowtide.kernels.place.views import View, weights
from lowtide.kernels.plan.formula import Formula
from lowtide.kernels.plan.stage import Access, Stage, WorkAxis, in_step
from lowtide.kernels.plan.sweeps import RowTiling, Sweep, even_tile, stretches
from lowtide.kernels.processor import Processor

MAX_WIDTH = 128  # the last axis's taps are unrolled
MAX_PADDING = 24  # and each tile that touches its padding has code of its own
_SMALL_IMAGE = 256  # pixels
_EDGE_OUTPUTS = 4  # in a tile at the end of a dynamic row, of which some may be wasted


@dataclass(frozen=True)
class DepthwisePlan:
    """`sweeps` walk every spatial axis but the last, `across`, on which a tile of outputs is summed at once."""

    formula: Formula
    x: View
    packed: View
    windows: Sequence[Sliding]
    sweeps: Sequence[Sweep]
    across: Sweep
    tiling: RowTiling


def _skipped_taps(window: Sliding, length: int) -> np.ndarray:
    """For each output, how many first taps fall in the padding."""
    firsts, _ = window.cells(length)
    return (firsts + window.pad[0] - np.arange(len(firsts)) * window.stride) // window.dilation


def _packed(formula: Formula, x: View, weight: np.ndarray, bias: np.ndarray, lanes: int) -> View:
    """For each vector of channels: the bias, then every tap."""
    channels, (gain, shift) = len(weight), formula.folding

    def content() -> np.ndarray:
        taps, start = weight * (gain * (x.quant.scale if x.quant else 1)), bias * gain + shift
        rows = np.concatenate([start.reshape(channels, 1), taps.reshape(channels, -1)], axis=1)
        return np.pad(rows, [(0, -channels % lanes), (0, 0)]).reshape(-1, lanes, rows.shape[1]).swapaxes(1, 2)

    return weights((ceil_div(channels, lanes), 1 + weight[0].size, lanes), FLOAT32, content)


def _widest_tile(x: View, across: Sliding, isa: InstructionSet) -> int:
    """As many sums as there are registers left."""
    taps = min(across.size, isa.registers // 3)
    temporaries = 3 + (2 if x.quant else 0) + (2 if isa.lanes == 4 else 0)
    return min(max(isa.registers - taps - temporaries, 1), isa.depthwise_outputs)


def _tiling(x: View, window: Sliding, isa: InstructionSet) -> RowTiling:
    length, widest = x.shape[-1], _widest_tile(x, window, isa)
    if isinstance(length, Symbolic):
        tile = min(_EDGE_OUTPUTS, widest)
        return RowTiling(tile, wide=widest // tile)
    tile = even_tile(static(window.output_size(length)), widest)
    return RowTiling(tile, stretches(window, length, tile, _skipped_taps(window, length)))


def is_small_image(output: View) -> bool:
    """Its producer then shared out its channels, which are in the right core's cache."""
    return usual(output.extent(range(2, output.rank))) <= _SMALL_IMAGE


def depthwise_stage(
    formula: Formula, x: View, weight: np.ndarray, bias: np.ndarray, windows: Sequence[Sliding], processor: Processor
) -> Stage:
    """`x` is N, C, spatial... with contiguous channels. Quantized values are summed as floats, in steps."""
    output, lanes, model, last = formula.output, processor.isa.lanes, processor.model, x.rank - 1
    spatial = list(enumerate(windows, 2))
    *sweeps, across = (Sweep(axis, window, x.shape[axis]) for axis, window in spatial)
    tiling = _tiling(x, windows[-1], processor.isa)
    plan = DepthwisePlan(formula, x, _packed(formula, x, weight, bias, lanes), windows, sweeps, across, tiling)
    work = [
        WorkAxis.over("images", output, (0,)),
        WorkAxis.over("rows", output, (2,) if sweeps else ()),
        tiling.work(last, output.shape[last], is_shared=not sweeps),
        WorkAxis.over("channels", output, (1,), lanes),
    ]
    reaches = [sweep.reach for sweep in (*sweeps, across)]
    products = output.size * math.prod(window.size for window in windows)
    instructions = (usual(products) + output.usual_size * formula.cost) / lanes
    return Stage(
        "depthwise",
        plan,
        output,
        work,
        [Access(x, [*in_step((0, 1)), *reaches]), Access(plan.packed), *formula.accesses],
        cycles=instructions / model.arithmetic_rate + x.nbytes / model.private_rate,
        flops=2 * products,
        sharing=("images", "channels", "rows", "tiles") if is_small_image(output) else (),
        row_axis=2 if sweeps else None,
        sliced_by="channels" if sweeps else None,
    )
