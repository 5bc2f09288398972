"""Interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, Literal

import numpy as np
import torch

from lowtide.frontend.aten.arithmetic import add, binary, mul, sub
from lowtide.frontend.aten.indexing import take
from lowtide.frontend.aten.operands import fixed, moved_axis, tensor
from lowtide.frontend.aten.products import matmul
from lowtide.frontend.aten.table import Declined, imports
from lowtide.frontend.tensors import to_numpy
from lowtide.ir import Node, Sampling, TensorType, build, ops
from lowtide.ir.build import positions
from lowtide.ir.dims import Dim, larger, lower_bound
from lowtide.ir.types import BOOL, FLOAT32, INT64, UINT8

Mode = Literal["nearest", "nearest_exact", "linear", "linear_corners"]
_SMALL_IMAGE_EDGES = 128  # the most that the height and the width of the result add up to
_WEIGHT_FRACTION_BITS = range(22, 0, -1)
_MOST_LOOKUPS = 4  # for each result; past this, a matrix product takes less time
# Keys' cubic with PyTorch's a = -0.75, from the highest power down: within one cell, and from one cell to two.
_CUBIC_NEAR, _CUBIC_FAR = (1.25, -2.25, 0, 1), (-0.75, 3.75, -6, 3)


def _factors(scales: Sequence[Any]) -> list[float | None]:
    """The scale factors, which arrive as one list or as an argument per axis. Where given, they set the step."""
    factors = scales[0] if scales and isinstance(scales[0], list) else scales
    if any(isinstance(factor, Node) for factor in factors):
        raise Declined
    return [*factors, None, None, None]


def _ignores_fraction(length: Dim, outputs: Dim, factor: float, result: TensorType) -> Node:
    """Whether PyTorch's kernel for small images runs, and copies or doubles an axis because its length comes out so."""
    whole, edges = int(factor), result.shape[-2] + result.shape[-1]
    shortest = max(lower_bound(length), 2)  # a single cell is repeated either way
    is_possible = whole in (1, 2) and int(shortest * factor) == shortest * whole
    if result.rank != 4 or not is_possible or lower_bound(edges) > _SMALL_IMAGE_EDGES:
        return tensor(False, BOOL)
    return binary("and", binary("eq", outputs, length * whole), binary("le", edges, _SMALL_IMAGE_EDGES))


def _nearest_cells(length: Dim, outputs: Dim, factor: float, ignores_fraction: Node) -> Node:
    cells = positions(outputs)
    scaled = binary("minimum", tensor(binary("mul", cells, 1 / factor), INT64), length - 1)
    return build.where(ignores_fraction, binary("floor_div", cells, int(factor)), scaled)


def resize(mode: Mode, x: Node, _: Any, *scales: Any, result: TensorType) -> Node:
    samplings: list[Sampling | None] = [None] * x.rank
    for axis, factor in zip(range(2, x.rank), _factors(scales), strict=False):
        length, outputs = x.shape[axis], result.shape[axis]
        step = 1 / factor if factor and factor % 1 and mode != "linear_corners" else None
        if factor and step and mode == "nearest":
            ignores_fraction = _ignores_fraction(length, outputs, factor, result)
            if not ignores_fraction.is_constant:
                x = take(x, axis, _nearest_cells(length, outputs, factor, ignores_fraction))
                continue
            step = None if ignores_fraction.data else step
        is_copy = outputs == length and (step is None or mode == "linear")
        samplings[axis] = None if is_copy else Sampling(outputs, mode, step)
    return build.apply(ops.Resize(tuple(samplings)), x) if any(samplings) else x


for _count in (1, 2, 3):
    imports(f"upsample_nearest{_count}d")(partial(resize, "nearest"))
    imports(f"_upsample_nearest_exact{_count}d")(partial(resize, "nearest_exact"))


