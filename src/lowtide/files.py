"""Writing a file so that a failure leaves the earlier one whole, and nothing else behind."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from lowtide.errors import LowtideError

_OWN_DESCRIPTORS = Path("/proc/self/fd")
_PERMISSIONS = 0o777


def is_stream(path: Path) -> bool:
    """Whether it is something other than a file, such as a pipe or a device, which cannot be replaced."""
    return path.exists() and not path.is_file()


def write_atomically(
    path: str | os.PathLike[str], *parts: bytes | bytearray | memoryview, durable: bool = True
) -> None:
    with atomic_file(path, durable) as file:
        file.writelines(parts)


@contextmanager
def atomic_file(path: str | os.PathLike[str], durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole. A link is followed, and a pipe is written to as it is.

    It has the permissions of the file that it replaces. Unless `durable`, a power cut may cost the earlier file too.
    """
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise LowtideError(f"cannot write to {path!r}: it is not a path")
    if os.fspath(path).endswith(os.sep):
        raise LowtideError(f"cannot write {path}: it names a folder, and not a file")
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".lowtide-{secrets.token_hex(8)}.partial")
    try:
        if is_stream(Path(path)):
            with Path(path).open("wb") as pipe:
                yield pipe
            return
        try:
            nameless = _open_nameless(final.parent)
            with nameless or partial.open("xb") as file:
                with suppress(OSError):  # there may be no earlier file, and some file systems have no permissions
                    os.fchmod(file.fileno(), final.stat().st_mode & _PERMISSIONS)
                yield file
                file.flush()
                if durable and final.exists():
                    os.fsync(file.fileno())
                if nameless:
                    with suppress(FileExistsError):
                        _give_name(file, final)
                        return
                    _give_name(file, partial)  # no call both names a file and replaces another
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise LowtideError(f"cannot write {path}: {error.strerror}") from error


def _open_nameless(folder: Path) -> IO[bytes] | None:
    """A file that vanishes if the process is killed. Linux has them, on most file systems."""
    if hasattr(os, "O_TMPFILE") and _OWN_DESCRIPTORS.is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _give_name(file: IO[bytes], path: Path) -> None:
    # With a folder's descriptor, Python calls `linkat`, which alone follows the link. An absolute path ignores it.
    os.link(_OWN_DESCRIPTORS / str(file.fileno()), path, src_dir_fd=file.fileno())
