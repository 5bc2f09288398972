"""Numbers and lists of names, as the text and the page both show them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

from lowtide.ir.graph import Origin
from lowtide.report.schema import Data

_NUMBER = re.compile(r"([0-9]{1,18})")
LONE_NUMBER = re.compile(r"(?<![A-Za-z0-9])([0-9]{1,18})")  # such as a size, and not the 8 of "int8"
_LEAST_RANGE = 4  # fewer numbers in a row are listed


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def large_count(count: float) -> str:
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f}"


def origin(entry: Data) -> str:
    return str(Origin(entry["operator"], entry["module"], entry["source"]))


def layer_name(layer: Data) -> str:
    if layer["op"] == "input":
        return f"input {layer['label']}".rstrip()
    return layer["module"] or layer["label"] or (layer["op"] if layer["operator"] else f"inserted {layer['op']}")


def number_set(numbers: Iterable[str]) -> str:
    """Such as "7" or "{0-29, 31}"."""
    ordered, spans = sorted(set(numbers), key=lambda number: (int(number), number)), []
    for _, pairs in groupby(enumerate(ordered), lambda pair: int(pair[1]) - pair[0]):
        run = [number for _, number in pairs]
        spans += [f"{run[0]}-{run[-1]}"] if len(run) >= _LEAST_RANGE else run
    return ordered[0] if len(ordered) == 1 else f"{{{', '.join(spans)}}}"


def without_numbers(text: str, number: re.Pattern[str] = _NUMBER) -> tuple[str, ...]:
    """What texts have in common if they differ only in their numbers."""
    return tuple(number.split(text)[::2])


def with_all_numbers(texts: Sequence[str], number: re.Pattern[str] = _NUMBER) -> str:
    """One text for several that differ only in their numbers, with every number that each place has."""
    places = zip(*map(number.split, texts), strict=True)
    return "".join(number_set(parts) if at % 2 else parts[0] for at, parts in enumerate(places))


def merged(names: Iterable[str]) -> list[str]:
    """Fewer names that stand for exactly these, such as "layers.{0-29}.mlp"."""
    alike: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for name in dict.fromkeys(filter(None, names)):
        alike[without_numbers(name)].append(_NUMBER.split(name))
    result: list[str] = []
    for rows in alike.values():
        for at in reversed(range(1, len(rows[0]), 2)):
            numbers: dict[tuple[str, ...], list[str]] = defaultdict(list)
            for row in rows:
                numbers[(*row[:at], *row[at + 1 :])].append(row[at])
            rows = [[*rest[:at], number_set(own), *rest[at:]] for rest, own in numbers.items()]
        result += map("".join, rows)
    return result
