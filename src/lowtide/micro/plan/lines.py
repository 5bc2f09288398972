"""Operators in which a result depends on a whole *line*: the cells along one axis, or along a few."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowtide.ir import Graph, Node, ops
from lowtide.ir.dims import static
from lowtide.ir.types import FLOAT32
from lowtide.kernels.place.views import View
from lowtide.micro.plan.formula import Sums, stored_magnitude
from lowtide.micro.plan.layers import MOST_SUM
from lowtide.micro.plan.pools import bin_table, pooled_windows
from lowtide.micro.plan.stages import Bins, Cumulate, Extreme, Line, Normalize, PoolIndices, Read, Softmax, Sort
from lowtide.micro.plan.tensors import Algorithm, Tensors, each_of, is_in_floats

_SLACK = 256  # steps by which rounding may take a result past its true bound
_FLOAT_STEP = 1e-4  # of a logarithm in fixed point that stands for one in floats
_CAST = ops.Cast(FLOAT32)


def _with_last(view: View, axes: Sequence[int]) -> list[int]:
    return sorted(view.order, key=lambda axis: axis in axes)


def _normalize(op: ops.Normalize, source: View) -> tuple[Line, Sums | None]:
    cells = static(source.extent(range(-len(op.axes), 0)))
    if source.quant:
        floor = cells * op.epsilon / source.quant.scale**2
        spare_bits = Normalize.SQUARE_BITS - math.ceil(cells * stored_magnitude(source) ** 2 + floor).bit_length()
        if spare_bits >= 2:
            plan = Normalize(source, len(op.axes), True, floor, min(spare_bits, Normalize.MOST_FRACTION) // 2 * 2)
            return plan, Sums(np.array(math.sqrt(cells) / Normalize.ONE), np.array(Normalize.ONE + _SLACK))
    return Normalize(source, len(op.axes), False, cells * op.epsilon), None


def _coarsest_step(graph: Graph, node: Node) -> float:
    """That a logarithm may have: the one that it is next rounded to, if there is one."""
    readers = [node] if node.quant or node in graph.outputs else graph.users[node]
    return min(it.quant.scale if it.quant and it.op in (node.op, _CAST) else _FLOAT_STEP for it in readers)


def _softmax(op: ops.Softmax, source: View, coarsest: float, *, is_magnified: bool) -> tuple[Line, Sums | None]:
    in_floats = Softmax(source, 1, False, op.log, op.masked), None
    if not source.quant or (is_magnified and not op.log):
        return in_floats
    span = 2 * stored_magnitude(source)
    step = (span * source.quant.scale + math.log(source.sizes[-1]) + 1 if op.log else 1) / Softmax.ONE
    if op.log and step > coarsest:  # as behind a mask
        return in_floats
    return Softmax(source, 1, True, op.log, op.masked, span, step), Sums(np.array(step), np.array(Softmax.ONE + _SLACK))


def _cumulate(op: ops.Cumulate, source: View) -> tuple[Line, Sums | None]:
    if source.quant and op.combine in ("add", "maximum", "minimum"):
        bound = stored_magnitude(source) * (source.sizes[-1] if op.combine == "add" else 1)
        if bound < MOST_SUM:
            return Cumulate(source, 1, True, op.combine), Sums(np.array(source.quant.scale), np.array(bound))
    return Cumulate(source, 1, False, op.combine), None


def line_algorithm(tensors: Tensors, node: Node) -> Algorithm:
    op, view = node.op, tensors.view(node.inputs[0])
    assert isinstance(op, ops.Normalize | ops.Softmax | ops.Cumulate)
    order = _with_last(view, op.axes if isinstance(op, ops.Normalize) else [op.axis])
    source = view.transposed(order)
    if isinstance(op, ops.Normalize):
        plan, sums = _normalize(op, source)
    elif isinstance(op, ops.Softmax):
        plan, sums = _softmax(op, source, _coarsest_step(tensors.graph, node), is_magnified=node in tensors.magnified)
    else:
        plan, sums = _cumulate(op, source)
    return Algorithm(op.name, each_of(order), lambda _: plan, sums, [Read(source)])


def place_positions(tensors: Tensors, node: Node) -> None:
    """Of an operator that finds cells by comparing them. Quantized ones compare as they are stored."""
    op, view, target = node.op, tensors.view(node.inputs[0]), tensors.new(node)
    plan: Extreme | Sort | PoolIndices
    if isinstance(op, ops.PoolIndices):
        windows = pooled_windows(node)
        order = sorted(range(node.rank), key=lambda axis: axis in windows)
        bins = [Bins.of(window, view.sizes[axis]) for axis, window in windows.items()]
        plan = PoolIndices(view.transposed(order), bins, list(map(bin_table, bins)))
    else:
        assert isinstance(op, ops.ArgReduce | ops.ArgSort)
        source = view.transposed(order := _with_last(view, [op.axis]))
        plan = Extreme(source, op.kind) if isinstance(op, ops.ArgReduce) else Sort(source, op.descending)
    tensors.add(op.name, plan, target.transposed(order), view, uses_floats=is_in_floats(view))