@imports("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
def resize_linear(x: Node, sizes: Any, align_corners: bool, *scales: Any, result: TensorType) -> Node:
    if _holds_bytes(x) and x.rank == 4 and all(isinstance(size, int) for size in x.shape[2:] + result.shape[2:]):
        return resize_filtered("upsample_bilinear2d", x, sizes, align_corners, *scales, result=result)
    if not x.type.real.is_float:
        raise Declined
    return resize("linear_corners" if align_corners else "linear", x, sizes, *scales, result=result)


def _holds_bytes(x: Node) -> bool:
    return x.type.real.dtype == UINT8


def resize_filtered(name: str, x: Node, _: Any, align_corners: bool, *scales: Any, result: TensorType) -> Node:
    """Wider filters, as a matrix for each axis. Resizing an identity matrix's rows gives that matrix."""
    is_static = all(isinstance(size, int) for size in x.shape[2:] + result.shape[2:])
    if not (x.type.real.is_float or _holds_bytes(x)):
        raise Declined
    if name == "upsample_bicubic2d" and not (is_static or _holds_bytes(x)):
        for axis, factor in zip((2, 3), _factors(scales), strict=False):
            x = _cubic(x, axis, result.shape[axis], None if align_corners else factor, align_corners=align_corners)
        return x
    matrices = []
    for length, outputs, factor in zip(x.shape[2:], result.shape[2:], _factors(scales), strict=False):
        dtype = torch.float64 if _holds_bytes(x) else torch.float32
        identity = torch.eye(fixed(length, "this kind of resizing"), dtype=dtype)[None, :, None, :]
        sizes = [1, fixed(outputs, "this kind of resizing")]
        resized = getattr(torch.ops.aten, name).default(identity, sizes, align_corners, None, factor)
        matrices.append(to_numpy(resized[0, :, 0]))
    if _holds_bytes(x):
        return _filtered_bytes(_filtered_bytes(tensor(x, FLOAT32), 3, matrices[1]), 2, matrices[0])
    rows, columns = (build.constant(matrix, result.dtype) for matrix in matrices)
    return matmul(build.transpose(rows, (1, 0)), matmul(x, columns))


def _cubic(x: Node, axis: int, outputs: Dim, factor: float | None, *, align_corners: bool) -> Node:
    """A blend of four lookups, whose places and weights are worked out in each call."""
    length, cells = x.shape[axis], tensor(positions(outputs), FLOAT32)
    if align_corners:
        places = mul(cells, binary("div", length - 1, larger(outputs - 1, 1)))
    else:
        places = sub(mul(add(cells, 0.5), 1 / factor if factor else binary("div", length, outputs)), 0.5)
    before, terms = build.unary("floor", places), []
    for tap in range(-1, 3):
        distance = build.unary("abs", sub(sub(places, before), tap))
        series = _CUBIC_NEAR if tap in (0, 1) else _CUBIC_FAR
        weights = tensor(series[0], FLOAT32)
        for coefficient in series[1:]:
            weights = add(mul(weights, distance), coefficient)
        sources = binary("minimum", binary("maximum", tensor(add(before, tap), INT64), 0), length - 1)
        terms.append(mul(take(x, axis, sources), build.reshape(weights, ops.replaced((1,) * x.rank, axis, outputs))))
    return reduce(add, terms)


def _filtered_bytes(x: Node, axis: int, matrix: np.ndarray) -> Node:
    """PyTorch filters bytes with 16-bit weights, and rounds after each axis. float32 holds those sums exactly."""
    if matrix.shape[0] == matrix.shape[1]:
        return x
    unit = next(2.0**bits for bits in _WEIGHT_FRACTION_BITS if matrix.max() * 2.0**bits + 0.5 < 2**15)
    weights = (np.trunc(matrix * unit + np.copysign(0.5, matrix)) / unit).astype(FLOAT32)
    taps = np.count_nonzero(weights, axis=0).max()
    if taps > _MOST_LOOKUPS:
        total = moved_axis(matmul(moved_axis(x, axis, -1), build.constant(weights)), -1, axis)
    else:
        cells = np.argsort(weights == 0, axis=0, kind="stable")[:taps]
        shares = (build.constant(ops.along(row, axis, x.rank)) for row in np.take_along_axis(weights, cells, 0))
        parts = (take(x, axis, build.constant(row)) for row in cells)
        total = reduce(add, map(mul, parts, shares))
    return build.clamp(build.unary("floor", add(total, 0.5)), 0, 255)


for _name in ("upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"):
    imports(_name)(partial(resize_filtered, _name))
