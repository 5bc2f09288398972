"""The arrays in `.npy` and `.npz` files, as the inputs of one call or of many."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lowtide.datasets.array_files import REMEDY, read_arrays
from lowtide.datasets.calls import Call, DataSet, Sample, described, filled
from lowtide.errors import InputError, LowtideWarning
from lowtide.ir import TensorType, ops
from lowtide.ir.memory import ceil_div
from lowtide.ir.sizes import fits
from lowtide.report.wording import counted
from lowtide.runtime.inputs import checked_inputs


class _Array(NamedTuple):
    path: Path
    key: str
    values: np.ndarray

    def __str__(self) -> str:
        return f"array {self.key!r} of {self.path}" if self.key else str(self.path)

    def resembles(self, type: TensorType) -> bool:
        """In kind and in its number of axes, so that it is meant for this input even if it does not fit."""
        kinds = "f" if type.is_float else "iub"
        return self.values.dtype.kind in kinds and self.values.ndim - type.rank in (0, 1)


class _Choice(NamedTuple):
    batches: list[list[_Array]]  # each has an array for each input
    others: list[_Array]  # such as labels


class _Piece(NamedTuple):
    """The part of a batch that makes one call."""

    part: slice | int | None  # on the first axis; None is the whole
    rows: range  # the samples that it holds
    length: int = 0  # that a slice is filled to


_WHOLE = _Piece(None, range(1))


def read_call(paths: Sequence[Path], types: dict[str, TensorType]) -> list[np.ndarray]:
    """The inputs of one call, in order."""
    (batch,), _ = _choose(paths, types, takes_batches=False)
    return _checked(batch, types, [_WHOLE] * len(batch))


def read_samples(paths: Sequence[Path], types: dict[str, TensorType]) -> DataSet:
    """The arrays may hold many calls along their first axis. An array of one integer for each sample is its class."""
    batches, others = _choose(paths, types, takes_batches=True)
    pieces = [_pieces(batch, types) for batch in batches]
    integers = [it.values.ravel() for it in others if it.values.dtype.kind in "iu"]
    if pieces == [[_WHOLE]] and batches[0] and (shape := batches[0][0].values.shape):
        # Only their classes show that the rows of a lone call are samples.
        rows = range(shape[0])
        pieces = [[_Piece(slice(None), rows)]] if len(rows) > 1 and len(rows) in map(len, integers) else pieces
    count = sum(own[-1].rows.stop for own in pieces)
    labels = [it for it in integers if len(it) == count]
    where = ", ".join(map(str, paths))
    read = partial(_calls, batches, pieces, types, labels[0].tolist() if len(labels) == 1 else [None] * count)
    return DataSet(where if count == 1 else f"{counted(count, 'sample')} in {where}", sum(map(len, pieces)), read)


def _in_parts(array: np.ndarray) -> np.ndarray:
    """A program has the two parts of a complex number along a last axis."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _choose(paths: Sequence[Path], types: dict[str, TensorType], takes_batches: bool) -> _Choice:
    """By name if one file has the inputs' names, and otherwise in order."""
    files = [[_Array(path, key, _in_parts(it)) for key, it in read_arrays(path).items()] for path in paths]
    arrays = [array for file in files for array in file]
    named = {array.key: array for array in arrays}
    if len(files) == 1 and types.keys() <= named.keys():
        return _Choice([[named[name] for name in types]], [it for it in arrays if it.key not in types])
    others: list[_Array] = []
    if len(types) == 1 and (alike := [it for it in arrays if it.resembles(*types.values())]):
        if others := [it for it in arrays if not it.resembles(*types.values())]:
            message = f"the program takes {described(types)}, so it is not given {', '.join(map(str, others))}"
            warnings.warn(message, LowtideWarning, stacklevel=2)
        if takes_batches or len(alike) == 1:
            return _Choice([[array] for array in alike], others)
    for file in files:
        keys = [array.key for array in file]
        is_in_order = keys == [f"arr_{index}" for index in range(len(keys))] or (
            takes_batches and len(keys) == len(types)
        )
        if len(keys) > 1 and not is_in_order:
            held = ", ".join(f"{it.key}: {it.values.dtype.name}{list(it.values.shape)}" for it in file)
            raise InputError(
                f"{file[0].path} holds ({held}), but the program takes {described(types)}: use those names"
            )
    if len(arrays) != len(types):
        given = f": {', '.join(map(str, arrays))}" if arrays else ""
        raise InputError(f"the program takes {described(types)}, but {len(arrays)} arrays were given{given}")
    for array, name in zip(arrays, types, strict=True):
        if array.key in types and array.key != name:
            raise InputError(
                f"the program takes {described(types)}, and by its place {array} would be {name}: "
                "put all the inputs in one file, under those names"
            )
    return _Choice([arrays], others)


