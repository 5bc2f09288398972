"""Pools and reductions."""

from __future__ import annotations

import math

import numpy as np

from lowtide.ir.types import FLOAT32, INT32
from lowtide.kernels.emit import elementwise, formats
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import WORD
from lowtide.micro.emit.formulas import Site, formula_views, lanes_of, narrowed, read_real, strides_along
from lowtide.micro.emit.kernel import Kernel
from lowtide.micro.machine.dsp import Cells
from lowtide.micro.plan.stages import CHANNEL, PIXEL, Bins, Pool, byte_strides

BIN_BYTES = 2 * WORD
_FUNCTIONS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def read_bin(kernel: Kernel, bins: Bins, entry: SsaValue) -> tuple[SsaValue, SsaValue | int]:
    """Its first cell, and how many it has."""
    first, is_even = kernel.get(entry, "i32", align=WORD), (bins.count == bins.count[0]).all()
    return first, int(bins.count[0]) if is_even else kernel.get(kernel.at(entry, WORD), "i32", align=WORD)


class _Pooling:
    def __init__(self, kernel: Kernel, plan: Pool) -> None:
        self.kernel, self.plan, self.source = kernel, plan, plan.source
        self.zero = plan.source.quant.zero_point if plan.source.quant else 0

    def neutral(self, site: Site) -> Cells:
        dtype = INT32 if not self.plan.factors else FLOAT32 if self.source.quant else self.source.dtype
        low, high = (-math.inf, math.inf) if dtype == FLOAT32 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        value = {"sum": 0, "prod": 1, "max": low, "min": high}[self.plan.kind]
        if self.plan.factors:
            return [self.kernel.constant(value, formats.working_element(dtype), 1)]
        return [self.kernel.constant(0, "i64")] if self.plan.shift else [zero.like(value) for zero in site.zeros]

    def centred(self, total: SsaValue, cells: SsaValue | int) -> SsaValue:
        """Less the zero point of each of the cells."""
        zeros = self.kernel.number(cells if self.plan.kind == "sum" else 1).convert("sext", total.element) * self.zero
        total = total - (zeros.splat(total.lanes) if total.lanes else zeros) if self.zero else total
        return narrowed(total, self.plan.shift)

    def combined(self, totals: Cells, pointer: SsaValue, count: int) -> Cells:
        kernel, kind = self.kernel, self.plan.kind
        if self.plan.factors:
            return [elementwise.BINARY[_FUNCTIONS[kind]](totals[0], read_real(kernel, self.source, pointer))]
        cells = kernel.isa.load(kernel, pointer, self.source.dtype, count)
        cells = [it.convert("sext", totals[0].element) for it in cells]
        return [a + b if kind == "sum" else a.apply(f"s{kind}", b) for a, b in zip(totals, cells, strict=True)]

    def emit(self) -> None:
        kernel, plan, source = self.kernel, self.plan, self.source
        views = [*formula_views(kernel), *([plan.factors] if plan.factors else [])]
        strides, across = byte_strides(source), strides_along(views, CHANNEL)
        lanes = lanes_of(kernel) if source.strides[CHANNEL] == 1 and not plan.shift else 1
        for batch, row in kernel.rows():
            top, height = read_bin(kernel, plan.bins[0], kernel.at(kernel.pointer(plan.tables[0]), row * BIN_BYTES))
            starts = [kernel.pointer(plan.tables[1]), *(kernel.row(view, batch, row) for view in views)]
            steps = [BIN_BYTES, *strides_along(views, PIXEL)]
            for entry, *pixel in kernel.walk(views[0].sizes[PIXEL], starts, steps):
                left, width = read_bin(kernel, plan.bins[1], entry)
                moving = [left * strides[PIXEL], *pixel]
                for (offset, *pointers), count in kernel.cut(source.sizes[-1], lanes, moving, [strides[-1], *across]):
                    site = Site(kernel, pointers, count, across)
                    totals = self.neutral(site)
                    for (line,) in kernel.walk(height, [top], [plan.bins[0].dilation], totals):
                        first = kernel.at(kernel.row(source, batch, line), offset)
                        for (cell,) in kernel.walk(width, [first], [strides[PIXEL] * plan.bins[1].dilation], totals):
                            totals[:] = self.combined(totals, cell, count)
                    if not plan.factors:
                        totals = [self.centred(total, height * width) for total in totals]
                    elif totals[0].is_float:
                        totals = [totals[0] * read_real(kernel, plan.factors, pointers[-1])]
                    site.finish(totals)


def emit_pool(kernel: Kernel, plan: Pool) -> None:
    _Pooling(kernel, plan).emit()
