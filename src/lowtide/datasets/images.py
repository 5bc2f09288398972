"""Image files, and folders of them, as a data set."""

from __future__ import annotations

import itertools
import os
import random
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lowtide.datasets.calls import Call, DataSet, Sample, described, filled
from lowtide.errors import InputError, LowtideWarning
from lowtide.ir import TensorType
from lowtide.ir.memory import ceil_div
from lowtide.report.wording import counted
from lowtide.runtime.cores import available_cores
from lowtide.runtime.preprocessing import Preprocessing

if TYPE_CHECKING:
    from lowtide.datasets.pixels import ImageInput

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
_UNREAD_SUFFIXES = (".heic", ".heif", ".dng")  # photographs all the same, so not to be passed over in silence
_ARCHIVERS_FOLDER = "__MACOSX"
_MOST_DECODERS = 8  # each may hold a few copies of a full-size photograph


class _File(NamedTuple):
    path: str
    folder: str | None  # the sub-folder that it lies in, which stands for its class
    is_named: bool = False  # by the user, who then needs it read


def is_images(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (*SUFFIXES, *_UNREAD_SUFFIXES)


def read_images(
    paths: Sequence[Path], types: dict[str, TensorType], preprocessing: Preprocessing | None, draw: int | None = None
) -> DataSet:
    """The images in order of their names. With `draw`, a random choice of that many, which is the same each time."""
    from lowtide.datasets.pixels import ImageInput

    where = ", ".join(map(str, paths)) if len(paths) <= 3 else f"{paths[0]} and {len(paths) - 1:,} more"
    files = [file for path in paths for file in _files(path)]
    if len(types) != 1:
        raise InputError(f"images serve a program with one input, and this takes {described(types)}: give a .npz file")
    target = ImageInput.of(*next(iter(types.items())), preprocessing or Preprocessing())
    if draw is not None:
        files = random.Random(0).sample(files, min(draw, len(files)))
    folders = {entry.name for path in paths if path.is_dir() for entry in path.iterdir() if entry.is_dir()}
    return DataSet(
        f"{counted(len(files), 'image')} in {where} ({target.preprocessing})",
        ceil_div(len(files), target.batch),
        partial(_calls, files, target, where),
        class_folders=sorted(filter(_is_visible, folders)),
        has_images=True,
    )


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != _ARCHIVERS_FOLDER


def _files(root: Path) -> list[_File]:
    if not root.is_dir():
        return [_File(str(root), None, is_named=True)]
    found = list(_walk(root))
    files = [file for file in found if file.path.lower().endswith(SUFFIXES)]
    if unread := [file.path for file in found if file.path.lower().endswith(_UNREAD_SUFFIXES)]:
        _warn(f"passing over {counted(len(unread), 'photograph')} such as {unread[0]}: convert them to JPEG or PNG")
    if not files:
        raise InputError(f"there is no image in {root}: give a folder of JPEG or PNG files, or a .npy or .npz file")
    return files


def _walk(root: Path) -> Iterator[_File]:
    """Links are followed, unless they lead back to a folder on the way to them."""
    ways: dict[Path, tuple[Path, ...]] = {}  # the real folders that each one is reached through, and itself
    for folder, inner, names in os.walk(root, onerror=_warn_of_folder, followlinks=True):
        here = Path(folder)
        way = ways[here] = (*ways.get(here.parent, ()), here.resolve())
        leads = {name: (here / name).resolve() for name in filter(_is_visible, inner)}
        inner[:] = sorted(name for name, real in leads.items() if not any(it.is_relative_to(real) for it in way))
        parts = here.relative_to(root).parts
        for name in sorted(filter(_is_visible, names)):
            yield _File(f"{folder.rstrip(os.sep)}{os.sep}{name}", parts[0] if parts else None)


def _warn(message: str) -> None:
    warnings.warn(message, LowtideWarning, stacklevel=2)


def _warn_of_folder(error: OSError) -> None:
    _warn(f"passing over {error.filename}: {error.strerror}")


def _calls(files: Sequence[_File], target: ImageInput, where: str) -> Iterator[Call]:
    decoded, is_empty = _decoded(files, target), True
    while batch := list(itertools.islice(decoded, target.batch)):
        samples, rows = zip(*batch, strict=True)
        is_empty = False
        yield Call(samples, [filled(np.stack(rows), target.batch) if target.type.rank == 4 else rows[0]], target.batch)
    if is_empty:
        raise InputError(f"none of the images in {where} can be read")


def _decoded(files: Sequence[_File], target: ImageInput) -> Iterator[tuple[Sample, np.ndarray]]:
    """Threads decode a few images ahead."""
    decoders = min(available_cores(), _MOST_DECODERS)
    with ThreadPoolExecutor(decoders) as pool:
        submitted = (pool.submit(target.read, Path(file.path)) for file in files)
        waiting: deque[Future[np.ndarray]] = deque(itertools.islice(submitted, decoders))
        for file in files:
            waiting.extend(itertools.islice(submitted, 1))
            try:
                yield Sample(file.path, file.folder), waiting.popleft().result()
            except InputError as error:
                if file.is_named:
                    raise
                _warn(f"{error}; it is passed over")
