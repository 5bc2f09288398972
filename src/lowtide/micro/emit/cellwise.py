"""The stages that go cell by cell: maps, copies, lookups, pools and products of computed matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from lowtide.ir.types import INT32
from lowtide.kernels.abi import Fault
from lowtide.kernels.place.views import View
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import WORD, element_of
from lowtide.micro.emit.formulas import Site, formula_views, read_real, report_fault, strides_along
from lowtide.micro.emit.kernel import Kernel
from lowtide.micro.machine.dsp import Cells
from lowtide.micro.plan.formula import IntegerFormula, takes_vectors
from lowtide.micro.plan.stages import CHANNEL, PIXEL, Copy, Extreme, Map, MatMul, Pool, Take, byte_strides

_COPIED_AT_ONCE = 64  # bytes in a turn of a loop
_BIN_BYTES = 2 * WORD


def lanes_of(kernel: Kernel) -> int:
    assert kernel.stage.formula
    return kernel.isa.lanes if takes_vectors(kernel.stage.formula, kernel.stage.target) else 1


def narrowed(total: SsaValue, shift: int) -> SsaValue:
    """A sum that has 64 bits if it has a shift, in 32."""
    return ((total + (1 << shift >> 1)) >> shift).convert("trunc", "i32") if shift else total


def copy_bytes(kernel: Kernel, target: SsaValue, source: SsaValue, size: int, align: int) -> None:
    if size < 2 * _COPIED_AT_ONCE:
        kernel.isa.copy(kernel, target, source, size, align)
        return
    for pointers, count in kernel.cut(size, _COPIED_AT_ONCE, [target, source], [1, 1]):
        kernel.isa.copy(kernel, pointers[0], pointers[1], count, align)


def _runs(kernel: Kernel, views: Sequence[View]) -> Iterator[tuple[list[SsaValue], int, list[int]]]:
    if not kernel.stage.has_rows:
        yield from kernel.nest(views, [kernel.pointer(view) for view in views], range(views[0].rank))
        return
    for batch, row in kernel.rows():
        yield from kernel.nest(views, [kernel.row(view, batch, row) for view in views], (PIXEL, CHANNEL))


def emit_map(kernel: Kernel, plan: Map) -> None:
    views, is_integer = formula_views(kernel), isinstance(kernel.stage.formula, IntegerFormula)
    for pointers, length, strides in _runs(kernel, views):
        is_dense = all(stride in (0, view.dtype.itemsize) for stride, view in zip(strides, views, strict=True))
        lanes = lanes_of(kernel) if is_dense else 1
        if lanes == 1 and is_integer:
            for current in kernel.unrolled(length, kernel.isa.unrolling, pointers, strides):
                Site(kernel, current, 1, strides).finish()
            continue
        for current, count in kernel.cut(length, lanes, pointers, strides):
            Site(kernel, current, count, strides).finish()


def _move_cell(kernel: Kernel, target: SsaValue, source: SsaValue) -> None:
    itemsize = kernel.stage.target.dtype.itemsize
    kernel.isa.copy(kernel, target, source, itemsize, min(itemsize, WORD))


def _move_run(kernel: Kernel, pointers: Sequence[SsaValue], length: int, strides: Sequence[int]) -> None:
    itemsize = kernel.stage.target.dtype.itemsize
    if strides[0] == strides[1] == itemsize:
        copy_bytes(kernel, pointers[0], pointers[1], length * itemsize, min(itemsize, WORD))
        return
    for target, source in kernel.unrolled(length, WORD, pointers, strides):
        _move_cell(kernel, target, source)


def emit_copy(kernel: Kernel, plan: Copy) -> None:
    for pointers, length, strides in _runs(kernel, [kernel.stage.target, plan.source]):
        _move_run(kernel, pointers, length, strides)


def emit_take(kernel: Kernel, plan: Take) -> None:
    def named(source: SsaValue, pointer: SsaValue) -> SsaValue:
        index = kernel.get(pointer, element_of(plan.indices.dtype), align=WORD)
        is_inside = index.below_unsigned(plan.length)
        report_fault(kernel, ~is_inside, Fault.INDEX_OUT_OF_RANGE)
        return kernel.at(source, is_inside.select(index.convert("trunc", "i32"), 0) * plan.stride)

    for pointers, length, strides in _runs(kernel, [kernel.stage.target, plan.source, plan.indices]):
        if not strides[2]:
            _move_run(kernel, [pointers[0], named(*pointers[1:])], length, strides[:2])
            continue
        for target, source, index in kernel.walk(length, pointers, strides):
            _move_cell(kernel, target, named(source, index))


def emit_extreme(kernel: Kernel, plan: Extreme) -> None:
    source = plan.source

    def read(pointer: SsaValue) -> SsaValue:
        if source.quant:
            return kernel.isa.load(kernel, pointer, source.dtype, 1)[0]
        return read_real(kernel, source, pointer).lane(0)

    for target, first in kernel.cells([kernel.stage.target, source], source.rank - 1):
        state, steps = [read(first), kernel.number(0)], [byte_strides(source)[-1], 1]
        for pointer, index in kernel.walk(source.sizes[-1], [first, kernel.number(0)], steps, state):
            value, best = read(pointer), state[0]
            wins = value > best if plan.kind == "max" else value < best
            wins = wins | (value.is_nan() & ~best.is_nan()) if value.is_float else wins
            state[:] = wins.select(value, best), wins.select(index, state[1])
        kernel.put(target, state[1].convert("zext", "i64"), WORD)


def emit_matmul(kernel: Kernel, plan: MatMul) -> None:
    views, factors = formula_views(kernel), [plan.left, plan.right]
    element = "float" if not plan.is_integer else "i64" if plan.shift else "i32"

    def read(view: View, pointer: SsaValue) -> SsaValue:
        if not (plan.is_integer and view.quant):
            return read_real(kernel, view, pointer)
        return (kernel.isa.load(kernel, pointer, view.dtype, 1)[0] - view.quant.zero_point).convert("sext", element)

    for *pointers, left, right in kernel.cells([*views, *factors], views[0].rank):
        total = [kernel.constant(0, element, int(not plan.is_integer))]
        for pair, count in kernel.cut(plan.left.sizes[-1], WORD, [left, right], strides_along(factors, -1), total):
            for index in range(count):
                a, b = map(read, factors, kernel.moved(pair, strides_along(factors, -1), index))
                total[0] += a * b
        Site(kernel, pointers, 1, ()).finish([narrowed(total[0], plan.shift)])


class _Pooling:
    def __init__(self, kernel: Kernel, plan: Pool) -> None:
        self.kernel, self.plan, self.source = kernel, plan, plan.source
        self.zero = plan.source.quant.zero_point if plan.source.quant else 0

    def bin(self, axis: int, entry: SsaValue) -> tuple[SsaValue, SsaValue | int]:
        kernel, counts = self.kernel, self.plan.bins[axis].count
        first = kernel.get(entry, "i32", align=WORD)
        is_even = (counts == counts[0]).all()
        return first, int(counts[0]) if is_even else kernel.get(kernel.at(entry, WORD), "i32", align=WORD)

    def neutral(self, site: Site) -> Cells:
        sign = {"sum": 0, "max": -1, "min": 1}[self.plan.kind]
        if self.plan.factors:
            return [self.kernel.floats(math.copysign(math.inf, sign) if sign else 0)]
        if self.plan.shift:
            return [self.kernel.constant(0, "i64")]
        return [zero.like(sign * np.iinfo(INT32).max) for zero in site.zeros]

    def centred(self, total: SsaValue, cells: SsaValue | int) -> SsaValue:
        """Less the zero point of each of the cells."""
        zeros = self.kernel.number(cells if self.plan.kind == "sum" else 1).convert("sext", total.element) * self.zero
        total = total - (zeros.splat(total.lanes) if total.lanes else zeros) if self.zero else total
        return narrowed(total, self.plan.shift)

    def combined(self, totals: Cells, pointer: SsaValue, count: int) -> Cells:
        kernel, kind = self.kernel, self.plan.kind
        if self.plan.factors:
            combine = {"sum": SsaValue.__add__, "max": kernel.maximum, "min": kernel.minimum}[kind]
            return [combine(totals[0], read_real(kernel, self.source, pointer))]
        cells = kernel.isa.load(kernel, pointer, self.source.dtype, count)
        cells = [it.convert("sext", totals[0].element) for it in cells]
        return [a + b if kind == "sum" else a.apply(f"s{kind}", b) for a, b in zip(totals, cells, strict=True)]

    def emit(self) -> None:
        kernel, plan, source = self.kernel, self.plan, self.source
        views = [*formula_views(kernel), *([plan.factors] if plan.factors else [])]
        strides, across = byte_strides(source), strides_along(views, CHANNEL)
        lanes = lanes_of(kernel) if source.strides[CHANNEL] == 1 and source.dtype.kind == "i" and not plan.shift else 1
        for batch, row in kernel.rows():
            top, height = self.bin(0, kernel.at(kernel.pointer(plan.tables[0]), row * _BIN_BYTES))
            starts = [kernel.pointer(plan.tables[1]), *(kernel.row(view, batch, row) for view in views)]
            steps = [_BIN_BYTES, *strides_along(views, PIXEL)]
            for entry, *pixel in kernel.walk(views[0].sizes[PIXEL], starts, steps):
                left, width = self.bin(1, entry)
                moving = [left * strides[PIXEL], *pixel]
                for (offset, *pointers), count in kernel.cut(source.sizes[-1], lanes, moving, [strides[-1], *across]):
                    site = Site(kernel, pointers, count, across)
                    totals = self.neutral(site)
                    for (line,) in kernel.walk(height, [top], [plan.bins[0].dilation], totals):
                        first = kernel.at(kernel.row(source, batch, line), offset)
                        for (cell,) in kernel.walk(width, [first], [strides[PIXEL] * plan.bins[1].dilation], totals):
                            totals[:] = self.combined(totals, cell, count)
                    if plan.factors:
                        totals = [totals[0] * read_real(kernel, plan.factors, pointers[-1])]
                    else:
                        totals = [self.centred(total, height * width) for total in totals]
                    site.finish(totals)


def emit_pool(kernel: Kernel, plan: Pool) -> None:
    _Pooling(kernel, plan).emit()
