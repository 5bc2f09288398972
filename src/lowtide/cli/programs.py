"""From a `.pte` file's name on the command line to a model."""

from __future__ import annotations

from pathlib import Path

from lowtide.runtime.model import Model, chosen, load


def open_program(source: Path | bytes, threads: int | None = None, method: str | None = None) -> Model:
    return chosen(load(source, threads), method)
