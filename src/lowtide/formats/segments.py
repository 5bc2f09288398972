"""Where a program's constants, payloads and named data lie in its file. Equal bytes are stored once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from lowtide.formats.container import Blob, as_array, blob_size, place
from lowtide.ir.contents import Contents
from lowtide.ir.pieces import Pieces, Tail


class Layout(NamedTuple):
    blobs: list[Blob]  # what the file stores, in order
    constant_offsets: list[int]  # within the first segment
    segments: list[tuple[int, int]]  # offset and size: all the constants, then each payload, then each named blob


def lay_out(constants: Sequence[Blob], payloads: Sequence[Blob | Tail], named: Sequence[Blob], slack: int) -> Layout:
    """`slack` readable bytes follow the last constant.

    A named blob may lie among the constants, but never where another named blob does: the runtime's weights cache
    tells names apart by their data's address.
    """
    contents = Contents()
    blobs: list[Blob] = []

    def key(blob: Blob) -> Hashable:
        return blob if isinstance(blob, Pieces) else contents.key(as_array(blob))

    def store(blob: Blob) -> int:
        blobs.append(blob)
        return len(blobs) - 1

    def store_once(blob: Blob, known: dict[Hashable, int]) -> int:
        if (content := key(blob)) not in known:
            known[content] = store(blob)
        return known[content]

    known_constants: dict[Hashable, int] = {}
    known_payloads: dict[Hashable, int] = {}
    constant_numbers = [store_once(blob, known_constants) for blob in constants]
    store(bytes(slack if constants else 0))
    _, constants_size = place(blobs)
    tails = [(it.whole, it.start) if isinstance(it, Tail) else (it, 0) for it in payloads]
    starts = [(store_once(blob, known_payloads), start) for blob, start in tails]
    for blob in named:
        number = known_constants.pop(key(blob), None) if known_constants else None
        starts.append((store(blob) if number is None else number, 0))
    offsets, _ = place(blobs)
    segments = [(0, constants_size), *((offsets[it] + start, blob_size(blobs[it]) - start) for it, start in starts)]
    return Layout(blobs, [offsets[number] for number in constant_numbers], segments)
