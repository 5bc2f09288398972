"""Sampling regions of an image, through lookups."""

from __future__ import annotations

import itertools
from functools import reduce

import numpy as np

from lowtide.ir import Node, build, ops
from lowtide.ir.build import add, div, mul, sub
from lowtide.ir.dims import Dim
from lowtide.ir.types import FLOAT32, INT32


def roi_align_by_lookups(node: Node) -> Node | None:
    """Needs a fixed number of samples. Each corner of every sample is one lookup in the table of all pixels."""
    if not isinstance(node.op, ops.RoiAlign) or not node.op.samples or any(x.dtype != FLOAT32 for x in node.inputs):
        return None
    (x, regions), op = node.inputs, node.op
    (images, channels, height, width), count = x.shape, regions.shape[0]
    pixels = build.reshape(build.transpose(x, ops.channels_last_order(4)), (images * height * width, channels))
    number, left, top, right, bottom = (
        build.reshape(build.slice_axis(regions, 1, column, 1), (count, 1, 1, 1, 1)) for column in range(5)
    )
    grid = (count, op.height, op.width, op.samples, op.samples)
    starts = build.binary("mul", build.positions(images), build.number(height * width))
    first = build.reshape(
        build.apply(ops.Take(0), starts, build.reshape(build.cast(number, INT32), [count])), number.shape
    )
    terms = []
    rows, columns = _neighbours(op, top, bottom, 1, height), _neighbours(op, left, right, 2, width)
    for (row, down), (column, across) in itertools.product(rows, columns):
        cells = add(add(build.cast(first, INT32), mul(row, build.cast(build.number(width), INT32))), column)
        values = build.apply(ops.Take(0), pixels, build.reshape(cells, [cells.type.size]))
        shape = (count * op.height * op.width, op.samples**2)
        shares = build.reshape(build.broadcast(mul(down, across), grid), (*shape, 1))
        terms.append(mul(build.reshape(values, (*shape, channels)), shares))
    means = build.reshape(build.reduce("mean", reduce(add, terms), [1]), (*grid[:3], channels))
    return build.quantize(build.transpose(means, (0, 3, 1, 2)), node.quant)


def _neighbours(op: ops.RoiAlign, start: Node, end: Node, axis: int, length: Dim) -> list[tuple[Node, Node]]:
    """The two pixels round each sample, with their shares. Bins lie along `axis`, and their samples two axes on."""
    bins, limit = (op.height, op.width)[axis - 1], build.cast(build.number(length), FLOAT32)
    start, end = (sub(mul(side, op.scale), op.aligned / 2) for side in (start, end))
    size = div(sub(end, start) if op.aligned else build.clamp(sub(end, start), 1), bins)
    whole = build.constant(ops.along(np.arange(bins), axis, 5), FLOAT32)
    part = build.constant(ops.along(np.arange(op.samples) + 0.5, axis + 2, 5), FLOAT32)
    place = add(add(start, mul(whole, size)), div(mul(part, size), op.samples))
    is_near = build.binary("and", build.binary("ge", place, -1), build.binary("le", place, limit))
    place = build.where(is_near, build.binary("minimum", build.clamp(place, 0), sub(limit, 1)), 0)
    near = build.unary("floor", place)
    far, share = build.binary("minimum", add(near, 1), sub(limit, 1)), sub(place, near)
    return [(build.cast(near, INT32), build.where(is_near, sub(1, share), 0)), (build.cast(far, INT32), share)]
