"""The kernel's geometry, and the input as convolutions and pools see it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowtide.runtime.arm.npu import feature_maps
from lowtide.runtime.arm.npu.faults import require
from lowtide.runtime.arm.npu.state import State


class Window(NamedTuple):
    """The kernel along one axis."""

    span: int  # from its first cell to its last
    stride: int
    dilation: int
    pad: tuple[int, int]
    outputs: int

    @property
    def size(self) -> int:
        return (self.span - 1) // self.dilation + 1

    @property
    def inputs(self) -> int:
        """No register holds the input's height or width. They follow from the rest."""
        return (self.outputs - 1) * self.stride + self.span - sum(self.pad)

    def under(self, cell: int) -> slice:
        """The padded input that meets one cell of the kernel."""
        start = cell * self.dilation
        return slice(start, start + (self.outputs - 1) * self.stride + 1, self.stride)


def kernel_windows(state: State) -> tuple[Window, Window]:
    def window(axis: str, extent: str, before: str, after: str) -> Window:
        stride = 1 + state[f"kernel.stride_{axis}_low"] + 2 * state[f"kernel.stride_{axis}_high"]
        pad = state[f"pad.{before}"], state[f"pad.{after}"]
        return Window(state[f"kernel.{extent}"], stride, state[f"kernel.dilation_{axis}"], pad, state[f"ofm.{extent}"])

    return window("y", "height", "top", "bottom"), window("x", "width", "left", "right")


def padded_input(state: State, depth: int, padding: int = 0) -> np.ndarray:
    rows, columns = kernel_windows(state)
    require(min(rows.inputs, columns.inputs) > 0, "the kernel sees only padding")
    if state["upscale"]:
        stored = feature_maps.read(state, "ifm", ((rows.inputs + 1) // 2, (columns.inputs + 1) // 2, depth))
        values = stored.repeat(2, 0).repeat(2, 1)[: rows.inputs, : columns.inputs]
        if state["upscale"] == "zeros":
            values[1::2] = values[:, 1::2] = 0
    else:
        values = feature_maps.read(state, "ifm", (rows.inputs, columns.inputs, depth))
    if not any(rows.pad + columns.pad):
        return values
    return np.pad(values, (rows.pad, columns.pad, (0, 0)), constant_values=padding)
