"""Convolutions that the quantizer left in floats, or whose weights are computed: one product at a time."""

from __future__ import annotations

from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.emit.formulas import Site, formula_views, read_real, strides_along
from lowtide.micro.emit.kernel import Kernel
from lowtide.micro.plan.stages import CHANNEL, PIXEL, ROW, FloatFilter, byte_strides


def _window_sum(
    kernel: Kernel,
    plan: FloatFilter,
    batch: SsaValue | int,
    top: SsaValue,
    left: SsaValue,
    offset: SsaValue,
    first: SsaValue,
) -> SsaValue:
    """`offset` is that of the group's channels in a pixel, and `first` points to the output's weights."""
    source, weights, (rows, pixels) = plan.source, plan.weights, plan.windows
    strides, steps, total = byte_strides(source), byte_strides(weights), [kernel.floats(0)]
    for line, taps in kernel.walk(rows.size, [top, first], [rows.dilation, steps[ROW]], total):
        with kernel.when(line.below_unsigned(source.sizes[ROW]), total):
            start = kernel.at(kernel.row(source, batch, line), offset)
            for column, tap in kernel.walk(pixels.size, [left, taps], [pixels.dilation, steps[PIXEL]], total):
                with kernel.when(column.below_unsigned(source.sizes[PIXEL]), total):
                    pair = [kernel.at(start, column * strides[PIXEL]), tap]
                    for x, weight in kernel.walk(
                        weights.sizes[CHANNEL], pair, [strides[CHANNEL], steps[CHANNEL]], total
                    ):
                        total[0] += read_real(kernel, source, x) * read_real(kernel, weights, weight)
    return total[0]


def emit_float_filter(kernel: Kernel, plan: FloatFilter) -> None:
    views, (rows, pixels), weights = formula_views(kernel), plan.windows, plan.weights
    outputs = weights.sizes[0] // plan.groups
    output_steps = [byte_strides(weights)[0], *strides_along(views, CHANNEL)]
    group_steps = [weights.sizes[CHANNEL] * byte_strides(plan.source)[CHANNEL], *(it * outputs for it in output_steps)]
    for batch, row in kernel.rows():
        top = row * rows.stride - rows.pad[0]
        starts = [kernel.number(-pixels.pad[0]), *(kernel.row(view, batch, row) for view in views)]
        for left, *pixel in kernel.walk(views[0].sizes[PIXEL], starts, [pixels.stride, *strides_along(views, PIXEL)]):
            for offset, *group in kernel.walk(
                plan.groups, [kernel.number(0), kernel.pointer(weights), *pixel], group_steps
            ):
                for first, *pointers in kernel.walk(outputs, group, output_steps):
                    Site(kernel, pointers, 1, ()).finish([_window_sum(kernel, plan, batch, top, left, offset, first)])
