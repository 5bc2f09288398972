"""Whether a convolution gains from Winograd, and with which transforms."""

from __future__ import annotations

import itertools
import math
from functools import cache, partial
from statistics import fmean

from lowtide.ir import Sliding
from lowtide.ir.dims import Shape, lower_bound, upper_bound, usual
from lowtide.ir.memory import ceil_div
from lowtide.ir.types import FLOAT32
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.plan.balancing import product_cycles
from lowtide.kernels.plan.tiles import ProductShape, choose_tile, with_weights
from lowtide.kernels.plan.winograd.exact import LARGEST_EXACT, SUM_BITS, ExactTransform, is_exact, word_microkernel
from lowtide.kernels.plan.winograd.transform import LARGEST, Tiling, Transform, transform_cycles
from lowtide.kernels.processor import Processor

_MAX_POSITIONS = 36  # rounding errors grow quickly with the size of the transform
_LARGEST_IN_BFLOAT16 = 4  # cells on an axis. Errors are then 1.6 times those of direct convolution
_WORTHWHILE = 0.9  # of the time that direct convolution takes
_LEAST_CHANNELS = 8
_MAX_TAPS = 7
# Of a dynamic image's usual sides, within its bounds: the choice must not rest on one size that tiles well.
_SCALES = (0.5, 0.8, 1, 1.15, 1.45, 2)
# In the innermost loop of a product whose filters are transformed in registers.
_LIVE_TEMPORARIES = 8
_LIVE_PREFETCHES = 2
_LIVE_LOOP_CYCLES = 2


def tiles_at_once(processor: Processor, tiling: Tiling) -> int:
    return (processor.isa.registers - _LIVE_TEMPORARIES) // tiling.across.size


def live_cycles(processor: Processor, tiling: Tiling, tiles: int, channels: int, columns: int) -> float:
    down, across, _ = tiling
    if not 0 < tiles <= tiles_at_once(processor, tiling) or down.size == 1:
        return math.inf
    loads = down.taps * across.taps + _LIVE_PREFETCHES
    transforming = (down.taps - 1) * across.taps + (across.taps - 1) * across.size // 2
    instructions = tiles * across.size + max(loads, transforming)
    model = processor.model
    step = max(instructions / model.arithmetic_rate, model.multiply_add_latency) + _LIVE_LOOP_CYCLES
    return down.size * step * channels * ceil_div(columns, processor.isa.lanes)


def _samples(shape: Shape) -> list[tuple[int, ...]]:
    images, columns, *sides = shape
    scaled = (
        [min(max(math.ceil(usual(side) * scale), lower_bound(side)), upper_bound(side)) for side in sides]
        for scale in _SCALES
    )
    return list(dict.fromkeys((usual(images), usual(columns), *sample) for sample in scaled))


def can_transform(microkernel: Microkernel) -> bool:
    """In floats. Integers have transforms of their own, and a matrix unit outruns either kind."""
    return not (microkernel.is_integer or microkernel.widens or microkernel.needs_even_rows)


def transformed_microkernel(processor: Processor, direct: Microkernel) -> Microkernel | None:
    """For the products of a layer that would otherwise take this one."""
    return word_microkernel(processor) if direct.is_integer else direct


def _product_cycles(
    processor: Processor, microkernel: Microkernel, rows: int, columns: int, terms: int, width: int
) -> float:
    """Of one position. Its few rows wait for their weights, and so would gain nothing from pairs."""
    if rows < microkernel.heights[0]:
        return math.inf
    steps, model = ceil_div(terms, microkernel.depth), processor.model
    tile = choose_tile(model, microkernel, ProductShape(rows, columns, steps, width))
    return with_weights(model, tile.cycles, steps * microkernel.depth * columns * microkernel.right.itemsize)


