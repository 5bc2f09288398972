"""A compiled program."""

from __future__ import annotations

import os

from lowtide.files import write_atomically
from lowtide.runtime.model import Model


class Program(Model):
    """What `lowtide.compile` returns: a `.pte` file in memory. It is made ready to run when it is first called."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.pte` file. If that fails, an earlier file at `path` stays whole."""
        write_atomically(path, self._file.content())

    def to_bytes(self) -> bytes:
        return bytes(self._file.content())
