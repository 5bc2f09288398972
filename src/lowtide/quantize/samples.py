"""Checks the user's calibration data, and cuts it into calls of the model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import length_hint
from typing import Any

import numpy as np
from tqdm import tqdm

from lowtide.errors import CalibrationError
from lowtide.ir import Node, TensorType, ops
from lowtide.ir.memory import ceil_div
from lowtide.ir.sizes import fits
from lowtide.ir.types import FLOAT32, FLOATS

_REMEDY = (
    "pass calibration=[(x1,), (x2,), ...] with typical inputs, or --calibration with a .npz file or a folder of images"
)


def samples(batches: Any, inputs: Sequence[Node]) -> Iterator[list[np.ndarray]]:
    """The arrays for each call, with floats as float32.

    A batch may hold several calls, joined or stacked along its first axis.
    """
    if batches is None:
        raise CalibrationError(f"quantizing needs calibration data: {_REMEDY}")
    if hasattr(batches, "shape") or isinstance(batches, Mapping):
        batches = [batches]
    if isinstance(batches, str) or not isinstance(batches, Iterable):
        raise CalibrationError(f"calibration is a {type(batches).__name__}, not batches of inputs: {_REMEDY}")
    types = {node.op.label: node.type for node in inputs if isinstance(node.op, ops.Input)}
    return _stream(batches, types)


def _stream(batches: Iterable[Any], types: Mapping[str, TensorType]) -> Iterator[list[np.ndarray]]:
    is_empty = True
    with tqdm(desc="calibrating", total=length_hint(batches), unit="call", leave=False, disable=None) as progress:
        for index, batch in enumerate(batches):
            try:
                calls = list(_calls(batch, types))
            except CalibrationError as error:
                raise CalibrationError(f"calibration batch {index}: {error}") from None
            if progress.total:
                progress.total += len(calls) - 1
            for call in calls:
                is_empty = False
                yield call
                progress.update()
    if is_empty:
        raise CalibrationError(f"the calibration data is empty: {_REMEDY}")


def _calls(batch: Any, types: Mapping[str, TensorType]) -> Iterator[list[np.ndarray]]:
    if isinstance(batch, Mapping) and set(types) <= set(batch):
        batch = [batch[name] for name in types]
    elif isinstance(batch, Mapping) and len(types) == 1:
        for key, item in batch.items():
            try:
                yield from _calls(item, types)
            except CalibrationError as error:
                raise CalibrationError(f"in {key!r}, {error}") from None
        return
    arrays = list(_leaves(batch))
    if len(arrays) != len(types):
        raise CalibrationError(
            f"it has {len(arrays)} tensors, but the model takes {len(types)} ({', '.join(types)}); leave out any labels"
        )
    pieces = [_split(_checked(array, *entry), *entry) for array, entry in zip(arrays, types.items(), strict=True)]
    if len({len(piece) for piece in pieces}) > 1:
        counts = ", ".join(f"{len(piece)} of {name}" for name, piece in zip(types, pieces, strict=True))
        raise CalibrationError(f"its inputs hold different numbers of samples: {counts}")
    for call in zip(*pieces, strict=True):
        typed = (np.asarray(array, type.dtype) for array, type in zip(call, types.values(), strict=True))
        yield [np.asarray(array, FLOAT32 if array.dtype in FLOATS else None, order="C") for array in typed]


def _leaves(value: Any) -> Iterator[np.ndarray]:
    """The tensors of a batch, in order. Other arguments were fixed when the model was exported."""
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif hasattr(value, "detach"):
        yield (value.float() if value.is_floating_point() else value).numpy(force=True)
    elif hasattr(value, "__array__"):
        yield np.asarray(value)


def _checked(array: np.ndarray, name: str, type: TensorType) -> np.ndarray:
    if array.dtype.kind == "c":  # the graph holds the two parts along a last axis
        array = np.stack([array.real, array.imag], -1)
    is_float = array.dtype.kind == "f" or array.dtype.name == "bfloat16"
    if is_float != type.is_float or not (is_float or array.dtype.kind in "iub"):
        raise CalibrationError(f"{name} is {array.dtype}, but the model takes {type}; preprocess it as for inference")
    with np.errstate(over="ignore"):
        if is_float and not np.isfinite(array.astype(type.dtype, copy=False)).all():
            raise CalibrationError(f"{name} holds NaN or infinity; calibration data must be finite")
    return array


def _split(array: np.ndarray, name: str, type: TensorType) -> list[np.ndarray]:
    if fits(array.shape, type.shape, {}):
        return [array]
    if array.ndim and fits(array.shape[1:], type.shape, {}):
        return list(array)
    if array.ndim and type.rank and type.max_sizes[0]:
        parts = np.array_split(array, ceil_div(len(array), type.max_sizes[0])) if len(array) else []
        if all(fits(part.shape, type.shape, {}) for part in parts):
            return parts
    is_channels_last = array.ndim == type.rank > 2 and (array.shape[-1], *array.shape[1:-1]) == type.shape[1:]
    hint = "; it looks channels-last, so move its last axis to position 1" if is_channels_last else ""
    raise CalibrationError(f"{name} has shape {list(array.shape)}, but the model takes {type}{hint}")
