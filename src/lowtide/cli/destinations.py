"""Where a command writes its result."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from lowtide.errors import LowtideError
from lowtide.files import atomic_file, is_stream

STANDARD_OUTPUT = Path("/dev/stdout")


def destination(given: str | Path, default_name: str, *sources: Path | str | None) -> Path:
    """The file that an option names: `-` is standard output, and a folder takes a file of the `default_name`.

    It says at once if the result could not be saved, or would replace one of the `sources` that it is made from.
    """
    if given == "-":
        return STANDARD_OUTPUT
    path = Path(given)
    if path.is_dir() or os.fspath(given).endswith((os.sep, f"{os.sep}.")):
        path /= default_name
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise LowtideError(f"cannot write {path}: {problem}")
    if path.is_file() and any(source and Path(source).is_file() and path.samefile(source) for source in sources):
        raise LowtideError(f"cannot write {path}: it is an input of this command")
    if not is_stream(path) and not os.access(folder := Path(os.path.realpath(path)).parent, os.W_OK):
        raise LowtideError(f"cannot write {path}: the folder {folder} cannot be written to")
    return path


def require_binary(path: Path) -> None:
    if path == STANDARD_OUTPUT and sys.stdout.isatty():
        raise LowtideError("the result is not text, so send it to a file or a pipe, or give -o a file's name")


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    if path == STANDARD_OUTPUT:
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    else:
        with atomic_file(path) as stream:
            yield stream


def write_text(path: Path, text: str) -> None:
    with opened(path) as stream:
        stream.write(text.encode())


def messages(*destinations: Path | None) -> IO[str]:
    """Where to print, so that nothing mixes with a result."""
    return sys.stderr if STANDARD_OUTPUT in destinations else sys.stdout
