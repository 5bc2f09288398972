"""The code of reductions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from lowtide.ir import ops
from lowtide.ir.dims import Dim, Symbolic, static, upper_bound
from lowtide.kernels.emit.formats import working_element
from lowtide.kernels.emit.formulas import store_result
from lowtide.kernels.emit.kernel import Kernel, VectorSite
from lowtide.kernels.emit.walks import nest, vector_nest
from lowtide.kernels.plan.reductions import ACCUMULATORS, ArgReducePlan, ReducePlan
from lowtide.kernels.plan.walks import Run
from lowtide.kernels.ssa import lanes
from lowtide.kernels.ssa.values import Index, Offset, SsaValue

_BLOCK = 256  # terms that one accumulator takes before it joins a wider sum, which bounds rounding error

_DYNAMIC_UNROLL = 4  # fewer vectors than for a static row, since what remains goes one vector at a time


class Reducer:
    """Emits the loops that combine many vectors."""

    def __init__(self, kernel: Kernel, kind: str, element: str = "float") -> None:
        self.kernel = kernel
        extreme = math.inf if element == "float" else np.iinfo(f"int{element[1:]}").max
        combines: dict[str, tuple[lanes.Combine, float]] = {
            "max": (
                lambda total, value: kernel.maximum(value, total),
                -extreme if element == "float" else -extreme - 1,
            ),
            "min": (lambda total, value: kernel.minimum(value, total), extreme),
            "prod": (operator.mul, 1),
            "sum": (operator.add, 0),
            "mean": (operator.add, 0),
        }
        self.combine, self.identity = combines[kind]
        self.neutral = kernel.constant(self.identity, element, kernel.lanes)

    def over(
        self, runs: Sequence[Run], count: int, terms: Callable[[Index], list[SsaValue]], shift: Index = 0
    ) -> list[SsaValue]:
        """Combine `terms(offset)`, a list of `count` vectors, over nested runs of offsets."""
        if not runs:
            return terms(shift)
        (size, stride), *inner = runs
        if isinstance(size, Symbolic):
            block = 1
            while upper_bound(size) > block * _BLOCK * 2:
                block *= _BLOCK
            return self._in_blocks(
                0, size, block, count, lambda at: self.over(inner, count, terms, shift + at * stride)
            )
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

    def _in_blocks(
        self, start: Index, stop: Index, block: int, count: int, terms: Callable[[Index], list[SsaValue]]
    ) -> list[SsaValue]:
        """Combine `terms(index)` over a dynamic range, each `block` of them apart."""
        totals = [self.neutral] * count
        for index in self.kernel.loop(start, stop, block, totals):
            if block == 1:
                part = terms(index)
            else:
                part = self._in_blocks(index, self.kernel.smaller(index + block, stop), block // _BLOCK, count, terms)
            totals[:] = map(self.combine, totals, part)
        return totals

    def _along_dynamic(self, length: Dim, rows: int, term: Callable[[int, Index, Index], SsaValue]) -> list[SsaValue]:
        width, unroll = self.kernel.lanes, max(_DYNAMIC_UNROLL // rows, 1)
        step, totals = unroll * width, [self.neutral] * rows
        if upper_bound(length) >= step:
            cells = [(row, at * width) for row in range(rows) for at in range(unroll)]
            parts = self.over(
                [Run(length // step, step)], len(cells), lambda base: [term(r, base + at, width) for r, at in cells]
            )
            totals = [lanes.fold_tree(parts[row * unroll : (row + 1) * unroll], self.combine) for row in range(rows)]
        for position, count in self.kernel.partial_vectors(length // step * step, length, totals):
            vectors = [lanes.keep_first(term(row, position, count), count, self.identity) for row in range(rows)]
            totals[:] = map(self.combine, totals, vectors)
        return totals

    def along(self, length: Dim, rows: int, term: Callable[[int, Index, Index], SsaValue]) -> list[SsaValue]:
        """For each row, a vector whose lanes together combine `term(row, position, count)` over `length` positions."""
        if isinstance(length, Symbolic):
            return self._along_dynamic(length, rows, term)
        width = self.kernel.lanes
        unroll = max(ACCUMULATORS // rows, 1) if length > 4 * width else 4
        step = unroll * width
        whole = length // step if length >= 2 * step else 0
        parts: list[list[SsaValue]] = [[] for _ in range(rows)]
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
            results.append(lanes.fold_tree(vectors, self.combine))
        return results

    def total(self, length: Dim, term: Callable[[Index, Index], SsaValue]) -> SsaValue:
        """The combination of one row, in every lane."""
        return lanes.fold_lanes(self.along(length, 1, lambda _, at, count: term(at, count)), self.combine)


def emit_reduce(kernel: Kernel, plan: ReducePlan) -> None:
    formula, x, op, runs, loops, width = plan.formula, plan.x, plan.op, plan.runs, plan.loops, kernel.lanes
    reducer = Reducer(kernel, op.kind, "float" if x.quant else working_element(x.dtype))
    kept = loops[-1].axes
    axis = kept[-1] if kept else None

    def emit_tile(position: dict[ops.Order, Index], count: Index) -> None:
        def site(first: int, along: int | None, size: Index) -> VectorSite:
            return VectorSite(position | {kept: position[kept] + first}, along, size)

        def of_rows(shift: Index) -> list[SsaValue]:
            length, stride = runs[-1]
            assert isinstance(count, int)
            return reducer.along(
                length, count, lambda row, at, n: kernel.get(x, site(row, plan.lane_axis, n), shift + at * stride)
            )

        sites = [site(at * width, axis, length) for at, length in enumerate(kernel.vector_lengths(count))]
        if plan.lane_axis is not None:
            assert isinstance(count, int)
            totals = [lanes.fold_lanes(reducer.over(runs[:-1], count, of_rows), reducer.combine)]
        else:
            totals = reducer.over(runs, len(sites), lambda shift: [kernel.get(x, it, shift) for it in sites])
        for place, total in zip(sites, totals, strict=True):
            store_result(kernel, formula, place, total / kernel.real(x.extent(op.axes)) if op.kind == "mean" else total)

    if plan.by_channels:
        images, channels = kernel.span("images"), kernel.span("channels")
        for image in kernel.over(images):
            first: list[SsaValue] = [kernel.integer(channels[0])]
            for size in (4 * width, width):
                for channel in kernel.loop(Offset(first[0]), channels[1] - (size - 1), size, first):
                    emit_tile({(0,): image, kept: channel}, size)
                    first[0] = kernel.integer(channel + size)
            if rest := static(x.shape[1]) % width:
                with kernel.when(first[0] < kernel.integer(channels[1])):
                    emit_tile({(0,): image, kept: Offset(first[0])}, rest)
    elif plan.lane_axis is None:
        for position, count in vector_nest(kernel, loops, {}):
            emit_tile(dict(position), count)
    else:
        for position, lengths in nest(kernel, loops, {}):
            emit_tile(dict(position), lengths[-1])


def emit_arg_reduce(kernel: Kernel, plan: ArgReducePlan) -> None:
    formula, x, op, loops = plan.formula, plan.x, plan.op, plan.loops
    for position, count in vector_nest(kernel, loops, {}):
        site = VectorSite(position, loops[-1].axes[-1] if loops[-1].axes else None, count)
        best = [kernel.get(x, site), kernel.constant(0, "i64", kernel.lanes)]
        for index in kernel.loop(1, x.shape[op.axis], 1, best):
            value = kernel.get(x, site, index * x.strides[op.axis])
            wins = value > best[0] if op.kind == "max" else value < best[0]
            if value.is_float:
                wins |= value.is_nan() & ~best[0].is_nan()
            best[:] = [wins.select(value, best[0]), wins.select(kernel.integer(index).splat(kernel.lanes), best[1])]
        store_result(kernel, formula, site, best[1])
