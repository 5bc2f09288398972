"""Running a program over its inputs, and printing or saving what it gives."""

from __future__ import annotations

import json
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from lowtide.cli.destinations import STANDARD_OUTPUT, opened, require_binary
from lowtide.datasets import DataSet
from lowtide.datasets.classes import check_class_names, class_scores
from lowtide.errors import LowtideError
from lowtide.files import is_stream
from lowtide.ir.dims import symbols_of
from lowtide.ir.types import BFLOAT16
from lowtide.runtime.model import Model

_FORMATS = (".npy", ".npz", ".json")
_FILES_KEY = "files"
_CLASSES_SHOWN = 3
_UNLIKE_SHAPES = "the output's shape may differ from one image to the next: save it to a .npz file"


def _each_sample(model: Model, data: DataSet) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Its name, and its outputs. No file format has bfloat16, so that becomes float32."""
    for call in data:
        if data.has_images:
            model.reset()  # one photograph has nothing to do with the next
        arrays = [it.astype(np.float32) if it.dtype == BFLOAT16 else it for it in model.run(*call.arrays)]
        for row, sample in enumerate(call.samples):
            yield sample.name, {name: call.part(it, row) for name, it in zip(model.outputs, arrays, strict=True)}


def print_results(model: Model, data: DataSet, class_names: Sequence[str] | None) -> None:
    for sample, outputs in _each_sample(model, data):
        scores = [class_scores(array, model.outputs[name].quant) for name, array in outputs.items()]
        if len(scores) == 1 and scores[0] is not None and (data.has_images or class_names):
            print(f"{sample}: {_best_classes(scores[0], class_names)}")
            continue
        if data.has_images:
            print(f"{sample}:")
        for name, array in outputs.items():
            print(f"{name}: {model.outputs[name].dtype.name}{list(array.shape)}\n{array}")


def _best_classes(scores: np.ndarray, names: Sequence[str] | None) -> str:
    if names:
        check_class_names(names, len(scores))
    best = np.argsort(-scores, kind="stable")[:_CLASSES_SHOWN]
    return "; ".join(f"{names[index] if names else f'class {index}'} ({scores[index]:.3g})" for index in best)


def output_format(path: Path, model: Model, data: DataSet) -> str:
    """By the name's ending, in either case. A pipe has none, and takes what holds the results."""
    suffix = path.suffix.lower()
    is_one_array = len(model.outputs) == 1 and (data.length == 1 or _may_stack(model))
    if suffix not in _FORMATS:
        require_binary(path)
        if path == STANDARD_OUTPUT or is_stream(path):
            return ".npy" if is_one_array else ".npz"
        raise LowtideError(f"cannot tell from its name how to write {path}: end it in .npy, .npz or .json")
    if suffix == ".npy" and len(model.outputs) != 1:
        names = ", ".join(model.outputs)
        raise LowtideError(f"the program has {len(model.outputs)} outputs ({names}): save them to a .npz file")
    if suffix == ".npy" and not is_one_array:
        raise LowtideError(_UNLIKE_SHAPES)
    return suffix


def _may_stack(model: Model) -> bool:
    """All images give the same shapes if each dynamic size comes from the input's. ExecuTorch's files do not say."""
    given = {symbol.name for type in model.inputs.values() for dim in type.shape for symbol in symbols_of(dim)}
    sizes = {symbol.name for type in model.outputs.values() for dim in type.shape for symbol in symbols_of(dim)}
    return model.is_foreign or sizes <= given


def save_results(path: Path, format: str, model: Model, data: DataSet) -> None:
    with ExitStack() as stack:
        if not data.has_images:
            ((_, outputs),) = _each_sample(model, data)
            arrays = iter(outputs.items())
        elif (_may_stack(model) or format == ".npy") and (stacked := _stacked(model, data, stack)):
            arrays = iter(stacked.items())
        elif format == ".npy":
            raise LowtideError(_UNLIKE_SHAPES)
        else:
            arrays = ((f"{file}/{key}", it) for file, own in _each_sample(model, data) for key, it in own.items())
        with opened(path) as stream:
            {".npy": _write_npy, ".npz": _write_npz, ".json": _write_json}[format](stream, arrays)


def _stacked(model: Model, data: DataSet, stack: ExitStack) -> dict[str, np.ndarray] | None:
    """Each output with a row for each image, and then the images' names; or None if the rows differ in shape.

    The rows wait on disk, not in memory.
    """
    spools = {name: stack.enter_context(tempfile.TemporaryFile()) for name in model.outputs}  # noqa: SIM115
    files = []
    first: dict[str, np.ndarray] = {}
    for file, outputs in _each_sample(model, data):
        files.append(file)
        for name, array in outputs.items():
            if array.shape != first.setdefault(name, array).shape:
                return None
            spools[name].write(array.tobytes())
    stacked: dict[str, np.ndarray] = {}
    for name, row in first.items():
        shape = (len(files), *(row.shape[1:] if row.shape[:1] == (1,) else row.shape))
        spools[name].flush()
        stacked[name] = np.memmap(spools[name], row.dtype, "r", shape=shape) if row.size else np.empty(shape, row.dtype)
    stacked.setdefault(_FILES_KEY, np.array(files))
    return stacked


def _write_npy(stream: IO[bytes], arrays: Iterator[tuple[str, np.ndarray]]) -> None:
    _, array = next(arrays)
    np.save(SimpleNamespace(write=stream.write), array)  # given a real file, it would seek, which a pipe cannot


def _write_npz(stream: IO[bytes], arrays: Iterator[tuple[str, np.ndarray]]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:  # `savez` cannot take an output that is named "file"
        for name, array in arrays:
            in_utf8 = name.encode(errors="backslashreplace").decode()  # an image's name need not be
            with archive.open(f"{in_utf8}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _write_json(stream: IO[bytes], arrays: Iterator[tuple[str, np.ndarray]]) -> None:
    def by_rows(array: np.ndarray) -> Any:
        return list(array) if array.ndim > 1 else array.tolist()

    stream.writelines(piece.encode() for piece in json.JSONEncoder(default=by_rows).iterencode(dict(arrays)))
    stream.write(b"\n")
