"""Fallbacks, rewrites and the like that have the same cause, taken together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import NamedTuple

from lowtide.ir.graph import Origin
from lowtide.report.schema import Data
from lowtide.report.wording import LONE_NUMBER, merged, origin, with_all_numbers, without_numbers


class Group(NamedTuple):
    entries: list[Data]
    limit: str  # what was in the way
    answer: str  # a fallback's remedy, or a rewrite's rules

    @property
    def places(self) -> list[str]:
        """One for each operator. Together they name every layer."""
        return [_place(alike) for alike in grouped(self.entries, lambda entry: entry["operator"])]


def grouped(entries: Iterable[Data], key: Callable[[Data], Hashable]) -> list[list[Data]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return list(groups.values())


def names(entries: Iterable[Data], key: str) -> str:
    return ", ".join(merged(entry[key] for entry in entries))


def _place(entries: list[Data]) -> str:
    place = str(Origin(entries[0]["operator"], names(entries, "module"), names(entries, "source")))
    return place if len(entries) == 1 else f"{place} ({len(entries):,} times)"


def _by_cause(entries: list[Data], answer: Callable[[Data], str]) -> list[Group]:
    """A limit names the offending sizes, which differ from layer to layer. The largest group comes first."""
    common, whole = partial(without_numbers, number=LONE_NUMBER), partial(with_all_numbers, number=LONE_NUMBER)
    groups = grouped(entries, lambda entry: (common(entry["limit"]), common(answer(entry))))
    return [
        Group(alike, whole([it["limit"] for it in alike]), whole(list(map(answer, alike))))
        for alike in sorted(groups, key=len, reverse=True)
    ]


def fallbacks(data: Data) -> list[Group]:
    return _by_cause(data["fallbacks"], lambda entry: entry["remedy"])


def rewrites(data: Data) -> list[Group]:
    return _by_cause(data["rewrites"], lambda entry: ", ".join(dict.fromkeys(entry["rules"])))


def widened(data: Data) -> list[tuple[str, str, str]]:
    """Each wider type, the tensor that has it, and in which layers."""
    groups = grouped(data["accuracy"]["widened"] if data["accuracy"] else (), lambda it: (it["tensor"], it["dtype"]))
    return [
        (alike[0]["dtype"], alike[0]["tensor"], ", ".join(merged(it["module"] or origin(it) for it in alike)))
        for alike in groups
    ]


def tensors(data: Data) -> list[tuple[str, str, str]]:
    """The role, the names and the type of the inputs, the outputs and the state."""
    rows = []
    for role, key in (("Input", "inputs"), ("Output", "outputs"), ("State", "state")):
        for alike in grouped(data[key], lambda tensor: (tensor["type"], tensor.get("written"))):
            remark = "" if alike[0].get("written", True) else ", only read"
            rows.append((role, names(alike, "name"), alike[0]["type"] + remark))
    return rows


def partitions(data: Data) -> list[tuple[str, Data]]:
    """The numbers of the delegate calls that are alike, and one of them."""
    numbered = [part | {"number": str(number)} for number, part in enumerate(data["partitions"])]
    groups = grouped(
        numbered, lambda it: (it["backend"], it["operations"], it["payload_bytes"], *it["estimates"].items())
    )
    return [(names(alike, "number"), alike[0]) for alike in groups]
