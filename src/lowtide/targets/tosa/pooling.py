"""Pools and resampling, on N, H, W, C tensors."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from lowtide.ir import Node, Sampling, Sliding, ops
from lowtide.ir.types import FLOAT32, INT32
from lowtide.passes.pooling.geometry import sliding_windows
from lowtide.targets.tosa.fixed_point import accumulator, requantize, rescale
from lowtide.targets.tosa.products import fitted, zero_point
from lowtide.targets.tosa.table import emits, shape_of
from lowtide.targets.tosa.tensors import Inexpressible, Tensor, apply, shape_constant

_MAX_NUMERATOR = 2048
_MAX_ENLARGEMENT, _MAX_REDUCTION = 256, 16
_MAX_RESIZED = 16383


@emits(ops.Pool)
def pool(node: Node, op: ops.Pool, x: Tensor) -> Tensor:
    active = sliding_windows(node)
    windows = [active.get(axis, Sliding(1)) for axis in (1, 2)]
    x, geometry = fitted(x, windows)
    geometry["kernel"] = [window.size for window in windows]
    if op.kind == "max":
        return apply("MAX_POOL2D", x, shape=shape_of(node), **geometry)
    zeros = (zero_point(node.inputs[0]), zero_point(node))
    return apply("AVG_POOL2D", x, *zeros, shape=shape_of(node), acc_type=INT32 if node.quant else FLOAT32, **geometry)


def _grid(sampling: Sampling, length: int, outputs: int) -> tuple[int, int, int, int]:
    """Output `i` reads position `(i * denominator + offset) / numerator`. The last entry is TOSA's border."""
    corners = sampling.mode == "linear_corners"
    if corners:
        step = Fraction(length - 1, max(outputs - 1, 1))
    else:
        step = Fraction(sampling.step) if sampling.step else Fraction(length, outputs)
    step = step.limit_denominator(_MAX_NUMERATOR // 2) or Fraction(1, outputs)
    numerator, denominator = (1 if corners else 2) * step.denominator, (1 if corners else 2) * step.numerator
    # At a whole factor, both nearest modes pick the same cells, and NPUs know the one that aligns pixel centres.
    from_edge = sampling.mode == "nearest" and step.numerator > 1
    offset = 0 if corners else -numerator // 2 if from_edge else (denominator - numerator) // 2
    border = (outputs - 1) * denominator + offset - (length - 1) * numerator

    positions = (np.arange(outputs) * denominator + offset) / numerator
    positions = np.floor(positions + 0.5) if sampling.mode.startswith("nearest") else positions
    low, _, weight = sampling.sources(length)
    is_same = np.allclose(positions.clip(0, length - 1), low + weight, rtol=0, atol=1e-3)
    is_allowed = 1 / _MAX_ENLARGEMENT <= step < _MAX_REDUCTION and -_MAX_REDUCTION * numerator <= border < numerator
    if not (is_same and is_allowed and max(length, outputs) <= _MAX_RESIZED):
        raise Inexpressible(f"TOSA's grid cannot resample {length} cells to {outputs}", "resize by a whole factor")
    return numerator, denominator, offset, border


@emits(ops.Resize)
def resize(node: Node, op: ops.Resize, x: Tensor) -> Tensor:
    modes = {"NEAREST" if sampling.mode.startswith("nearest") else "BILINEAR" for sampling in op.samplings if sampling}
    if x.rank != 4 or not set(op.axes) <= {1, 2} or len(modes) != 1 or not node.type.real.is_float:
        raise Inexpressible("a resize is over H and W of a float or quantized image", "resize a tensor of rank 4")
    shape, (mode,) = shape_of(node), modes
    rows, columns = (
        _grid(s, x.shape[axis], shape[axis]) if (s := op.samplings[axis]) else (1, 1, 0, 0) for axis in (1, 2)
    )
    grid = map(shape_constant, (rows[:2] + columns[:2], (rows[2], columns[2]), (rows[3], columns[3])))
    if mode == "NEAREST" or not node.quant:
        result = apply("RESIZE", x, *grid, shape=shape, mode=mode)
    else:
        total = apply("RESIZE", x, *grid, shape=shape, dtype=accumulator(x.dtype), mode=mode)
        result = rescale(total, 1 / (rows[0] * columns[0]), x.dtype)
    return requantize(result, node.inputs[0].quant, node.quant)
