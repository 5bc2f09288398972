"""Convolutions and linear layers: their algorithm, their blocks and the order of their weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowtide.ir import Sliding
from lowtide.ir.memory import align, ceil_div
from lowtide.ir.types import INT8, INT16
from lowtide.kernels.abi import Region
from lowtide.kernels.place.views import View, weights
from lowtide.micro.code import WORD
from lowtide.micro.machine.dsp import Dsp
from lowtide.micro.plan.formula import Sums, stored_magnitude
from lowtide.micro.plan.stages import CHANNEL, PIXEL, Depthwise, Product

MOST_SUM = 2**30  # which leaves room for a bias
_CHANNEL_GRANULE = 8  # a block of channels is whole vectors and whole tiles
_MOST_BLOCK_CHANNELS = 64
_MOST_BLOCK_SUMS = 512
_MOST_PATCH_BYTES = 2048  # unless one tile needs more
_MOST_DEPTHWISE_TAPS = 81  # they are written out


@dataclass(frozen=True)
class Layer:
    """`weights` are stored integers, by output, row, pixel and channel. `scales` and `bias` are by output."""

    source: View
    weights: np.ndarray
    scales: np.ndarray
    bias: np.ndarray
    windows: tuple[Sliding, Sliding]
    groups: int

    @property
    def pixels(self) -> int:
        return int(self.windows[1].output_size(self.source.sizes[PIXEL]))

    @cached_property
    def bounds(self) -> np.ndarray:
        return np.abs(self.weights.astype(np.int64)).sum((1, 2, 3)) * stored_magnitude(self.source)

    @property
    def shift(self) -> int:
        return sum_shift(int(self.bounds.max()))

    def sums(self) -> Sums:
        assert self.source.quant
        shift = self.shift
        correction = self.weights.sum((1, 2, 3), np.int64) * -self.source.quant.zero_point
        steps = self.scales * self.source.quant.scale * 2**shift
        return Sums(steps, (self.bounds >> shift) + 2 * bool(shift), np.rint(correction / 2**shift), self.bias)

    def padding(self) -> View | None:
        if not any(any(window.pad) for window in self.windows):
            return None
        assert self.source.quant
        size = (self.source.sizes[PIXEL] - 1) * int(self.source.strides[PIXEL]) + self.source.sizes[CHANNEL]
        row = np.full(size if any(self.windows[0].pad) else self.source.sizes[CHANNEL], self.source.quant.zero_point)
        return weights(row.shape, self.source.dtype, lambda: row)


def sum_shift(bound: int) -> int:
    """The bits that sums must lose to fit."""
    return (bound // MOST_SUM).bit_length()


def _padded(values: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    extra = align(values.shape[axis], multiple) - values.shape[axis]
    return np.pad(values, [(0, extra * (at == axis)) for at in range(values.ndim)])


def _depthwise(layer: Layer, isa: Dsp, is_contiguous: bool) -> Depthwise:
    lanes = isa.lanes if is_contiguous else 1
    taps = _padded(layer.weights.reshape(layer.groups, -1), 0, lanes)
    packed = taps.reshape(-1, lanes, taps.shape[1]).transpose(0, 2, 1)
    together = 2 if layer.weights.min() > np.iinfo(INT8).min else 1
    view = weights(packed.shape, INT8, lambda: packed)
    return Depthwise(layer.source, view, layer.padding(), layer.windows, lanes, together)


def _even_block(size: int, most: int, granule: int) -> int:
    """A whole number of granules, for the fewest and most even blocks."""
    most = max(most - most % granule, granule)
    return align(ceil_div(size, ceil_div(size, most)), granule)


def _product(layer: Layer, isa: Dsp, shift: int) -> Product:
    source, outputs = layer.source, len(layer.weights) // layer.groups
    channels, terms = layer.weights.shape[-1], layer.weights[0].size
    dtype = INT16 if shift else isa.patch_dtype(source.dtype, layer.pixels)
    step, tile = isa.step(dtype), isa.tile(layer.pixels, bool(shift))
    depth = align(terms, step)
    # Terms past the last meet weights of zero. They may be read from the workspace, but not from the caller's memory.
    may_read_steps = depth == terms or source.buffer.region == Region.ARENA
    is_pointwise = all(window.size == 1 and not any(window.pad) for window in layer.windows)
    gathers = not (is_pointwise and dtype == source.dtype and may_read_steps)
    widens_words = dtype != source.dtype and isa.lanes == 1 and channels % WORD == 0

    packed = _padded(_padded(layer.weights.reshape(layer.groups, outputs, terms), 2, step), 1, tile[1])
    packed = packed.reshape(layer.groups, -1, tile[1], depth // step, step).transpose(0, 1, 3, 2, 4)
    packed = packed[..., list(isa.term_order(dtype, widens_words))]

    most_pixels = _MOST_PATCH_BYTES // (depth * dtype.itemsize) if gathers else layer.pixels
    block_channels = _even_block(outputs, _MOST_BLOCK_CHANNELS, _CHANNEL_GRANULE)
    most_pixels = min(most_pixels, _MOST_BLOCK_SUMS // block_channels)
    block_pixels = min(_even_block(layer.pixels, most_pixels, tile[0]), layer.pixels)
    return Product(
        source,
        weights(packed.shape, INT8, lambda: packed),
        layer.padding(),
        layer.windows,
        layer.groups,
        depth,
        dtype,
        gathers,
        widens_words,
        tile,
        (block_pixels, block_channels),
        shift,
    )


def is_per_channel(layer: Layer) -> bool:
    outputs, *window, channels = layer.weights.shape
    is_small = math.prod(window) <= _MOST_DEPTHWISE_TAPS and not layer.shift
    return channels == 1 and outputs == layer.groups > 1 and is_small


def plan_layer(layer: Layer, isa: Dsp, is_contiguous: bool) -> Depthwise | Product:
    """`is_contiguous`: the formula can take a vector of channels at once."""
    if is_per_channel(layer):
        return _depthwise(layer, isa, is_contiguous)
    return _product(layer, isa, layer.shift)
