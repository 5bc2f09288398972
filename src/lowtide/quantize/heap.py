"""Gives freed memory back to the system."""

from __future__ import annotations

import ctypes
import sys

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """glibc keeps a large array's pages, and once a small block has landed among them the next array needs new ones."""
    if _TRIM:
        _TRIM(ctypes.c_size_t(0))
