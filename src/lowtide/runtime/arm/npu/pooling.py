"""Pools, which also serve as copies, and sums over channels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lowtide.runtime.arm.npu import output
from lowtide.runtime.arm.npu.faults import require
from lowtide.runtime.arm.npu.state import State
from lowtide.runtime.arm.npu.windows import Window, kernel_windows, padded_input

_MAX_DIVIDED = 8  # the longest side of a kernel whose cells the NPU counts itself
_BEYOND = 1 << 40  # padding that no maximum or minimum picks
_VALUE_BITS = 16  # below the index, in the accumulator of an argmax


def pool(state: State) -> None:
    function, depth, windows = state["function"], state["ofm.depth"], kernel_windows(state)
    require(all(window.dilation == 1 for window in windows), "a pool is dilated")
    match function:
        case "none":
            require(state["accumulator.start"] != "zero", "a pool has neither an input nor accumulators")
            output.accumulate(state, np.zeros(state.output_shape, np.int64))
        case "max" | "min":
            pick, padding = (np.maximum, -_BEYOND) if function == "max" else (np.minimum, _BEYOND)
            output.accumulate(state, _reduced(pick, padded_input(state, depth, padding), windows), pick)
        case "channel_sum":
            require(depth == 1, "a sum over channels has several results")
            totals = padded_input(state, state["ifm.depth"]).sum(2, keepdims=True)
            output.accumulate(state, _reduced(np.add, totals, windows))
        case "argmax_x" | "argmax_y":
            output.accumulate(state, _argmax(state, windows, "yx".index(function[-1])))
        case _:
            sums = _reduced(np.add, padded_input(state, depth), windows)
            # Without padding, a U55 or U65 leaves the division to the output's scale.
            divides = function == "average" and (state.npu.is_u85 or any(sum(window.pad) for window in windows))
            output.accumulate(state, _averages(state, sums, windows) if divides else sums)


def _cells(values: np.ndarray, axis: int, window: Window) -> np.ndarray:
    """With each window's cells along a new last axis."""
    return sliding_window_view(values, window.span, axis)[(slice(None),) * axis + (window.under(0),)]


def _reduced(combine: np.ufunc, values: np.ndarray, windows: Sequence[Window]) -> np.ndarray:
    for axis, window in enumerate(windows):
        if window.span > 1 or window.stride > 1:
            values = combine.reduce(_cells(values, axis, window), -1)
    return values


def _averages(state: State, sums: np.ndarray, windows: Sequence[Window]) -> np.ndarray:
    """Over the cells that are not padding. A half rounds away from zero."""
    require(max(window.span for window in windows) <= _MAX_DIVIDED, "an average is too large for the NPU to divide")
    require(state["accumulator.start"] == "zero", "an average continues from other accumulators")
    rows, columns = windows
    inside = np.pad(np.ones((rows.inputs, columns.inputs, 1), np.int64), (rows.pad, columns.pad, (0, 0)))
    counts = _reduced(np.add, inside, windows)
    require(counts.all(), "an average is over padding alone")
    return np.sign(sums) * ((2 * np.abs(sums) + counts) // (2 * counts))


def _argmax(state: State, windows: Sequence[Window], axis: int) -> np.ndarray:
    is_plain = windows[1 - axis].span == windows[1 - axis].stride == 1 and state["accumulator.start"] == "zero"
    require(is_plain and state["ifm.size"] <= 2, "an argmax is not over 8 or 16 bits along one axis")
    cells = _cells(padded_input(state, state["ofm.depth"], -_BEYOND), axis, windows[axis])
    return cells.argmax(-1) << _VALUE_BITS | cells.max(-1) & ((1 << _VALUE_BITS) - 1)
