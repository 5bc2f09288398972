"""The rewrites that leave only what the stages implement."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache

import numpy as np

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.control import unrolled
from lowtide.ir.dims import static
from lowtide.ir.evaluate import real_values
from lowtide.ir.graph import originating
from lowtide.ir.ops.elementwise import COMPARISONS
from lowtide.ir.rewrite import rewrite, transform
from lowtide.ir.types import BOOL, FLOAT32, INT8, Quant
from lowtide.kernels.place.rewrites import reduce_to_kernels
from lowtide.micro.plan.limits import is_integer_layer
from lowtide.micro.plan.masks import soften_masked_differences, soften_masked_softmax

_MOST_EDGE_TAPS = 200  # that a depthwise kernel writes out for the pixels at the ends of a row


def is_depthwise(node: Node) -> bool:
    return isinstance(node.op, ops.Conv) and node.op.groups == node.shape[1] == node.inputs[0].shape[1] != 1


def moves_floats(node: Node) -> bool:
    return node.type.is_float and (
        isinstance(node.op, ops.Movement) or (isinstance(node.op, ops.Put) and node.op.combine == "set")
    )


def _is_copied(node: Node) -> bool:
    """Whether floats are copied to make it, or to make what it is a view of."""
    return moves_floats(node) and (isinstance(node.op, ops.Put | ops.Concat | ops.Pad) or _is_copied(node.inputs[0]))


def _quantize_before_copying(graph: Graph) -> Graph:
    """So that a cache, or the history of a stream, is never held in floats."""

    @cache
    def quantized(node: Node, quant: Quant) -> Node:
        if isinstance(node.op, ops.Cast) and node.type.is_float and node.inputs[0].quant:
            return build.quantize(node.inputs[0], quant)
        if not _is_copied(node):
            return build.quantize(node, quant)
        inputs = [quantized(source, quant) if source.type.real.is_float else source for source in node.inputs]
        return Node(node.op, inputs, quant, node.origin)

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.op, ops.Cast) and node.quant and inputs[0].type.is_float:
            return quantized(inputs[0], node.quant)
        return node.with_inputs(inputs)

    return transform(graph, rebuild)


def _quantize_at_source(graph: Graph) -> Graph:
    """A function that knows its result's steps can be a table, even where it is steep or has jumps."""

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.op, ops.Cast) and node.quant and (source := inputs[0]).type.is_float:
            is_function = isinstance(source.op, ops.Unary) or source.op == ops.Binary("div")
            if is_function and len(graph.users[node.inputs[0]]) == 1 and node.inputs[0] not in graph.outputs:
                return Node(source.op, source.inputs, node.quant, source.origin)
        return node.with_inputs(inputs)

    return transform(graph, rebuild)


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


def scatter_as_put(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Scatter):
        return None
    zero = build.quantize(build.scalar(0, node), node.quant)
    return Node(ops.Put((node.op.axis,)), [Node(ops.Broadcast(node.shape), [zero]), *node.inputs], node.quant)


def truth_as_comparison(node: Node) -> Node | None:
    return build.binary("ne", node.inputs[0], 0) if node.op == ops.Cast(BOOL) and node.inputs[0].quant else None


def threshold_between_steps(node: Node) -> Node | None:
    """A constant that a quantized tensor is compared with moves onto a step or midway, where no rounding can matter."""
    if not (isinstance(node.op, ops.Binary) and node.op.function in COMPARISONS):
        return None
    x, bound = sorted(node.inputs, key=lambda source: source.is_constant)
    if not (x.quant and x.dtype.itemsize <= 2 and bound.is_constant) or np.isnan(bound.data).any():
        return None
    stored = np.arange(x.quant.limits[0], x.quant.limits[1] + 1)
    levels, values = x.quant.dequantize(stored), real_values(bound.data, bound.type)
    halves = np.searchsorted(levels, values, "left") + np.searchsorted(levels, values, "right") - 1
    moved = x.quant.dequantize(halves / 2 + stored[0])
    if np.array_equal(moved, values):
        return None
    return node.with_inputs([source if source is x else build.constant(moved, FLOAT32) for source in node.inputs])


def quantized_choices(node: Node) -> Node | None:
    """A constant that is chosen may be infinite, or far past the result's range."""
    if not (isinstance(node.op, ops.Where) and node.quant):
        return None
    condition, *choices = node.inputs
    return node.with_inputs([condition, *(build.quantize(it, node.quant) if it.is_constant else it for it in choices)])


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
    graph = rewrite(reduce_to_kernels(unrolled(graph)), [scatter_as_put])
    graph = _read_stored_values(_quantize_at_source(_quantize_before_copying(graph)))
    rules = [
        drop_idle_clamp,
        soften_masked_softmax,
        soften_masked_differences,
        truth_as_comparison,
        threshold_between_steps,
        quantized_choices,
        two_axes_at_a_time,
        signed_layer_input,
        separate_bias,
        pad_before_wide_depthwise,
    ]
    return rewrite(graph, rules)