def _tilings(windows: tuple[Sliding, Sliding], microkernel: Microkernel, spare_bits: int) -> list[Tiling]:
    is_float32, is_integer = microkernel.left == FLOAT32, microkernel.is_integer
    kind = ExactTransform if is_integer else Transform
    largest = LARGEST if is_float32 else LARGEST_EXACT if is_integer else _LARGEST_IN_BFLOAT16

    def transforms(taps: int) -> list[Transform]:
        most_outputs = largest - taps + 1 if taps > 1 else 1
        return [kind(outputs, taps) for outputs in range(1, most_outputs + 1)]

    pairs = itertools.product(*(transforms(window.size) for window in windows))
    tilings = (Tiling(down, across, live) for down, across in pairs for live in {False, is_float32})
    return [it for it in tilings if it.positions <= _MAX_POSITIONS and (not is_integer or is_exact(it, spare_bits))]


def _cycles_at(
    processor: Processor,
    microkernel: Microkernel,
    shape: tuple[int, ...],
    channels: int,
    tiling: Tiling,
    *,
    loops: bool,
) -> float:
    """With `loops`, filters that are transformed in registers meet the tiles a group at a time."""
    (images, columns, height, width), model = shape, processor.model
    down, across = tiling.tiles(height, width)
    tiles = images * down * across
    if tiling.live_filters:
        group = tiles_at_once(processor, tiling) if loops else tiles
        arithmetic = live_cycles(processor, tiling, group, channels, columns) * ceil_div(tiles, max(group, 1))
        products = with_weights(
            model, arithmetic, tiling.down.taps * tiling.across.taps * channels * columns * FLOAT32.itemsize
        )
    else:
        products = tiling.positions * _product_cycles(processor, microkernel, tiles, columns, channels, across)
    transforms = sum(transform_cycles(tiles * tiling.positions, count, processor) for count in (channels, columns))
    uneven = (images * down % 2) / (images * down) / 4  # threads that share rows of tiles want an even number
    return (products + transforms) * (1 + uneven)


def _cycles(processor: Processor, microkernel: Microkernel, shape: Shape, channels: int, tiling: Tiling) -> float:
    loops = not all(isinstance(size, int) for size in shape)
    return fmean(
        _cycles_at(processor, microkernel, sample, channels, tiling, loops=loops) for sample in _samples(shape)
    )


def _cycles_to_beat(processor: Processor, direct: Microkernel, shape: tuple[int, ...], terms: int) -> float:
    """Pairs get no margin in their favour, since they gain nothing while another thread shares the core."""
    images, columns, height, width = shape
    rows = images * height * width
    if rows < direct.heights[0]:
        return math.inf
    steps = ceil_div(terms, direct.depth)
    plain = _product_cycles(processor, direct, rows, columns, terms, width)
    return min(_WORTHWHILE * plain, product_cycles(processor, direct, ProductShape(rows, columns, steps, width)))


@cache
def choose_tiling(
    processor: Processor,
    shape: Shape,
    channels: int,
    windows: tuple[Sliding, Sliding],
    direct: Microkernel,
    spare_bits: int = SUM_BITS,
) -> Tiling | None:
    """The transforms that beat the `direct` microkernel by most, counting arithmetic and the weights' traffic.

    `spare_bits` are those of integer sums.
    """
    if channels < _LEAST_CHANNELS or any(
        w.stride > 1 or w.dilation > 1 or w.size == 2 or w.size > _MAX_TAPS for w in windows
    ):
        return None
    if any(max(window.pad) >= window.size for window in windows):  # the guard needs a pixel in each window
        return None
    microkernel = transformed_microkernel(processor, direct)
    if microkernel is None or channels % microkernel.depth:
        return None
    taps = windows[0].size * windows[1].size
    cycles = partial(_cycles, processor, microkernel, shape, channels)
    best = min(_tilings(windows, microkernel, spare_bits), key=cycles, default=None)
    if best is None or taps == 1:
        return None
    limit = fmean(_cycles_to_beat(processor, direct, sample, channels * taps) for sample in _samples(shape))
    return best if cycles(best) < limit else None


def winograd_cycles(
    processor: Processor, shape: Shape, channels: int, windows: tuple[Sliding, Sliding], microkernel: Microkernel
) -> float:
    tiling = choose_tiling(processor, shape, channels, windows, microkernel)
    return _cycles(processor, microkernel, shape, channels, tiling) if tiling else math.inf
