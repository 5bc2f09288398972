"""The code that gathers each row's terms."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from lowtide.ir.dims import static
from lowtide.kernels.emit import formats
from lowtide.kernels.emit.kernel import Kernel, offset_of
from lowtide.kernels.plan.unfolding import UnfoldPlan
from lowtide.kernels.plan.walks import Run
from lowtide.kernels.ssa.values import Index

_UNROLLED_VECTORS = 32


def _terms(depth: Sequence[Run]) -> int:
    return math.prod(static(run.length) for run in depth)


def emit_unfold(kernel: Kernel, plan: UnfoldPlan) -> None:
    output, source, lanes = plan.output, plan.source, kernel.lanes
    element = formats.stored_element(output.dtype)
    terms, width = _terms(plan.depth), plan.width

    def indices(count: int, vectors: int) -> Iterable[Index]:
        return range(count) if count * vectors <= _UNROLLED_VECTORS else kernel.loop(0, count)

    def copy(depth: Sequence[Run], origin: Index, place: Index) -> None:
        run, *inside = depth
        if inside:
            size = _terms(inside)
            for index in indices(static(run.length), max(size // lanes, _terms(inside[:-1]))):
                copy(inside, origin + index * run.stride, place + index * size)
            return
        whole, rest = divmod(static(run.length), lanes)
        for index in indices(whole, 1):
            move(origin + index * lanes, place + index * lanes, lanes)
        if rest:
            move(origin + whole * lanes, place + whole * lanes, rest)

    def move(origin: Index, place: Index, count: int) -> None:
        vector = kernel.read_run(kernel.pointer(source, origin), element, count)
        kernel.write_run(kernel.pointer(output, place), vector, count)

    for outer in kernel.over(kernel.span("rows")):
        for inner in kernel.loop(0, output.extent(plan.inner)):
            position = {plan.shared: outer, plan.inner: inner}
            row, last = offset_of(output, position), min(width, lanes)
            if terms < width:  # a step is at most a vector
                kernel.write_run(kernel.pointer(output, row + width - last), kernel.constant(0, element, lanes), last)
            copy(plan.depth, offset_of(source, position), row)
