"""Tensor types. Quantization is part of the type, so a rewrite cannot lose it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from lowtide.ir.dims import Dim, Shape, product, static, upper_bound

DType: TypeAlias = np.dtype[Any]

FLOAT64: DType = np.dtype(np.float64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INT64: DType = np.dtype(np.int64)
INT32: DType = np.dtype(np.int32)
INT16: DType = np.dtype(np.int16)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
BOOL: DType = np.dtype(np.bool_)

FLOATS = (FLOAT32, FLOAT16, BFLOAT16, FLOAT64)
INTEGERS = (INT64, INT32, INT16, INT8, UINT8)
DTYPES = {dtype.name: dtype for dtype in (*FLOATS, *INTEGERS, BOOL)}


@dataclass(frozen=True)
class Quant:
    """An integer of `dtype` stands for `(stored - zero_point) * scale`: one scale, or one per index of `axis`."""

    dtype: DType
    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int | None = None

    @property
    def scale(self) -> float:
        """The scale of a per-tensor quantization."""
        (only,) = self.scales
        return only

    @property
    def limits(self) -> tuple[int, int]:
        info = np.iinfo(self.dtype)
        return int(info.min), int(info.max)

    def scale_array(self, rank: int) -> np.ndarray:
        """The scales, shaped to broadcast against a tensor of this rank."""
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return np.array(self.scales, np.float32).reshape(shape)

    def quantize(self, real: np.ndarray) -> np.ndarray:
        """Round half to even and saturate. NaN becomes the zero point."""
        work = np.float32 if self.dtype.itemsize <= 2 else np.float64
        steps = np.nan_to_num(np.rint(np.asarray(real, work) / self.scale_array(np.ndim(real))))
        return np.asarray(np.clip(steps + self.zero_point, *self.limits)).astype(self.dtype)

    def dequantize(self, stored: np.ndarray) -> np.ndarray:
        return np.asarray((stored.astype(np.float32) - self.zero_point) * self.scale_array(stored.ndim))

    def saturates_at(self, low: float, high: float) -> bool:
        """Whether quantizing already limits values to these bounds, so that a clamp to them is free."""
        return tuple(self.quantize(np.array([low, high])).tolist()) == self.limits

    def along(self, axis: int) -> Quant:
        return replace(self, axis=axis)

    def __str__(self) -> str:
        scale = f"{self.scale:.4g}" if self.axis is None else f"per index of axis {self.axis}"
        return f"scale {scale}, zero {self.zero_point}"


@dataclass(frozen=True)
class TensorType:
    """A dense row-major tensor. `dtype` is how it is stored."""

    shape: Shape
    dtype: DType
    quant: Quant | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of a static tensor."""
        return tuple(map(static, self.shape))

    @property
    def max_sizes(self) -> tuple[int, ...]:
        return tuple(map(upper_bound, self.shape))

    @property
    def nbytes(self) -> int:
        """The most bytes that the tensor can need."""
        return static(product(self.max_sizes)) * self.dtype.itemsize

    @property
    def real(self) -> TensorType:
        """The type of the numbers that the tensor stands for: float32 if it is quantized."""
        return TensorType(self.shape, FLOAT32) if self.quant else self

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def with_shape(self, shape: Shape) -> TensorType:
        return TensorType(shape, self.dtype, self.quant)

    def __str__(self) -> str:
        text = f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"
        return f"{text}({self.quant})" if self.quant else text
