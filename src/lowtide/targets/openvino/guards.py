"""Arithmetic round those of OpenVINO's kernels that are coarse, or that lose an infinity or a NaN."""

from __future__ import annotations

import math

import numpy as np

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.rewrite import transform
from lowtide.ir.types import FLOAT32
from lowtide.passes.budget import can_afford, is_network
from lowtide.passes.decompose import exact_near_zero
from lowtide.passes.long_sums import staged
from lowtide.passes.masks import is_below_peak, may_be_infinite, may_select_infinity, unbounded_extreme
from lowtide.passes.precision import follows_layer

_PRODUCTS_PER_CELL = 4000  # with this many for each cell that is watched, watching costs under 3%
_TRUSTED_CELLS = 1 << 16  # the kernel sums in lanes, so its mean of so many is off by 6e-5 at worst
_BELOW_ANY_HALF = -2.5e38


def guard_kernels(graph: Graph) -> Graph:
    careless = _worth_watching(graph)

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        result = new = node.with_inputs(inputs)
        if may_select_infinity(node, graph):
            result = unbounded_extreme(new)
        elif isinstance(node.op, ops.PoolIndices) and may_be_infinite(node.inputs[0]):
            # The kernel gives index 0 for a window of -inf. PyTorch gives its first cell.
            result = new.with_inputs([build.clamp(build.binary("mul", inputs[0], 0.5), _BELOW_ANY_HALF)])
        elif isinstance(node.op, ops.Normalize) and _is_in_float(node) and not _is_trusted(node, node.op.axes):
            result = _centred_first(new, node.op.axes)
        elif node.op == ops.Unary("erf") and _is_in_float(node):
            result = exact_near_zero("erf", inputs[0])
        elif node.op == ops.Unary("exp") and _is_in_float(node) and not is_below_peak(node.inputs[0]):
            root = build.unary("exp", build.binary("mul", inputs[0], 0.5))  # the kernel overflows from 88.4
            result = build.binary("mul", root, root)
        return _with_nans(new, result) if node in careless else result

    return transform(graph, rebuild)


def _is_in_float(node: Node) -> bool:
    return node.inputs[0].type.is_float and not any(x.quant for x in (node, *node.inputs))


def _is_extreme(node: Node) -> bool:
    return isinstance(node.op, ops.Pool | ops.Reduce) and node.op.selects and _is_in_float(node)


def _is_trusted(norm: Node, axes: tuple[int, ...]) -> bool:
    return follows_layer(norm.inputs[0]) and math.prod(ops.reorder(norm.type.max_sizes, axes)) <= _TRUSTED_CELLS


def _centred_first(node: Node, axes: tuple[int, ...]) -> Node:
    """The kernel's mean is rounded to its own size, which may dwarf the spread."""
    (x,) = node.inputs
    return node.with_inputs([build.binary("sub", x, staged("mean", x, axes))])


def _loses_nan(node: Node) -> bool:
    match node.op:
        case ops.Clamp() | ops.Unary("exp" | "hardsigmoid") | ops.Binary("maximum" | "minimum"):
            return _is_in_float(node)
        case ops.Softmax() | ops.ArgReduce():
            return _is_in_float(node)
    return _is_extreme(node)


def _worth_watching(graph: Graph) -> set[Node]:
    """All of the nodes that lose a NaN, or none: one that is left out would undo the work of the others."""
    careless = set(filter(_loses_nan, graph.operations))
    costly = careless if is_network(graph) else {node for node in careless if isinstance(node.op, ops.Pool)}
    if any(node.quant for node in graph.nodes):
        return set()
    return careless if can_afford(graph, (node.inputs[0] for node in costly), _PRODUCTS_PER_CELL) else careless - costly


def _is_nan(x: Node) -> Node:
    return build.binary("ne", x, x)


def _with_nans(node: Node, result: Node) -> Node:
    if isinstance(node.op, ops.Elementwise):
        for x in node.inputs:
            result = result if x.is_constant and not np.isnan(x.data).any() else build.where(_is_nan(x), x, result)
        return result
    flags = build.cast(_is_nan(node.inputs[0]), FLOAT32)
    match node.op:
        case ops.Reduce(axes=axes):
            found = build.reduce("max", flags, axes)
        case ops.Softmax(axis=axis) | ops.ArgReduce(axis=axis):
            found = build.reduce("max", flags, [axis])
        case _:
            found = Node(node.op, [flags])
    instead = Node(ops.ArgReduce("max", node.op.axis), [flags]) if isinstance(node.op, ops.ArgReduce) else math.nan
    return build.where(build.binary("lt", 0, found), instead, result)
