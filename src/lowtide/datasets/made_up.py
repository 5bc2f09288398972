"""Inputs for when the user gives none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from lowtide.ir import TensorType
from lowtide.ir.dims import bind, symbols_of


def least_shape(type: TensorType) -> tuple[int, ...]:
    """The smallest that is not empty."""
    return tuple(bind(dim, {it.name: max(it.low, 1) for it in symbols_of(dim)}) for dim in type.shape)


def random_inputs(types: Mapping[str, TensorType], is_largest: bool = False) -> list[np.ndarray]:
    """Normal floats, and integers that are valid as indices and as masks."""
    random = np.random.default_rng(0)
    arrays = []
    for type in types.values():
        shape = type.max_sizes if is_largest else least_shape(type)
        values = random.standard_normal(shape) if type.real.is_float else np.ones(shape)
        arrays.append(type.quant.quantize(values) if type.quant else np.asarray(values, type.dtype))
    return arrays


def varied_inputs(examples: Sequence[np.ndarray], types: Mapping[str, TensorType]) -> list[np.ndarray]:
    """The examples, with random floats for constant ones: models are often exported with zeros, which test little."""
    if len(examples) != len(types):
        return random_inputs(types)
    random = np.random.default_rng(0)
    return [
        np.asarray(random.standard_normal(array.shape), array.dtype)
        if type.is_float and array.size > 1 and (array == array.flat[0]).all()
        else array
        for array, type in zip(examples, types.values(), strict=True)
    ]
