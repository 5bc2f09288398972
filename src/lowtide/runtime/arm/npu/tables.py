"""Lookup tables, which an operation may apply to its result."""

from __future__ import annotations

import numpy as np

from lowtide.runtime.arm.npu.faults import require
from lowtide.runtime.arm.npu.hardware import TABLE_BYTES
from lowtide.runtime.arm.npu.memory import Span
from lowtide.runtime.arm.npu.rounding import fits, shift_right
from lowtide.runtime.arm.npu.state import State

_SMALL_ENTRIES = 256
_FRACTION_BITS = 7  # of a 16-bit index; the other bits choose a pair of a value and a slope


def table_sizes(state: State) -> tuple[int, int] | None:
    """The bytes of an index and of a result, if there is a table."""
    if state.npu.is_u85:
        return state["table.sizes"]
    if state["table.number"] is None:
        return None
    sizes = state["clip.size"] or state["ofm.size"], state["ofm.size"]
    require(sizes in ((1, 1), (1, 4), (2, 2)), "no table takes {} bytes to {}".format(*sizes))
    return sizes


def look_up(state: State, values: np.ndarray, index_size: int, result_size: int) -> np.ndarray:
    require(state["ofm.signed"] and state["ofm.size"] == result_size, "the table's results are not the output's type")
    require(fits(values, 8 * index_size), "an index is outside its table")
    length = _SMALL_ENTRIES * result_size if index_size == 1 else TABLE_BYTES
    offset = state["table.number"] * (length if state.npu.is_u85 else _SMALL_ENTRIES)
    table = state.read(state.internal, Span.of_bytes(state.npu.internal_bytes - TABLE_BYTES + offset, length))
    positions = values + (1 << (8 * index_size - 1))
    if index_size == 1:
        return table.view(f"<i{result_size}")[positions]
    starts, slopes = table.view("<i2").astype(np.int64).reshape(-1, 2).T
    pairs, fractions = positions >> _FRACTION_BITS, positions & ((1 << _FRACTION_BITS) - 1)
    exact = (starts[pairs] << _FRACTION_BITS) + slopes[pairs] * fractions
    results = exact if result_size == 4 else shift_right(exact, _FRACTION_BITS, "natural")
    require(fits(results, 8 * result_size), "a table's slope leads outside the output's type")
    return results
