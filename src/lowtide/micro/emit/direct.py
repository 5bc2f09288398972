"""Products whose weights are not packed, because they are computed or in floats: each sum is made on its own."""

from __future__ import annotations

from collections.abc import Sequence

from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import WORD
from lowtide.micro.emit.formulas import Site, formula_views, narrowed, read_real, strides_along
from lowtide.micro.emit.kernel import Kernel
from lowtide.micro.machine.dsp import reduced
from lowtide.micro.plan.stages import CHANNEL, PIXEL, ROW, DirectFilter, Dot, MatMul, byte_strides


def _zero(kernel: Kernel, dot: Dot) -> SsaValue:
    return kernel.constant(0, "i64" if dot.shift else "i32") if dot.is_integer else kernel.floats(0)


def _add_terms(kernel: Kernel, dot: Dot, total: list[SsaValue], pointers: Sequence[SsaValue], count: int) -> None:
    sides = list(zip((dot.left, dot.right), pointers, strict=True))
    if not dot.is_integer:
        total[0] += read_real(kernel, *sides[0]) * read_real(kernel, *sides[1])
        return
    left, right = (
        [cell - view.quant.zero_point for cell in kernel.isa.load(kernel, pointer, view.dtype, count) if view.quant]
        for view, pointer in sides
    )
    for a, b in zip(left, right, strict=True):
        total[0] += reduced("add", a.convert("sext", total[0].element) * b.convert("sext", total[0].element))


def _add_run(kernel: Kernel, dot: Dot, total: list[SsaValue], pointers: Sequence[SsaValue]) -> None:
    """Along the operands' last axis."""
    length, strides = dot.right.sizes[-1], strides_along([dot.left, dot.right], -1)
    if dot.is_integer and dot.left.strides[-1] == dot.right.strides[-1] == 1 < kernel.isa.lanes:
        for pair, count in kernel.vectors(length, kernel.isa.lanes, pointers, strides, total):
            _add_terms(kernel, dot, total, pair, count)
        return
    for pair, count in kernel.cut(length, WORD, pointers, strides, total):
        for index in range(count):
            _add_terms(kernel, dot, total, kernel.moved(pair, strides, index), 1)


def emit_matmul(kernel: Kernel, plan: MatMul) -> None:
    views, dot = formula_views(kernel), plan.dot
    for *pointers, left, right in kernel.cells([*views, dot.left, dot.right], views[0].rank):
        _add_run(kernel, dot, total := [_zero(kernel, dot)], [left, right])
        Site(kernel, pointers, 1, ()).finish([narrowed(total[0], dot.shift)])


def _window_sum(
    kernel: Kernel,
    plan: DirectFilter,
    batch: SsaValue | int,
    top: SsaValue,
    left: SsaValue,
    offset: SsaValue,
    first: SsaValue,
) -> SsaValue:
    """`offset` is that of the group's channels in a pixel, and `first` points to the output's weights."""
    source, weights, (rows, pixels) = plan.dot.left, plan.dot.right, plan.windows
    strides, steps, total = byte_strides(source), byte_strides(weights), [_zero(kernel, plan.dot)]
    for line, taps in kernel.walk(rows.size, [top, first], [rows.dilation, steps[ROW]], total):
        with kernel.when(line.below_unsigned(source.sizes[ROW]), total):
            start = kernel.at(kernel.row(source, batch, line), offset)
            for column, tap in kernel.walk(pixels.size, [left, taps], [pixels.dilation, steps[PIXEL]], total):
                with kernel.when(column.below_unsigned(source.sizes[PIXEL]), total):
                    _add_run(kernel, plan.dot, total, [kernel.at(start, column * strides[PIXEL]), tap])
    return narrowed(total[0], plan.dot.shift)


def emit_direct_filter(kernel: Kernel, plan: DirectFilter) -> None:
    views, (rows, pixels), weights = formula_views(kernel), plan.windows, plan.dot.right
    outputs = weights.sizes[0] // plan.groups
    output_steps = [byte_strides(weights)[0], *strides_along(views, CHANNEL)]
    group_steps = [
        weights.sizes[CHANNEL] * byte_strides(plan.dot.left)[CHANNEL],
        *(it * outputs for it in output_steps),
    ]
    for batch, row in kernel.rows():
        top = row * rows.stride - rows.pad[0]
        starts = [kernel.number(-pixels.pad[0]), *(kernel.row(view, batch, row) for view in views)]
        for left, *pixel in kernel.walk(views[0].sizes[PIXEL], starts, [pixels.stride, *strides_along(views, PIXEL)]):
            for offset, *group in kernel.walk(
                plan.groups, [kernel.number(0), kernel.pointer(weights), *pixel], group_steps
            ):
                for first, *pointers in kernel.walk(outputs, group, output_steps):
                    Site(kernel, pointers, 1, ()).finish([_window_sum(kernel, plan, batch, top, left, offset, first)])
