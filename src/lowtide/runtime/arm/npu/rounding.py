"""Multiplying by a scale and shifting right, in the NPU's rounding modes."""

from __future__ import annotations

import numpy as np

from lowtide.runtime.arm.npu.faults import require
from lowtide.runtime.arm.npu.state import State

_FRACTION_BITS = 31  # double rounding first rounds away this many bits of the product
_MAX_PRODUCT = (1 << 63) - (1 << _FRACTION_BITS)


def shift_right(values: np.ndarray, shift: np.ndarray | int, mode: str, early: int = 0) -> np.ndarray:
    """`early` moves the first of two roundings down, as if the values had been shifted left by as many bits."""
    if not np.any(shift):
        return values
    if mode == "down":
        return values >> shift
    if mode == "to_zero":
        return np.sign(values) * (np.abs(values) >> shift)
    if mode == "double":
        nudge = np.where(shift > _FRACTION_BITS - early, 1 << (_FRACTION_BITS - 1) >> early, 0)
        values = values + np.where(values < 0, -nudge, nudge)
    # Adding a half after all but the last bit has gone cannot overflow.
    last = np.minimum(shift, 1)
    return ((values >> (shift - last)) + last) >> last


def scaled(
    values: np.ndarray, scale: np.ndarray | int, shift: np.ndarray | int, mode: str, early: int = 0
) -> np.ndarray:
    if np.any(scale != 1):
        if _largest(values) * _largest(scale) > _MAX_PRODUCT:  # the largest of each may be in different channels
            require(np.all(np.abs(values) <= _MAX_PRODUCT // np.maximum(scale, 1)), "a scaled value passes 64 bits")
        values = values * scale
    return shift_right(values, shift, mode, early)


def scaled_as(state: State, name: str, values: np.ndarray) -> np.ndarray:
    """By the one scale of a feature map."""
    return scaled(values, *(state[f"{name}.{field}"] for field in ("scale", "shift", "rounding", "rounding_bit")))


def _largest(values: np.ndarray | int) -> int:
    return max(int(np.max(values)), -int(np.min(values)))


def fits(values: np.ndarray, bits: int) -> bool:
    return -(1 << (bits - 1)) <= int(values.min()) and int(values.max()) < 1 << (bits - 1)
