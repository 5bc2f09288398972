"""Tensors in `.npy` and `.npz` files. Nothing is ever unpickled."""

from __future__ import annotations

import io
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lowtide.errors import InputError, LowtideError
from lowtide.files import write_atomically
from lowtide.ir import TensorType
from lowtide.ir.dims import bind, symbols_of
from lowtide.ir.types import BFLOAT16

_NPY, _ZIP = b"\x93NUMPY", b"PK"
_REMEDY = "save arrays of numbers with numpy.save or numpy.savez"
_DAMAGE = (ValueError, EOFError, SyntaxError, TypeError, RuntimeError, MemoryError, OverflowError)


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """A `.npy` file gives one array, with an empty name."""
    try:
        with path.open("rb") as stream:
            if not stream.peek(len(_NPY)).startswith((_NPY, _ZIP)):
                raise InputError(f"{path} is not a .npy or .npz file: {_REMEDY}")
            loaded = np.load(stream if stream.seekable() else io.BytesIO(stream.read()), allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{path} holds pickled Python objects, which are never loaded: {_REMEDY}") from error
        raise InputError(f"{path} is damaged or cut short: {error}") from error
    if not arrays or not all(isinstance(array, np.ndarray) and array.dtype.kind in "fiub" for array in arrays.values()):
        raise InputError(f"{path} does not hold only arrays of numbers (is it from torch.save?): {_REMEDY}")
    return arrays


def read_inputs(paths: Sequence[Path], types: Mapping[str, TensorType]) -> list[np.ndarray]:
    """The inputs in order. An `.npz` names them, unless there is only one or its arrays have no names."""
    files = [read_tensors(path) for path in paths]
    takes = ", ".join(f"{name}: {type}" for name, type in types.items())
    if len(files) == 1 and types.keys() <= files[0].keys():
        arrays = [files[0][name] for name in types]
    else:
        arrays = [array for file in files for array in file.values()]
        for path, file in zip(paths, files, strict=True):
            if len(file) > 1 and list(file) != [f"arr_{index}" for index in range(len(file))]:
                raise InputError(f"{path} holds {', '.join(file)}, but the program takes ({takes}): use those names")
    if len(arrays) != len(types):
        raise InputError(f"the program takes ({takes}), but {len(arrays)} arrays were given")
    return [_converted(array, *entry) for array, entry in zip(arrays, types.items(), strict=True)]


def _converted(array: np.ndarray, name: str, type: TensorType) -> np.ndarray:
    """NumPy saves float64 and int64 unless told otherwise, so a width is converted. A kind is left to be refused."""
    if (array.dtype.kind == "f") != type.is_float:
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(type.dtype, order="C", copy=False)
    if not np.array_equal(*((np.isfinite(array), np.isfinite(converted)) if type.is_float else (array, converted))):
        raise InputError(f"input {name} must be {type}, and has values that {type.dtype.name} cannot hold")
    return converted


def random_inputs(types: Mapping[str, TensorType]) -> list[np.ndarray]:
    """Normal floats, and integers that are valid as indices and as masks."""
    random = np.random.default_rng(0)
    arrays = []
    for type in types.values():
        shape = tuple(bind(dim, {it.name: max(it.low, 1) for it in symbols_of(dim)}) for dim in type.shape)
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


def check_output_file(path: Path, names: Sequence[str]) -> None:
    if path.suffix != ".npz" and len(names) > 1:
        raise LowtideError(f"the program has {len(names)} outputs ({', '.join(names)}): save them to a .npz file")


def write_outputs(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """The format has no bfloat16, so that becomes float32."""
    arrays = {name: array.astype(np.float32) if array.dtype == BFLOAT16 else array for name, array in arrays.items()}
    buffer = io.BytesIO()
    if path.suffix == ".npz":
        with zipfile.ZipFile(buffer, "w") as archive:  # `savez` cannot take an output that is named "file"
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    else:
        np.save(buffer, next(iter(arrays.values())))
    write_atomically(path, buffer.getbuffer())
