"""Runs TOSA on Arm's reference model, which also checks it against the specification at level 8K."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence

import numpy as np

from lowtide.errors import VendorError
from lowtide.ir.types import BFLOAT16, INT8, UINT8, TensorType
from lowtide.runtime import worker
from lowtide.runtime.delegate import Delegate, Runner

_MAX_RANK = 6  # a tensor with more axes, or none, is a vector in the payload
_STAND_INS = {BFLOAT16: np.dtype(np.uint16), UINT8: INT8}  # a buffer has no bfloat16, and TOSA no uint8


def open_delegate(delegate: Delegate) -> Runner:
    return open_tosa(bytes(delegate.data), delegate.outputs)


def open_tosa(tosa: bytes, outputs: Sequence[TensorType]) -> Runner:
    if not importlib.util.find_spec("tosa_reference_model"):
        raise VendorError("running TOSA needs Arm's reference model: pip install 'lowtide[tosa]'")
    return lambda *arrays: worker.call("The TOSA reference model", _run, tosa, arrays, outputs)


def _run(tosa: bytes, arrays: Sequence[np.ndarray], outputs: Sequence[TensorType]) -> list[np.ndarray]:
    import tosa_reference_model as model

    arrays = [x.view(_STAND_INS.get(x.dtype, x.dtype)) for x in arrays]
    results, status = model.run(
        tosa, [x if 0 < x.ndim <= _MAX_RANK else x.ravel() for x in arrays], tosa_level="EIGHTK"
    )
    if status != model.GraphStatus.TOSA_VALID:
        raise VendorError(f"its verdict is {status.name}")
    return [
        np.array(result).view(type.dtype).reshape(type.sizes) for result, type in zip(results, outputs, strict=True)
    ]
