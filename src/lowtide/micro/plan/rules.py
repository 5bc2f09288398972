"""The rewrites that leave only what the stages implement."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.dims import static
from lowtide.ir.graph import originating
from lowtide.ir.rewrite import rewrite, transform
from lowtide.ir.types import FLOAT32, INT8, INT16, TensorType
from lowtide.kernels.place.rewrites import reduce_to_kernels
from lowtide.micro.plan.limits import is_integer_layer

_MOST_EDGE_TAPS = 200  # that a depthwise kernel writes out for the pixels at the ends of a row


@dataclass(frozen=True)
class ShareOfOne(ops.Elementwise):
    """`1 / x`, where `x` is known to be 1 or more, as the sum of a softmax's exponentials is."""

    name = "reciprocal"

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return 1 / x


def is_depthwise(node: Node) -> bool:
    return isinstance(node.op, ops.Conv) and node.op.groups == node.shape[1] == node.inputs[0].shape[1] != 1


def _read_stored_values(graph: Graph) -> Graph:
    """Readers take a quantized tensor itself, in place of a float copy."""

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.op, ops.Cast) and node.type == inputs[0].type.real and not inputs[0].is_constant:
            return inputs[0]
        if isinstance(node.op, ops.Pad | ops.Concat) and not node.quant:  # they would take the first one's steps
            inputs = [build.cast(source, node.dtype) for source in inputs]
        return node.with_inputs(inputs)

    changed, outputs = transform(graph, rebuild), []
    for old, new in zip(graph.outputs, changed.outputs, strict=True):
        with originating(old.origin):
            outputs.append(build.as_type_of(old, new))
    return replace(changed, outputs=tuple(outputs))


def drop_idle_clamp(node: Node) -> Node | None:
    if isinstance(node.op, ops.Clamp) and node.quant and node.quant == node.inputs[0].quant:
        return node.inputs[0] if node.quant.saturates_at(node.op.low, node.op.high) else None
    return None


def expand_softmax(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Softmax):
        return None
    (x,), axes = node.inputs, [node.op.axis]
    peak = build.reduce("max", x, axes)
    is_masked = node.op.masked and not x.quant
    if is_masked:
        peak = build.clamp(peak, float(np.finfo(FLOAT32).min))
    below = build.clamp(build.binary("sub", x, peak), high=0)  # the clamp only tells the bound
    # Of quantized values, the powers are kept in as fine a step as leaves their sum room.
    powers = build.unary("exp", below)
    if x.quant:
        powers = build.quantize(powers, replace(x.quant, dtype=INT16, scales=(1 / 2**15,), zero_point=0))
    total = build.reduce("sum", powers, axes)
    if node.op.log:
        below = build.binary("sub", x, peak)
        return build.binary("sub", below, build.unary("log", build.clamp(total, 1) if x.quant else total), node.quant)
    share = Node(ShareOfOne(), [build.clamp(total, 1) if is_masked else total])
    return build.binary("mul", powers, share, node.quant)


def expand_normalize(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Normalize):
        return None
    (x,), axes = node.inputs, node.op.axes
    mean = build.reduce("mean", x, axes)
    centred = build.binary("sub", x, mean)
    variance = build.reduce("mean", build.binary("mul", centred, centred), axes)
    scale = build.unary("rsqrt", build.binary("add", variance, node.op.epsilon))
    return build.binary("mul", build.binary("sub", x, mean), scale, node.quant)


def two_axes_at_a_time(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Pool | ops.Reduce) or len(node.op.axes) <= 2:
        return None
    inner = node.op.axes[-2:]
    if isinstance(node.op, ops.Reduce):
        first = build.reduce(node.op.kind, node.inputs[0], inner)
        return build.as_type_of(node, build.reduce(node.op.kind, first, node.op.axes[:-2], node.quant))
    windows = {axis: window for axis, window in enumerate(node.op.windows) if window}
    divisor = node.op.divisor
    first = build.pool(node.op.kind, node.inputs[0], {axis: windows.pop(axis) for axis in inner}, divisor and 1)
    return build.pool(node.op.kind, first, windows, divisor, node.quant)


def signed_layer_input(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Conv | ops.Linear) or not (quant := node.inputs[0].quant) or quant.dtype.kind != "u":
        return None
    signed = build.quantize(node.inputs[0], replace(quant, dtype=INT8, zero_point=quant.zero_point - 128))
    return node.with_inputs([signed, *node.inputs[1:]])


def separate_bias(node: Node) -> Node | None:
    """Only the integer layers have one."""
    if not isinstance(node.op, ops.Conv | ops.Linear) or len(node.inputs) < 3 or is_integer_layer(node):
        return None
    trailing = (1,) * len(node.op.windows) if isinstance(node.op, ops.Conv) else ()
    bias = build.reshape(node.inputs[2], (*node.inputs[2].shape, *trailing))
    return build.binary("add", Node(node.op, node.inputs[:2]), bias, node.quant)


def pad_before_wide_depthwise(node: Node) -> Node | None:
    """Each way in which a window overhangs its row is written out, which is too much code for a wide one."""
    if not is_depthwise(node):
        return None
    assert isinstance(node.op, ops.Conv)
    *others, window = node.op.windows
    ways = sum(min(math.ceil(pad / window.stride), window.size) for pad in window.pad)
    if ways * math.prod(static(size) for size in node.inputs[1].shape[2:]) <= _MOST_EDGE_TAPS:
        return None
    padded = build.pad(node.inputs[0], {node.rank - 1: window.pad})
    op = replace(node.op, windows=(*others, replace(window, pad=(0, 0), counted=(0, 0))))
    return Node(op, [padded, *node.inputs[1:]], node.quant)


def reduce_to_stages(graph: Graph) -> Graph:
    graph = _read_stored_values(reduce_to_kernels(graph))
    rules = [
        drop_idle_clamp,
        expand_softmax,
        expand_normalize,
        two_axes_at_a_time,
        signed_layer_input,
        separate_bias,
        pad_before_wide_depthwise,
    ]
    return rewrite(graph, rules)
