"""From a float matrix to a packed one."""

from __future__ import annotations

import numpy as np

from lowtide.ir.blocks import BlockMatrix, from_blocks, in_blocks, rotated, stored_layout, stored_values
from lowtide.ir.types import FLOAT32
from lowtide.quantize.covariance import Covariance
from lowtide.quantize.packing.formats import BlockFormat
from lowtide.quantize.packing.scales import search_scales
from lowtide.quantize.weights import Compensator

_SEARCHED = 1 << 16  # weights whose scales are searched at once, which then stay in cache
_ROUNDED = 1 << 21  # weights that are rounded at once, which bounds the memory
_LEAST_IMPORTANCE = 0.1  # of the mean, for an input that the data hardly stirred


def round_matrix(
    weights: np.ndarray, format: BlockFormat, inputs: Covariance | np.ndarray | None = None
) -> BlockMatrix:
    """`inputs` has their covariance, or only the mean square of each, which then guides just the choice of scales.

    A covariance is of the inputs as the stored rows meet them, which is rotated if the format is.
    """
    depth = weights.shape[1]
    importance = compensator = None
    if isinstance(inputs, np.ndarray):
        importance = None if format.is_rotated else _importance(inputs)
    elif inputs and inputs.is_usable:
        zero = np.zeros((1, depth), FLOAT32)
        importance = _importance(np.diagonal(inputs.moments(zero), axis1=-2, axis2=-1).ravel()[:depth])
        compensator = Compensator(inputs, zero, np.ones((1, 1, depth), FLOAT32), format.limits)
    width, dtype = stored_layout(format.bits, depth)
    values, scales, units = np.empty((len(weights), width), dtype), [], []
    for part in _parts(weights, _ROUNDED if compensator else _SEARCHED):
        rows = weights[part].astype(FLOAT32, copy=False)
        rows = rotated(rows) if format.is_rotated else rows
        found = [search_scales(rows[some], format, importance) for some in _parts(rows, _SEARCHED)]
        scales.append(np.concatenate([own for own, _ in found]))
        sizes = scales[-1].astype(FLOAT32)[..., None]
        if format.scale_dtype.kind in "iu":
            units.append(np.concatenate([own for _, own in found]))
            sizes *= units[-1][:, None, None]
        blocks = in_blocks(rows, format.block) / sizes
        if compensator:
            exact, each = (from_blocks(it, depth)[None] for it in np.broadcast_arrays(blocks, sizes))
            steps = compensator(exact, each)[0]
        else:
            steps = from_blocks(np.rint(blocks, out=blocks).clip(*format.limits, out=blocks), depth)
        values[part] = stored_values(steps, format.bits)
    all_units = np.concatenate(units) if units else None
    return BlockMatrix(
        format.bits, depth, format.block, values, np.concatenate(scales), all_units, None, format.is_rotated
    )


def _parts(matrix: np.ndarray, size: int) -> list[slice]:
    rows = max(size // matrix.shape[1], 1)
    return [slice(start, start + rows) for start in range(0, len(matrix), rows)]


def _importance(energy: np.ndarray) -> np.ndarray:
    return np.asarray(energy / (energy.mean() or 1) + _LEAST_IMPORTANCE, FLOAT32)
