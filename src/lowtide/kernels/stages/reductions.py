"""Reductions over whole axes, in the layout that the data has."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from lowtide.ir import ops
from lowtide.kernels.emit import lanes
from lowtide.kernels.emit.formats import working_element
from lowtide.kernels.emit.kernel import Kernel, Site
from lowtide.kernels.emit.values import Index, Offset, Value
from lowtide.kernels.formula import Formula
from lowtide.kernels.processor import Processor
from lowtide.kernels.stage import PRIVATE_CACHE_RATE, Banding, Rows, Stage, all_rows
from lowtide.kernels.stages.maps import Loop, nest
from lowtide.kernels.stages.products import Run
from lowtide.kernels.views import View, merge_axes

_ACCUMULATORS = 8
_BLOCK = 256  # terms that one accumulator takes before it joins a wider sum, which bounds rounding error


class Reducer:
    """Emits the loops that combine many vectors."""

    def __init__(self, kernel: Kernel, kind: str, element: str = "float") -> None:
        self.kernel = kernel
        extreme = math.inf if element == "float" else np.iinfo(f"int{element[1:]}").max
        combines: dict[str, tuple[lanes.Combine, float]] = {
            "max": (kernel.maximum, -extreme if element == "float" else -extreme - 1),
            "min": (kernel.minimum, extreme),
            "prod": (operator.mul, 1),
            "sum": (operator.add, 0),
            "mean": (operator.add, 0),
        }
        self.combine, self.identity = combines[kind]
        self.neutral = kernel.constant(self.identity, element, kernel.lanes)

    def over(
        self, runs: Sequence[Run], count: int, terms: Callable[[Index], list[Value]], shift: Index = 0
    ) -> list[Value]:
        """Combine `terms(offset)`, a list of `count` vectors, over nested runs of offsets."""
        if not runs:
            return terms(shift)
        (size, stride), *inner = runs
        if size > _BLOCK * 2:
            whole = size // _BLOCK
            totals = self.over([Run(whole, stride * _BLOCK), Run(_BLOCK, stride), *inner], count, terms, shift)
            if size % _BLOCK:
                rest = self.over([Run(size % _BLOCK, stride), *inner], count, terms, shift + whole * _BLOCK * stride)
                totals = list(map(self.combine, totals, rest))
            return totals
        if size == 1:
            return self.over(inner, count, terms, shift)
        totals = [self.neutral] * count
        for index in self.kernel.loop(0, size, 1, totals):
            totals[:] = map(self.combine, totals, self.over(inner, count, terms, shift + index * stride))
        return totals

    def along(self, length: int, rows: int, term: Callable[[int, Index, int], Value]) -> list[Value]:
        """For each row, a vector whose lanes together combine `term(row, position, count)` over `length` positions."""
        width = self.kernel.lanes
        unroll = max(_ACCUMULATORS // rows, 1) if length > 4 * width else 4
        step = unroll * width
        whole = length // step if length >= 2 * step else 0
        parts: list[list[Value]] = [[] for _ in range(rows)]
        if whole:
            cells = [(row, at * width) for row in range(rows) for at in range(unroll)]
            totals = self.over(
                [Run(whole, step)], len(cells), lambda base: [term(r, base + at, width) for r, at in cells]
            )
            parts = [totals[row * unroll : (row + 1) * unroll] for row in range(rows)]
        results = []
        for row, vectors in enumerate(parts):
            for position in range(whole * step, length, width):
                count = min(width, length - position)
                vectors.append(lanes.keep_first(term(row, position, count), count, self.identity))
            results.append(lanes.fold(vectors, self.combine))
        return results

    def total(self, length: int, term: Callable[[Index, int], Value]) -> Value:
        """The combination of one row, in every lane."""
        return lanes.fold_lanes(self.along(length, 1, lambda _, at, count: term(at, count)), self.combine)


def _kept_loops(formula: Formula, x: View, axes: Sequence[int], tile: int) -> list[Loop]:
    kept = merge_axes([axis for axis in x.order if axis not in axes], [x, *formula.views])
    *outer, inner = [Loop(group, x.extent(group)) for group in kept] or [Loop((), 1)]
    return [*outer, inner._replace(tile=tile)]


def _cycles(x: View, processor: Processor) -> float:
    return max(x.nbytes / PRIVATE_CACHE_RATE, x.size / processor.lanes)


def reduce_stage(formula: Formula, x: View, op: ops.Reduce, processor: Processor) -> Stage:
    kernel, width = Kernel(processor), processor.lanes
    reducer = Reducer(kernel, op.kind, "float" if x.quant else working_element(x.dtype))
    groups = merge_axes([axis for axis in x.order if axis in op.axes], [x])
    runs = [Run(x.extent(group), x.strides[group[-1]]) for group in groups]
    along_lanes = bool(runs) and x.order[-1] in op.axes and runs[-1].length > 3
    outputs = formula.output.size
    if along_lanes:
        # Long rows are read a few at a time; short ones fill a vector of results, to share the final shuffles.
        tile = width if runs[-1].length <= 16 * width else 2 if outputs >= 32 else 1
    else:
        vectors = outputs // width
        tile = width * (processor.registers * 3 // 4 if vectors >= 1024 else min(_ACCUMULATORS, max(vectors // 4, 2)))
    loops = _kept_loops(formula, x, op.axes, tile)
    kept = loops[-1].axes
    axis = kept[-1] if kept else None

    def emit_tile(position: dict[ops.Order, Index], count: int) -> None:
        def site(first: int, along: int | None, size: int) -> Site:
            return Site(position | {kept: position[kept] + first}, along, size)

        def of_rows(shift: Index) -> list[Value]:
            length, stride = runs[-1]
            return reducer.along(
                length, count, lambda row, at, n: kernel.get(x, site(row, groups[-1][-1], n), shift + at * stride)
            )

        sites = [site(first, axis, min(width, count - first)) for first in range(0, count, width)]
        if along_lanes:
            totals = [lanes.fold_lanes(reducer.over(runs[:-1], count, of_rows), reducer.combine)]
        else:
            totals = reducer.over(runs, len(sites), lambda shift: [kernel.get(x, it, shift) for it in sites])
        for place, total in zip(sites, totals, strict=True):
            formula.store(kernel, place, total / x.extent(op.axes) if op.kind == "mean" else total)

    banding = None
    if kept == (1,) and op.axes[0] > 1 and not along_lanes and outputs == x.extent((0, 1)):
        # Each channel of an image on its own, as in squeeze-and-excite: a chain can take a slice of them.
        images, channels = kernel.span(x.shape[0]), kernel.span(x.shape[1], width)
        for image in kernel.over(images):
            first: list[Value] = [kernel.integer(channels[0])]
            for size in (4 * width, width):
                for channel in kernel.loop(Offset(first[0]), channels[1] - (size - 1), size, first):
                    emit_tile({(0,): image, kept: channel}, size)
                    first[0] = kernel.integer(channel + size)
            if x.shape[1] % width:
                with kernel.when(first[0] < kernel.integer(channels[1])):
                    emit_tile({(0,): image, kept: Offset(first[0])}, x.shape[1] % width)
        reads = formula.row_reads(2) | {Rows(x, 2): all_rows(x.shape[2])}
        banding = Banding(Rows(formula.output, 2), lambda image, _: [(image, image + 1), (0, x.shape[1])], reads, 1)
    else:
        for position, lengths in nest(kernel, loops, {}, shared=True):
            emit_tile(dict(position), lengths[-1])
    return kernel.finish(op.kind, formula.output, _cycles(x, processor), x.size, banding=banding)


def arg_reduce_stage(formula: Formula, x: View, op: ops.ArgReduce, processor: Processor) -> Stage:
    kernel = Kernel(processor)
    loops = _kept_loops(formula, x, [op.axis], kernel.lanes)
    for position, lengths in nest(kernel, loops, {}, shared=True):
        site = Site(position, loops[-1].axes[-1] if loops[-1].axes else None, lengths[-1])
        best = [kernel.get(x, site), kernel.constant(0, "i64", kernel.lanes)]
        for index in kernel.loop(1, x.shape[op.axis], 1, best):
            value = kernel.get(x, site, index * x.strides[op.axis])
            wins = value > best[0] if op.kind == "max" else value < best[0]
            if value.is_float:
                wins |= value.is_nan() & ~best[0].is_nan()
            best[:] = [wins.select(value, best[0]), wins.select(kernel.integer(index).splat(kernel.lanes), best[1])]
        formula.store(kernel, site, best[1])
    return kernel.finish(f"arg{op.kind}", formula.output, 4 * _cycles(x, processor), x.size)
