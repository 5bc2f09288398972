"""Winograd convolution: transform tiles of the input, multiply matrices, transform back. It does less arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lowtide.ir.types import FLOAT32
from lowtide.kernels.formula import Formula
from lowtide.kernels.processor import Processor
from lowtide.kernels.stage import Rows, Stage, same_rows
from lowtide.kernels.stages.packing import Matrices
from lowtide.kernels.stages.products import Product, Run, product_stage
from lowtide.kernels.stages.winograd.inputs import input_stage
from lowtide.kernels.stages.winograd.live import live_stage
from lowtide.kernels.stages.winograd.outputs import output_stage
from lowtide.kernels.stages.winograd.planes import Planes
from lowtide.kernels.stages.winograd.transform import Tiling
from lowtide.kernels.views import View, dense, weights


def _transformed(tiles: Sequence[int], positions: int, channels: int, lanes: int) -> View:
    """Image, tile row, tile column, position, channel. Odd strides, in vectors, spread them over the cache's sets."""
    vectors = -(-channels // lanes) | 1
    view = dense((*tiles, (positions * vectors | 1) * lanes), FLOAT32)
    return replace(view, shape=(*tiles, positions, channels), strides=(*view.strides[:3], vectors * lanes, 1))


def _by_output_vector(weight: np.ndarray, lanes: int) -> View:
    """Vector of output channels, input channel, row, column, lane."""
    shape = (-(-len(weight) // lanes), *weight.shape[1:], lanes)

    def content() -> np.ndarray:
        whole = np.pad(weight, [(0, -len(weight) % lanes), (0, 0), (0, 0), (0, 0)])
        return np.moveaxis(whole.reshape(-1, lanes, *weight.shape[1:]), 1, -1)

    return weights(shape, FLOAT32, content)


def _product_stage(products: View, inputs: View, weight: np.ndarray, tiling: Tiling, processor: Processor) -> Stage:
    shape = (tiling.positions, weight.shape[1], len(weight))

    def filters() -> np.ndarray:
        both = np.kron(tiling.down.filter_matrix(), tiling.across.filter_matrix()).astype(np.float32)
        return (both @ weight.transpose(2, 3, 1, 0).reshape(-1, shape[1] * shape[2])).reshape(shape)

    left = replace(inputs, shape=products.shape, strides=(*inputs.strides[:4], 0))
    product = Product(
        Formula(products), left, [Run(shape[1], 1)], Matrices(shape, filters), (0, 1, 2), 4, batch_axes=(3,)
    )
    name = f"winograd F({tiling.down.outputs}x{tiling.across.outputs})"
    return product_stage(name, product, processor, {Rows(inputs, 1): same_rows})


def winograd_stages(planes: Planes, tiling: Tiling, processor: Processor) -> list[Stage]:
    weight, (images, _, *sizes) = planes.weight, planes.formula.output.shape
    tiles = (images, *tiling.tiles(*sizes))
    products, inputs = (_transformed(tiles, tiling.positions, count, processor.lanes) for count in weight.shape[:2])
    filters = _by_output_vector(weight, processor.lanes)
    filters.buffer.is_cold = not tiling.live_filters
    if tiling.live_filters:
        multiply = live_stage(products, inputs, filters, tiling, processor)
    else:
        multiply = _product_stage(products, inputs, weight, tiling, processor)
    return [
        input_stage(planes, inputs, tiling, processor),
        multiply,
        output_stage(planes, products, filters, tiling, processor),
    ]
