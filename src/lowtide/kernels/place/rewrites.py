"""Rewrites that leave only what the kernels implement."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lowtide.ir import Graph, Node, Sampling, Sliding, build, ops
from lowtide.ir.dims import Dim, static
from lowtide.ir.evaluate import evaluate_node
from lowtide.ir.fourier import fourier_as_products
from lowtide.ir.memory import ceil_div
from lowtide.ir.rewrite import rewrite
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64


def _as_type_of(node: Node, value: Node) -> Node:
    return build.quantize(value, node.quant) if node.quant else build.cast(value, node.dtype)


def fold_without_data(node: Node) -> Node | None:
    """Nothing that is read at run time decides the result."""
    if isinstance(node.op, ops.Iota):
        folded = build.apply(node.op)
        return folded if folded.is_constant else None
    has_empty_input = any(0 in source.shape for source in node.inputs)
    if node.is_constant or not has_empty_input or isinstance(node.op, ops.Concat) or 0 in node.shape:
        return None
    inputs = [
        source.data if source.is_constant else np.zeros(source.type.sizes, source.dtype) for source in node.inputs
    ]
    return build.constant(evaluate_node(node, inputs), quant=node.quant)


def separate_computed_bias(node: Node) -> Node | None:
    """A bias is packed with the weights only when both are constants."""
    if not isinstance(node.op, ops.Conv | ops.Linear) or len(node.inputs) < 3:
        return None
    x, weight, bias = node.inputs
    if weight.is_constant and bias.is_constant:
        return None
    axis = node.op.channel_axis if isinstance(node.op, ops.Conv) else node.rank - 1
    bias = build.reshape(bias, ops.replaced((1,) * node.rank, axis, node.shape[axis]))
    if node.dtype in (FLOAT16, BFLOAT16):  # the sum is rounded once, with its bias
        x, weight, bias = (build.cast(it, FLOAT32) for it in (x, weight, bias))
        return build.cast(build.binary("add", Node(node.op, [x, weight]), bias), node.dtype)
    return build.binary("add", Node(node.op, [x, weight]), bias, node.quant)


def channels_first_conv(node: Node) -> Node | None:
    if not (isinstance(node.op, ops.Conv) and node.op.channels_last):
        return None
    order = ops.channels_last_order(node.rank)
    op = node.op.permuted(ops.inverse(order))
    assert op
    inputs = [build.transpose(source, ops.inverse(order)) for source in node.inputs[:2]]
    return build.transpose(Node(op, [*inputs, *node.inputs[2:]], node.quant), order)


def drop_taps_in_padding(node: Node) -> Node | None:
    """A wide or dilated filter on a small image has taps that only ever meet zeros."""
    if not isinstance(node.op, ops.Conv):
        return None
    x, weight, *bias = node.inputs
    for index, (axis, window) in enumerate(zip(node.op.spatial_axes, node.op.windows, strict=True)):
        (before, after), step, length = window.pad, window.dilation, x.shape[axis]
        if not isinstance(length, int):
            continue
        travel = (static(node.shape[axis]) - 1) * window.stride
        # The taps that fall before the data even in the last window, and those that fall after it in the first.
        early = min(max(ceil_div(before - travel, step), 0), before // step)
        late = min(max(ceil_div(window.span - before - length, step), 0), after // step)
        if 0 < early + late < window.size:
            pad = before - early * step, after - late * step
            kept = Sliding(window.size - early - late, window.stride, step, pad)
            op = replace(node.op, windows=ops.replaced(node.op.windows, index, kept))
            return Node(op, [x, build.slice_axis(weight, axis, early, kept.size), *bias], node.quant)
    return None


def constant_matmul_as_linear(node: Node) -> Node | None:
    if not isinstance(node.op, ops.MatMul):
        return None
    a, b = node.inputs
    if not b.is_constant or any(size != 1 for size in b.shape[:-2]):
        return None
    weight = build.transpose(build.reshape(b, b.shape[-2:]), (1, 0))
    return Node(ops.Linear(), [a, weight], node.quant)


def _computed_sources(sampling: Sampling, length: Dim) -> tuple[Node, Node, Node]:
    """`Sampling.sources` for dynamic sizes."""

    def real(start: Dim, size: Dim = 1) -> Node:
        return build.cast(build.apply(ops.Iota(start, size)), FLOAT32)

    index, last = real(0, sampling.outputs), real(length - 1)
    step = sampling.step or build.binary("div", real(length), real(sampling.outputs))
    if sampling.mode == "linear_corners":
        step = build.binary("div", last, build.clamp(real(sampling.outputs - 1), 1))
    from_centres = sampling.mode in ("nearest_exact", "linear")
    position = build.binary("mul", build.binary("add", index, 0.5) if from_centres else index, step)
    if sampling.mode == "linear":
        position = build.clamp(build.binary("sub", position, 0.5), 0)
    low = build.binary("minimum", build.unary("floor", position), last)
    high = build.binary("minimum", build.binary("add", low, 1), last)
    weight = build.binary("mul", build.binary("sub", position, low), build.binary("sub", high, low))
    return build.cast(low, INT64), build.cast(high, INT64), weight


def _sources(sampling: Sampling, length: Dim) -> tuple[Node, Node, Node]:
    if not (isinstance(length, int) and isinstance(sampling.outputs, int)):
        return _computed_sources(sampling, length)
    low, high, weight = sampling.sources(length)
    return build.constant(low, INT32), build.constant(high, INT32), build.constant(weight)


def resize_by_lookups(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Resize):
        return None
    (x,) = node.inputs
    lengths = x.shape
    # The last axis goes first, while enlarging leaves it the fewest rows: its lookups are the dear ones.
    for axis in reversed(node.op.axes):
        sampling = node.op.samplings[axis]
        assert sampling
        low, high, weight = _sources(sampling, lengths[axis])
        near, far = (Node(ops.Take(axis), [x, cells]) for cells in (low, high))
        if sampling.mode.startswith("nearest"):
            x = near
            continue
        shares = [
            build.reshape(share, ops.replaced((1,) * x.rank, axis, sampling.outputs))
            for share in (build.binary("sub", 1, weight), weight)
        ]
        parts = [
            build.binary("mul", build.cast(it, FLOAT32), share) for it, share in zip((near, far), shares, strict=True)
        ]
        x = build.binary("add", parts[0], parts[1])
    return _as_type_of(node, x)


def pool_without_windows(node: Node) -> Node | None:
    if isinstance(node.op, ops.PoolIndices) and not node.op.axes:
        return build.broadcast(build.constant(np.zeros((1,) * node.rank), node.dtype), node.shape)
    if isinstance(node.op, ops.Pool) and not node.op.axes:
        return _as_type_of(node, build.binary("div", node.inputs[0], node.op.divisor or 1))
    return None


def reduce_to_kernels(graph: Graph) -> Graph:
    rules = [
        fourier_as_products,
        separate_computed_bias,
        fold_without_data,
        channels_first_conv,
        drop_taps_in_padding,
        constant_matmul_as_linear,
        resize_by_lookups,
        pool_without_windows,
    ]
    return rewrite(graph, rules)
