"""The three stages of a Winograd convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir.dims import Dim, static, usual
from lowtide.ir.memory import ceil_div
from lowtide.ir.types import FLOAT32, INT16, INT32, DType
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.place.views import View, dense, weights
from lowtide.kernels.plan.formula import Formula
from lowtide.kernels.plan.packing import Matrices
from lowtide.kernels.plan.products import Product, product_stage
from lowtide.kernels.plan.stage import Access, Reach, Stage, WorkAxis, in_step
from lowtide.kernels.plan.walks import Run
from lowtide.kernels.plan.winograd.choice import live_cycles, tiles_at_once
from lowtide.kernels.plan.winograd.planes import Planes
from lowtide.kernels.plan.winograd.transform import Tiling, transform_cycles
from lowtide.kernels.processor import Processor

_SHARED_TILE_ROWS = 8  # with fewer, threads share the channels


@dataclass(frozen=True)
class InputTransformPlan:
    planes: Planes
    output: View
    tiling: Tiling


@dataclass(frozen=True)
class LivePlan:
    """The products, with `filters` transformed in registers, for a `group` of tiles at a time."""

    output: View
    inputs: View
    filters: View
    tiling: Tiling
    group: int


@dataclass(frozen=True)
class OutputTransformPlan:
    """`filters` serves to convolve a tile directly. Integers have none, since their transforms are exact."""

    planes: Planes
    products: View
    filters: View | None
    tiling: Tiling


def _transformed(tiles: Sequence[Dim], positions: int, channels: int, lanes: int, dtype: DType) -> View:
    """Image, tile row, tile column, position, channel. Odd strides, in vectors, spread them over the cache's sets."""
    lanes *= FLOAT32.itemsize // dtype.itemsize
    vectors = ceil_div(channels, lanes) | 1
    view = dense((*tiles, (positions * vectors | 1) * lanes), dtype)
    return replace(view, shape=(*tiles, positions, channels), strides=(*view.strides[:3], vectors * lanes, 1))


def _by_output_vector(weight: np.ndarray, lanes: int) -> View:
    """Vector of output channels, input channel, row, column, lane."""
    shape = (ceil_div(len(weight), lanes), *weight.shape[1:], lanes)

    def content() -> np.ndarray:
        missing = -len(weight) % lanes
        whole = np.pad(weight, [(0, missing), (0, 0), (0, 0), (0, 0)]) if missing else weight
        return np.moveaxis(whole.reshape(-1, lanes, *weight.shape[1:]), 1, -1)

    return weights(shape, FLOAT32, content)


def _product_stage(
    products: View, inputs: View, planes: Planes, tiling: Tiling, microkernel: Microkernel, processor: Processor
) -> Stage:
    weight = planes.weight
    shape = (tiling.positions, weight.shape[1], len(weight))
    both = np.kron(tiling.down.filter_matrix(), tiling.across.filter_matrix()).astype(np.float32)

    def filters(columns: slice) -> np.ndarray:
        # A product for each channel is too small to wake BLAS's threads, which would spin while LLVM needs the cores.
        by_channel = np.ascontiguousarray(weight[columns].reshape(-1, shape[1], both.shape[1]).transpose(1, 2, 0))
        return (both @ by_channel).swapaxes(0, 1)

    left = replace(inputs, shape=products.shape, strides=(*inputs.strides[:4], 0))
    product = Product(
        Formula(products),
        microkernel,
        left,
        [Run(shape[1], 1)],
        Matrices(shape, filters),
        (0, 1, 2),
        4,
        batch_axes=(3,),
    )
    name = f"winograd F({tiling.down.outputs}x{tiling.across.outputs})"
    return product_stage(name, product, Access(inputs, in_step(range(4))), processor)


def _frames(planes: Planes) -> list[View]:
    return [replace(planes.x, offset=planes.x.offset + frame * planes.frame_stride) for frame in range(planes.frames)]


def _sharing(tile_rows: Dim) -> tuple[str, ...]:
    return ("images", "rows", "channels") if usual(tile_rows) >= _SHARED_TILE_ROWS else ("images", "channels", "rows")


def _transform_cycles(transformed: View, processor: Processor) -> float:
    return transform_cycles(usual(transformed.extent(range(4))), static(transformed.shape[4]), processor)


