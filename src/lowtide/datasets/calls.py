"""A data set, as successive calls of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowtide.ir import TensorType


class Sample(NamedTuple):
    name: str
    label: str | int | None = None  # its class: the name of its folder, or a number


class Call(NamedTuple):
    samples: Sequence[Sample]
    arrays: list[np.ndarray]
    batch: int = 1  # if more than 1, each sample is one of this many rows. Any further rows only fill the batch.

    def part(self, output: np.ndarray, row: int) -> np.ndarray:
        """One sample's share of an output, or the whole if the output has no batch axis.

        That axis comes first, or second where time steps or layers come first, as they do from an LSTM.
        """
        if self.batch > 1 and output.shape[:1] == (self.batch,):
            return output[row : row + 1]
        if self.batch > 1 and output.ndim > 2 and output.shape[1] == self.batch:
            return output[:, row : row + 1]
        return output

    def __str__(self) -> str:
        return self.samples[0].name + (f" to {self.samples[-1].name}" if len(self.samples) > 1 else "")


@dataclass(frozen=True)
class DataSet:
    """The calls are read as they are asked for, so a data set may be larger than memory."""

    description: str
    length: int  # in calls
    read: Callable[[], Iterator[Call]]
    class_folders: Sequence[str] = ()
    has_images: bool = False

    @classmethod
    def of_one_call(cls, description: str, arrays: list[np.ndarray]) -> DataSet:
        return cls(description, 1, lambda: iter([Call([Sample(description)], arrays)]))

    def __iter__(self) -> Iterator[Call]:
        if self.length < 2:
            return self.read()
        from tqdm import tqdm

        return iter(tqdm(self.read(), total=self.length, unit="call", leave=False, disable=None))


def filled(rows: np.ndarray, batch: int) -> np.ndarray:
    """The rows, repeated until there are `batch` of them."""
    return rows if len(rows) >= batch else rows[np.arange(batch) % len(rows)]


def described(types: dict[str, TensorType]) -> str:
    return f"({', '.join(f'{name}: {type}' for name, type in types.items())})"
