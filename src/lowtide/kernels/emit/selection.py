"""The code that lists the positions of a mask's true cells."""

from __future__ import annotations

from lowtide.kernels.emit.kernel import Kernel, VectorSite
from lowtide.kernels.plan.sequences import TruePositionsPlan
from lowtide.kernels.ssa.values import Offset

_UNROLLED = 8


def emit_true_positions(kernel: Kernel, plan: TruePositionsPlan) -> None:
    """Every position is written, and a false cell's is overwritten by the next, so there is no branch to mispredict."""
    output, mask, length, found = plan.output, plan.mask, plan.mask.shape[0], [kernel.integer(0)]
    for first, count in kernel.tiles(length, _UNROLLED, state=found):
        for cell in (first + at for at in range(count)):
            kernel.store(kernel.pointer(output, Offset(found[0]) * output.strides[0]), kernel.integer(cell))
            is_true = kernel.read(kernel.pointer(mask, cell * mask.strides[0]), "i8").differs(0)
            found[0] += is_true.convert("zext", "i64")
    zeros = kernel.constant(0, "i64", kernel.lanes)
    for first in kernel.loop(
        Offset(found[0]), Offset(kernel.integer(length)) - (kernel.lanes - 1), kernel.lanes, found
    ):
        kernel.put(output, VectorSite({(0,): first}, 0, kernel.lanes), zeros)
        found[0] += kernel.lanes
    for first in kernel.loop(Offset(found[0]), length):
        kernel.put(output, VectorSite({(0,): first}, 0, 1), zeros)
