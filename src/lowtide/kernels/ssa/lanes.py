"""Moving values between the lanes of vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from lowtide.kernels.ssa.values import Code, Index, SsaValue

Combine: TypeAlias = Callable[[SsaValue, SsaValue], SsaValue]
Folded = TypeVar("Folded")


def assemble(picks: Sequence[tuple[SsaValue, int] | None]) -> SsaValue:
    """A vector whose lanes come from any lanes of any vectors. A lane that is None may hold anything."""
    first, *rest = dict.fromkeys(pick[0] for pick in picks if pick)
    result = first
    mask = [pick[1] if pick and pick[0] is first else None for pick in picks]
    for source in rest:
        mask = [
            pick[1] + first.lanes if pick and pick[0] is source else at for pick, at in zip(picks, mask, strict=True)
        ]
        result = result.shuffle(source, mask)
        mask = [None if at is None else lane for lane, at in enumerate(mask)]
    return result.shuffle(None, mask)


def _exchange(a: SsaValue, b: SsaValue, distance: int) -> tuple[SsaValue, SsaValue]:
    """Swap the upper blocks of `a` with the lower blocks of `b`, in blocks of `distance` lanes."""
    lanes = a.lanes
    lower: list[int | None] = [lane + lanes - distance if lane & distance else lane for lane in range(lanes)]
    upper: list[int | None] = [lane + lanes if lane & distance else lane + distance for lane in range(lanes)]
    return a.shuffle(b, lower), a.shuffle(b, upper)


def transpose(rows: Sequence[SsaValue]) -> list[SsaValue]:
    """Lane `j` of result `i` is lane `i` of row `j`. Missing rows repeat the last."""
    lanes = rows[0].lanes
    square = [*rows, *[rows[-1]] * (lanes - len(rows))]
    distance = 1
    while distance < lanes:
        for row in range(lanes):
            if not row & distance:
                square[row], square[row + distance] = _exchange(square[row], square[row + distance], distance)
        distance *= 2
    return square


def fold_lanes(vectors: Sequence[SsaValue], combine: Combine) -> SsaValue:
    """Lane `i` of the result combines all the lanes of `vectors[i]`. With one vector, every lane does."""
    assert len(vectors) <= vectors[0].lanes
    level, distance = list(vectors), 1
    while distance < vectors[0].lanes:
        pairs = [(level[at], level[min(at + 1, len(level) - 1)]) for at in range(0, len(level), 2)]
        level = [combine(*_exchange(a, b, distance)) for a, b in pairs]
        distance *= 2
    return level[0]


def fold_tree(values: Sequence[Folded], combine: Callable[[Folded, Folded], Folded]) -> Folded:
    """Combine as a balanced tree, which keeps dependency chains short."""
    if len(values) == 1:
        return values[0]
    middle = len(values) // 2
    return combine(fold_tree(values[:middle], combine), fold_tree(values[middle:], combine))


def first_lanes(code: Code, count: Index, lanes: int) -> SsaValue:
    """A mask that is true before lane `count`."""
    if isinstance(count, int):
        return code.vector([lane < count for lane in range(lanes)], "i1")
    return code.vector(range(lanes), "i32") < code.integer(count).convert("trunc", "i32").splat(lanes)


def keep_first(vector: SsaValue, count: Index, filler: float) -> SsaValue:
    """The vector with every lane from `count` on replaced."""
    if not isinstance(count, int):
        return first_lanes(vector.code, count, vector.lanes).select(vector, filler)
    picks: list[int | None] = [lane if lane < count else lane + vector.lanes for lane in range(vector.lanes)]
    return vector.shuffle(vector.like(filler), picks)


def greater(a: SsaValue, b: SsaValue | float) -> SsaValue:
    """Cheaper than `maximum`, since a NaN in `a` is lost."""
    return (a > b).select(a, b)


def lesser(a: SsaValue, b: SsaValue) -> SsaValue:
    """A NaN in `a` is lost."""
    return (a < b).select(a, b)
