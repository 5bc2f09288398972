"""Stages that work along one axis in order: sorting, running totals and selection. `loops` lead to each row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lowtide.ir import Node, ops
from lowtide.ir.dims import upper_bound, usual
from lowtide.ir.types import INT64
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.context import Context
from lowtide.kernels.plan.rooms import Room, with_room
from lowtide.kernels.plan.stage import Access, Stage, in_step
from lowtide.kernels.plan.walks import Loop, loops_over, shared_loop

_CANDIDATES_PER_RESULT = 4  # gathered between one sort and the next
_LEAST_CANDIDATES = 16
_RANKED_VECTORS = 8  # up to this many of candidates, comparing every pair is quicker than sorting by digits
_LEAST_SURPLUS = 1.5  # of candidates over results, from which dropping the rest first saves time
_SORT_CYCLES = 30  # for a candidate
_VECTOR_CYCLES = 8


@dataclass(frozen=True)
class SortPlan:
    """Candidates are gathered until there are `capacity`, and the best are kept: by sorting them all, or if it
    `selects`, without sorting until the row has ended.

    A candidate is one integer of `entry_bytes`: its key above its position. The room has two lists of `slots`.
    """

    room: Room
    x: View
    op: ops.ArgSort
    loops: Sequence[Loop]
    capacity: int
    slots: int
    entry_bytes: int
    selects: bool
    by_ranks: bool


@dataclass(frozen=True)
class CumulatePlan:
    """Vectors run along `lane_axis`: the op's own axis, or that of the last loop."""

    output: View
    x: View
    op: ops.Cumulate
    loops: Sequence[Loop]
    lane_axis: int


@dataclass(frozen=True)
class TruePositionsPlan:
    output: View
    mask: View


def plan_arg_sort(context: Context, node: Node) -> None:
    op, lanes = node.op, context.processor.isa.lanes
    assert isinstance(op, ops.ArgSort)
    x = context.with_innermost(context.view(node.inputs[0]), [op.axis])
    wanted = max(_CANDIDATES_PER_RESULT * upper_bound(op.count), _LEAST_CANDIDATES)
    capacity = min(wanted, upper_bound(x.shape[op.axis]))
    # The last vector may overshoot, the row's tail follows it, and then a vector of fillers.
    slots, entry_bytes = capacity + 3 * lanes, 16 if x.dtype == INT64 else 8
    room = with_room(context, node, op.axis, x.order, 2 * slots * entry_bytes)
    others = [axis for axis in x.order if axis != op.axis]
    loops = loops_over(others, [x, room.output])
    few = max(_RANKED_VECTORS * lanes, _LEAST_CANDIDATES)
    selects = capacity > max(few, _LEAST_SURPLUS * upper_bound(op.count))
    by_ranks = (upper_bound(op.count) if selects else capacity) <= few
    plan = SortPlan(room, x, op, loops, capacity, slots, entry_bytes, selects, by_ranks)
    candidates = usual(x.extent(others)) * min(capacity, usual(x.shape[op.axis]))
    cycles = x.usual_size / lanes * _VECTOR_CYCLES + candidates * _SORT_CYCLES
    context.add(Stage("sort", plan, room.output, shared_loop(loops), [Access(x, in_step(others))], cycles))


def plan_cumulate(context: Context, node: Node) -> None:
    op, lanes = node.op, context.processor.isa.lanes
    assert isinstance(op, ops.Cumulate)
    x = context.view(node.inputs[0])
    output = context.allocate(node, x.order)
    others = [axis for axis in output.order if axis != op.axis]
    loops, lane_axis = loops_over(others, [output, x]), op.axis
    if loops and output.order[-1] != op.axis:
        loops[-1], lane_axis = loops[-1]._replace(tile=lanes), loops[-1].axes[-1]
    plan = CumulatePlan(output, x, op, loops, lane_axis)
    cycles = x.usual_size / lanes * _VECTOR_CYCLES
    context.add(Stage("cumulate", plan, output, shared_loop(loops), [Access(x, in_step(others))], cycles))


def plan_true_positions(context: Context, node: Node) -> None:
    mask, output = context.view(node.inputs[0]), context.allocate(node, [0])
    context.add(Stage("select", TruePositionsPlan(output, mask), output, [], [Access(mask)], mask.usual_size))
