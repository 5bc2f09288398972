"""Summing many floats in stages, for kernels that keep one running total and so lose its later terms."""

from __future__ import annotations

import math

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.rewrite import rewrite
from lowtide.passes.decompose.ranks import around
from lowtide.passes.precision import NARROW_FLOATS, in_float32

_LONGEST_SUM = 1 << 16
_BLOCK_SIZES = range(4096, 255, -1)


def stage_long_sums(graph: Graph) -> Graph:
    return rewrite(graph, [_in_stages])


def _in_stages(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Reduce) or node.op.kind not in ("sum", "mean"):
        return None
    (x,), kind, axes = node.inputs, node.op.kind, node.op.axes
    sizes = x.type.max_sizes
    if not (x.type.is_float and node.type.is_float) or math.prod(ops.reorder(sizes, axes)) <= _LONGEST_SUM:
        return None
    if x.dtype in NARROW_FLOATS:  # or each stage would round
        return in_float32(node)
    axis = max(axes, key=sizes.__getitem__)
    if len(axes) > 1:
        return build.reduce(kind, build.reduce(kind, x, [axis]), axes)
    outer, length, inner = around(x.shape, axis)
    if not isinstance(length, int):
        return None
    block = next((size for size in _BLOCK_SIZES if length % size == 0), _BLOCK_SIZES[0])
    spare = -length % block
    blocks = build.reshape(build.pad(x, {axis: (0, spare)}), (outer, (length + spare) // block, block, inner))
    result = build.reshape(build.reduce(kind, build.reduce(kind, blocks, [2]), [1]), node.shape)
    return build.binary("mul", result, (length + spare) / length) if kind == "mean" and spare else result
