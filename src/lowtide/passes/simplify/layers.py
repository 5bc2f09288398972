"""Moving work into, or ahead of, convolutions and linear layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lowtide.ir import Node, Sliding, build, ops
from lowtide.ir.types import FLOAT16

IsShared = Callable[[Node], bool]


class _Affine(NamedTuple):
    """`source * values` or `source + values`, with one value for each channel."""

    source: Node
    values: np.ndarray
    scales: bool


def _channel_axis(layer: Node) -> int:
    return layer.op.channel_axis if isinstance(layer.op, ops.Conv) else layer.rank - 1


def _has_float_constants(layer: Node) -> bool:
    is_layer = isinstance(layer.op, ops.Conv | ops.Linear) and not layer.quant
    return is_layer and all(source.is_constant and not source.quant for source in layer.inputs[1:])


def _variable_and_constant(node: Node) -> tuple[Node, Node] | None:
    if not isinstance(node.op, ops.Binary) or node.op.function not in ("add", "sub", "mul", "div") or node.quant:
        return None
    a, b = node.inputs
    source, constant = (b, a) if a.is_constant and node.op.function in ("add", "mul") else (a, b)
    return (source, constant) if constant.is_constant and not constant.quant and source.type == node.type else None


def _affine(node: Node, axis: int) -> _Affine | None:
    pair = _variable_and_constant(node)
    if pair is None or pair[1].shape[axis] != pair[1].type.size:
        return None
    assert isinstance(node.op, ops.Binary)
    values, function = pair[1].data.reshape(-1).astype(np.float32), node.op.function
    with np.errstate(all="ignore"):
        values = -values if function == "sub" else 1 / values if function == "div" else values
    values = np.broadcast_to(values, node.type.max_sizes[axis])
    return _Affine(pair[0], values, function in ("mul", "div")) if np.isfinite(values).all() else None


def _rebuilt(layer: Node, x: Node, weight: Node | np.ndarray, bias: Node | np.ndarray | None) -> Node | None:
    """The layer with new parameters, unless they overflow its dtype."""
    nodes = [
        part if isinstance(part, Node) else build.constant(part, layer.dtype)
        for part in (weight, bias)
        if part is not None
    ]
    if layer.dtype == FLOAT16 and not all(np.isfinite(node.data).all() for node in nodes):
        return None
    return Node(layer.op, [x, *nodes], origin=layer.origin)


def fold_affine_after(is_shared: IsShared, node: Node) -> Node | None:
    """A scale or a shift of each output channel, such as batch norm's, goes into the weight and the bias."""
    pair = _variable_and_constant(node)
    if pair is None or not _has_float_constants(layer := pair[0]) or is_shared(layer):
        return None
    x, weight, *rest = layer.inputs
    affine = _affine(node, _channel_axis(layer))
    if affine is None or (affine.scales and is_shared(weight)):
        return None
    if not affine.scales:
        return _rebuilt(layer, x, weight, affine.values + rest[0].data if rest else affine.values.copy())
    scaled = weight.data * ops.along(affine.values, 0, weight.rank)
    return _rebuilt(layer, x, scaled, rest[0].data * affine.values if rest else None)


def fold_affine_before(is_shared: IsShared, layer: Node) -> Node | None:
    """So does one of each input channel. A shift cannot pass zero padding, which would have to be shifted too."""
    x, weight, *rest = layer.inputs
    conv = layer.op if isinstance(layer.op, ops.Conv) else ops.Conv(())
    if not _has_float_constants(layer) or is_shared(x) or is_shared(weight) or conv.channels_last:
        return None
    affine = _affine(x, _channel_axis(layer))
    if affine is None or _follows_normalization(x) or weight.type.size == 0:
        return None
    if not affine.scales and any(window.pad != (0, 0) for window in conv.windows):
        return None
    (outputs, depth), groups = weight.type.sizes[:2], conv.groups
    grouped = weight.data.reshape(groups, outputs // groups, depth, -1)
    values = affine.values.reshape(groups, 1, depth, 1)
    if affine.scales:
        return _rebuilt(layer, affine.source, (grouped * values).reshape(weight.type.sizes), rest[0] if rest else None)
    shift = (grouped.sum(-1, np.float32) @ values[:, 0]).reshape(outputs)
    return _rebuilt(layer, affine.source, weight, shift + rest[0].data if rest else shift)


def _follows_normalization(node: Node) -> bool:
    """Targets compute a normalization's own scale and shift with it, so folding them would only copy weights."""
    for _ in range(2):
        node = pair[0] if (pair := _variable_and_constant(node)) else node
    return isinstance(node.op, ops.Normalize)


def average_first(is_shared: IsShared, node: Node) -> Node | None:
    """An average commutes with the pointwise convolution before it, which then has fewer positions to compute."""
    (conv,) = node.inputs
    if not isinstance(conv.op, ops.Conv) or is_shared(conv) or not all(w.is_identity for w in conv.op.windows):
        return None
    match node.op:
        case ops.Reduce("mean", axes):
            pass
        case ops.Pool("average", windows, None):
            axes = node.op.axes
            if any(isinstance(w, Sliding) and (w.counted != (0, 0) or w.stride == 1) for w in windows):
                return None
        case _:
            return None
    x, *parameters = conv.inputs
    if x.quant or not set(axes) <= set(conv.op.spatial_axes) or node.type.nbytes >= conv.type.nbytes:
        return None
    return Node(conv.op, [build.apply(node.op, x), *parameters], origin=conv.origin)
