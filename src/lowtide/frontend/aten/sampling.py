"""Sampling a volume at the places that a grid names. PyTorch's own decomposition serves for images."""

from __future__ import annotations

import itertools
from functools import reduce

from lowtide.frontend.aten.arithmetic import add, binary, div, mul, sub
from lowtide.frontend.aten.movement import select
from lowtide.frontend.aten.operands import tensor
from lowtide.frontend.aten.table import imports
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.dims import Dim, product
from lowtide.ir.types import INT32

_LINEAR, _NEAREST = range(2)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _place(coordinate: Node, length: Node, padding: int, align_corners: bool) -> Node:
    """In cells, from a coordinate that runs from -1 to 1."""
    span, edge = (sub(length, 1), 0.0) if align_corners else (length, 0.5)
    place = mul(div(add(coordinate, 1), 2), span)
    if padding == _REFLECTION:
        folded = binary("fmod", build.unary("abs", place), build.clamp(mul(span, 2), 1))
        place = binary("minimum", folded, sub(mul(span, 2), folded))
    place = sub(place, edge)
    return place if padding == _ZEROS else build.clamp(binary("minimum", place, sub(length, 1)), 0)


def _taps(coordinate: Node, size: Dim, mode: int, padding: int, align_corners: bool) -> list[tuple[Node, Node, Node]]:
    """Each cell that a sample reads on one axis, whether it exists, and its share."""
    length = tensor(size, coordinate.type.real.dtype)
    place = _place(coordinate, length, padding, align_corners)
    near = build.unary("floor" if mode == _LINEAR else "round", place)
    pairs = [(near, sub(add(near, 1), place)), (add(near, 1), sub(place, near))]
    taps = []
    for cell, share in pairs if mode == _LINEAR else [(near, build.scalar(1, place))]:
        exists = binary("and", binary("ge", cell, 0), binary("lt", cell, length))
        taps.append((build.cast(build.where(exists, cell, 0), INT32), exists, share))
    return taps


@imports("grid_sampler_3d")
def grid_sample(x: Node, grid: Node, mode: int, padding: int, align_corners: bool, *, result: TensorType) -> Node:
    (batch, channels, *sizes), count = x.shape, product(grid.shape[1:-1])
    cells, points = build.reshape(x, (batch, channels, product(sizes))), build.reshape(grid, (batch, 1, count, 3))
    axes = [_taps(select(points, 3, 2 - axis), size, mode, padding, align_corners) for axis, size in enumerate(sizes)]
    terms = []
    for corner in itertools.product(*axes):
        (deep, down, across), exists, shares = zip(*corner, strict=True)
        index = add(mul(add(mul(deep, sizes[1]), down), sizes[2]), across)
        values = build.apply(ops.Gather(2), cells, build.broadcast(index, (batch, channels, count)))
        terms.append(build.where(reduce(mul, exists), mul(values, reduce(mul, shares)), 0))
    return build.reshape(reduce(add, terms), result.shape)
