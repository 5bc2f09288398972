"""Copies between regions, and into the NPU's table memory. On a U85 they also gather and scatter rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowtide.errors import InputError
from lowtide.runtime.arm.npu.memory import Region, Span
from lowtide.runtime.arm.npu.state import State

_INDEX = np.dtype("<i4")


def transfer(state: State) -> None:
    rank, length = state["dma.rank"], state["dma.length"]
    planes, rows = state["dma.planes"] if rank == 3 else 1, state["dma.rows"] if rank > 1 else 1
    source, target = _region(state, "dma.source"), _region(state, "dma.target")
    for plane in range(planes):
        starts = (_row_starts(state, side, plane, rows) for side in ("dma.source", "dma.target"))
        for origin, destination in zip(*starts, strict=True):
            read, written = Span.of_bytes(origin, length), Span.of_bytes(destination, length)
            target.copy(written, source, read)
            state.hazards.note(source, read)
            state.hazards.note(target, written, writes=True)


def _region(state: State, side: str) -> Region:
    return state.internal if state[f"{side}.internal"] else state.region(side)


def _row_starts(state: State, side: str, plane: int, count: int) -> list[int]:
    base = state[f"{side}.base"] + (plane and plane * state[f"{side}.plane_stride"])
    rows = _indices(state, plane, count) if state[f"{side}.indexed"] else range(count)
    return [base + (row and row * state[f"{side}.row_stride"]) for row in rows]


def _indices(state: State, plane: int, count: int) -> Sequence[int]:
    start = state["dma.indices.base"] + (plane and plane * (count * _INDEX.itemsize + state["dma.indices.plane_gap"]))
    indices = state.read(state.region("dma.indices"), Span(start, (count,), (_INDEX.itemsize,), _INDEX)).tolist()
    highest = state["dma.indices.highest"]
    if outside := [index for index in indices if not 0 <= index <= highest]:
        raise InputError(f"index {outside[0]} is out of range for an axis of {highest + 1}")
    return indices
