"""Running a file on the stock ExecuTorch runtime."""

from __future__ import annotations

import importlib
import io
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from lowtide.errors import LowtideWarning, VendorError
from lowtide.forking import delaying_fork
from lowtide.ir.signature import DEFAULT_METHOD, StateTensor
from lowtide.ir.types import BFLOAT16
from lowtide.runtime.cores import available_cores
from lowtide.runtime.delegate import Runner
from lowtide.runtime.inputs import as_array
from lowtide.runtime.state import FILLED, FILLED_MARK
from lowtide.runtime.stock_errors import explained

_BINDINGS = "executorch.extension.pybindings._C"
_FAILURES = (RuntimeError, MemoryError)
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
        if is_first_user:  # a later reset would pull the pool from under the methods that are loaded
            default = min(bindings._threadpool_get_thread_count(), available_cores())
            bindings._unsafe_reset_threadpool(threads or default)
        running = bindings._threadpool_get_thread_count()
    if threads and threads != running:
        warnings.warn(
            f"ExecuTorch's one thread pool is in use already, and keeps its {running} threads",
            LowtideWarning,
            stacklevel=2,
        )
    return bindings


def as_tensor(array: np.ndarray) -> Any:
    import torch

    # The runtime reads an axis order from the strides, which NumPy leaves arbitrary on an axis of size 1.
    flat = np.require(array.reshape(-1), requirements="W")
    if array.dtype == BFLOAT16:
        return torch.from_numpy(flat.view(np.int16)).view(torch.bfloat16).view(array.shape)
    return torch.from_numpy(flat).view(array.shape)


class _Lent:
    """The memory of a tensor in the runtime. An array over it keeps the method, which owns that memory, alive."""

    def __init__(self, method: Any, name: str, size: int) -> None:
        self.method = method
        address = method.get_attribute(name).data_ptr()
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}


def _state_array(method: Any, name: str, like: np.ndarray) -> np.ndarray:
    if not like.size:
        return np.empty_like(like)
    return np.asarray(_Lent(method, name, like.nbytes)).view(like.dtype).reshape(like.shape)


class StockProgram:
    """A file's methods. They are loaded anew after a failure, and in a forked child, whose pool is a new one."""

    verification = "Minimal"

    def __init__(self, data: bytes, threads: int | None, state: Mapping[str, Sequence[StateTensor]]) -> None:
        self._data, self._state = data, state
        self._methods: dict[str, Any] = {}
        self._arrays: dict[str, np.ndarray] = {}  # the state, where the runtime keeps it
        self._process = 0
        with delaying_fork(), _lock:
            self._bindings = _bindings(threads)
            try:
                self._load()
            except _FAILURES:
                self._retry(list)

    def _load(self) -> None:
        self._methods, self._arrays = {}, {}
        verification = getattr(self._bindings.Verification, self.verification)
        program = self._bindings._load_program_from_buffer(self._data, program_verification=verification)
        methods = {name: program.load_method(name) for name in self._state}
        for name, state in self._state.items():
            for tensor in state:
                if tensor.name in self._arrays:  # it is shared, and `_execute` fills it
                    _state_array(methods[name], FILLED, FILLED_MARK)[...] = FILLED_MARK
                else:
                    self._arrays[tensor.name] = _state_array(methods[name], tensor.name, tensor.initial)
        self._methods, self._process = methods, os.getpid()

    def _arguments(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        return list(map(as_tensor, arrays))

    def _execute(self, name: str, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        state = self._state[name]
        count = len(arrays) - len(state)
        for tensor, array in zip(state, arrays[count:], strict=True):
            if array is not self._arrays[tensor.name]:
                self._arrays[tensor.name][...] = array
        results = self._methods[name](self._arguments(arrays[:count]), clone_outputs=False)
        # Torch would copy with its own threads, which a forked child waits on for ever.
        outputs = [as_array(result).copy() for result in results if hasattr(result, "shape")]
        return outputs + [self._arrays[tensor.name] for tensor in state if tensor.is_written]

    def _retry(self, execute: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
        """The runtime's exceptions hold only a code. The cause is in its log, so fail again and read that."""
        with redirect_stderr(io.StringIO()) as log:
            try:
                self._load()
                return execute()
            except _FAILURES as error:
                action = "run" if self._methods else "load"
                self._methods = {}  # XNNPACK would take memory that it failed to get for granted
                raise explained(action, str(error), log.getvalue()) from None

    def run(self, name: str, *arrays: np.ndarray) -> list[np.ndarray]:
        """The state that it returns is the runtime's own memory, and is not copied if the next call is given it."""
        with delaying_fork(), _lock:
            try:
                if not self._methods or self._process != os.getpid():
                    self._load()
                return self._execute(name, arrays)
            except _FAILURES as error:
                results = self._retry(partial(self._execute, name, arrays))
                if any(tensor.is_written for tensor in self._state[name]):  # so the second try had other state
                    raise explained("run", str(error), "") from None
                return results


def open_stock(file: memoryview, threads: int | None) -> Runner:
    """The `forward` of a program without state."""
    return partial(StockProgram(bytes(file), threads, {DEFAULT_METHOD: ()}).run, DEFAULT_METHOD)
