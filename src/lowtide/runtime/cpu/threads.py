"""The process's one pool of worker threads, and the native entry point that uses it."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache

import numpy as np

from lowtide.forking import delaying_fork
from lowtide.ir.memory import align
from lowtide.kernels.abi import CALL, PoolWord
from lowtide.kernels.link import LoadedFunction, compile_object
from lowtide.kernels.processor import host_processor
from lowtide.runtime.cpu import cache as code_cache

_POOL_ALIGNMENT = 128  # so that the words that lie apart are on different cache lines

_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.c_void_p
_lock = threading.Lock()


def _reset(pool: int) -> None:
    """A pool without workers. A call starts those that it needs."""
    ctypes.memset(pool, 0, 8 * PoolWord.WORDS)
    _libc.pthread_mutex_init(ctypes.c_void_p(pool + 8 * PoolWord.MUTEX), None)
    _libc.pthread_cond_init(ctypes.c_void_p(pool + 8 * PoolWord.CONDITION), None)


@cache
def _start() -> tuple[Callable[[ctypes.c_void_p, tuple[np.ndarray, ...]], int], int]:
    processor = host_processor()
    name = code_cache.entry_name("workers", processor.key)
    cached = code_cache.read(name)
    if cached is None:
        from lowtide.kernels.emit.workers import workers_source

        code = compile_object(workers_source(processor), processor)
        code_cache.write(name, code)
    loaded = LoadedFunction([code if cached is None else cached.tobytes()], CALL)
    entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)(loaded.address)
    # Workers outlive the interpreter, so their code and their pool are never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))
    pool = align(_libc.calloc(8 * PoolWord.WORDS + _POOL_ALIGNMENT, 1), _POOL_ALIGNMENT)
    _reset(pool)
    os.register_at_fork(after_in_child=lambda: _reset(pool))
    return entry, pool


def thread_pool() -> tuple[Callable[[ctypes.c_void_p, tuple[np.ndarray, ...]], int], int]:
    """The function that runs a job on a tuple of arrays, and the pool's address."""
    with delaying_fork(), _lock:
        return _start()
