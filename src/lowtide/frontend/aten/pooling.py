"""Pooling and unpooling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lowtide.frontend.aten.operands import Sizes, per_axis
from lowtide.frontend.aten.table import Declined, imports
from lowtide.ir import Adaptive, Node, Sliding, TensorType, Window, build, ops
from lowtide.ir.dims import Dim, product
from lowtide.ir.types import FLOAT32


def _sliding_windows(
    x: Node, count: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool, counted: bool
) -> dict[int, Window]:
    windows: dict[int, Window] = {}
    columns = (per_axis(values, count) for values in (kernel, stride or kernel, padding, dilation))
    for axis, (size, step, pad, spacing) in enumerate(zip(*columns, strict=True), x.rank - count):
        # Rounding up is rounding down with more padding, short of a window that starts past the data.
        after = min(pad + step - 1, spacing * (size - 1)) if ceil_mode else pad
        windows[axis] = Sliding(size, step, spacing, (pad, after), (pad, pad) if counted else (0, 0))
    return windows


def _adaptive_windows(x: Node, count: int, sizes: Sequence[Dim]) -> dict[int, Window]:
    sizes = list(sizes) * count if len(sizes) == 1 else sizes
    return {axis: Adaptive(size) for axis, size in enumerate(sizes, x.rank - count)}


def _maximum(x: Node, windows: Mapping[int, Window], with_indices: bool) -> Node | tuple[Node, Node]:
    if not x.type.real.is_float:
        if x.dtype.itemsize > 2:
            raise Declined
        x = build.cast(x, FLOAT32)
    values = build.pool("max", x, windows)
    if not with_indices:
        return values
    return values, build.apply(ops.PoolIndices(tuple(windows.get(axis) for axis in range(x.rank))), x)


def max_pool(
    count: int,
    with_indices: bool,
    x: Node,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Node | tuple[Node, Node]:
    return _maximum(x, _sliding_windows(x, count, kernel, stride, padding, dilation, ceil_mode, False), with_indices)


def average_pool(
    count: int,
    x: Node,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Node:
    if not x.type.real.is_float:
        raise Declined
    counted = count_include_pad and divisor is None
    return build.pool("average", x, _sliding_windows(x, count, kernel, stride, padding, 1, ceil_mode, counted), divisor)


def adaptive_max_pool(count: int, x: Node, sizes: Sequence[Dim]) -> Node | tuple[Node, Node]:
    return _maximum(x, _adaptive_windows(x, count, sizes), with_indices=True)


def adaptive_average_pool(count: int, x: Node, sizes: Sequence[Dim]) -> Node:
    return build.pool("average", x, _adaptive_windows(x, count, sizes))


def max_unpool(count: int, x: Node, indices: Node, *_: Any, result: TensorType) -> Node:
    planes = (*x.shape[:-count], product(x.shape[-count:]))
    scatter = ops.Scatter(len(planes) - 1, product(result.shape[-count:]))
    return build.reshape(build.apply(scatter, build.reshape(x, planes), build.reshape(indices, planes)), result.shape)


for _count in (1, 2, 3):
    imports(f"max_pool{_count}d")(partial(max_pool, _count, False))
    imports(f"max_pool{_count}d_with_indices")(partial(max_pool, _count, True))
    imports(f"avg_pool{_count}d")(partial(average_pool, _count))
    imports(f"adaptive_max_pool{_count}d")(partial(adaptive_max_pool, _count))
    imports(f"adaptive_avg_pool{_count}d")(partial(adaptive_average_pool, _count))
for _count in (2, 3):
    imports(f"_adaptive_avg_pool{_count}d")(partial(adaptive_average_pool, _count))
    imports(f"max_unpool{_count}d")(partial(max_unpool, _count))
