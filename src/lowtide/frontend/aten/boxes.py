"""Torchvision's operators on boxes."""

from __future__ import annotations

import math

from lowtide.frontend.aten.arithmetic import add, binary
from lowtide.frontend.aten.operands import fixed, flattened, tensor, with_axis
from lowtide.frontend.aten.selection import true_positions
from lowtide.frontend.aten.sequences import in_order
from lowtide.frontend.aten.table import imports
from lowtide.frontend.counted import Counted
from lowtide.ir import Node, build, ops
from lowtide.ir.types import FLOAT32, INT64

_MOST_SHIFTED_BOXES = 1000


def _suppressed(boxes: Node, scores: Node, groups: Node, threshold: float) -> Counted:
    _, order = in_order(scores, 0, scores.shape[0], descending=True)
    boxes, groups = (build.apply(ops.Take(0), it, order) for it in (tensor(boxes, FLOAT32), groups))
    places, count = true_positions(build.apply(ops.Suppress(float(threshold)), boxes, groups))
    return Counted(build.apply(ops.Take(0), order, places), count)


@imports("torchvision::nms")
def nms(boxes: Node, scores: Node, threshold: float) -> Counted:
    return _suppressed(boxes, scores, build.broadcast(tensor(0, INT64), scores.shape), threshold)


@imports("lowtide::batched_nms")
def batched_nms(boxes: Node, scores: Node, groups: Node, threshold: float) -> Counted:
    """Torchvision parts the groups of a few boxes by shifting each, which rounds them. So does this, to agree."""
    are_few = binary("le", build.number(scores.shape[0]), _MOST_SHIFTED_BOXES)
    extent = add(build.reduce("max", build.pad(flattened(boxes), {0: (0, 1)}, -math.inf), [0]), 1)
    shifts = build.where(are_few, binary("mul", tensor(groups, boxes.type.real.dtype), extent), 0)
    groups = build.where(are_few, 0, tensor(groups, INT64))
    return _suppressed(add(boxes, with_axis(shifts, 1)), scores, groups, threshold)


@imports("torchvision::roi_align")
def roi_align(x: Node, regions: Node, scale: float, height: int, width: int, samples: int, aligned: bool) -> Node:
    height, width = (fixed(size, "the number of bins") for size in (height, width))
    return build.apply(ops.RoiAlign(height, width, float(scale), max(samples, 0), aligned), x, regions)
