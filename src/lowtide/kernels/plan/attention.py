"""The stage that computes attention, a tile of queries at a time."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.ir import Node
from lowtide.ir.dims import static, usual
from lowtide.kernels.place.attention import BATCHES, HEADS, ROWS, TERMS, Attention
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.context import Context
from lowtide.kernels.plan.stage import Access, Stage, WorkAxis, in_step

QUERY_VECTORS = 2  # across the widest tile

_MASK_ORDER = (BATCHES, HEADS, TERMS, ROWS)
_TALLEST = 8
_SCORE_INSTRUCTIONS = 20  # for a vector of scores, beyond its products
_LONE_QUERY_FACTOR = 2  # a query on its own has to add up lanes, and uses each key once


@dataclass(frozen=True)
class AttentionPlan:
    """The last axis is contiguous in all of the first four views, and the rows are in `mask`.

    A tile sums for `height` keys, or for as many of the values' terms, at once.
    """

    output: View
    queries: View
    keys: View
    values: View
    mask: View | None
    ends: View | None
    op: Attention
    height: int


def _operand(context: Context, node: Node, view: View, innermost: int) -> View:
    """The kernel does not widen what it loads, and a float32 node's view may hold halves."""
    if view.dtype == node.dtype:
        return context.with_innermost(view, [innermost])
    return context.converted(view, [*(axis for axis in view.order if axis != innermost), innermost], node.dtype, None)


def plan_attention(context: Context, node: Node) -> None:
    assert isinstance(node.op, Attention)
    isa, model = context.processor.isa, context.processor.model
    queries, keys, values = (_operand(context, x, context.view(x), TERMS) for x in node.inputs[:3])
    masks = [_operand(context, x, context.view(x, _MASK_ORDER).unstretched(), ROWS) for x in node.inputs[3:]]
    stretched = [it.broadcast((*node.shape[:TERMS], it.shape[TERMS])) for it in masks]
    mask, ends = (*stretched, None, None)[:2]
    output = context.allocate(node, (BATCHES, ROWS, HEADS, TERMS))  # the next layer wants each row's heads together
    height = min(_TALLEST, isa.registers // QUERY_VECTORS - 2)
    plan = AttentionPlan(output, queries, keys, values, mask, ends, node.op, height)

    axes = (BATCHES, HEADS, ROWS)
    reads = [Access(view.unstretched(), in_step(axes)) for view in (queries, *masks)]
    reads += [Access(view.unstretched(), in_step([BATCHES])) for view in (keys, values)]
    scores, terms = output.extent(axes) * keys.shape[ROWS], static(keys.shape[TERMS] + values.shape[TERMS])
    instructions = usual(scores) / isa.lanes * (terms + _SCORE_INSTRUCTIONS)
    cycles = instructions / model.arithmetic_rate * (_LONE_QUERY_FACTOR if usual(output.shape[ROWS]) < isa.lanes else 1)
    work = [WorkAxis.over("queries", output, axes)]
    context.add(Stage("attention", plan, output, work, reads, cycles, flops=2 * scores * terms))
