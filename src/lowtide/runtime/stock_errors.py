"""Telling from the stock runtime's log why it failed."""

from __future__ import annotations

import re

from lowtide.errors import InputError, VendorError

_OUT_OF_MEMORY = re.compile(r"out_of_memory|bad_alloc|failed to allocate|\b0x:?[23]1\b", re.IGNORECASE)
_FAILED_KERNEL = re.compile(r"KernelCall failed .* in operator (\w+::(\w+))\S*: 0x12")  # 0x12: an invalid argument
_INDEXING_KERNELS = ("index_select", "index_put", "index_put_", "gather", "scatter", "scatter_add")
_PLACE = re.compile(r"^\[[^]]*\] ")  # the source file and line


def explained(action: str, message: str, log: str) -> Exception:
    """The error for a failure to "load" or "run", given the text of the runtime's exception and what it logged."""
    if _OUT_OF_MEMORY.search(f"{message}\n{log}"):
        return MemoryError(f"out of memory: the stock runtime cannot {action} this. Try a smaller batch or model")
    cause = _PLACE.sub("", log.partition("\n")[0])[:300] or message  # later lines only pass the failure on
    if not (kernel := _FAILED_KERNEL.search(log)):
        return VendorError(f"the stock ExecuTorch runtime cannot {action} the program: {cause}")
    if "division by zero" in log:
        return InputError("integer division by zero")
    if kernel[2] in _INDEXING_KERNELS:
        return InputError(f"an index is out of range in the stock kernel {kernel[1]}")
    return InputError(f"the stock kernel {kernel[1]} refused its operands: {cause}")
