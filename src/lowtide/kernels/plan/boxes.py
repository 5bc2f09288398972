"""Stages that work on boxes: non-maximum suppression, and sampling regions of an image."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.ir import Node, ops
from lowtide.ir.dims import upper_bound, usual
from lowtide.ir.types import FLOAT32
from lowtide.kernels.place.views import View, dense
from lowtide.kernels.plan.context import Context
from lowtide.kernels.plan.rooms import Room, with_room
from lowtide.kernels.plan.stage import Access, Stage, WorkAxis, in_step

KEPT_BYTES = 24  # of a kept box: four sides and a group
_PAIR_CYCLES = 2  # for a vector of pairs, of which few are compared
_SAMPLE_CYCLES = 4  # for a vector
_USUAL_SAMPLES = 2


@dataclass(frozen=True)
class SuppressPlan:
    """The room has a list of `slots` for each side of the kept boxes, and one for their groups."""

    room: Room
    boxes: View
    groups: View
    op: ops.Suppress
    slots: int


@dataclass(frozen=True)
class RoiAlignPlan:
    """`output` is float32. It and `x` have their channels innermost."""

    output: View
    x: View
    regions: View
    op: ops.RoiAlign


def plan_suppress(context: Context, node: Node) -> None:
    assert isinstance(node.op, ops.Suppress)
    boxes, groups = map(context.view, node.inputs)
    lanes = context.processor.isa.lanes
    slots = upper_bound(node.shape[0]) + lanes
    room = with_room(context, node, 0, [0], slots * KEPT_BYTES)
    plan = SuppressPlan(room, boxes, groups, node.op, slots)
    cycles = usual(node.shape[0]) ** 2 / lanes * _PAIR_CYCLES
    context.add(Stage("suppress", plan, room.output, [], [Access(boxes), Access(groups)], cycles))


def plan_roi_align(context: Context, node: Node) -> None:
    op, order = node.op, ops.channels_last_order(4)
    assert isinstance(op, ops.RoiAlign)
    x, regions = context.with_innermost(context.view(node.inputs[0]), [1]), context.view(node.inputs[1])
    output = context.allocate(node, order)
    sums = output if output.dtype == FLOAT32 else dense(output.shape, FLOAT32, order=order)
    cycles = sums.usual_size / context.processor.isa.lanes * (op.samples or _USUAL_SAMPLES) ** 2 * _SAMPLE_CYCLES
    work, reads = [WorkAxis.over("regions", sums, (0,))], [Access(x), Access(regions, in_step([0]))]
    context.add(Stage("roi align", RoiAlignPlan(sums, x, regions, op), sums, work, reads, cycles))
    context.copy(output, sums)
