"""Running a file on the stock ExecuTorch runtime."""

from __future__ import annotations

import importlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from lowtide.errors import InputError, LowtideWarning, VendorError
from lowtide.ir.types import BFLOAT16
from lowtide.runtime.delegate import Runner
from lowtide.runtime.inputs import as_array

_BINDINGS = "executorch.extension.pybindings._C"
# A method is not re-entrant, and all methods share one thread pool.
_lock = threading.Lock()


@contextmanager
def _native_log_hidden() -> Iterator[None]:
    """As it starts, the runtime writes its search for the processor's name to standard error."""
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _bindings(threads: int | None) -> ModuleType:
    is_first_user = _BINDINGS not in sys.modules
    try:
        # `executorch.runtime` wraps the same bindings, but imports the whole exporter: seconds, and warnings.
        _, bindings, _ = map(importlib.import_module, ("torch", _BINDINGS, "executorch.kernels.quantized"))
    except ImportError as error:
        raise VendorError("this program runs on the stock runtime: pip install 'lowtide[executorch]'") from error
    with _native_log_hidden():
        if threads and is_first_user:  # a later reset would pull the pool from under the methods that are loaded
            bindings._unsafe_reset_threadpool(threads)
        running = bindings._threadpool_get_thread_count()
    if threads and threads != running:
        warnings.warn(
            f"ExecuTorch's one thread pool is in use already, and keeps its {running} threads",
            LowtideWarning,
            stacklevel=2,
        )
    return bindings


def _as_tensor(array: np.ndarray) -> Any:
    import torch

    # The runtime reads an axis order from the strides, which NumPy leaves arbitrary on an axis of size 1.
    flat = np.require(array.reshape(-1), requirements="W")
    if array.dtype == BFLOAT16:
        return torch.from_numpy(flat.view(np.int16)).view(torch.bfloat16).view(array.shape)
    return torch.from_numpy(flat).view(array.shape)


def open_stock(file: memoryview, threads: int | None) -> Runner:
    data = bytes(file)
    with _lock:
        bindings = _bindings(threads)
        try:
            program = bindings._load_program_from_buffer(data, program_verification=bindings.Verification.Minimal)
            method = program.load_method("forward")
        except RuntimeError as error:
            raise VendorError(f"the stock ExecuTorch runtime cannot load the program: {error}") from error

    def run(*arrays: np.ndarray, _keep_alive: object = (data, program)) -> list[np.ndarray]:
        tensors = [_as_tensor(array) for array in arrays]
        with _lock:
            try:
                return [as_array(result) for result in method(tensors)]
            except RuntimeError as error:
                raise InputError(
                    f"a stock ExecuTorch kernel refused its operands, as it does an index out of range: {error}"
                ) from error

    return run
