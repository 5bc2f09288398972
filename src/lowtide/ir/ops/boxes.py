"""Operators on boxes, each given as left, top, right and bottom."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lowtide.ir.ops.base import Unquantized, checked_indices
from lowtide.ir.types import BOOL, FLOAT32, INT64, TensorType

MOST_SAMPLES = 1 << 16  # along one side of a bin


@dataclass(frozen=True)
class Suppress(Unquantized, name="suppress"):
    """Non-maximum suppression of float32 `boxes`, best first, with int64 `groups`: whether each box is kept.

    A box is dropped if its intersection over union with an earlier kept box of its group exceeds `threshold`.
    """

    threshold: float

    def infer(self, boxes: TensorType, groups: TensorType) -> TensorType:
        suits = groups.rank == 1 and boxes.shape == (*groups.shape, 4)
        self.require(suits and (boxes.dtype, groups.dtype) == (FLOAT32, INT64), "cannot take {} and {}", boxes, groups)
        return TensorType(groups.shape, BOOL)

    def evaluate(self, boxes: np.ndarray, groups: np.ndarray) -> np.ndarray:
        areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), np.ones(len(boxes), bool)
        for at, box in enumerate(boxes):
            if kept[at]:
                later = slice(at + 1, None)
                sides = np.minimum(boxes[later, 2:], box[2:]) - np.maximum(boxes[later, :2], box[:2])
                shared = sides.clip(0).prod(1)
                overlaps = (shared / (areas[at] + areas[later] - shared)).astype(np.float64) > self.threshold
                kept[later] &= ~(overlaps & (groups[later] == groups[at]))
        return kept


@dataclass(frozen=True)
class RoiAlign(Unquantized, name="roi_align"):
    """For each region, `height` by `width` bins of an image, each the mean of a grid of bilinear samples.

    A region is an image's number and a box, which `scale` turns into pixels. The grid has `samples` on each side, or
    with 0, one for each pixel. `aligned` puts pixels' centres at halves. Otherwise a box is at least one pixel across.
    """

    height: int
    width: int
    scale: float
    samples: int
    aligned: bool

    def infer(self, x: TensorType, regions: TensorType) -> TensorType:
        self.require_float(x, regions)
        self.require(x.rank == 4 and regions.shape[1:] == (5,), "cannot take {} of {}", regions, x)
        self.require(0 not in x.shape[2:] and 0 <= self.samples < MOST_SAMPLES, "{} does not suit {}", self, x)
        return x.with_shape((regions.shape[0], x.shape[1], self.height, self.width))

    def evaluate(self, x: np.ndarray, regions: np.ndarray) -> np.ndarray:
        result = np.zeros((len(regions), x.shape[1], self.height, self.width))
        images = checked_indices(regions[:, 0].astype(INT64), len(x))
        for at, box in enumerate(regions[:, 1:] * self.scale - self.aligned / 2):
            rows = self._shares(box[1], box[3], self.height, x.shape[2])
            result[at] = rows @ x[images[at]] @ self._shares(box[0], box[2], self.width, x.shape[3]).T
        return result

    def _shares(self, start: np.floating, end: np.floating, bins: int, length: int) -> np.ndarray:
        """Of each pixel in each bin, along one axis. A sample more than a pixel outside counts as zero."""
        size = (end - start if self.aligned else np.maximum(end - start, 1)) / bins
        count = self.samples or checked_indices(np.ceil(np.atleast_1d(size).clip(0)).astype(INT64), MOST_SAMPLES).item()
        steps = np.arange(count, dtype=size.dtype) + 0.5
        places = (start + np.arange(bins, dtype=size.dtype)[:, None] * size + steps * size / count)[..., None]
        nearness = (1 - np.abs(places.clip(0, length - 1) - np.arange(length))).clip(0)
        return np.where((places >= -1) & (places <= length), nearness, 0).sum(1) / max(count, 1)
