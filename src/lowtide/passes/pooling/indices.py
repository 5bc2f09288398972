"""A max pool's indices, from gathers, comparisons and selects."""

from __future__ import annotations

import math

import numpy as np

from lowtide.ir import build, ops
from lowtide.ir.dims import product
from lowtide.ir.graph import Node
from lowtide.ir.types import INT32, INT64
from lowtide.ir.windows import Sliding, Window
from lowtide.passes.pooling.limits import PoolLimits

_LOSER = -(1 << 30)


def batch_indices(node: Node, limits: PoolLimits) -> Node | None:
    """Give the indices of an unbatched or a 1-d pool the N, C, H, W form, which numbers the cells alike."""
    assert isinstance(node.op, ops.PoolIndices)
    (x,), axes = node.inputs, node.op.axes
    if not limits.indices or axes != tuple(range(x.rank - len(axes), x.rank)):
        return None
    rank = min((rank for rank in limits.spatial_ranks if rank >= len(axes)), default=0)
    leading, added = x.shape[: axes[0]], rank - len(axes)
    if not rank or (len(leading) == 2 and not added):
        return None
    image = build.reshape(x, (product(leading[:-1]), product(leading[-1:]), *(1,) * added, *x.shape[axes[0] :]))
    windows = (None, None, *(Sliding(1),) * added, *node.op.windows[axes[0] :])
    return build.reshape(build.apply(ops.PoolIndices(windows), image), node.shape)


def _gathered(x: Node, axis: int, cells: np.ndarray) -> Node:
    """`axis` becomes two: the outputs, and the cells of each."""
    outer, inner = x.shape[:axis], x.shape[axis + 1 :]
    taken = build.apply(ops.Take(axis), x, build.constant(cells.ravel(), INT32))
    return build.reshape(taken, (*outer, *cells.shape, *inner))


def _window_cells(window: Window, length: int) -> np.ndarray:
    """Each output's cells. A short window repeats its last one, which changes no outcome."""
    first, count = window.cells(length)
    taps = np.minimum(np.arange(max(count.max(), 1)), np.maximum(count[:, None] - 1, 0))
    return np.clip(first[:, None] + taps * window.dilation, 0, length - 1)


def _winning_index(values: Node, peak: Node, positions: Node, axis: int) -> Node:
    """One maximum settles it: a NaN's key is its position, and a peak's is below zero and falls with its position."""
    key = build.where(build.binary("eq", values, peak), build.binary("sub", -1, positions), _LOSER)
    if not values.quant:
        key = build.where(build.binary("eq", values, values), key, positions)
    best = build.reduce("max", key, [axis])
    return build.binary("maximum", best, build.binary("sub", -1, best))


def compare_and_select(node: Node, limits: PoolLimits) -> Node | None:
    """Find each window's maximum axis by axis, from the last, and carry its index along."""
    assert isinstance(node.op, ops.PoolIndices)
    (x,) = node.inputs
    windows = {axis: window for axis, window in enumerate(node.op.windows) if window}
    lengths = {axis: length for axis in windows if isinstance(length := x.shape[axis], int)}
    if len(lengths) < len(windows) or math.prod(lengths.values()) >= -_LOSER:
        return None
    index: Node | None = None
    step, first_cell, is_empty = 1, np.array(0), np.array(False)
    for axis in reversed(windows):
        cells = _window_cells(windows[axis], lengths[axis])
        values = _gathered(x, axis, cells)
        positions = build.constant((cells * step).reshape(cells.shape + (1,) * (x.rank - axis - 1)), INT32)
        if index:
            positions = build.binary("add", _gathered(index, axis, cells), positions)
        peak, shape = build.reduce("max", values, [axis + 1]), ops.replaced(x.shape, axis, len(cells))
        index = build.reshape(_winning_index(values, peak, positions, axis + 1), shape)
        x = build.reshape(peak, shape)
        first, count = (ops.along(part, axis, x.rank) for part in windows[axis].cells(lengths[axis]))
        first_cell, is_empty = first_cell + first * step, is_empty | (count == 0)
        step *= lengths[axis]
    assert index
    if is_empty.any():  # PyTorch then gives the place where the window would begin
        index = build.where(build.constant(is_empty), build.constant(first_cell, INT32), index)
    return build.cast(index, INT64)