def _pieces(batch: list[_Array], types: Mapping[str, TensorType]) -> list[_Piece]:
    each = [_split(array.values.shape, type) for array, type in zip(batch, types.values(), strict=True)]
    if len(set(map(len, each))) > 1:
        counts = ", ".join(f"{len(own)} in {array}" for own, array in zip(each, batch, strict=True))
        raise InputError(f"the inputs hold different numbers of calls: {counts}")
    return each[0] if each else [_WHOLE]


def _split(shape: tuple[int, ...], type: TensorType) -> list[_Piece]:
    """Calls may be stacked along a new first axis, or joined along the input's own."""
    length = shape[0] if shape else 0
    if length and not fits(shape, type.shape, {}):
        if fits(shape[1:], type.shape, {}):
            return [_Piece(row, range(row, row + 1)) for row in range(length)]
        most = type.max_sizes[0] if type.rank else 0
        if 0 < most < length and fits((most, *shape[1:]), type.shape, {}):
            runs = (range(length)[call * most : (call + 1) * most] for call in range(ceil_div(length, most)))
            return [
                _Piece(slice(run.start, run.stop), run, 0 if fits((len(run), *shape[1:]), type.shape, {}) else most)
                for run in runs
            ]
    return [_WHOLE]


def _calls(
    batches: list[list[_Array]], pieces: list[list[_Piece]], types: dict[str, TensorType], labels: Sequence[int | None]
) -> Iterator[Call]:
    unused = iter(labels)
    for batch, own in zip(batches, pieces, strict=True):
        name = ":".join(filter(None, [str(batch[0].path), batch[0].key])) if batch else ""
        each = [_split(array.values.shape, type) for array, type in zip(batch, types.values(), strict=True)]
        for piece, *cuts in zip(own, *each, strict=True):
            samples = [Sample(name if piece.part is None else f"{name}[{row}]", next(unused)) for row in piece.rows]
            yield Call(samples, _checked(batch, types, cuts), piece.length or len(samples))


def _checked(batch: list[_Array], types: Mapping[str, TensorType], cuts: Sequence[_Piece]) -> list[np.ndarray]:
    arrays = []
    for array, (name, type), (part, _, length) in zip(batch, types.items(), cuts, strict=True):
        values = array.values if part is None else np.asarray(array.values[part])
        try:
            converted = _converted(filled(values, length) if length else values, name, type)
            arrays += checked_inputs([converted], [ops.Input(name, type)])
        except InputError as error:
            raise InputError(f"{array}: {error}") from None
    return arrays


def _converted(array: np.ndarray, name: str, type: TensorType) -> np.ndarray:
    """NumPy saves float64 and int64 unless told otherwise, so a width is converted. A kind is left to be refused."""
    if array.dtype.kind not in "fiub":
        held = "pickled Python objects, which are never loaded" if array.dtype.kind == "O" else "no numbers"
        raise InputError(f"it holds {held}: {REMEDY}")
    if array.dtype == type.dtype or (array.dtype.kind == "f") != type.is_float:
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(type.dtype, order="C")
    if not np.array_equal(*((np.isfinite(array), np.isfinite(converted)) if type.is_float else (array, converted))):
        raise InputError(f"input {name} must be {type}, and has values that {type.dtype.name} cannot hold")
    return converted
