"""Moving work into, or ahead of, convolutions and linear layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lowtide.ir import Node, Sliding, build, ops
from lowtide.ir.types import FLOAT32, FLOAT64
from lowtide.passes.simplify import conditioning

IsShared = Callable[[Node], bool]


class Affine(NamedTuple):
    """`source * values` or `source + values`, with one value for each channel."""

    source: Node
    values: np.ndarray
    scales: bool


def _channel_axis(layer: Node) -> int:
    return layer.op.channel_axis if isinstance(layer.op, ops.Conv) else layer.rank - 1


def has_float_constants(layer: Node) -> bool:
    is_layer = isinstance(layer.op, ops.Conv | ops.Linear) and not layer.quant
    are_constants = all(source.is_constant and not source.quant for source in layer.inputs[1:])
    return is_layer and are_constants and layer.inputs[1].type.size != 0


def _variable_and_constant(node: Node) -> tuple[Node, Node] | None:
    if not isinstance(node.op, ops.Binary) or node.op.function not in ("add", "sub", "mul", "div") or node.quant:
        return None
    a, b = node.inputs
    source, constant = (b, a) if a.is_constant and node.op.function in ("add", "mul") else (a, b)
    return (source, constant) if constant.is_constant and not constant.quant and source.type == node.type else None


def _wide(constant: Node) -> np.ndarray:
    return constant.data.astype(FLOAT64 if constant.dtype == FLOAT64 else FLOAT32, copy=False)


def affine_of(node: Node, axis: int) -> Affine | None:
    pair = _variable_and_constant(node)
    if pair is None or pair[1].shape[axis] != pair[1].type.size:
        return None
    assert isinstance(node.op, ops.Binary)
    values, function = _wide(pair[1]).reshape(-1), node.op.function
    values = -values if function == "sub" else 1 / values if function == "div" else values
    values = np.broadcast_to(values, node.type.max_sizes[axis])
    return Affine(pair[0], values, function in ("mul", "div")) if np.isfinite(values).all() else None


def rebuilt(layer: Node, x: Node, scaled: np.ndarray | None, bias: np.ndarray | None) -> Node | None:
    """The layer with a new weight, a new bias or both, unless they leave the range of its dtype."""
    _, weight, *rest = layer.inputs
    if scaled is not None:
        if not conditioning.stays_in_range(scaled, weight.data, layer.dtype):
            return None
        weight = build.constant(scaled, layer.dtype)
    if bias is not None:
        rest = [build.constant(bias, layer.dtype)]
        if not np.isfinite(rest[0].data).all():
            return None
    return Node(layer.op, [x, weight, *rest], origin=layer.origin)


@np.errstate(all="ignore")
def fold_affine_after(is_shared: IsShared, node: Node) -> Node | None:
    """A scale or a shift of each output channel, such as batch norm's, goes into the weight and the bias."""
    pair = _variable_and_constant(node)
    if pair is None or not has_float_constants(layer := pair[0]) or is_shared(layer):
        return None
    x, weight, *rest = layer.inputs
    affine = affine_of(node, _channel_axis(layer))
    if affine is None or (affine.scales and is_shared(weight)) or conditioning.cancels_exactly(weight.data):
        return None
    if affine.scales:
        scaled = _wide(weight) * ops.along(affine.values, 0, weight.rank)
        return rebuilt(layer, x, scaled, _wide(rest[0]) * affine.values if rest else None)
    before = _wide(rest[0]) if rest else 0.0
    bias = affine.values + before
    return None if conditioning.swamps_products(bias, before, weight.data) else rebuilt(layer, x, None, bias)


@np.errstate(all="ignore")
def fold_affine_before(is_shared: IsShared, layer: Node) -> Node | None:
    """So does one of each input channel. A shift cannot pass zero padding, which would have to be shifted too."""
    x, weight, *rest = layer.inputs
    conv = layer.op if isinstance(layer.op, ops.Conv) else ops.Conv(())
    if not has_float_constants(layer) or is_shared(x) or is_shared(weight) or conv.channels_last:
        return None
    affine = affine_of(x, _channel_axis(layer))
    if affine is None or _follows_normalization(x) or not _may_enter(affine, layer):
        return None
    if not affine.scales and any(window.pad != (0, 0) for window in conv.windows):
        return None
    (outputs, depth), groups = weight.type.sizes[:2], conv.groups
    grouped = _wide(weight).reshape(groups, outputs // groups, depth, -1)
    values = affine.values.reshape(groups, 1, depth, 1)
    if affine.scales:
        return rebuilt(layer, affine.source, (grouped * values).reshape(weight.type.sizes), None)
    shift = (grouped.sum(-1) @ values[:, 0]).reshape(outputs)
    return rebuilt(layer, affine.source, None, shift + _wide(rest[0]) if rest else shift)


def _may_enter(affine: Affine, layer: Node) -> bool:
    """Whether the layer can do without this step on its input.

    A shift may be there to remove a huge offset, which the layer's sums would then have to cancel. It is known to be
    small only after a scale, as in a batch norm between layers. A scale that evens out unlike channels stays too.
    """
    earlier = affine_of(affine.source, _channel_axis(layer))
    is_hidden = not conditioning.is_raw(affine.source)
    if affine.scales:
        follows_shift = earlier is not None and not earlier.scales
        return conditioning.are_alike(affine.values) or (is_hidden and not follows_shift)
    is_small = bool(np.abs(affine.values).max() <= conditioning.LARGEST_OFFSET)
    return is_hidden and is_small and earlier is not None and earlier.scales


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
    if conditioning.is_raw(x):  # its average would be rounded before the convolution could remove an offset
        return None
    return Node(conv.op, [build.apply(node.op, x), *parameters], origin=conv.origin)
