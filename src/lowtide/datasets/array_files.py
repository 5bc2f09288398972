"""Reading `.npy` and `.npz` files. Nothing is ever unpickled."""

from __future__ import annotations

import io
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from lowtide.errors import InputError

REMEDY = "save arrays of numbers with numpy.save or numpy.savez"

_NPY, _ZIP = b"\x93NUMPY", b"PK"
_DAMAGE = (ValueError, EOFError, SyntaxError, TypeError, RuntimeError, OverflowError, MemoryError)
_MAPPED_BYTES = 1 << 26  # a larger .npy file is read only as far as it is used
_PICKLED = np.empty(0, object)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """A `.npy` file gives one array, with an empty name. An array of Python objects is left empty."""
    try:
        with path.open("rb") as stream:
            start = stream.peek(len(_NPY))
            if not start.startswith((_NPY, _ZIP)):
                raise InputError(
                    f"{path} is not a .npy or .npz file: {REMEDY}. An image needs a name with an ending such as .jpg"
                )
            if start.startswith(_NPY) and path.stat().st_size > _MAPPED_BYTES:
                return {"": np.asarray(np.load(path, mmap_mode="r"))}
            source = stream if stream.seekable() else io.BytesIO(stream.read())
            if start.startswith(_NPY):
                return {"": _unless_pickled(np.load, source)}
            archive = np.load(source)
            arrays = {name: _unless_pickled(archive.get, name) for name in archive}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error
    if not (arrays := {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}):
        raise InputError(f"{path} holds no arrays (is it from torch.save?): {REMEDY}")
    return arrays


def _unless_pickled(load: Any, source: Any) -> Any:
    try:
        return load(source)
    except ValueError as error:
        if "allow_pickle" in str(error):
            return _PICKLED
        raise
