"""Reading a `.pte` file into memory."""

from __future__ import annotations

import os
import weakref
from pathlib import Path
from typing import Any

from lowtide.errors import LowtideError
from lowtide.formats import container, pte

Source = str | os.PathLike[str] | bytes | bytearray | memoryview


def read_file(source: Source) -> memoryview:
    """A verified copy, so that nothing that happens to the source later can matter."""
    if isinstance(source, bytes | bytearray | memoryview):
        file = container.allocate(len(source))
        file[:] = source
    elif not isinstance(source, str | os.PathLike):
        raise LowtideError(f"expected the path or the bytes of a .pte file, and got a {type(source).__name__}")
    else:
        try:
            with Path(source).open("rb") as stream:
                size = os.fstat(stream.fileno()).st_size
                container.check_header(stream.peek(container.HEADER_SIZE), size)
                file = container.allocate(size)
                stream.readinto(file)
        except OSError as error:
            raise LowtideError(f"cannot read {source}: {error.strerror}") from error
    container.verify(file)
    return file.toreadonly()


class Rereader:
    """Reads a file again for a payload. While one payload is in use, the others are views of the same copy."""

    def __init__(self, source: Source, checksum: str) -> None:
        self._source, self._checksum = source, checksum
        self._copy: weakref.ref[Any] | None = None

    def payload(self, method: str) -> memoryview:
        memory = self._copy() if self._copy else None
        file = read_file(self._source) if memory is None else memoryview(memory).toreadonly()
        if container.stated_checksum(file) != self._checksum:
            raise LowtideError("the file changed while it was being loaded: load it again")
        self._copy = weakref.ref(file.obj)
        return pte.read_program(file, method).delegates[0].payload
