"""Facts about a pool's windows, for checks, rewrites and emitters."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir import ops
from lowtide.ir.dims import Dim, lower_bound, upper_bound
from lowtide.ir.graph import Node
from lowtide.ir.windows import Sliding, Window


def pool_of(node: Node) -> ops.Pool:
    """The node's pool. Indices have the limits of the maximum that they locate."""
    if isinstance(node.op, ops.PoolIndices):
        return ops.Pool("max", node.op.windows)
    assert isinstance(node.op, ops.Pool)
    return node.op


def _tidied(window: Window, length: Dim, counts: bool) -> Window:
    if not isinstance(window, Sliding):
        return window
    window = window.trimmed(length) if isinstance(length, int) else window
    return replace(
        window, dilation=window.dilation if window.size > 1 else 1, counted=window.counted if counts else (0, 0)
    )


def active_windows(node: Node) -> dict[int, Window]:
    """The windows that change something, by axis, without padding that is never read or counts that are unused."""
    pool, shape = pool_of(node), node.inputs[0].shape
    counts = pool.kind == "average" and pool.divisor is None
    windows = {axis: _tidied(window, shape[axis], counts) for axis, window in enumerate(pool.windows) if window}
    return {
        axis: window for axis, window in windows.items() if not (isinstance(window, Sliding) and window.is_identity)
    }


def sliding_windows(node: Node) -> dict[int, Sliding]:
    return {axis: window for axis, window in active_windows(node).items() if isinstance(window, Sliding)}


def spatial_windows(node: Node) -> list[Sliding]:
    """A window for each axis after N and C, of a pool that has no adaptive one."""
    windows = sliding_windows(node)
    return [windows.get(axis, Sliding(1)) for axis in range(2, node.rank)]


def counts_padding(node: Node) -> bool:
    return any(window.counted != (0, 0) for window in sliding_windows(node).values())


def has_empty_window(window: Sliding, length: Dim) -> bool:
    """At any length. Past the first few, the last windows only repeat those of a shorter one."""
    shortest = max(lower_bound(length), 1)
    lengths = range(shortest, min(upper_bound(length), shortest + window.span + window.stride) + 1)
    return window.pad != (0, 0) and not all(window.cells(each)[1].all() for each in lengths)


def uniform_divisor(node: Node) -> int | None:
    """What an average divides by, if that is the same for every output."""
    if divisor := pool_of(node).divisor:
        return divisor
    factors = []
    for axis, window in active_windows(node).items():
        length = node.inputs[0].shape[axis]
        if isinstance(window, Sliding) and window.counted == window.pad:
            factors.append(window.size)
        elif isinstance(length, int) and len(distinct := np.unique(window.divisors(length))) == 1:
            factors.append(int(distinct[0]))
        else:
            return None
    return math.prod(factors) or None


@dataclass(frozen=True)
class TorchPool:
    """The arguments of PyTorch's pooling functions."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool
    count_include_pad: bool


def _is_spelled(window: Sliding, length: Dim, ceil_mode: bool, counts: bool) -> bool:
    before = window.pad[0]
    after = min(before + window.stride - 1, window.span - 1) if ceil_mode else before
    if before > window.size // 2:
        return False
    spelled = replace(window, pad=(before, after), counted=(before, before) if counts else (0, 0))
    return window == (spelled.trimmed(length) if isinstance(length, int) else spelled)


def torch_arguments(node: Node) -> TorchPool | None:
    """The arguments that give these windows, if there are any. The node reads N, C, spatial...."""
    windows, counts = spatial_windows(node), counts_padding(node)
    for ceil_mode in (False, True):
        lengths = node.inputs[0].shape[2:]
        if all(_is_spelled(w, length, ceil_mode, counts) for w, length in zip(windows, lengths, strict=True)):
            size, stride, padding, dilation = zip(
                *((w.size, w.stride, w.pad[0], w.dilation) for w in windows), strict=True
            )
            return TorchPool(size, stride, padding, dilation, ceil_mode, counts)
    return None
