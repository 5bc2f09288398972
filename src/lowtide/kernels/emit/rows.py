"""The code of stages that work through one row at a time: softmax, normalisation and scatter."""

from __future__ import annotations

import math
from collections.abc import Callable

from lowtide.ir.dims import lower_bound, upper_bound
from lowtide.kernels.emit import elementwise, formats
from lowtide.kernels.emit.faults import checked_indices
from lowtide.kernels.emit.formulas import store_result
from lowtide.kernels.emit.kernel import Kernel, Position, VectorSite, offset_of
from lowtide.kernels.emit.reductions import Reducer
from lowtide.kernels.emit.walks import nest, sites
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.rows import NormalizePlan, ScatterPlan, SoftmaxPlan
from lowtide.kernels.ssa.values import Index, Offset, SsaValue

_STACK_ROW = 4096  # the longest row whose exponentials are kept rather than computed twice


def _reader(kernel: Kernel, x: View, row: Position) -> Callable[[Index, Index], SsaValue]:
    """Reads a row whose cells are consecutive."""
    start, element = offset_of(x, row), formats.stored_element(x.dtype)
    return lambda at, n: formats.decode(kernel.read_run(kernel.pointer(x, start + at), element, n), x.dtype, x.quant)


def emit_softmax(kernel: Kernel, plan: SoftmaxPlan) -> None:
    formula, x, op, length = plan.formula, plan.x, plan.op, plan.x.shape[plan.op.axis]

    def emit_row(row: Position, kept: SsaValue | None) -> None:
        read = _reader(kernel, x, row)
        peak = Reducer(kernel, "max").total(length, read)
        is_masked = peak.equals(-math.inf) if op.masked else None

        def exponential(at: Index, count: Index) -> SsaValue:
            value = elementwise.exp_saturating(read(at, count) - peak)
            if kept is not None:
                kernel.store(kernel.address(kept, at, 4), value)
            return value

        total = Reducer(kernel, "sum").total(length, exponential)
        correction = elementwise.log(total) if op.log else 1 / total
        for at, count in kernel.vector_tiles(length, kernel.lanes):
            if op.log:
                value = read(at, count) - peak - correction
            elif kept is None:
                value = exponential(at, count) * correction
            else:
                value = kernel.load(kernel.address(kept, at, 4), "float", kernel.lanes) * correction
            site = VectorSite({**row, (op.axis,): at}, op.axis, count)
            store_result(kernel, formula, site, value if is_masked is None else is_masked.select(0, value))

    def emit_rows(*, keeps: bool) -> None:
        kept = kernel.stack(4 * (min(upper_bound(length), _STACK_ROW) + kernel.lanes)) if keeps else None
        for row, _ in nest(kernel, plan.loops, {}):
            emit_row(row, kept)

    if op.log or lower_bound(length) > _STACK_ROW or upper_bound(length) <= _STACK_ROW:
        emit_rows(keeps=not op.log and upper_bound(length) <= _STACK_ROW)
        return
    fits = kernel.integer(length) <= _STACK_ROW
    for condition, keeps in ((fits, True), (~fits, False)):
        with kernel.when(condition):
            emit_rows(keeps=keeps)


def emit_normalize(kernel: Kernel, plan: NormalizePlan) -> None:
    formula, x, op, length = plan.formula, plan.x, plan.op, plan.x.extent(plan.op.axes)
    summer = Reducer(kernel, "sum")

    def emit_row(row: Position) -> None:
        read = _reader(kernel, x, row)
        mean = summer.total(length, read) / kernel.real(length)
        squares = summer.total(length, lambda at, count: (read(at, count) - mean) * (read(at, count) - mean))
        scale = 1 / (squares / kernel.real(length) + op.epsilon).apply("sqrt")
        axes = [axis for axis in x.order if axis in op.axes]
        for site in sites(kernel, [*formula.views, x], axes, row):
            store_result(kernel, formula, site, (kernel.get(x, site) - mean) * scale)

    for row, _ in nest(kernel, plan.loops, {}):
        emit_row(row)


def emit_scatter(kernel: Kernel, plan: ScatterPlan) -> None:
    output, x, indices, axis = plan.output, plan.x, plan.indices, plan.axis
    element = formats.stored_element(x.dtype)
    zero = kernel.constant(x.quant.zero_point if x.quant else 0, element, kernel.lanes)
    for row, _ in nest(kernel, plan.loops, {}):
        for site in sites(kernel, [output], [axis], row):
            kernel.put_stored(output, site, zero)
        for cell in kernel.loop(0, x.shape[axis]):
            at = {**row, (axis,): cell}
            index = kernel.read(kernel.pointer(indices, offset_of(indices, at)), formats.stored_element(indices.dtype))
            place = {**row, (axis,): Offset(checked_indices(kernel, index, output.shape[axis]))}
            value = kernel.read(kernel.pointer(x, offset_of(x, at)), element)
            kernel.store(kernel.pointer(output, offset_of(output, place)), value)
