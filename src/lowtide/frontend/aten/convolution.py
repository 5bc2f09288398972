"""Convolution in one, two and three dimensions."""

from __future__ import annotations

from lowtide.frontend.aten.operands import Sizes, fixed, per_axis
from lowtide.frontend.aten.table import Declined, imports
from lowtide.ir import Node, Sliding, build, ops


@imports("conv1d", "conv2d", "conv3d")
def conv(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Node:
    if not x.type.real.is_float:
        raise Declined
    count = weight.rank - 2
    kernel = [fixed(size, "the kernel") for size in weight.shape[2:]]
    dilations = per_axis(dilation, count)
    if padding == "same":
        totals = [spacing * (size - 1) for size, spacing in zip(kernel, dilations, strict=True)]
        pads = [(total // 2, total - total // 2) for total in totals]
    else:
        pads = [(pad, pad) for pad in per_axis(0 if isinstance(padding, str) else padding, count)]
    windows = tuple(Sliding(*fields) for fields in zip(kernel, per_axis(stride, count), dilations, pads, strict=True))
    op = ops.Conv(windows, fixed(groups, "the number of groups"))
    y = build.apply(op, build.with_rank(x, weight.rank), weight, *([bias] if bias else []))
    return build.reshape(y, y.shape[-x.rank :])
