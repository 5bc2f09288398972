"""The address of a kernel's working memory."""

from __future__ import annotations

from lowtide.kernels.emit.kernel import Kernel, Position, offset_of
from lowtide.kernels.plan.rooms import Room
from lowtide.kernels.ssa.values import SsaValue


def room_of(kernel: Kernel, room: Room, row: Position) -> SsaValue:
    if room.start is None:
        return kernel.stack(room.size)
    return kernel.pointer(room.output, offset_of(room.output, row) + room.start)
