"""Giving each window its plainest form."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from lowtide.ir import Adaptive, Node, Sliding, Window, build, ops
from lowtide.ir.dims import Dim, static
from lowtide.ir.windows import covers_axis

_IDENTITY = Sliding(1)


def absorb_padding(node: Node) -> Node | None:
    """Explicit padding that holds what a window's own padding stands for becomes that padding."""
    padded, *parameters = node.inputs
    op: Any = node.op
    is_pool = isinstance(op, ops.Pool)
    neutral = -math.inf if is_pool and op.kind == "max" else 0
    if not isinstance(padded.op, ops.Pad) or padded.op.value != neutral or padded.inputs[0].quant:
        return None
    axes = op.axes if is_pool else op.spatial_axes
    windows = list(op.windows)
    for axis, (before, after) in enumerate(padded.op.pads):
        if (before, after) == (0, 0):
            continue
        if axis not in axes or not isinstance(before, int) or not isinstance(after, int):
            return None
        index = axis if is_pool else axes.index(axis)
        window = windows[index]
        if not isinstance(window, Sliding):
            return None
        window = replace(window, pad=(window.pad[0] + before, window.pad[1] + after))
        if is_pool and op.kind == "average" and op.divisor is None:
            window = replace(window, counted=(window.counted[0] + before, window.counted[1] + after))
        # Every window must still meet the data.
        if max(window.pad) >= window.span or (is_pool and window.dilation > 1) or padded.inputs[0].shape[axis] == 0:
            return None
        windows[index] = window
    return build.apply(replace(op, windows=tuple(windows)), padded.inputs[0], *parameters)


def _plain(window: Window, length: Dim) -> Window:
    if isinstance(window, Adaptive):
        if window.outputs == length:
            return _IDENTITY
        is_static = isinstance(length, int) and isinstance(window.outputs, int)
        return (window.as_sliding(static(length)) or window) if is_static else window
    if isinstance(length, int):
        window = window.trimmed(length)
        if window.output_size(length) == 1 and window.overhang(length) >= 0:
            window = replace(window, stride=1)
    return replace(window, dilation=1) if window.size == 1 else window


def plain_pool(node: Node) -> Node | None:
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.Pool)
    plain = {axis: _plain(window, x.shape[axis]) for axis, window in enumerate(op.windows) if window}
    windows = {axis: window for axis, window in plain.items() if window != _IDENTITY}
    if op.divisor and not windows:
        result = None if x.quant or node.quant else build.binary("div", x, op.divisor)
    elif not op.divisor and all(covers_axis(window, x.shape[axis]) for axis, window in windows.items()):
        result = build.reduce("max" if op.kind == "max" else "mean", x, list(windows), node.quant)
    else:
        result = build.pool(op.kind, x, windows, op.divisor, node.quant)
    return result if result and result.type == node.type and (result.op, result.inputs) != (op, node.inputs) else None


def plain_indices(node: Node) -> Node | None:
    """Windows that change nothing stay, because their axes count in the numbering."""
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.PoolIndices)
    windows = tuple(window and _plain(window, length) for window, length in zip(op.windows, x.shape, strict=True))
    return None if windows == op.windows else build.apply(ops.PoolIndices(windows), x)
