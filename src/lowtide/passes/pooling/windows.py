"""Rewrites of one window, for maxima and averages alike."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lowtide.ir import build
from lowtide.ir.dims import static
from lowtide.ir.graph import Node
from lowtide.ir.windows import Sliding, Window
from lowtide.passes.masks import may_be_infinite
from lowtide.passes.pooling.geometry import active_windows, pool_of, sliding_windows
from lowtide.passes.pooling.limits import PoolLimits
from lowtide.passes.pooling.movement import repool, span_of, split_axis, subsample

# More runs than this cost more as separate pools than as one matrix product.
FEW_RUNS = 12


def only_window(node: Node) -> tuple[int, Window, int] | None:
    """The axis, window and length of a pool over one static axis."""
    match list(active_windows(node).items()):
        case [(axis, window)] if isinstance(node.inputs[0].shape[axis], int) and isinstance(node.shape[axis], int):
            return axis, window, static(node.inputs[0].shape[axis])
    return None


def _neutral(node: Node) -> float:
    return -math.inf if pool_of(node).kind == "max" else 0.0


def pad_explicitly(node: Node, limits: PoolLimits) -> Node | None:
    """Store the padding that can be stored: a maximum's as -inf, and what an average counts as zeros."""
    pool = pool_of(node)
    windows, pads = active_windows(node), {}
    for axis, window in sliding_windows(node).items():
        pads[axis] = window.pad if pool.kind == "max" or pool.divisor else window.counted
        left = (window.pad[0] - pads[axis][0], window.pad[1] - pads[axis][1])
        windows[axis] = replace(window, pad=left, counted=(0, 0))
    padded = build.pad(node.inputs[0], pads, _neutral(node))
    return None if padded is node.inputs[0] else repool(node, padded, windows)


def requantize_afterwards(node: Node, limits: PoolLimits) -> Node | None:
    pool, (x,) = pool_of(node), node.inputs
    pooled = build.pool(pool.kind, x, active_windows(node), pool.divisor, x.quant)
    return build.as_type_of(node, pooled)


def pool_rows(node: Node, limits: PoolLimits) -> Node | None:
    """Windows that do not overlap each lie in one row of `stride` cells, and pooling a row needs no stride."""
    if not (found := only_window(node)):
        return None
    axis, window, _ = found
    pool = pool_of(node)
    if not isinstance(window, Sliding) or window.span > window.stride:
        return None
    if pool.kind == "average" and not pool.divisor and window.counted != window.pad:
        return None
    cells = span_of(node.inputs[0], axis, -window.pad[0], static(node.shape[axis]) * window.stride, _neutral(node))
    rows = build.slice_axis(split_axis(cells, axis, window.stride), axis + 1, 0, window.span)
    row_window = Sliding(window.size, dilation=window.dilation)
    return build.reshape(repool(node, rows, {axis + 1: row_window} if window.size > 1 else {}), node.shape)


def subsample_afterwards(node: Node, limits: PoolLimits) -> Node | None:
    """Pool at a stride that divides the real one, and keep every few outputs."""
    if not (found := only_window(node)) or not isinstance(window := found[1], Sliding):
        return None
    axis = found[0]
    stride = max(step for step in range(1, limits.max_stride + 1) if window.stride % step == 0)
    dense = repool(node, node.inputs[0], {axis: replace(window, stride=stride)})
    return subsample(dense, axis, 0, static(node.shape[axis]), window.stride // stride)


def shifted_maxima(node: Node, limits: PoolLimits) -> Node | None:
    """Each maximum of a tensor and its own shifted copy doubles the window, at any dilation."""
    if not (found := only_window(node)) or not isinstance(window := found[1], Sliding):
        return None
    if pool_of(node).kind != "max":
        return None
    axis, outputs = found[0], static(node.shape[found[0]])
    stride = window.stride if outputs > 1 else window.dilation
    common = math.gcd(stride, window.dilation)
    stride, dilation = stride // common, window.dilation // common
    length = (outputs - 1) * stride + (window.size - 1) * dilation + 1
    x = span_of(node.inputs[0], axis, -window.pad[0], (length - 1) * common + 1, -math.inf)
    x = subsample(x, axis, 0, length, common)
    if common > 1 and dilation == 1:
        return repool(node, x, {axis: Sliding(window.size, stride)})
    covered = 1
    while covered < window.size:
        added = min(covered, window.size - covered)
        length -= added * dilation
        near, far = build.slice_axis(x, axis, 0, length), build.slice_axis(x, axis, added * dilation, length)
        x = build.binary("maximum", near, far, x.quant)
        covered += added
    return repool(node, subsample(x, axis, 0, outputs, stride), {})


def _even_runs(window: Window, length: int) -> list[range]:
    """The outputs, cut wherever the number of cells, the divisor or the distance between windows changes."""
    first, count = window.cells(length)
    kinds = list(zip(count.tolist(), window.divisors(length).tolist(), strict=True))
    gaps = np.diff(first).tolist()
    runs, start = [], 0
    for index in range(1, len(kinds)):
        if kinds[index] != kinds[start] or not 0 < gaps[index - 1] == gaps[start]:
            runs.append(range(start, index))
            start = index
    return [*runs, range(start, len(kinds))]


def split_bins(node: Node, limits: PoolLimits) -> Node | None:
    """Pool each run of evenly spaced, equally long windows from a slice of its own, without padding."""
    if not (found := only_window(node)):
        return None
    axis, window, length = found
    pool, (first, count) = pool_of(node), window.cells(length)
    runs = _even_runs(window, length)
    if not count.all() or (len(runs) == 1 and isinstance(window, Sliding) and window.pad == (0, 0)):
        return None
    divisors, parts = window.divisors(length), []
    for run in runs:
        start, cells = int(first[run[0]]), int(count[run[0]])
        even = Sliding(cells, int(first[run[1]]) - start if len(run) > 1 else 1, window.dilation)
        x = build.slice_axis(node.inputs[0], axis, start, int(first[run[-1]]) - start + even.span)
        divisor = pool.divisor or (int(divisors[run[0]]) if divisors[run[0]] != cells else None)
        if even.is_identity and not divisor:
            parts.append(repool(node, x, {}))
        else:
            parts.append(build.pool(pool.kind, x, {axis: even}, divisor, node.quant))
    return build.concat(parts, axis, node.quant)


def split_few_bins(node: Node, limits: PoolLimits) -> Node | None:
    """For more, a matrix product is quicker, but its zeros would turn one infinity into a row of NaN."""
    if not (found := only_window(node)):
        return None
    is_best = len(_even_runs(*found[1:])) <= FEW_RUNS or may_be_infinite(node.inputs[0])
    return split_bins(node, limits) if is_best else None
