"""Convolutions and linear layers: gather patches, sum them against the weights, and apply the formula to the sums."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from lowtide.ir.memory import align
from lowtide.ir.types import INT32
from lowtide.kernels.abi import Region
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import WORD, Code
from lowtide.micro.emit.cellwise import copy_bytes
from lowtide.micro.emit.filters import source_rows, stretches
from lowtide.micro.emit.formulas import Site, formula_views, lanes_of, narrowed, strides_along
from lowtide.micro.emit.kernel import Kernel
from lowtide.micro.machine.dsp import Dsp
from lowtide.micro.plan.formula import IntegerFormula
from lowtide.micro.plan.stages import CHANNEL, PIXEL, Product, alignment, byte_strides

_WIDENED_AT_ONCE = 16  # terms in a turn of a loop
_MOST_KEPT_OPERANDS = 2  # in registers, from pixel to pixel


def _tile(
    code: Code, isa: Dsp, plan: Product, patch: SsaValue, offsets: Sequence[int], weights: SsaValue, aligned: int
) -> list[SsaValue]:
    """The sums of the patches at these offsets with one tile of channels, by pixel and then by channel."""
    step, channels = isa.step(plan.dtype), plan.tile[1]
    totals = [code.constant(0, "i64" if plan.shift else "i32")] * (len(offsets) * channels)
    # Helium's loads reach only a little way from a pointer, and the others have no registers for more than one.
    patches = [patch] if code.pins_pointers else [code.at(patch, offset) for offset in offsets]
    strides, steps = [step * channels, *[step * plan.dtype.itemsize] * len(patches)], plan.depth // step
    for pointers, count in code.cut(steps, isa.unrolled_steps(steps, channels), [weights, *patches], strides, totals):
        for index in range(count):
            right, *lefts = code.moved(pointers, strides, index)
            for pixel, offset in enumerate(offsets):
                left = code.at(lefts[0], offset) if code.pins_pointers else lefts[pixel]
                terms, own = (
                    isa.activations(code, left, plan.dtype, aligned),
                    slice(pixel * channels, (pixel + 1) * channels),
                )
                for channel, at in enumerate(range(own.start, own.stop)):
                    for pair in zip(terms, isa.weights(code, code.at(right, channel * step), plan.dtype), strict=True):
                        totals[at] = isa.multiply_add(code, totals[at], *pair)
                if code.pins_pointers:
                    totals[own] = code.pinned(totals[own])
    return [narrowed(total, plan.shift) for total in totals]


def _sums_function(isa: Dsp, plan: Product, pixels: int, channels: int, pitch: int, aligned: int) -> Code:
    """It takes patches `pitch` apart, weights and the place for the sums. Alone, it has all the registers."""
    code = Code("ptr", "ptr", "ptr")
    code.pins_pointers = not isa.has_loop_instructions
    patches, weights, sums = code.parameters
    row_bytes, step, width = plan.block[1] * WORD, isa.step(plan.dtype), plan.tile[1]
    steps = plan.depth // step
    for (patch, row), height in code.cut(pixels, plan.tile[0], [patches, sums], [pitch, row_bytes]):
        offsets = [pixel * pitch for pixel in range(height)]
        if isa.unrolled_steps(steps, width) >= steps:
            terms = [
                code.at(code.at(patch, it), at * step * plan.dtype.itemsize) for at in range(steps) for it in offsets
            ]
            for pointer in terms[: isa.held_steps(len(terms))]:
                isa.activations(code, pointer, plan.dtype, aligned)
        for right, place in code.walk(channels // width, [weights, row], [plan.depth * width, WORD * width]):
            for index, total in enumerate(_tile(code, isa, plan, patch, offsets, right, aligned)):
                code.put(code.at(place, index // width * row_bytes + index % width * WORD), total, WORD)
    return code


class _Driver:
    def __init__(self, kernel: Kernel, plan: Product) -> None:
        self.kernel, self.plan, self.views = kernel, plan, formula_views(kernel)
        self.along, self.across = strides_along(self.views, PIXEL), strides_along(self.views, CHANNEL)
        self.pixels, self.outputs = self.views[0].sizes[PIXEL], self.views[0].sizes[CHANNEL] // plan.groups
        self.inputs = plan.source.sizes[CHANNEL] // plan.groups
        self.pitch, self.itemsize = byte_strides(plan.source)[PIXEL], plan.source.dtype.itemsize
        self.aligned = math.gcd(alignment(plan.source), self.inputs * self.itemsize * (plan.groups > 1))
        self.sums = kernel.pointer(Region.THREAD)
        self.patches = kernel.at(self.sums, plan.sums_bytes)

    def _runs(self, lines: Sequence[SsaValue], cells: Sequence[int | None]) -> Iterator[tuple[SsaValue, int]]:
        """A patch, as runs of consecutive terms."""
        kernel, plan = self.kernel, self.plan
        runs: list[tuple[int | None, int]] = []
        for cell in cells:
            start, terms = runs[-1] if runs else (None, 0)
            if cell is not None and start is not None and start + terms * self.itemsize == cell * self.pitch:
                runs[-1] = start, terms + self.inputs
            else:
                runs.append((None if cell is None else cell * self.pitch, self.inputs))
        for line in lines:
            for start, terms in runs:
                if start is None:
                    assert plan.padding
                    yield kernel.pointer(plan.padding), terms
                else:
                    yield kernel.at(line, start), terms

    def _move(self, target: SsaValue, source: SsaValue, terms: int, aligned: int) -> None:
        kernel, plan = self.kernel, self.plan
        if plan.dtype == plan.source.dtype:
            copy_bytes(kernel, target, source, terms * self.itemsize, aligned)
        elif plan.widens_words:
            for wide, narrow in kernel.unrolled(terms // WORD, _WIDENED_AT_ONCE // WORD, [target, source], [8, WORD]):
                kernel.isa.widen_word(kernel, wide, narrow, self.aligned)
        else:
            for wide, narrow in kernel.unrolled(terms, _WIDENED_AT_ONCE, [target, source], [2, 1]):
                kernel.put(wide, kernel.fetch(narrow, "i8").convert("sext", "i16"), 2)

    def _gather(self, lines: Sequence[SsaValue], first: SsaValue, count: int) -> None:
        kernel, plan, window = self.kernel, self.plan, self.plan.windows[1]
        patch_bytes, stride = plan.depth * plan.dtype.itemsize, window.stride * self.pitch
        for start, length, (cells,) in stretches(plan, self.pixels, 1):
            low: SsaValue | int = start
            turns: SsaValue | int = length
            place: SsaValue | int = start
            if length == self.pixels:
                low, turns, place = first, count, 0
            elif count < self.pixels:
                low = first.apply("smax", start)
                turns, place = (first + count).apply("smin", start + length) - low, low - first
            moving = [
                kernel.at(self.patches, place * patch_bytes),
                kernel.number(low * stride - window.pad[0] * self.pitch),
            ]
            for patch, offset in kernel.walk(turns, moving, [patch_bytes, stride]):
                done = 0
                for source, terms in self._runs([kernel.at(line, offset) for line in lines], cells):
                    self._move(kernel.at(patch, done), source, terms, math.gcd(self.aligned, done))
                    done += terms * plan.dtype.itemsize

    def _finish(self, pointers: Sequence[SsaValue], pixels: int, channels: int) -> None:
        kernel, formula, lanes = self.kernel, self.kernel.stage.formula, lanes_of(self.kernel)
        times = kernel.isa.unrolling if isinstance(formula, IntegerFormula) else 1
        for column, count in kernel.cut(channels, lanes, [self.sums, *pointers], [WORD, *self.across]):
            if isinstance(formula, IntegerFormula):
                kept = [index for index, stride in enumerate(self.along[1:]) if not stride]
                for index in kept[:_MOST_KEPT_OPERANDS]:
                    Site(kernel, column[1:], count, self.across).operand(index)
            for sums, *place in kernel.unrolled(pixels, times, column, [self.plan.block[1] * WORD, *self.along]):
                site = Site(kernel, place, count, self.across)
                cells = kernel.isa.load(kernel, sums, INT32, lanes if count > 1 else 1)
                site.finish([cell + start for cell, start in zip(cells, site.start(), strict=True)])

    def _block(self, patches: SsaValue, weights: SsaValue, pointers: Sequence[SsaValue], pixels: int) -> None:
        kernel, plan = self.kernel, self.plan
        pitch = plan.depth * plan.dtype.itemsize if plan.gathers else self.pitch * plan.windows[1].stride
        aligned = WORD if plan.gathers else self.aligned
        moving, steps = [weights, *pointers], [plan.depth, *self.across]
        for (right, *places), channels in kernel.cut(self.outputs, plan.block[1], moving, steps):
            function = _sums_function(kernel.isa, plan, pixels, align(channels, plan.tile[1]), pitch, aligned)
            kernel.statement(f"call void @{kernel.functions.add('sums', function)}({patches}, {right}, {self.sums})")
            kernel.forget()
            self._finish(places, pixels, channels)

    def emit(self) -> None:
        kernel, plan, height = self.kernel, self.plan, self.plan.windows[0].size
        group_steps = [byte_strides(plan.weights)[0], *[self.inputs * self.itemsize] * height]
        group_steps += [stride * self.outputs for stride in self.across]
        for batch, row in kernel.rows():
            starts = [kernel.pointer(plan.weights), *source_rows(kernel, plan, batch, row)]
            starts += [kernel.row(view, batch, row) for view in self.views]
            for weights, *pointers in kernel.walk(plan.groups, starts, group_steps):
                lines, moving = pointers[:height], [kernel.number(0), *pointers[height:]]
                for (first, *places), pixels in kernel.cut(self.pixels, plan.block[0], moving, [1, *self.along]):
                    if plan.gathers:
                        self._gather(lines, first, pixels)
                    direct = kernel.at(lines[0], first * (self.pitch * plan.windows[1].stride))
                    self._block(self.patches if plan.gathers else direct, weights, places, pixels)


def emit_product(kernel: Kernel, plan: Product) -> None:
    _Driver(kernel, plan).emit()
