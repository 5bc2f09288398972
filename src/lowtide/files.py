"""Writing a file so that a failure leaves the earlier one whole."""

from __future__ import annotations

import os
import secrets
from pathlib import Path

from lowtide.errors import LowtideError


def write_atomically(
    path: str | os.PathLike[str], *parts: bytes | bytearray | memoryview, durable: bool = True
) -> None:
    """Write beside `path`, then rename. A link is followed, and a device or pipe is written to as it is.

    Unless `durable`, a power cut may cost the earlier file too.
    """
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise LowtideError(f"cannot write to {path!r}: it is not a path")
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".lowtide-{secrets.token_hex(8)}.partial")
    try:
        if Path(path).exists() and not Path(path).is_file():
            Path(path).write_bytes(b"".join(parts))
            return
        try:
            with partial.open("xb") as file:
                file.writelines(parts)
                file.flush()
                if durable and final.exists():
                    os.fsync(file.fileno())
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise LowtideError(f"cannot write {path}: {error.strerror}") from error
