"""A loaded file: what a model shares with its clones, and what goes into a pickle of one."""

from __future__ import annotations

import os
import weakref
from typing import Any, Self

from lowtide.errors import FormatError, LowtideError
from lowtide.formats import container
from lowtide.runtime.methods import read_methods
from lowtide.runtime.reading import Source, read_file
from lowtide.runtime.state import State

_SMALL = 1 << 22  # bytes of a file that is kept in memory. A larger one is kept open instead
_PIECE = 1 << 30  # no single read gives 2 GiB


class LoadedFile:
    """`source` is where `file` was read from. Without one, `file` itself is kept."""

    def __init__(self, file: memoryview, threads: int | None, source: Source | None) -> None:
        self.is_foreign = container.is_foreign(file)
        if self.is_foreign:
            from lowtide.runtime.foreign import foreign_methods

            self.methods, self.state = foreign_methods(file, threads), State({}, lends_memory=False)
        else:
            self.methods, self.state = read_methods(file, threads, source)
        self._threads, self._checksum = threads, container.stated_checksum(file)
        self._kept: bytes | memoryview | _OpenFile = source if isinstance(source, bytes) else file
        if isinstance(source, str | os.PathLike):
            self._kept = _OpenFile(source, len(file))

    def content(self) -> memoryview:
        if not isinstance(self._kept, _OpenFile):
            return memoryview(self._kept)
        content = self._kept.read()
        try:
            container.verify(content)
            if container.stated_checksum(content) == self._checksum:
                return content
        except FormatError:
            pass
        raise LowtideError(f"{self._kept.path} has been written over since it was loaded: load it again")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (bytes(self.content()), self._threads)


def _unpickled(content: bytes, threads: int | None) -> LoadedFile:
    return LoadedFile(read_file(content), threads, None)


class _OpenFile:
    """A file's content, even once it has been deleted or replaced, without the memory for a large one."""

    def __init__(self, path: str | os.PathLike[str], size: int) -> None:
        self.path, self._size, self._copy = path, size, None
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise LowtideError(f"cannot read {path}: {error.strerror}") from error
        close = weakref.finalize(self, os.close, self._descriptor)
        if size <= _SMALL:
            self._copy = self.read()
            close()

    def read(self) -> memoryview:
        if self._copy is not None:
            return self._copy
        content = container.allocate(self._size)
        for start in range(0, self._size, _PIECE):
            os.preadv(self._descriptor, [content[start : start + _PIECE]], start)
        return content
