"""Memory that knows which of its bytes have been written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowtide.runtime.arm.npu.faults import StreamError

BYTE = np.dtype(np.uint8)


class Span(NamedTuple):
    """Elements at regular distances in a region."""

    base: int
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: np.dtype = BYTE

    @classmethod
    def of_bytes(cls, base: int, length: int) -> Span:
        return cls(base, (length,), (1,))

    @property
    def bounds(self) -> tuple[int, int]:
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        start = self.base + sum(reach for reach in reaches if reach < 0)
        return start, self.base + sum(reach for reach in reaches if reach > 0) + self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Region:
    name: str
    data: np.ndarray
    written: np.ndarray | None = None  # all bits are set in each byte that holds a value; None for constants

    @classmethod
    def constant(cls, name: str, data: bytes | memoryview) -> Region:
        return cls(name, np.frombuffer(data, BYTE))

    @classmethod
    def blank(cls, name: str, size: int) -> Region:
        return cls(name, np.zeros(size, BYTE), np.zeros(size, BYTE))

    @classmethod
    def filled(cls, name: str, data: bytes | memoryview) -> Region:
        return cls(name, np.frombuffer(data, BYTE).copy(), np.full(len(data), 0xFF, BYTE))

    def _view(self, array: np.ndarray, span: Span, dtype: np.dtype | str) -> np.ndarray:
        start, end = span.bounds
        if start < 0 or end > len(array) or min(span.shape) < 0:
            raise StreamError(f"bytes {start} to {end} are outside the {self.name}, of {len(array)} bytes")
        return np.ndarray(span.shape, dtype, array, span.base, span.strides)

    def _marks(self, span: Span) -> np.ndarray:
        if self.written is None:
            raise StreamError(f"the {self.name} cannot be written")
        return self._view(self.written, span, f"i{span.dtype.itemsize}")

    def view(self, span: Span) -> np.ndarray:
        return self._view(self.data, span, span.dtype)

    def read(self, span: Span) -> np.ndarray:
        """A view, which later writes change."""
        if self.written is not None and not (self._marks(span) == -1).all():
            start, end = span.bounds
            raise StreamError(f"it reads bytes between {start} and {end} of the {self.name} that nothing wrote")
        return self.view(span)

    def write(self, span: Span, values: np.ndarray) -> None:
        self._marks(span)[...] = -1
        self.view(span)[...] = values

    def copy(self, span: Span, source: Region, source_span: Span) -> None:
        """Unwritten bytes, such as the padding of a tensor, may be copied. Their copies count as unwritten too."""
        values = source.view(source_span)
        self._marks(span)[...] = -1 if source.written is None else source._marks(source_span)
        self.view(span)[...] = values

    def forget(self) -> None:
        self._marks(Span.of_bytes(0, len(self.data)))[...] = 0
