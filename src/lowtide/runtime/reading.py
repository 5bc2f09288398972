"""Reading a `.pte` file into memory."""

from __future__ import annotations

import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from lowtide.errors import FormatError, LowtideError
from lowtide.formats import container, pte
from lowtide.runtime.delegate import CPU_BACKEND

Source = str | os.PathLike[str] | bytes | bytearray | memoryview

_CHUNK = 1 << 18  # bytes, which stay in a core's cache while they are hashed


def without_pipe(source: Source) -> Source:
    """A pipe can be read only once and has no size, so its bytes take its place."""
    if not isinstance(source, str | os.PathLike):
        return source
    with _opened(source) as stream:
        if stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            return source
        head = stream.read(container.HEADER_SIZE)
        return head + stream.read() if container.is_program(head) else head  # a device may have no end


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[BufferedReader]:
    try:
        with Path(path).open("rb") as stream:
            yield stream
    except OSError as error:
        raise LowtideError(f"cannot read {path}: {error.strerror}") from error


def read_foreign_file(source: Source) -> memoryview | None:
    """A copy, if the file is a program that Lowtide did not write. The source must not be a pipe."""
    if isinstance(source, str | os.PathLike):
        with _opened(source) as stream:
            source = stream.read() if container.is_foreign(stream.peek(container.HEADER_SIZE)) else b""
    return memoryview(bytes(source)) if container.is_foreign(memoryview(source)) else None


def read_file(source: Source, *, keeps_graphs: bool = True) -> memoryview:
    """A verified copy, so that nothing that happens to the source later can matter.

    Without `keeps_graphs`, the copy may have zeros for the payloads of a cpu program, which then take no memory.
    """
    source = without_pipe(source)
    if isinstance(source, bytes | bytearray | memoryview):
        file = container.allocate(len(source))
        file[:] = source
        container.verify(file)
    elif not isinstance(source, str | os.PathLike):
        raise LowtideError(f"expected the path or the bytes of a .pte file, and got a {type(source).__name__}")
    else:
        with _opened(source) as stream:
            size = os.fstat(stream.fileno()).st_size
            header = container.check_header(stream.peek(container.HEADER_SIZE), size)
            file = container.allocate(size)
            start = min(max(header.segments_start, container.HEADER_SIZE), size)
            stream.readinto(file[:start])
            skipped = (not keeps_graphs and _graphs(file)) or range(start, start)
            container.verify(file, _read_rest(stream, file, start, skipped))
    return file.toreadonly()


def _graphs(file: memoryview) -> range | None:
    """Where the payloads lie, if each method is one call of the cpu backend. Only the flatbuffer need be there."""
    try:
        methods = list(pte.read_methods(file).values())
    except FormatError:  # the checksum will say so
        return None
    for method in methods:
        work = [call for call in method.calls if not (isinstance(call, pte.KernelCall) and call.operator == pte.COPY)]
        if work != method.delegates or [call.backend for call in method.delegates] != [CPU_BACKEND]:
            return None
    payload = methods[0].delegates[0].payload  # those of the other methods lie inside it
    start = container.as_array(payload).ctypes.data - container.as_array(file).ctypes.data
    return range(start, start + len(payload))


def _read_rest(stream: BufferedReader, file: memoryview, start: int, skipped: range) -> Iterator[memoryview]:
    """All that follows the header. `file` has it up to `start` already, and gains the rest but what is `skipped`."""
    stream.readinto(file[start : skipped.start])
    yield file[container.HEADER_SIZE : skipped.start]
    chunk = memoryview(bytearray(min(_CHUNK, len(skipped))))
    for position in skipped[::_CHUNK]:
        yield chunk[: stream.readinto(chunk[: skipped.stop - position])]
    stream.readinto(file[skipped.stop :])
    yield file[skipped.stop :]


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
