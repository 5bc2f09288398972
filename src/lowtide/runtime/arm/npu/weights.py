"""An operation's weights, which are decoded once."""

from __future__ import annotations

import numpy as np

from lowtide.runtime.arm.npu import compression
from lowtide.runtime.arm.npu.faults import require
from lowtide.runtime.arm.npu.feature_maps import require_modest
from lowtide.runtime.arm.npu.state import State
from lowtide.runtime.arm.npu.weight_order import Source, Traversal, fill_u55, fill_u85, u85_turn
from lowtide.runtime.arm.npu.windows import kernel_windows

_MACS_PER_OUTPUT = 8


def read_weights(state: State, is_depthwise: bool) -> np.ndarray:
    """By row, column, input and output. The streams are read each time, since DMA may have put them there."""
    order, are_fast = _traversal(state, is_depthwise), state["weights.are_fast"]
    streams = [state.stream("weights", number) for number in range(1 if are_fast else state.npu.weight_streams)]
    key = (order, are_fast, *streams)
    if key not in state.decoded:
        require_modest(order.shape)
        weights = np.zeros(order.shape, np.int16)
        (_decode_fast if are_fast else _decode_u85 if state.npu.is_u85 else _decode_u55)(order, streams, weights)
        state.decoded[key] = weights
    return state.decoded[key]


def _traversal(state: State, is_depthwise: bool) -> Traversal:
    npu, (rows, columns) = state.npu, kernel_windows(state)
    pixels = state["block.pixels_at_once"] if npu.is_u85 else 1
    lanes = npu.macs // (_MACS_PER_OUTPUT * pixels)
    return Traversal(
        npu,
        (rows.size, columns.size, 1 if is_depthwise else state["ifm.depth"], state["ofm.depth"]),
        (rows.stride, columns.stride),
        (rows.dilation, columns.dilation),
        is_depthwise,
        cells_first=bool(state["kernel.cells_first"]),
        is_wide=state["ifm.size"] == 2,
        is_sparse=bool(state["weights.are_sparse"]),
        output_block=state["block.depth"],
        output_lanes=lanes if npu.is_u85 else min(lanes, 8),
    )


def _decode_u55(order: Traversal, streams: list[bytes], weights: np.ndarray) -> None:
    cores = len(streams)
    require(order.output_block >= cores, "a block has fewer channels than there are cores")
    for core, values in enumerate(compression.decode_standard(streams)):
        source = Source(values)
        fill_u55(order, source, weights[..., core::cores], len(range(core, order.output_block, cores)))
        require(not source.rest.size, "a stream has too many weights")


def _decode_u85(order: Traversal, streams: list[bytes], weights: np.ndarray) -> None:
    decoded = compression.decode_standard(streams)
    require(len({len(values) for values in decoded}) == 1, "the streams of weights differ in length")
    source = Source(np.stack(decoded))
    fill_u85(order, source, weights)
    require(not source.rest.size, "a stream has too many weights")


def _decode_fast(order: Traversal, streams: list[bytes], weights: np.ndarray) -> None:
    values, decoders, turn = compression.decode_fast(streams[0]), order.npu.weight_streams, u85_turn(order)
    require(turn, "the microblock is too shallow for the NPU")
    rounds = values[: len(values) - len(values) % (decoders * turn)].reshape(-1, decoders, turn)
    source = Source(rounds.transpose(1, 0, 2).reshape(decoders, -1))
    fill_u85(order, source, weights)
    require(source.rest.size < 4 * compression.FAST_BLOCK_BYTES, "a stream has too many weights")
