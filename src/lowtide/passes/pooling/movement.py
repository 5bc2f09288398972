"""Small constructions that the rewrites share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lowtide.ir import build, ops
from lowtide.ir.dims import static
from lowtide.ir.graph import Node
from lowtide.ir.types import INT8, INT16, Quant
from lowtide.ir.windows import Window
from lowtide.passes.pooling.geometry import pool_of


def repool(node: Node, x: Node, windows: Mapping[int, Window]) -> Node:
    """A pool with the kind, divisor and quantization of `node`."""
    pool = pool_of(node)
    if windows:
        return build.pool(pool.kind, x, windows, pool.divisor, node.quant)
    return scaled(x, 1 / (pool.divisor or 1), node.quant)


def scaled(x: Node, factor: float, quant: Quant | None) -> Node:
    """`x * factor`. A quantized factor is exact, because its scale is made for it."""
    if factor == 1:
        return build.quantize(x, quant)
    if not x.quant:
        return build.binary("mul", x, factor, quant)
    steps = np.full((1,) * x.rank, np.sign(factor) * 64)
    factor_quant = Quant(INT8 if x.dtype.itemsize == 1 else INT16, (abs(factor) / 64,))
    return build.binary("mul", x, build.constant(steps, quant=factor_quant), quant)


def widened(quant: Quant | None, factor: float) -> Quant | None:
    """The quantization that holds `factor` times the values."""
    return quant and replace(quant, scales=(quant.scale * factor,))


def span_of(x: Node, axis: int, start: int, size: int, fill: float = 0.0) -> Node:
    """`size` cells from `start`. Those before or past the axis hold `fill`."""
    length = static(x.shape[axis])
    first, end = max(start, 0), min(start + size, length)
    if first >= end:
        return span_of(build.pad(x, {axis: (max(-start, 0), max(start + size - length, 0))}, fill), axis, first, size)
    return build.pad(build.slice_axis(x, axis, first, end - first), {axis: (first - start, start + size - end)}, fill)


def split_axis(x: Node, axis: int, inner: int) -> Node:
    """View an axis as rows of `inner` cells."""
    return build.reshape(x, (*x.shape[:axis], x.shape[axis] // inner, inner, *x.shape[axis + 1 :]))


def subsample(x: Node, axis: int, start: int, size: int, step: int) -> Node:
    """A slice with a positive step, from slices with a step of 1."""
    if step == 1 or size == 1:
        return build.slice_axis(x, axis, start, size)
    # Reading a little before `start` saves padding the last row.
    lead = min(start, step - 1)
    rows = split_axis(span_of(x, axis, start - lead, size * step), axis, step)
    return build.reshape(build.slice_axis(rows, axis + 1, lead, 1), ops.replaced(x.shape, axis, size))
