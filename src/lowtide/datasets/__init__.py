"""The user's files as calls of a model: arrays, images and folders of images."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowtide.datasets.arrays import read_call, read_samples
from lowtide.datasets.calls import Call, DataSet
from lowtide.datasets.images import is_images, read_images
from lowtide.errors import CALIBRATION_IMAGES, CalibrationError, InputError
from lowtide.ir import TensorType
from lowtide.runtime.preprocessing import Preprocessing

__all__ = ["CalibrationFiles", "Call", "DataSet", "read_data_set", "read_inputs"]


def _are_images(paths: Sequence[Path]) -> bool:
    kinds = set(map(is_images, paths))
    if len(kinds) > 1:
        raise InputError(f"give either images or arrays, not both: {', '.join(map(str, paths))}")
    return kinds == {True}


def read_data_set(paths: Sequence[Path], types: dict[str, TensorType], preprocessing: Preprocessing | None) -> DataSet:
    """Every image, or every sample along the arrays' first axis."""
    return read_images(paths, types, preprocessing) if _are_images(paths) else read_samples(paths, types)


def read_inputs(paths: Sequence[Path], types: dict[str, TensorType], preprocessing: Preprocessing | None) -> DataSet:
    """Every image, or the arrays as one call."""
    if _are_images(paths):
        return read_images(paths, types, preprocessing)
    return DataSet.of_one_call(", ".join(map(str, paths)), read_call(paths, types))


@dataclass(frozen=True)
class CalibrationFiles:
    """Calibration data that is read once the model's inputs are known."""

    path: Path
    most_images: int = CALIBRATION_IMAGES

    def data_set(self, types: dict[str, TensorType], preprocessing: Preprocessing | None) -> DataSet:
        """Images are shuffled, since the quantizer learns most from its first calls and folders sort by class."""
        if is_images(self.path):
            return read_images([self.path], types, preprocessing, draw=self.most_images)
        return read_samples([self.path], types)

    def batches(self, types: dict[str, TensorType], preprocessing: Preprocessing | None) -> Iterator[list[np.ndarray]]:
        try:
            yield from (call.arrays for call in self.data_set(types, preprocessing).read())
        except InputError as error:
            raise CalibrationError(f"cannot calibrate: {error}") from error
