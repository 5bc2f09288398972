"""Reading and writing feature maps: arrays of height, width and depth, in up to four tiles and two layouts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from lowtide.runtime.arm.npu.encoding import as_signed
from lowtide.runtime.arm.npu.faults import require
from lowtide.runtime.arm.npu.memory import Span
from lowtide.runtime.arm.npu.state import State

_BRICK = 16  # channels
_MAX_ELEMENTS = 1 << 30


def element_type(state: State, name: str) -> np.dtype:
    return np.dtype(f"<{'i' if state[f'{name}.signed'] else 'u'}{state[f'{name}.size']}")


def short_value(state: State, name: str, field: str) -> int:
    """A 16-bit register, which is signed if the feature map is."""
    return as_signed(state[field], 16) if state[f"{name}.signed"] else state[field]


def zero_point(state: State, name: str) -> int:
    return short_value(state, name, f"{name}.zero_point")


def _tiles(state: State, name: str, height: int, width: int) -> Iterator[tuple[int, range, range]]:
    middle = min(state[f"{name}.left_width"], width)
    for side, (edge, columns) in enumerate((("left", range(middle)), ("right", range(middle, width)))):
        cut = min(state[f"{name}.{edge}_height"], height)
        for tile, rows in ((side, range(cut)), (side + 2, range(cut, height))):
            if rows and columns:
                yield state[f"{name}.base{tile}"], rows, columns


def _pieces(state: State, name: str, shape: Sequence[int]) -> Iterator[tuple[tuple[slice, ...], Span]]:
    """Where each regular part of a feature map lies in its array, and in memory."""
    height, width, depth = shape
    dtype = element_type(state, name)
    stride_y, stride_x, stride_c = (state[f"{name}.stride_{axis}"] for axis in "yxc")
    in_bricks = state[f"{name}.in_bricks"]
    whole = depth // _BRICK if in_bricks else 0
    require(
        not in_bricks or width == 1 or stride_x == _BRICK * dtype.itemsize, f"the bricks of {name} are not adjacent"
    )
    for base, rows, columns in _tiles(state, name, height, width):
        require(not in_bricks or base % _BRICK == 0, f"the bricks of {name} are not aligned")
        area = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        for first, bricks, channels in ((0, whole, _BRICK), (whole, 1, depth - whole * _BRICK)):
            if bricks and channels:
                sizes, strides = (
                    (len(rows), len(columns), bricks, channels),
                    (stride_y, stride_x, stride_c, dtype.itemsize),
                )
                depths = slice(first * _BRICK, first * _BRICK + bricks * channels)
                yield (*area, depths), Span(base + first * stride_c, sizes, strides, dtype)


def require_modest(shape: Sequence[int]) -> None:
    require(min(shape) > 0 and math.prod(shape) <= _MAX_ELEMENTS, f"a feature map cannot have the shape {list(shape)}")


def read(state: State, name: str, shape: Sequence[int]) -> np.ndarray:
    """As int64, less the zero point."""
    require_modest(shape)
    if state[f"{name}.storage"] == "chain":
        held = state.chained.get(state[f"{name}.region"])
        is_there = held is not None and held.shape == tuple(shape) and held.dtype == element_type(state, name)
        require(is_there, f"no operation has chained a result of the shape and type of {name}")
        return np.array(held, np.int64) - zero_point(state, name)
    require(state[f"{name}.storage"], f"{name} is stored nowhere")
    region, values = state.region(name), np.empty(shape, np.int64)
    for place, span in _pieces(state, name, shape):
        values[place] = state.read(region, span).reshape(*span.shape[:2], -1)
    values -= zero_point(state, name)
    return values


def write(state: State, values: np.ndarray) -> None:
    """Store the output. Each value keeps as many low bits as an element has."""
    values = values.astype(element_type(state, "ofm")).transpose(state["ofm.order"])
    if state["ofm.reversed"] is not None:
        values = np.flip(values, state["ofm.reversed"])
    if state["ofm.storage"] == "chain":
        state.chained[state["ofm.region"]] = values
        return
    require(state["ofm.storage"], "the output is stored nowhere")
    region = state.region("ofm")
    for place, span in _pieces(state, "ofm", values.shape):
        state.hazards.note(region, span, writes=True)
        region.write(span, values[place].reshape(span.shape))
