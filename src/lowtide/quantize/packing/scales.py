"""Searching for the scale with which each block of weights is rounded best."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lowtide.ir.blocks import in_blocks
from lowtide.ir.types import FLOAT32, INT8
from lowtide.quantize.packing.formats import BlockFormat

_LEAST_SCALE = 1e-30
# The steps that a block's largest weight may be given. With 4 bits it can pay to clip that weight. With 8, the
# candidates differ only in luck, which a block that is a whole row averages out.
_NIBBLE_PEAKS = (7.0, 7.5, 7.8, 8.05, 8.3, 8.6, 9.0)
_BYTE_PEAKS = tuple(127.3 - 0.8 * turn for turn in range(10))
_ROW_PEAKS = (127.0,)


def search_scales(
    rows: np.ndarray, format: BlockFormat, importance: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The stored scales and units. `importance` says what a squared error costs in each column."""
    count = len(rows)
    # With each block as a column, NumPy's innermost loops are long.
    blocks = np.ascontiguousarray(in_blocks(rows, format.block).transpose(2, 0, 1))
    costs = None if importance is None else in_blocks(importance, format.block).T[:, None]
    candidates = _candidates(blocks, format)
    units = None
    if format.scale_dtype.kind in "iu":
        units = np.abs(candidates).max((0, 2)) / np.iinfo(format.scale_dtype).max
        candidates = np.copysign(np.maximum(np.rint(np.abs(candidates) / units[:, None]), 1), candidates)
    stored = candidates.astype(format.scale_dtype)
    if len(stored) == 1:
        return stored[0], units
    real = stored.astype(FLOAT32) * (np.ones(count, FLOAT32) if units is None else units)[:, None]
    best = np.argmin(list(_errors(blocks, real, format, costs)), 0)
    return np.take_along_axis(stored, best[None], 0)[0], units


def _candidates(blocks: np.ndarray, format: BlockFormat) -> np.ndarray:
    """Candidates by rows by blocks."""
    low, high = blocks.min(0), blocks.max(0)
    peaks = np.maximum(-low, high)
    if format.bits == 8:
        steps = _BYTE_PEAKS if format.scale_dtype != FLOAT32 else _ROW_PEAKS
    else:
        steps = _NIBBLE_PEAKS
        if format.scale_dtype != INT8:  # a positive weight has one step fewer
            peaks = np.maximum(-low, high * (format.limits[0] / -format.limits[1]))
    sizes = np.maximum(peaks / np.array(steps, FLOAT32)[:, None, None], _LEAST_SCALE)
    return np.copysign(sizes, -low - high) if format.scale_dtype == INT8 else sizes


def _errors(
    blocks: np.ndarray, candidates: np.ndarray, format: BlockFormat, costs: np.ndarray | None
) -> Iterator[np.ndarray]:
    """For each candidate, each block's squared error, relative to the first candidate's scale so that it is finite."""
    exact, gaps = np.empty_like(blocks), np.empty_like(blocks)
    for scales in candidates:
        np.multiply(blocks, 1 / scales, out=exact)
        np.rint(exact, out=gaps).clip(*format.limits, out=gaps)
        gaps -= exact
        weighted = gaps if costs is None else np.multiply(gaps, costs, out=exact)
        yield np.einsum("wrb,wrb->rb", gaps, weighted) * np.square(scales / candidates[0])
