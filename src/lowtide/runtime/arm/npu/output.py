"""The output unit: bias and scale, zero point, clipping, and a table."""

from __future__ import annotations

import numpy as np

from lowtide.runtime.arm.npu import feature_maps, tables
from lowtide.runtime.arm.npu.encoding import as_signed
from lowtide.runtime.arm.npu.faults import require
from lowtide.runtime.arm.npu.rounding import fits, scaled, scaled_as
from lowtide.runtime.arm.npu.state import State

_RECORD_BYTES = 10  # a channel's bias, scale and shift
_SHIFT_MASK = 63


def accumulate(state: State, sums: np.ndarray, combine: np.ufunc = np.add) -> None:
    """Finish an operation of the MAC unit. A U85 can continue from earlier accumulators, and hold its own."""
    if state["accumulator.start"] == "ifm2":
        sums = combine(sums, feature_maps.read(state, "ifm2", sums.shape))
    elif state["accumulator.start"] == "held":
        held = state.accumulators
        require(held is not None and held.shape == sums.shape, "no accumulators of the output's shape are held")
        sums = combine(sums, held)
    require(fits(sums, state["accumulator.bits"]), f"a sum overflows its {state['accumulator.bits']}-bit accumulator")
    state.accumulators = sums
    if state["accumulator.is_held"]:
        return
    if state["ofm.has_one_scale"]:
        store(state, scaled_as(state, "ofm", sums))
    else:
        bias, scale, shift = _channel_scales(state)
        store(state, scaled(sums + bias, scale, shift, state["ofm.rounding"], state["ofm.rounding_bit"]))


def _channel_scales(state: State) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if state.npu.is_u85:
        streams, bias_end, scale_end = 1, state["accumulator.bits"] // 8, 8
    else:
        streams, bias_end, scale_end = state.npu.weight_streams, 5, 9
    records = np.empty((state["ofm.depth"], _RECORD_BYTES), np.int64)
    for number in range(min(streams, len(records))):  # the cores take channels in turn
        data, share = state.stream("scales", number), records[number::streams]
        require(len(data) >= share.size, "the stream of scales is too short")
        share[...] = np.frombuffer(data, np.uint8, share.size).reshape(share.shape)
    bias = as_signed(_little_endian(records[:, :bias_end]), 8 * bias_end)
    return bias, _little_endian(records[:, bias_end:scale_end]), records[:, scale_end] & _SHIFT_MASK


def _little_endian(digits: np.ndarray) -> np.ndarray:
    return digits @ 256 ** np.arange(digits.shape[1])


def store(state: State, values: np.ndarray) -> None:
    """Write results that have been scaled."""
    values = _clipped(state, values + feature_maps.zero_point(state, "ofm"))
    if sizes := tables.table_sizes(state):
        values = tables.look_up(state, values, *sizes)
    elif not state.npu.keeps_tables:
        state.internal.forget()
    feature_maps.write(state, values)


def _clipped(state: State, values: np.ndarray) -> np.ndarray:
    if state.npu.is_u85 and state["clip.is_off"]:
        return values
    if not state.npu.is_u85 and state["ofm.size"] >= 4 and not state["clip.size"]:
        require(fits(values, 32), "a result overflows 32 bits, and it is not known what a U55 or U65 then stores")
        return values
    low, high = (feature_maps.short_value(state, "ofm", f"clip.{end}") for end in ("low", "high"))
    require(low <= high, f"it clips to the empty range from {low} to {high}")
    return np.clip(values, low, high)
