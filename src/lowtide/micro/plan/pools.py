"""Pools and reductions, which are both a window on each of two axes."""

from __future__ import annotations

import numpy as np

from lowtide.ir import Node, Sliding, ops
from lowtide.ir.types import FLOAT32, INT32
from lowtide.ir.windows import Window
from lowtide.kernels.place.views import View, weights
from lowtide.micro.plan.formula import Sums, stored_magnitude
from lowtide.micro.plan.layers import sum_shift
from lowtide.micro.plan.stages import PIXEL, POINT, ROW, Bins, Pool, Read
from lowtide.micro.plan.tensors import Algorithm, Tensors


def pooled_windows(node: Node) -> dict[int, Window]:
    if isinstance(node.op, ops.Reduce):
        return {axis: Sliding(node.inputs[0].type.sizes[axis]) for axis in node.op.axes}
    assert isinstance(node.op, ops.Pool | ops.PoolIndices)
    return {axis: window for axis, window in enumerate(node.op.windows) if window}


def _factors(op: ops.Pool | ops.Reduce, windows: tuple[Window, Window], lengths: tuple[int, int]) -> np.ndarray:
    """What each output's sum is multiplied by."""
    if op.kind not in ("average", "mean"):
        return np.array(1.0)
    if isinstance(op, ops.Pool) and op.divisor:
        return np.array(1 / op.divisor)
    divisors = [window.divisors(length) for window, length in zip(windows, lengths, strict=True)]
    rows, pixels = (np.maximum(it[:1] if (it == it[0]).all() else it, 1) for it in divisors)
    return 1 / np.outer(rows, pixels)[None, :, :, None]


def bin_table(bins: Bins) -> View:
    entries = np.stack([bins.first, bins.count], 1)
    return weights(entries.shape, INT32, lambda: entries)


def _plan_pool(node: Node, source: View, windows: tuple[Window, Window]) -> tuple[Pool, Sums | None]:
    assert isinstance(node.op, ops.Pool | ops.Reduce)
    kind = "sum" if node.op.kind in ("average", "mean") else node.op.kind
    lengths = source.sizes[ROW], source.sizes[PIXEL]
    bins = Bins.of(windows[0], lengths[0]), Bins.of(windows[1], lengths[1])
    tables, factors = (bin_table(bins[0]), bin_table(bins[1])), _factors(node.op, windows, lengths)
    has_empty_maximum = kind != "sum" and not all(axis.count.all() for axis in bins)  # which is infinite
    if not source.quant or has_empty_maximum or kind == "prod":
        shape = (source.shape[0], len(bins[0].count), len(bins[1].count), source.shape[-1])
        view = weights(np.shape(factors) or (1,) * 4, FLOAT32, lambda: factors).broadcast(shape)
        return Pool(source, kind, bins, tables, factors=view), None
    cells = int(bins[0].count.max()) * int(bins[1].count.max()) if kind == "sum" else 1
    shift = sum_shift(cells * stored_magnitude(source))
    bound = (cells * stored_magnitude(source) >> shift) + bool(shift)
    return Pool(source, kind, bins, tables, shift), Sums(factors * source.quant.scale * 2**shift, np.array(bound))


def pool_algorithm(tensors: Tensors, node: Node) -> Algorithm:
    view, windows = tensors.view(node.inputs[0]), pooled_windows(node)
    others = [axis for axis in view.order if axis not in windows]
    *_, rows, pixels = ((), *((axis,) for axis in view.order if axis in windows))
    axes = [others[:-1], rows, pixels, others[-1:]]
    source = tensors.along(view, axes)
    plan, sums = _plan_pool(node, source, (windows[rows[0]] if rows else POINT, windows[pixels[0]]))
    return Algorithm(node.op.name, axes, lambda _: plan, sums, [Read(source, plan.bins[0])], True)
