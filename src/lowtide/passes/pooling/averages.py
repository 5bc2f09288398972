"""Rewrites that rest on an average being a weighted sum."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lowtide.ir import build, ops
from lowtide.ir.dims import static
from lowtide.ir.graph import Node
from lowtide.ir.types import FLOAT32, INT8, Quant
from lowtide.ir.windows import Sliding
from lowtide.passes.pooling import geometry
from lowtide.passes.pooling.limits import PoolLimits
from lowtide.passes.pooling.movement import scaled, split_axis, subsample, widened
from lowtide.passes.pooling.windows import only_window

# Up to this many cells, a float convolution is cheaper than a pool with a second pass over the data.
SMALL_FILTER = 25
FEW_TAPS = 8
MAX_MATRIX = 1 << 20


def _weights(cells: np.ndarray, divisors: np.ndarray, x: Node) -> Node:
    """Rows of zeros and ones, each over its divisor. Quantized, they are exact: the divisor goes into the scale."""
    if not x.quant:
        return build.constant(cells / ops.along(divisors, 0, cells.ndim), x.dtype)
    quant = Quant(INT8, tuple((1 / np.abs(divisors)).tolist()), axis=0 if len(divisors) > 1 else None)
    return build.constant(cells * ops.along(np.sign(divisors), 0, cells.ndim), quant=quant)


def depthwise_convolution(node: Node, limits: PoolLimits) -> Node | None:
    """An average with one divisor is a convolution of each channel with equal weights."""
    (x,) = node.inputs
    divisor, channels = geometry.uniform_divisor(node), x.shape[1]
    if geometry.pool_of(node).kind != "average" or not divisor or not isinstance(channels, int):
        return None
    if geometry.active_windows(node) != geometry.sliding_windows(node):
        return None
    windows = tuple(replace(window, counted=(0, 0)) for window in geometry.spatial_windows(node))
    sizes = [window.size for window in windows]
    # 16-bit floats would round the weights, and so bias every result alike.
    if not x.quant and (x.dtype != FLOAT32 or math.prod(sizes) > SMALL_FILTER):
        return None
    # A long stride wastes work in a convolution, which pays only where it saves rounding to the input's coarser steps.
    if node.quant == x.quant and any(window.stride > limits.max_stride for window in windows):
        return None
    weight = _weights(np.ones((channels, 1, *sizes), np.int8), np.array([divisor]), x)
    return build.apply(ops.Conv(windows, channels), x, weight, quant=node.quant)


def interleave_taps(node: Node, limits: PoolLimits) -> Node | None:
    """Lay the cells of one short window side by side along another axis: one axis fewer, and still one rounding."""
    pool, (x,) = geometry.pool_of(node), node.inputs
    windows = geometry.sliding_windows(node)
    if len(windows) < 3 or not x.quant or not pool.divisor or windows != geometry.active_windows(node):
        return None
    axis = min(windows, key=lambda axis: windows[axis].size)
    short, last = windows.pop(axis), max(windows)
    taps, wide = short.size, windows[last]
    if taps > FEW_TAPS or wide.dilation > 1 or not isinstance(x.shape[axis], int):
        return None
    x = build.pad(x, {axis: short.pad})
    cells = [subsample(x, axis, tap * short.dilation, static(node.shape[axis]), short.stride) for tap in range(taps)]
    x = build.concat([split_axis(tap, last, 1) for tap in cells], last + 1)
    x = build.reshape(x, ops.replaced(cells[0].shape, last, x.shape[last] * taps))
    windows[last] = Sliding(wide.size * taps, wide.stride * taps, pad=(wide.pad[0] * taps, wide.pad[1] * taps))
    return build.pool("average", x, windows, pool.divisor, node.quant)


def correct_divisor(node: Node, limits: PoolLimits) -> Node | None:
    """Take the plain average of each window's cells, then multiply by that count over the real divisor."""
    pool, (x,) = geometry.pool_of(node), node.inputs
    windows = geometry.active_windows(node)
    correction = np.full((1,) * x.rank, 1 / (pool.divisor or 1))
    for axis, window in windows.items():
        if isinstance(window, Sliding) and window.pad == (0, 0):
            factor = np.array([window.size if pool.divisor else 1])
        elif isinstance(length := x.shape[axis], int):
            factor = window.cells(length)[1] / (1 if pool.divisor else window.divisors(length))
        else:
            return None
        correction = correction * ops.along(factor if np.ptp(factor) else factor[:1], axis, x.rank)
    if x.quant and correction.size > 1:
        return None
    plain = {axis: replace(w, counted=(0, 0)) if isinstance(w, Sliding) else w for axis, w in windows.items()}
    if correction.size == 1 and correction.item() == 1:
        return build.pool("average", x, plain, quant=node.quant)
    averages = build.pool("average", x, plain, quant=x.quant)
    if correction.size == 1:
        return scaled(averages, correction.item(), node.quant)
    return build.binary("mul", averages, build.constant(correction, x.dtype), node.quant)


def matrix_product(node: Node, limits: PoolLimits) -> Node | None:
    """Any average along one axis is a product with a constant matrix."""
    pool, (x,) = geometry.pool_of(node), node.inputs
    if pool.kind != "average" or not (found := only_window(node)):
        return None
    axis, window, length = found
    first, count = window.cells(length)
    divisors = np.array([pool.divisor]) if pool.divisor else window.divisors(length)
    if len(first) * length > MAX_MATRIX or not divisors.all():
        return None
    tap, gap = np.divmod(np.arange(length) - first[:, None], window.dilation)
    cells = ((gap == 0) & (tap >= 0) & (tap < count[:, None])).astype(np.int8)
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    product = build.apply(ops.Linear(), build.transpose(x, order), _weights(cells, divisors, x), quant=node.quant)
    return build.transpose(product, ops.inverse(order))


def add_halves(node: Node, limits: PoolLimits) -> Node | None:
    """A long window's sum is the sum of its two halves'."""
    pool, (x,) = geometry.pool_of(node), node.inputs
    if pool.kind != "average" or not (found := only_window(node)) or not isinstance(window := found[1], Sliding):
        return None
    if window.pad != (0, 0):
        return None
    axis, divisor, halves = found[0], pool.divisor or window.size, []
    for start, size in ((0, window.size // 2), (window.size // 2, window.size - window.size // 2)):
        half = replace(window, size=size)
        cells = build.slice_axis(
            x, axis, start * half.dilation, (static(node.shape[axis]) - 1) * half.stride + half.span
        )
        halves.append(build.pool("average", cells, {axis: half}, abs(divisor), widened(x.quant, size / abs(divisor))))
    if divisor > 0:
        return build.binary("add", halves[0], halves[1], node.quant)
    total = build.binary("add", halves[0], halves[1], widened(x.quant, window.size / -divisor))
    return scaled(total, -1, node.quant)
