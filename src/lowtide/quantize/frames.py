"""Folding a model's own normalization of a uint8 frame into its first convolution."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.rewrite import rewrite
from lowtide.ir.types import FLOAT32
from lowtide.passes.frames import reads_pixels
from lowtide.quantize.channels import carried_axis
from lowtide.quantize.roles import function_of, groups_of, is_layer

_ARITHMETIC = ("add", "sub", "mul", "div")
_LARGEST_SHIFT = 1024.0  # in levels of a pixel. With a larger one, a layer's sums would mostly cancel


class _Normalized(NamedTuple):
    """`pixels * factor + shift`, with one number, or one for each channel."""

    pixels: Node
    factor: np.ndarray
    shift: np.ndarray


def fold_normalization(graph: Graph) -> Graph:
    """The factors go into the weights, and the shifts into the bias unless the layer pads its input with zeros."""
    return rewrite(graph, [_fold])


@np.errstate(all="ignore")
def _fold(layer: Node) -> Node | None:
    if not (is_layer(layer) and isinstance(layer.op, ops.Conv) and all(it.is_constant for it in layer.inputs[1:])):
        return None
    x, weight, *bias = layer.inputs
    axis, groups = layer.op.channel_axis, groups_of(layer)
    found = None if layer.op.channels_last else _normalized(x, axis)
    if not found or (np.all(found.factor == 1) and not found.shift.any()):
        return None
    levels = found.shift / found.factor
    is_padded = any(window.pad != (0, 0) for window in layer.op.windows)
    if not np.abs(levels).max() <= _LARGEST_SHIFT or (is_padded and np.all(found.factor == 1)):
        return None
    outputs, depth = weight.type.sizes[:2]
    grouped = weight.data.reshape(groups, outputs // groups, depth, -1)
    factor, shift = (np.resize(it, (groups, 1, depth, 1)) for it in (found.factor, found.shift))
    pixels = found.pixels
    if not is_padded:
        total = (grouped * shift).sum((2, 3)).ravel() + sum(it.data for it in bias)
        bias = [build.constant(total, FLOAT32)]
    elif levels.any():
        levels = levels[:1] if np.all(levels == levels[0]) else levels
        pixels = build.binary("add", pixels, build.constant(ops.along(levels, axis, x.rank), FLOAT32))
    return Node(layer.op, [pixels, build.constant((grouped * factor).reshape(weight.data.shape), FLOAT32), *bias])


def _normalized(node: Node, axis: int | None) -> _Normalized | None:
    """The node as a function of a frame, if it is one. `axis` holds the channels, unless a move has mixed them up."""
    if reads_pixels(node):
        return _Normalized(node, np.ones(1), np.zeros(1))
    if isinstance(node.op, ops.Transpose | ops.Reshape | ops.Slice | ops.Take):
        return _moved(node, axis)
    if function_of(node) not in _ARITHMETIC or node.dtype != FLOAT32:
        return None
    function, is_swapped = function_of(node), node.inputs[0].is_constant
    x, constant = node.inputs[::-1] if is_swapped else node.inputs
    if not constant.is_constant or x.shape != node.shape or (is_swapped and function == "div"):
        return None
    if constant.data.size != (1 if axis is None else constant.shape[axis]) or not (found := _normalized(x, axis)):
        return None
    values, (pixels, factor, shift) = constant.data.ravel().astype(np.float64), found
    if function in ("mul", "div"):
        values = values if function == "mul" else 1 / values
        return _Normalized(pixels, factor * values, shift * values)
    if function == "sub" and is_swapped:
        return _Normalized(pixels, -factor, values - shift)
    return _Normalized(pixels, factor, shift + values if function == "add" else shift - values)


def _moved(node: Node, axis: int | None) -> _Normalized | None:
    source, *indices = node.inputs
    before = (at for at in range(source.rank) if source.shape[at] != 1 and carried_axis(node, source, at) == axis)
    place = None if axis is None else next(before, None)
    cells: slice | np.ndarray = slice(None)
    if isinstance(node.op, ops.Slice) and place is not None:
        start, size, step = (it[place] for it in (node.op.starts, node.op.sizes, node.op.steps))
        if isinstance(start, int) and isinstance(size, int) and isinstance(step, int):
            cells = start + step * np.arange(size)
        else:
            place = None
    if isinstance(node.op, ops.Take) and node.rank != source.rank:
        place = None
    if not (found := _normalized(source, place)):
        return None
    factor, shift = (it[cells] if it.size > 1 else it for it in (found.factor, found.shift))
    return _Normalized(node.with_inputs([found.pixels, *indices]), factor, shift)
