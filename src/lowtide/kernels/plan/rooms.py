"""Working memory for a kernel that needs more than its registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lowtide.ir import Node, ops
from lowtide.ir.dims import upper_bound
from lowtide.ir.memory import ceil_div
from lowtide.kernels.place.views import View, dense
from lowtide.kernels.plan.context import Context

_STACK_BYTES = 8 << 10


@dataclass(frozen=True)
class Room:
    """`size` bytes for each row: on the stack, or else in the stage's `output`, from cell `start` of the row on."""

    output: View
    size: int
    start: int | None


def with_room(context: Context, node: Node, axis: int, order: Sequence[int], size: int) -> Room:
    """Place a node whose rows lie along `axis`. A stage writes one view, so a large room lengthens the rows."""
    if size <= _STACK_BYTES:
        return Room(context.allocate(node, order, any_layout=True), size, None)
    start = upper_bound(node.shape[axis])
    shape = ops.replaced(node.shape, axis, start + ceil_div(size, node.dtype.itemsize))
    output = dense(shape, node.dtype, order=[*(other for other in order if other != axis), axis])
    context.views[node] = output.sliced(axis, 0, node.shape[axis])
    return Room(output, size, start)
