"""Rewrites that bring any pool to the N, C, H, W form, one or two axes at a time."""

from __future__ import annotations

from dataclasses import replace

from lowtide.ir import build, ops
from lowtide.ir.dims import product
from lowtide.ir.graph import Node
from lowtide.ir.windows import Adaptive, Sliding, Window, covers_axis
from lowtide.passes.pooling.geometry import active_windows, pool_of
from lowtide.passes.pooling.limits import PoolLimits
from lowtide.passes.pooling.movement import repool, widened


def simplify_windows(node: Node, limits: PoolLimits) -> Node | None:
    """Even bins are a sliding window, a lone window needs no stride, and some windows do nothing."""
    (x,) = node.inputs
    current = active_windows(node)
    windows = dict(current)
    for axis, window in current.items():
        length = x.shape[axis]
        if not isinstance(length, int) or not isinstance(node.shape[axis], int):
            continue
        if isinstance(window, Adaptive):
            windows[axis] = window.as_sliding(length) or window
        elif node.shape[axis] == 1 and window.stride > limits.max_stride:
            x = build.slice_axis(x, axis, 0, max(min(window.span - window.pad[0], length), 1))
            windows[axis] = replace(window, stride=1)
    only_outer_identities = min(pool_of(node).axes, default=2) < 2 <= min(windows, default=2)
    return repool(node, x, windows) if windows != current or not windows or only_outer_identities else None


def pool_as_reduction(node: Node, limits: PoolLimits) -> Node | None:
    """A pool whose windows are whole axes is a reduction."""
    pool, (x,) = pool_of(node), node.inputs
    windows = active_windows(node)
    if pool.divisor or not all(covers_axis(window, x.shape[axis]) for axis, window in windows.items()):
        return None
    if pool.kind == "average" and "mean" in limits.reductions:
        return build.reduce("mean", x, list(windows), node.quant)
    if pool.kind == "max" and "max" in limits.reductions:
        return build.reduce("max", x, list(windows), node.quant)
    return None


def add_leading_axes(node: Node, limits: PoolLimits) -> Node | None:
    """Give an unbatched pool its N and C."""
    (x,) = node.inputs
    windows = active_windows(node)
    if min(windows) >= 2:
        return None
    missing = 2 - min(windows)
    at = 1 if missing == 1 and not isinstance(x.shape[0], int) else 0  # a dynamic batch stays first
    x = build.reshape(x, (*x.shape[:at], *(1,) * missing, *x.shape[at:]))
    return build.reshape(repool(node, x, {axis + missing: w for axis, w in windows.items()}), node.shape)


def fold_axes(node: Node, limits: PoolLimits) -> Node | None:
    """Merge the axes round one or two adjacent windows, in an order that moves no data in the target's layout."""
    (x,) = node.inputs
    windows = active_windows(node)
    first, last = min(windows), max(windows)
    if last - first > 1 or first < 2:
        return None
    pooled, between, after = [[axis] for axis in windows], list(range(2, first)), list(range(last + 1, x.rank))
    if limits.channels_last:
        groups = [[0, *between], [*after, 1], *pooled] if last > first else [[0], [*after, 1], between, *pooled]
    elif not after:
        groups = [[0], [1, *between], *pooled] if last > first else [[0], [1], between, *pooled]
    elif last == first:
        groups = [[0], [1, *between], *pooled, after]
    else:
        return None
    order = [axis for group in groups for axis in group]
    image = build.reshape(build.transpose(x, order), [product(ops.reorder(x.shape, group)) for group in groups])
    result = repool(node, image, {groups.index([axis]): window for axis, window in windows.items()})
    return build.transpose(build.reshape(result, ops.reorder(node.shape, order)), ops.inverse(order))


def fold_batch(node: Node, limits: PoolLimits) -> Node | None:
    """Images of a batch are pooled alike, so they can be more channels of one image."""
    (x,) = node.inputs
    image = build.reshape(x, (1, x.shape[0] * x.shape[1], *x.shape[2:]))
    return build.reshape(repool(node, image, active_windows(node)), node.shape)


def halve_longest_axis(node: Node, limits: PoolLimits) -> Node | None:
    """Each half of the outputs comes from the cells that it reads."""
    (x,), windows = node.inputs, active_windows(node)
    axis = max(range(1, x.rank), key=lambda axis: max(x.type.max_sizes[axis], node.type.max_sizes[axis]))
    window, length, outputs = windows.get(axis, Sliding(1)), x.shape[axis], node.shape[axis]
    if not (isinstance(window, Sliding) and isinstance(length, int) and isinstance(outputs, int)):
        return None
    halves = []
    for first, last in ((0, outputs // 2 - 1), (outputs // 2, outputs - 1)) if outputs > 1 else ((0, 0),):
        start, end = first * window.stride - window.pad[0], last * window.stride - window.pad[0] + window.span
        pad = (max(-start, 0), max(end - length, 0))
        counted = (min(window.counted[0], pad[0]), min(window.counted[1], pad[1]))
        cells = build.slice_axis(x, axis, start + pad[0], end - start - sum(pad))
        part = {axis: replace(window, pad=pad, counted=counted)} if axis in windows else {}
        halves.append(repool(node, cells, windows | part))
    return build.concat(halves, axis)


def separate_axes(node: Node, limits: PoolLimits) -> Node | None:
    """Pool some axes, then the others. That is exact for a maximum, and an average's divisor is a product."""
    windows = active_windows(node)
    if len(windows) < 2:
        return None
    axes = sorted(windows)
    if len(axes) > 2:
        early = axes[:2] if limits.channels_last else axes[-2:]
    else:
        early = [min(reversed(axes), key=lambda axis: _kept_share(node, axis))]
    return _in_two_passes(node, {axis: windows.pop(axis) for axis in early}, windows)


def _kept_share(node: Node, axis: int) -> float:
    return node.type.max_sizes[axis] / node.inputs[0].type.max_sizes[axis]


def _in_two_passes(node: Node, early: dict[int, Window], late: dict[int, Window]) -> Node:
    pool, (x,) = pool_of(node), node.inputs
    if pool.divisor is None:
        return repool(node, build.pool(pool.kind, x, early, quant=x.quant), late)
    sizes = x.type.max_sizes
    cells = product(w.size if isinstance(w, Sliding) else sizes[axis] for axis, w in early.items())
    assert isinstance(cells, int)
    return repool(node, build.pool("average", x, early, 1, widened(x.quant, cells)), late)
