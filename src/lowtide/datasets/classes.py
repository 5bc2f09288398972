"""Which of a classifier's outputs each folder of images stands for."""

from __future__ import annotations

import importlib.util
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lowtide.errors import InputError
from lowtide.ir.types import FLOATS, Quant

_IMAGENET_CLASSES = 1000


class Numbering(NamedTuple):
    numbers: dict[str, int]  # by folder
    basis: str  # how they were found, or why they were not


def class_scores(output: np.ndarray, quant: Quant | None = None) -> np.ndarray | None:
    """One sample's output as a score for each class, if it is a vector of real numbers."""
    if output.size < 2 or output.size not in output.shape or not (quant or output.dtype in FLOATS):
        return None
    return (quant.dequantize(output) if quant else output).ravel().astype(np.float64)


def read_class_names(path: Path) -> list[str]:
    """One on each line, in the order of the model's outputs."""
    try:
        names = [line.strip() for line in path.read_text("utf-8-sig").strip().splitlines()]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it so, with one class on each line") from error
    if not names:
        raise InputError(f"{path} is empty: write one class on each line")
    return names


def check_class_names(names: Sequence[str], count: int) -> None:
    if len(names) != count:
        raise InputError(f"--labels names {len(names):,} classes, one on each line, and the model has {count:,}")


def number_folders(folders: Sequence[str], count: int, names: Sequence[str] | None) -> Numbering:
    """`count` is how many classes the model has, and `names` are theirs if the user gave them."""
    if names is not None:
        check_class_names(names, count)
        numbers = _by_name(folders, names)
        if unknown := [folder for folder in folders if folder not in numbers]:
            raise InputError(f"the folder {unknown[0]!r} has the name of no class in --labels, or of several")
        return Numbering(numbers, "classes from --labels")
    if all(folder.isdecimal() and int(folder) < count for folder in folders):
        return Numbering({folder: int(folder) for folder in folders}, "each folder's name is its class")
    if count == _IMAGENET_CLASSES and len(numbers := _by_name(folders, _imagenet_names())) == len(folders):
        return Numbering(numbers, "folders named as ImageNet's classes")
    if len(folders) == count:
        return Numbering({folder: number for number, folder in enumerate(sorted(folders))}, "folders in sorted order")
    return Numbering({}, f"the model has {count:,} classes and there are {len(folders):,} folders: give --labels FILE")


def _imagenet_names() -> list[str]:
    if not importlib.util.find_spec("timm"):
        return []
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return [f"{label} {info.label_name_to_description(label)}" for label in info.label_names()]


def _by_name(folders: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """A name such as "n01440764 tench, Tinca tinca" fits a folder as a whole, or else by one of its three parts."""
    wholes, parts = defaultdict(set), defaultdict(set)
    for number, name in enumerate(names):
        wholes[_plain(name)].add(number)
        for part in _parts(name):
            parts[part].add(number)
    found = {folder: wholes[_plain(folder)] or parts[_parts(folder)[0]] for folder in folders}
    return {folder: min(numbers) for folder, numbers in found.items() if len(numbers) == 1}


def _parts(name: str) -> list[str]:
    return [_plain(part) for part in re.sub(r"^(n\d{8})\W?", r"\1,", name).split(",")]


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
