"""Keeping PyTorch's warnings, logs and debugging prints off the terminal."""

from __future__ import annotations

import io
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

_lock = threading.RLock()  # these settings, like PyTorch's tracer, belong to the whole process


@contextmanager
def quietly() -> Iterator[None]:
    with _lock, warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        previous = logging.root.manager.disable
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(previous)


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)[:300]
