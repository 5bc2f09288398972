"""A convolution seen as a two-dimensional one, which is what the transforms handle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir import Sliding
from lowtide.ir.dims import Dim
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.filters import Filters
from lowtide.kernels.plan.formula import Formula

_POINT = Sliding(1)


@dataclass(frozen=True)
class Planes:
    """`x` is N, C, H, W with contiguous channels.

    Each image takes the channels of `frames` images of `x`, `frame_stride` apart, and `weight` has all of those.
    With `scales`, it holds int8 steps.
    """

    formula: Formula
    x: View
    weight: np.ndarray
    bias: np.ndarray
    windows: tuple[Sliding, Sliding]
    frames: int = 1
    frame_stride: Dim = 0
    scales: np.ndarray | None = None


def _is_along_depth(windows: Sequence[Sliding]) -> bool:
    return len(windows) == 3 and windows[1].is_identity and windows[2].is_identity


def needs_depth_padding(windows: Sequence[Sliding]) -> bool:
    return len(windows) == 3 and not _is_along_depth(windows) and windows[0].pad != (0, 0)


def plane_windows(windows: Sequence[Sliding]) -> tuple[Sliding, Sliding]:
    if len(windows) == 1:
        return windows[0], _POINT
    return (_POINT, windows[0]) if _is_along_depth(windows) else (windows[-2], windows[-1])


def _flattening(windows: Sequence[Sliding]) -> Callable[[View], View | None]:
    def reordered(view: View, order: Sequence[int], shape: Sequence[Dim], back: Sequence[int]) -> View | None:
        flat = view.transposed(order).reshaped(shape)
        return flat and flat.transposed(back)

    def flatten(view: View) -> View | None:
        if len(windows) < 3:
            return view.reshaped((*view.shape, 1)[:4])
        images, channels, depth, height, width = view.shape
        if _is_along_depth(windows):
            return reordered(view, range(5), (images, channels, depth, height * width), (0, 1, 3, 2))
        return reordered(view, (0, 2, 1, 3, 4), (images * depth, channels, height, width), range(4))

    return flatten


def plane_formula(formula: Formula, windows: Sequence[Sliding]) -> Formula | None:
    """None if the strides of one of its views do not allow it."""
    flatten = _flattening(windows)
    output = flatten(formula.output)
    operands = {
        node: flat for node, view in formula.operands.items() if isinstance(view, View) and (flat := flatten(view))
    }
    if output is None or len(operands) < len(formula.operands):
        return None
    return replace(formula, output=output, operands={**operands})


def as_planes(formula: Formula, x: View, filters: Filters, windows: Sequence[Sliding]) -> Planes | None:
    """`formula` is from `plane_formula`. Frames have their padding in `x` already."""
    stride: Dim = 0
    weight, frames, flat_windows = filters.values, 1, plane_windows(windows)
    if len(windows) == 3 and not _is_along_depth(windows):
        frames, stride = windows[0].size, windows[0].dilation * x.strides[2]
        x = x.sliced(2, 0, formula.output.shape[0] // x.shape[0], windows[0].stride)
        weight = weight.swapaxes(1, 2)
    flat = _flattening(windows)(x)
    weight = weight.reshape(len(weight), -1, *(window.size for window in flat_windows))
    if flat is None:
        return None
    return Planes(formula, flat, weight, filters.dense_bias, flat_windows, frames, stride, filters.scales)
