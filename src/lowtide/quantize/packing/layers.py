"""Other products with constant weights as linear layers, so that they can be packed too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container
from functools import cache

from lowtide.ir import Graph, Node, Origin, build, ops
from lowtide.ir.rewrite import rewrite
from lowtide.ir.rules.products import constant_matmul_as_linear
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32
from lowtide.quantize.options import Scheme
from lowtide.quantize.packing.formats import packable_weights

_LEAST_CHANNELS = 64  # a convolution of fewer has few weights, and is quicker as it is
_MOST_TAPS = 9


def as_linear_layers(graph: Graph, in_float: Container[Origin], scheme: Scheme) -> Graph:
    """Their inputs are float32 too, which is what calibration watches and what packed layers take."""
    widened = cache(lambda x: build.cast(x, FLOAT32))

    def from_matmul(node: Node) -> Node | None:
        layer = None if node.origin in in_float else constant_matmul_as_linear(node)
        return layer if layer and packable_weights(layer) else None

    def from_conv(node: Node) -> Node | None:
        is_wanted = isinstance(node.op, ops.Conv) and node.origin not in in_float
        return _conv_on_patches(node) if is_wanted and not scheme.constraints.plain_blocks else None

    def on_float32(node: Node) -> Node | None:
        is_narrow = isinstance(node.op, ops.Linear) and node.dtype in (FLOAT16, BFLOAT16)
        if not is_narrow or node.origin in in_float or not packable_weights(node):
            return None
        x, weights, *bias = node.inputs
        weights = weights if weights.dtype == BFLOAT16 else widened(weights)
        return build.cast(Node(node.op, [widened(x), weights, *map(widened, bias)]), node.dtype)

    return rewrite(graph, [from_matmul, from_conv, on_float32])


def _conv_on_patches(node: Node) -> Node | None:
    """Each output position gets a row, with the channels of each tap in turn."""
    op, (x, weights, *bias) = node.op, node.inputs
    assert isinstance(op, ops.Conv)
    if op.groups > 1 or op.channels_last or not weights.is_constant or not node.type.is_float:
        return None
    if weights.data.shape[1] < _LEAST_CHANNELS or math.prod(weights.data.shape[2:]) > _MOST_TAPS:
        return None
    order = ops.channels_last_order(x.rank)
    padded = build.pad(build.transpose(x, order), {axis: it.pad for axis, it in enumerate(op.windows, 1)})
    patches = []
    for taps in itertools.product(*(range(window.size) for window in op.windows)):
        patch = padded
        for axis, (tap, window) in enumerate(zip(taps, op.windows, strict=True), 1):
            patch = build.slice_axis(patch, axis, tap * window.dilation, node.shape[axis + 1], window.stride)
        patches.append(patch)
    matrix = build.constant(weights.data.transpose(order).reshape(len(weights.data), -1))
    layer = Node(ops.Linear(), [build.concat(patches, x.rank - 1), matrix, *bias])
    return build.transpose(layer, ops.inverse(order)) if packable_weights(layer) else None
