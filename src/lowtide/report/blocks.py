"""Finds the blocks that a model repeats, so that the page can draw each run of them as one box."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Literal, TypeAlias

from lowtide.report.schema import Data
from lowtide.report.wording import layer_name, merged, with_all_numbers, without_numbers

_NUMBERED = re.compile(r"[0-9]$")
_WEIGHTED = ("conv", "linear", "packed_linear")
_DEEPEST = 16  # parts of a module's path
_LONGEST_PERIOD = 128  # items in one turn of a loop that was written out
_LEAST_TURNS = 3
_LEAST_LOOPED = 8  # items in all the turns


@dataclass(frozen=True)
class Block:
    name: str
    items: list[Item]


@dataclass(frozen=True)
class Run:
    """Blocks that are built alike."""

    name: str
    blocks: list[Block]
    part: Literal["block", "turn"] = "block"  # what to call one of them


Item: TypeAlias = int | Run  # a layer's position, or a run


def fold(layers: list[Data]) -> list[Item]:
    """Every layer once, alone or inside a run, in the order in which they run."""
    return _Folder(layers).items(range(len(layers)), 0)


def families(layers: list[Data], items: list[Item]) -> list[str]:
    """For each layer, the name that it shares with its like in the other blocks of its run."""
    names = list(map(layer_name, layers))

    def rename(items: list[Item]) -> None:
        for run in (item for item in items if isinstance(item, Run)):
            for block in run.blocks:
                rename(block.items)
                for at in _members(block.items) if run.part == "block" else ():
                    names[at] = run.name + names[at].removeprefix(block.name)

    rename(items)
    return names


def _members(items: list[Item]) -> Iterator[int]:
    for item in items:
        yield from [item] if isinstance(item, int) else (at for it in item.blocks for at in _members(it.items))


def _end(item: Item) -> int:
    return item if isinstance(item, int) else max(_end(block.items[-1]) for block in item.blocks)


class _Folder:
    def __init__(self, layers: list[Data]) -> None:
        self.layers, self.paths = layers, [layer["module"].split(".", _DEEPEST) for layer in layers]

    def items(self, members: Sequence[int], depth: int) -> list[Item]:
        """Of layers whose paths have the first `depth` parts in common."""
        return list(self._with_loops(sorted(self._with_modules(members, depth), key=_end)))

    def _with_modules(self, members: Sequence[int], depth: int) -> Iterator[Item]:
        """Numbered modules that follow each other, and have the same parts, are a run."""
        children: dict[str, list[int]] = defaultdict(list)
        for at in members:
            if depth < len(self.paths[at]):
                children[self.paths[at][depth]].append(at)
            else:
                yield at
        ordered = sorted(children.items(), key=lambda child: child[1][-1])
        for _, group in groupby(ordered, lambda child: self._build(child[0], child[1], depth)):
            alike = [own for _, own in group]
            if len(alike) == 1:
                yield from self._with_modules(alike[0], depth + 1)
            else:
                blocks = [Block(".".join(self.paths[own[0]][: depth + 1]), self.items(own, depth + 1)) for own in alike]
                yield Run(", ".join(merged(block.name for block in blocks)), blocks)

    def _build(self, name: str, members: Sequence[int], depth: int) -> Hashable:
        """The first block often computes what all share, such as a mask, so only parts with weights are compared."""
        if len(members) == 1 or not _NUMBERED.search(name):
            return name
        weighted = [at for at in members if self.layers[at]["op"] in _WEIGHTED]
        parts = ((*self.paths[at][depth + 1 :], self.layers[at]["operator"]) for at in weighted or members)
        return without_numbers(name), frozenset(parts)

    def _with_loops(self, items: list[Item]) -> Iterator[Item]:
        """So are the turns of a Python loop, which call the same lines again and again."""
        kinds: dict[Hashable, int] = {}
        sequence = [kinds.setdefault(self._kind(item), len(kinds)) for item in items]
        start = 0
        while start < len(items):
            period, turns = _repetition(sequence, start)
            if turns == 1:
                yield items[start]
            else:
                own = [items[start + turn * period : start + (turn + 1) * period] for turn in range(turns)]
                name = self._common_path(items[start : start + period * turns]) or "a loop"
                yield Run(name, [Block(f"turn {turn}", part) for turn, part in enumerate(own)], "turn")
            start += period * turns

    def _common_path(self, items: list[Item]) -> str:
        """As far as the layers' paths differ only in their numbers."""
        levels = zip(*(self.paths[at] for at in _members(items)), strict=False)
        return ".".join(map(with_all_numbers, takewhile(lambda it: len(set(map(without_numbers, it))) == 1, levels)))

    def _kind(self, item: Item) -> Hashable:
        if isinstance(item, Run):
            return without_numbers(item.blocks[0].name)
        layer = self.layers[item]
        return without_numbers(layer["module"]), layer["operator"], layer["source"], layer["op"]


def _repetition(sequence: list[int], start: int) -> tuple[int, int]:
    """The shortest period that repeats often enough from `start` on, and how often. Otherwise one item, once."""
    for period in range(1, min(_LONGEST_PERIOD, (len(sequence) - start) // _LEAST_TURNS) + 1):
        end = start + period
        while end < len(sequence) and sequence[end] == sequence[end - period]:
            end += 1
        turns = (end - start) // period
        if turns >= _LEAST_TURNS and turns * period >= _LEAST_LOOPED:
            return period, turns
    return 1, 1
