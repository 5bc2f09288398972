"""Operators that change no value, and that Vela keeps.

Vela moves a slice into the operator that reads it, and the copies of a concatenation or a pad into the operators that
write its parts. Some of its later steps lose these offsets. A fence takes the offset in the operator's place.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from lowtide.ir.types import BOOL, INT32
from lowtide.targets.tosa.tensors import Tensor, apply, elementwise

_fences: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # so that readers share one


def fence(x: Tensor) -> Tensor:
    if x.dtype == INT32:
        copy = elementwise("ADD", x, 0)
    elif x.dtype == BOOL:
        copy = elementwise("LOGICAL_OR", x, False)
    else:
        limits = np.iinfo(x.dtype)
        low, high = (list(np.array(bound, x.dtype).tobytes()) for bound in (limits.min, limits.max))
        copy = apply("CLAMP", x, min_val=low, max_val=high)
    return _fences.setdefault(x.serial, copy)


def fenced(tensor: Tensor, is_chosen: Callable[[Tensor], bool]) -> Tensor:
    """The operator, with a fence before each of the inputs that are chosen."""
    inputs = tuple(fence(x) if is_chosen(x) else x for x in tensor.inputs)
    return tensor if inputs == tensor.inputs else with_inputs(tensor, *inputs)


def with_inputs(tensor: Tensor, *inputs: Tensor, shape: Sequence[int] | None = None, **changes: Any) -> Tensor:
    """The operator, with its first inputs replaced, and perhaps its shape and some attributes."""
    inputs += tensor.inputs[len(inputs) :]
    attributes = tensor.attributes | changes
    return apply(tensor.operator, *inputs, shape=shape or tensor.shape, dtype=tensor.dtype, **attributes)


def behind(x: Tensor, passed: Collection[str] = ("RESHAPE",)) -> Tensor:
    """What `x` comes from, through any of the operators in `passed`."""
    return behind(x.inputs[0], passed) if x.operator in passed else x
