"""Turning what a caller passes into the arrays that a program takes, or saying why that cannot be done."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowtide.errors import InputError
from lowtide.ir import dims, ops
from lowtide.ir.sizes import fits
from lowtide.ir.types import BFLOAT16


def as_array(value: Any) -> np.ndarray:
    """A NumPy array of a torch tensor's, or anything else's, values."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:
            return value.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
        return value.numpy(force=True)
    return np.asarray(value)


def checked_inputs(values: Sequence[Any], inputs: Sequence[ops.Input]) -> list[np.ndarray]:
    """C-contiguous, aligned arrays in native byte order. A dtype is never converted."""
    if len(values) != len(inputs):
        expected = ", ".join(f"{spec.label}: {spec.type}" for spec in inputs)
        raise InputError(f"the program takes {len(inputs)} tensors ({expected}), and got {len(values)}")
    sizes: dict[str, int] = {}
    return [_checked(value, spec, sizes) for value, spec in zip(values, inputs, strict=True)]


def _checked(value: Any, spec: ops.Input, sizes: dict[str, int]) -> np.ndarray:
    def refused(problem: str) -> InputError:
        return InputError(f"input {spec.label} must be {spec.type}, and {problem}")

    try:
        array = as_array(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise refused(f"this {type(value).__name__} is no dense array: {error}") from error
    if array.dtype.kind in "OUS":
        raise refused(f"is a {type(value).__name__}: pass a NumPy array or a torch tensor")
    if array.dtype.kind == "c" and spec.type.shape[-1:] == (2,):  # a program holds the two parts on a last axis
        array = np.stack([array.real, array.imag], -1)
    if not fits(array.shape, spec.type.shape, sizes):
        raise refused(f"has shape {list(array.shape)}{_shape_hint(array.shape, spec.type.shape, sizes)}")
    if array.dtype != spec.type.dtype and array.dtype.name != spec.type.dtype.name:
        raise refused(f"is {array.dtype.name}: convert it to {spec.type.dtype.name}")
    return np.require(array, spec.type.dtype, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])


def _shape_hint(shape: tuple[int, ...], expected: dims.Shape, sizes: dict[str, int]) -> str:
    if len(shape) == len(expected) >= 4:
        to_last = ops.channels_last_order(len(shape))
        for order, found in ((ops.inverse(to_last), "last"), (to_last, "first")):
            if fits(ops.reorder(shape, order), expected, dict(sizes)):
                return f": it seems to have its channels {found}; reorder its axes with x.transpose{order}"
    if fits((1, *shape), expected, dict(sizes)):
        return ": add the batch axis with x[None]"
    bounds = [
        f"{symbol} is {sizes[symbol.name]} in another input"
        if symbol.name in sizes
        else f"{symbol} may be from {symbol.low} to {symbol.high}"
        for symbol in dict.fromkeys(symbol for dim in expected for symbol in dims.symbols_of(dim))
    ]
    return f": {', '.join(bounds)}" if bounds else ": compile for this shape, or with dynamic_shapes"
