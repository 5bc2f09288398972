"""Puts weights from the order in which an NPU consumes them into an array of rows, columns, inputs and outputs.

An NPU works through blocks of output channels, in each through blocks of input channels, and in each through parts of
the kernel. Within those it takes a few channels of each kind at once, and the stream pads whatever falls short.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowtide.runtime.arm.npu.faults import require
from lowtide.runtime.arm.npu.hardware import Npu

_PART_SPAN = 8  # of the input, along each axis, that one part of the kernel covers
_INPUT_LANES = 8
_DEALT_OUTPUTS = 4  # a U85 deals output channels to its decoders in groups of this size
_DEPTHWISE_CELLS = 10  # that a U85 takes at once


class Traversal(NamedTuple):
    """All that decides the order."""

    npu: Npu
    shape: tuple[int, int, int, int]  # a depthwise kernel has one input
    strides: tuple[int, int]
    dilations: tuple[int, int]
    is_depthwise: bool
    cells_first: bool  # or else input channels first
    is_wide: bool  # the input has 16 bits
    is_sparse: bool
    output_block: int
    output_lanes: int

    def parts(self, axis: int) -> list[range]:
        return _blocks(self.shape[axis], _PART_SPAN // self.dilations[axis])


class Source:
    """Weights, taken in order along the last axis."""

    def __init__(self, values: np.ndarray) -> None:
        self.rest = values

    def take(self, *shape: int) -> np.ndarray:
        count = math.prod(shape)
        require(count <= self.rest.shape[-1], "a stream has too few weights")
        taken, self.rest = self.rest[..., :count], self.rest[..., count:]
        return taken.reshape(*taken.shape[:-1], *shape)


def _blocks(length: int, size: int) -> list[range]:
    return [range(start, min(start + size, length)) for start in range(0, length, size)]


def _groups(length: int, size: int) -> int:
    return -(-length // size)


def _place(
    weights: np.ndarray, cells: Sequence[tuple[int, int]], inputs: range, outputs: range, block: np.ndarray
) -> None:
    """`block` has the axes cell, input and output, and may be padded along each."""
    rows, columns = zip(*cells, strict=True)
    inside = block[: len(cells), : len(inputs), : len(outputs)]
    weights[rows, columns, inputs.start : inputs.stop, outputs.start : outputs.stop] = inside


def fill_u55(order: Traversal, source: Source, weights: np.ndarray, output_block: int) -> None:
    """For the channels of one core."""
    lanes = order.output_lanes
    input_block = 16 if order.cells_first or order.is_wide else 32
    at_once = 4 if order.is_depthwise or not order.is_wide else 2  # cells
    parts = [[(y, x) for y in rows for x in columns] for rows in order.parts(0) for columns in order.parts(1)]
    for outputs in _blocks(weights.shape[3], output_block):
        groups = _groups(len(outputs), lanes)
        for inputs in _blocks(weights.shape[2], input_block):
            for cells in parts:
                slots = _groups(len(cells), at_once) * at_once
                if order.is_depthwise:
                    block = source.take(groups, slots, lanes).transpose(1, 0, 2)
                elif order.cells_first:
                    block = source.take(_groups(len(inputs), _INPUT_LANES), groups, slots, lanes, _INPUT_LANES)
                    block = block.transpose(2, 0, 4, 1, 3)
                else:
                    block = source.take(groups, len(cells), input_block // _INPUT_LANES, lanes, _INPUT_LANES)
                    block = block.transpose(1, 2, 4, 0, 3)
                _place(weights, cells, inputs, outputs, block.reshape(len(block), -1, groups * lanes))


class _U85Sizes(NamedTuple):
    input_block: int
    input_group: int  # the channels that it finishes for all cells before it takes the next
    input_lanes: int
    cells: int  # at once
    slots: int  # that those cells fill


def _u85_sizes(order: Traversal) -> _U85Sizes:
    macs, lanes = order.npu.macs, _INPUT_LANES * (2 if order.is_sparse else 1)
    if order.is_depthwise:
        idle = 0 if macs <= 256 and not order.is_wide else 2 if macs <= 512 else 6
        return _U85Sizes(1, 1, 1, _DEPTHWISE_CELLS, _DEPTHWISE_CELLS + idle)
    if order.cells_first:
        cells = 10 if order.is_wide or order.is_sparse else 5
        return _U85Sizes(16, 8 if order.is_wide and not order.is_sparse else 16, lanes, cells, cells)
    if order.is_sparse:
        block = 64 if order.is_wide else 128
    else:
        block = 32 if macs <= 256 and order.output_lanes == 16 else 64
    return _U85Sizes(block, block, lanes, 1, 1)


def u85_turn(order: Traversal) -> int:
    """How many weights each decoder would get in one turn. The fast format interleaves their streams by this."""
    sizes = _u85_sizes(order)
    return order.output_lanes * sizes.input_group * sizes.slots // order.npu.weight_streams


def _winding(rows: range, columns: range, strides: tuple[int, int]) -> list[tuple[int, int]]:
    """The cells of each phase of the strides in turn, with every second row backwards."""
    return [
        (y, x)
        for phase_y, phase_x in np.ndindex(strides)
        for number, y in enumerate(rows[phase_y :: strides[0]])
        for x in columns[phase_x :: strides[1]][:: -1 if number % 2 else 1]
    ]


def fill_u85(order: Traversal, source: Source, weights: np.ndarray) -> None:
    """`source` has a row for each decoder."""
    sizes, lanes = _u85_sizes(order), order.output_lanes
    strides = order.strides if order.cells_first or order.is_depthwise else (1, 1)
    parts = [_winding(rows, columns, strides) for columns in order.parts(1) for rows in order.parts(0)]
    deals = lanes // (_DEALT_OUTPUTS * order.npu.weight_streams)
    slot = (sizes.input_group // sizes.input_lanes, deals, _DEALT_OUTPUTS, sizes.input_lanes)
    input_blocks = _blocks(weights.shape[2], sizes.input_block)
    for outputs in _blocks(weights.shape[3], order.output_block):
        groups = _groups(len(outputs), lanes)
        for inputs in input_blocks:
            for cells in parts:
                turns = _groups(len(cells), sizes.cells)
                block = source.take(_groups(len(inputs), sizes.input_group), groups, turns, sizes.slots, *slot)
                # To turn and cell, then the three axes of the inputs, and the four of the outputs.
                block = block[:, :, :, :, : sizes.cells].transpose(3, 4, 1, 5, 8, 2, 6, 0, 7)
                _place(weights, cells, inputs, outputs, block.reshape(turns * sizes.cells, -1, groups * lanes))
        input_blocks.reverse()  # it starts again with the block that it still holds