def _input_stage(planes: Planes, output: View, tiling: Tiling, processor: Processor) -> Stage:
    channels, (top, left) = planes.x.shape[1], (window.pad[0] for window in planes.windows)
    lanes = processor.isa.lanes * (2 if output.dtype == INT16 else 1)
    work = [
        WorkAxis.over("images", output, (0,)),
        WorkAxis.over("rows", output, (1,)),
        WorkAxis("channels", (4,), channels, lanes),
    ]
    tile = [
        Reach(0, 0),
        Reach(2, 1, tiling.down.size, tiling.down.outputs, top),
        Reach(3, 2, tiling.across.size, tiling.across.outputs, left),
    ]
    return Stage(
        "winograd input",
        InputTransformPlan(planes, output, tiling),
        output,
        work,
        [Access(x, [*tile, Reach(1, 4, pad=frame * channels)]) for frame, x in enumerate(_frames(planes))],
        cycles=_transform_cycles(output, processor),
        sharing=_sharing(output.shape[1]),
        row_axis=1,
        sliced_by="channels",
        lanes=lanes,
    )


def _live_stage(output: View, inputs: View, filters: View, tiling: Tiling, processor: Processor) -> Stage:
    channels, tiles = static(inputs.shape[4]), output.extent(range(3))
    group = tiles if isinstance(tiles, int) else tiles_at_once(processor, tiling)
    has_one_image = output.shape[0] == 1 and isinstance(tiles, int)
    return Stage(
        f"winograd F({tiling.down.outputs}x{tiling.across.outputs}) live",
        LivePlan(output, inputs, filters, tiling, group),
        output,
        [WorkAxis.over("columns", output, (4,), processor.isa.lanes)],
        [Access(inputs, in_step(range(4))), Access(filters)],
        cycles=live_cycles(processor, tiling, group, channels, static(output.shape[4])) * ceil_div(usual(tiles), group),
        flops=2 * output.size * channels,
        row_axis=1 if has_one_image else None,
        sliced_by="columns" if has_one_image else None,
    )


def _output_stage(planes: Planes, products: View, filters: View | None, tiling: Tiling, processor: Processor) -> Stage:
    formula, output, (down, across, _) = planes.formula, planes.formula.output, tiling
    work = [
        WorkAxis.over("images", output, (0,)),
        WorkAxis("rows", (2,), products.shape[1], unit=down.outputs),
        WorkAxis.over("channels", output, (1,), processor.isa.lanes),
    ]
    tiles = [Reach(0, 0), Reach(1, 2, unit=down.outputs), Reach(2, 3, unit=across.outputs), Reach(4, 1)]
    # The guard looks at the input, and so does a tile that is convolved directly.
    windows = [Reach(axis, axis, window.size, pad=window.pad[0]) for axis, window in enumerate(planes.windows, 2)]
    frames = [Access(x, [Reach(0, 0), *windows]) for x in _frames(planes)] if filters else []
    return Stage(
        "winograd output",
        OutputTransformPlan(planes, products, filters, tiling),
        output,
        work,
        [*frames, Access(products, tiles), *formula.accesses],
        cycles=_transform_cycles(products, processor) + formula.cycles(processor),
        sharing=_sharing(products.shape[1]),
        row_axis=2,
        sliced_by="channels",
    )


def winograd_stages(planes: Planes, tiling: Tiling, microkernel: Microkernel, processor: Processor) -> list[Stage]:
    weight, (images, _, *sizes) = planes.weight, planes.formula.output.shape
    tiles = (images, *tiling.tiles(*sizes))
    sums = INT32 if microkernel.is_integer else FLOAT32
    products = _transformed(tiles, tiling.positions, len(weight), processor.isa.lanes, sums)
    inputs = _transformed(tiles, tiling.positions, weight.shape[1], processor.isa.lanes, microkernel.left)
    filters = _by_output_vector(weight, processor.isa.lanes)
    filters.buffer.is_cold = not tiling.live_filters
    if tiling.live_filters:
        multiply = _live_stage(products, inputs, filters, tiling, processor)
    else:
        multiply = _product_stage(products, inputs, planes, tiling, microkernel, processor)
    return [
        _input_stage(planes, inputs, tiling, processor),
        multiply,
        _output_stage(planes, products, None if microkernel.is_integer else filters, tiling, processor),
    ]
