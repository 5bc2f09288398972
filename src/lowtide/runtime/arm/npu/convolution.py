"""Convolutions, depthwise convolutions, and the U85's product of two feature maps.

The sums are taken in float64, which is exact: an operand has at most 17 bits, and a sum that passed 53 would overflow
the NPU's accumulator first.
"""

from __future__ import annotations

import numpy as np

from lowtide.runtime.arm.npu import feature_maps, output
from lowtide.runtime.arm.npu.faults import require
from lowtide.runtime.arm.npu.state import State
from lowtide.runtime.arm.npu.weights import read_weights
from lowtide.runtime.arm.npu.windows import kernel_windows, padded_input


def convolution(state: State) -> None:
    if state["weights.from_ifm2"]:
        _product(state)
        return
    values, (rows, columns) = _input(state, state["ifm.depth"]), kernel_windows(state)
    weights = read_weights(state, is_depthwise=False)
    sums = np.zeros((rows.outputs * columns.outputs, state["ofm.depth"]))
    for y, x in np.ndindex(rows.size, columns.size):
        sums += values[rows.under(y), columns.under(x)].reshape(len(sums), -1) @ weights[y, x].astype(np.float64)
    output.accumulate(state, sums.astype(np.int64).reshape(state.output_shape))


def depthwise(state: State) -> None:
    values, (rows, columns) = _input(state, state["ofm.depth"]), kernel_windows(state)
    weights = read_weights(state, is_depthwise=True)
    sums = np.zeros(state.output_shape)
    for y, x in np.ndindex(rows.size, columns.size):
        sums += values[rows.under(y), columns.under(x)] * weights[y, x, 0]
    output.accumulate(state, sums.astype(np.int64))


def _product(state: State) -> None:
    """Each row of the input has its own weights: the same row of the second input, a pixel for each output channel."""
    require(state["kernel.height"] == state["kernel.width"] == 1, "weights from a feature map have a larger kernel")
    (rows, columns), depth = kernel_windows(state), state["ifm.depth"]
    values = _input(state, depth)[rows.under(0), columns.under(0)]
    weights = feature_maps.read(state, "ifm2", (rows.outputs, state["ofm.depth"], depth))
    output.accumulate(state, (values @ weights.astype(np.float64).transpose(0, 2, 1)).astype(np.int64))


def _input(state: State, depth: int) -> np.ndarray:
    require(state["ifm.size"] <= 2, "a convolution's input has more than 16 bits")
    return padded_input(state, depth).astype(np.float64)
