"""PyTorch's dtypes and tensors as NumPy's, and back."""

from __future__ import annotations

import numpy as np
import torch

from lowtide.errors import UnsupportedError
from lowtide.ir.types import BFLOAT16, DTYPES, DType

TORCH_DTYPES = {dtype: getattr(torch, name) for name, dtype in DTYPES.items()}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def numpy_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _NUMPY_DTYPES:
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    return _NUMPY_DTYPES[dtype]


def dense_dtype(tensor: torch.Tensor) -> DType:
    if tensor.layout != torch.strided:
        raise UnsupportedError(f"tensors of the layout {tensor.layout} are not supported: convert with .to_dense()")
    return numpy_dtype(tensor.dtype.to_real())


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A read-only view of the tensor's memory. A complex one gains a last axis for its two parts."""
    dtype = dense_dtype(tensor)
    tensor = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    array = (tensor.view(torch.int16) if dtype == BFLOAT16 else tensor).numpy(force=True).view(dtype)
    array.flags.writeable = False
    return array


def to_torch(array: np.ndarray) -> torch.Tensor:
    """A copy of the array."""
    copy = np.array(array, array.dtype.newbyteorder("="), order="C")
    if copy.dtype == BFLOAT16:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)
