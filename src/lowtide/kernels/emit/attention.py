"""Attention, with a softmax that is updated for each chunk of keys.

Many queries lie across the lanes, so that keys and values are read where they are, a number at a time, and no lanes
have to be combined. A query on its own has its terms across the lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lowtide.ir.dims import Dim, lower_bound, static, upper_bound
from lowtide.ir.memory import align, ceil_div
from lowtide.kernels.emit.elementwise import exp_saturating
from lowtide.kernels.emit.kernel import Kernel, VectorSite, offset_of
from lowtide.kernels.machine.model import CACHE_LINE
from lowtide.kernels.place.attention import BATCHES, HEADS, ROWS, TERMS
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.attention import QUERY_VECTORS, AttentionPlan
from lowtide.kernels.ssa.lanes import fold_lanes, greater, transpose
from lowtide.kernels.ssa.values import Index, Offset, SsaValue

_CHUNK = 96  # keys whose scores are on the stack at once: whole tiles and whole vectors
_LOWEST = float(np.finfo(np.float32).min)  # the peak before any key, finite so that -inf less it is not NaN
_LONE_CHUNK = 48  # keys that stay in the nearest cache, with their values, for each lone query that shares them
_LONE_QUERIES = 8  # that go through the chunks together
_LONE_VECTORS = 8  # of a lone query's result, that are summed at once
_LONE_SHARE = 4  # if one in so many lanes or fewer would be filled, the queries go one by one


def _chunks(
    kernel: Kernel, end: Index, size: int, state: list[SsaValue] | None = None
) -> Iterator[tuple[Index, Index]]:
    """The first key and the number of keys in each."""
    for first in kernel.loop(0, end, size, state):
        yield first, kernel.smaller(Offset(kernel.integer(end)) - first, size)


class _Vectors:
    """Lines of `width` float vectors on the stack."""

    def __init__(self, kernel: Kernel, lines: int, width: int = 1) -> None:
        self.kernel, self.width = kernel, width
        self.start = kernel.stack(4 * kernel.lanes * lines * width)

    def _address(self, line: Index, vector: Index) -> SsaValue:
        return self.kernel.address(self.start, line * self.width + vector, 4 * self.kernel.lanes)

    def __getitem__(self, at: tuple[Index, Index]) -> SsaValue:
        return self.kernel.load(self._address(*at), "float", self.kernel.lanes)

    def __setitem__(self, at: tuple[Index, Index], value: SsaValue) -> None:
        self.kernel.store(self._address(*at), value)


class _Head:
    """One head of one batch."""

    def __init__(self, kernel: Kernel, plan: AttentionPlan, stack: Sequence[_Vectors], batch: Index, head: Index):
        self.kernel, self.plan, self.batch, self.head = kernel, plan, batch, head
        self.queries, self.scores, self.sums = stack
        self.depth, self.width = static(plan.keys.shape[TERMS]), static(plan.values.shape[TERMS])

    def _at(self, view: View, row: Index, term: Index = 0) -> dict[tuple[int, ...], Index]:
        heads, own = self.plan.output.shape[HEADS], view.shape[HEADS]
        head = self.head if own in (1, heads) else self.head // (static(heads) // static(own))
        return {(BATCHES,): self.batch, (HEADS,): head, (ROWS,): row, (TERMS,): term}

    def _pointer(self, view: View, row: Index, term: Index = 0) -> SsaValue:
        return self.kernel.pointer(view, offset_of(view, self._at(view, row, term)))

    def _across_rows(self, view: View, row: Index, term: Index, vectors: int) -> SsaValue:
        """Only a tile of one vector may be wider than all the queries."""
        kernel, rows = self.kernel, self.plan.output.shape[ROWS]
        count = kernel.lanes if vectors > 1 or lower_bound(rows) >= kernel.lanes else kernel.smaller(rows, kernel.lanes)
        return kernel.get(view, VectorSite(self._at(view, row, term), ROWS, count))

    def _keys(self, first: Index, count: int) -> list[Index]:
        """Those past the last repeat it."""
        length = self.plan.keys.shape[ROWS]
        is_whole = isinstance(length, int) and length % count == 0
        return [first + key if is_whole else self.kernel.smaller(first + key, length - 1) for key in range(count)]

    def _soften(self, state: list[SsaValue], lines: Index, across: Callable[[SsaValue], SsaValue]) -> list[SsaValue]:
        """Turn a chunk's scores into weights. It gives the factors by which the earlier ones have shrunk.

        `state` has the peaks so far, and then the sums of weights. `across` shares a peak among its query's lanes.
        """
        kernel, count = self.kernel, len(state) // 2
        peaks = state[:count]
        for line in kernel.loop(0, lines, 1, peaks, entered=True):
            # A NaN may be lost here, since its exponential is NaN.
            peaks[:] = [greater(self.scores[line, vector], peak) for vector, peak in enumerate(peaks)]
        peaks = list(map(across, peaks))
        factors = [exp_saturating(old - new) for old, new in zip(state, peaks, strict=False)]
        totals = [total * factor for total, factor in zip(state[count:], factors, strict=True)]
        for line in kernel.loop(0, lines, 1, totals, entered=True):
            for vector, peak in enumerate(peaks):
                self.scores[line, vector] = weight = exp_saturating(self.scores[line, vector] - peak)
                totals[vector] += weight
        state[:] = [*peaks, *totals]
        return factors

    def _reciprocal(self, total: SsaValue) -> SsaValue:
        gives_zeros = total.equals(0)
        if not self.plan.op.masked:  # then only if there are no keys at all
            gives_zeros &= self.kernel.real(self.plan.keys.shape[ROWS]).equals(0)
        return gives_zeros.select(0, 1 / total)

    def attend_tile(self, first: Index, vectors: int, own: tuple[Index, Index]) -> None:
        """For vectors of queries from `first`, of which those within `own` are stored."""
        kernel, plan, lanes = self.kernel, self.plan, self.kernel.lanes
        for vector in kernel.loop(0, vectors):
            for term, count in kernel.tiles(self.depth, lanes):
                rows = [
                    kernel.smaller(first + vector * lanes + row, plan.queries.shape[ROWS] - 1) for row in range(lanes)
                ]
                places = [self._pointer(plan.queries, row, term) for row in rows]
                for at, column in enumerate(transpose([kernel.read_run(it, "float", count) for it in places])[:count]):
                    self.queries[term + at, vector] = column * plan.op.scale
            for term in kernel.loop(0, align(self.width, lanes)):
                self.sums[term, vector] = kernel.floats(0)
        end: Index = plan.keys.shape[ROWS]
        if plan.ends:
            ends = [self._across_rows(plan.ends, first + vector * lanes, 0, vectors) for vector in range(vectors)]
            end = Offset(fold_lanes([kernel.maximum(ends[0], ends[-1])], kernel.maximum).lane(0).convert("sext", "i64"))
        state = [kernel.floats(_LOWEST)] * vectors + [kernel.floats(0)] * vectors
        for start, keys in _chunks(kernel, end, _CHUNK, state):
            self._score_tile(first, vectors, start, keys)
            self._add_tile(self._soften(state, keys, lambda peak: peak), start, keys)
        for vector, total in enumerate(state[vectors:]):
            self.scores[0, vector] = self._reciprocal(total)
        for vector in kernel.loop(0, vectors):
            self._store_tile(first + vector * lanes, vector, own)

    def _score_tile(self, first: Index, vectors: int, start: Index, keys: Index) -> None:
        kernel, plan, mask = self.kernel, self.plan, self.plan.mask
        for line in kernel.loop(0, keys, plan.height, entered=True):
            chosen = self._keys(start + line, plan.height)
            rows = [self._pointer(plan.keys, key) for key in chosen]
            totals = [kernel.floats(0)] * (len(rows) * vectors)
            for term in kernel.loop(0, self.depth, 1, totals):
                self._multiply_add(totals, [kernel.address(row, term, 4) for row in rows], self.queries, term)
            for index, total in enumerate(totals):
                key, vector = divmod(index, vectors)
                bias = self._across_rows(mask, first + vector * kernel.lanes, chosen[key], vectors) if mask else None
                self.scores[line + key, vector] = total if bias is None else total + bias

    def _multiply_add(self, totals: list[SsaValue], numbers: Sequence[SsaValue], lines: _Vectors, line: Index) -> None:
        """Add each number in memory times the vectors of a line."""
        rights = [lines[line, vector] for vector in range(len(totals) // len(numbers))]
        for row, number in enumerate(numbers):
            left = self.kernel.read(number, "float").splat(self.kernel.lanes)
            for index, right in enumerate(rights, row * len(rights)):
                totals[index] = left.fma(right, totals[index])

    def _add_tile(self, factors: Sequence[SsaValue], start: Index, keys: Index) -> None:
        kernel = self.kernel
        for term, count in kernel.tiles(self.width, self.plan.height):
            cells = [(term + at, vector) for at in range(count) for vector in range(len(factors))]
            totals = [kernel.floats(0)] * len(cells)
            for key in kernel.loop(0, keys, 1, totals, entered=True):
                row = self._pointer(self.plan.values, start + key, term)
                self._multiply_add(totals, [kernel.address(row, at, 4) for at in range(count)], self.scores, key)
            for cell, total in zip(cells, totals, strict=True):
                self.sums[cell] = self.sums[cell].fma(factors[cell[1]], total)

    def _store_tile(self, first: Index, vector: Index, own: tuple[Index, Index]) -> None:
        kernel, lanes = self.kernel, self.kernel.lanes
        low, high = kernel.larger(own[0] - first, 0), kernel.smaller(own[1] - first, lanes)
        for term, count in kernel.tiles(self.width, lanes):
            reciprocal = self.scores[0, vector]
            for row, results in enumerate(
                transpose([self.sums[term + at, vector] * reciprocal for at in range(count)])
            ):
                self.scores[1 + row, 0] = results
            for line in kernel.loop(low, high):
                kernel.write_run(self._pointer(self.plan.output, first + line, term), self.scores[1 + line, 0], count)

    def end_of(self, row: Index) -> SsaValue:
        """Of the keys that a query needs."""
        if not self.plan.ends:
            return self.kernel.integer(self.plan.keys.shape[ROWS])
        return self.kernel.read(self._pointer(self.plan.ends, row), "i32").convert("sext", "i64")

    def prefetch(self, first: Index, end: Index) -> None:
        """These keys and their values."""
        for key in self.kernel.loop(first, end):
            for view in (self.plan.keys, self.plan.values):
                for term in range(0, static(view.shape[TERMS]), CACHE_LINE // view.dtype.itemsize):
                    self.kernel.prefetch(self._pointer(view, key, term))

    def attend_alone(self, row: Index, slot: Index, start: Index, keys: Index, state: list[SsaValue]) -> None:
        """Add a chunk of keys to the sums in one query's `slot`."""
        lanes = self.kernel.lanes
        self._score_alone(row, start, keys)
        (factor,) = self._soften(state, (keys + (lanes - 1)) // lanes, lambda peak: fold_lanes([peak], greater))
        self._add_alone(factor, slot, start, keys)

    def lone_sum(self, slot: Index, term: Index) -> tuple[Index, Index]:
        lanes = self.kernel.lanes
        return slot * ceil_div(self.width, lanes) + term // lanes, 0

    def store_alone(self, row: Index, slot: Index, total: SsaValue) -> None:
        reciprocal = self._reciprocal(fold_lanes([total], SsaValue.__add__))
        for term, count in self.kernel.tiles(self.width, self.kernel.lanes):
            results = self.sums[self.lone_sum(slot, term)] * reciprocal
            self.kernel.write_run(self._pointer(self.plan.output, row, term), results, count)

    def _score_alone(self, row: Index, start: Index, keys: Index) -> None:
        kernel, plan, lanes = self.kernel, self.plan, self.kernel.lanes
        for first in kernel.loop(0, keys, lanes, entered=True):
            chosen = self._keys(start + first, lanes)
            rows = [self._pointer(plan.keys, key) for key in chosen]
            totals = [kernel.floats(0)] * lanes
            for term, count in kernel.tiles(self.depth, lanes, state=totals):
                query = kernel.read_run(self._pointer(plan.queries, row, term), "float", count) * plan.op.scale
                terms = [kernel.read_run(kernel.address(it, term, 4), "float", count) for it in rows]
                totals[:] = [query.fma(key, total) for key, total in zip(terms, totals, strict=True)]
            scores = fold_lanes(totals, SsaValue.__add__)
            if plan.mask:
                biases = kernel.floats(0)
                for lane, key in enumerate(chosen):
                    biases = biases.with_lane(lane, kernel.read(self._pointer(plan.mask, row, key), "float"))
                scores += biases
            self.scores[first // lanes, 0] = kernel.mask(keys - first).select(scores, -math.inf)

    def _add_alone(self, factor: SsaValue, slot: Index, start: Index, keys: Index) -> None:
        kernel, lanes = self.kernel, self.kernel.lanes
        for term, count in kernel.tiles(self.width, _LONE_VECTORS * lanes):
            counts = [min(lanes, count - at) for at in range(0, count, lanes)]
            totals = [kernel.floats(0)] * len(counts)
            for key in kernel.loop(0, keys, 1, totals, entered=True):
                place = kernel.address(self.scores.start, key // lanes * lanes * (self.scores.width - 1) + key, 4)
                weight = kernel.load(place, "float").splat(lanes)
                for vector, length in enumerate(counts):
                    values = self._pointer(self.plan.values, start + key, term + vector * lanes)
                    totals[vector] = weight.fma(kernel.read_run(values, "float", length), totals[vector])
            for vector, total in enumerate(totals):
                cell = self.lone_sum(slot, term + vector * lanes)
                self.sums[cell] = self.sums[cell].fma(factor, total)


def _tiled_rows(kernel: Kernel, rows: Dim) -> Index:
    """How many of a head's first queries go in tiles. It is the same for any call, so that a result's bits are too."""
    count, lanes = kernel.integer(rows), kernel.lanes
    rest = count & lanes - 1
    return Offset((rest * _LONE_SHARE <= lanes).select(count - rest, count))


def _lone_runs(kernel: Kernel, plan: AttentionPlan, tiled: Index) -> Iterator[tuple[Offset, Offset]]:
    """A loop over runs of the call's queries that no tile takes, and that have the same keys."""
    (_, heads, rows, _), (first, end) = plan.output.shape, kernel.span("queries")
    sharing = rows * (heads // static(plan.keys.shape[HEADS]) if isinstance(heads, int) else 1)
    state = [kernel.integer(first)]
    with kernel.repeat(state) as again:
        query = Offset(state[0])
        start = query + kernel.larger(Offset(kernel.integer(tiled)) - query % rows, 0)
        head_end, group_end = (kernel.integer((query // size + 1) * size) for size in (rows, sharing))
        limit = kernel.smaller(Offset(kernel.integer(tiled).equals(0).select(group_end, head_end)), end)
        stop = Offset(kernel.integer(kernel.smaller(limit, start + min(_LONE_QUERIES, kernel.lanes))))
        with kernel.when(start.value < stop.value):
            yield start, stop
        state[0] = kernel.integer(kernel.larger(start, stop))
        again.append(state[0] < kernel.integer(end))


def _attend_together(
    kernel: Kernel, plan: AttentionPlan, stack: Sequence[_Vectors], first: Offset, stop: Offset
) -> None:
    """The queries take turns with each chunk of keys, and each prefetches its share of the next."""
    (_, heads, rows, _), states = plan.output.shape, _Vectors(kernel, _LONE_QUERIES, 2)

    def each_query(state: list[SsaValue] | None = None) -> Iterator[tuple[_Head, Index, Index]]:
        for query in kernel.loop(first, stop, 1, state, entered=True):
            number = query // rows
            yield _Head(kernel, plan, stack, number // heads, number % heads), query % rows, query - first

    ends = [kernel.integer(0)]
    for head, row, slot in each_query(ends):
        ends[0] = kernel.maximum(ends[0], head.end_of(row))
        states[slot, 0], states[slot, 1] = kernel.floats(_LOWEST), kernel.floats(0)
        for term in kernel.loop(0, head.width, kernel.lanes):
            head.sums[head.lone_sum(slot, term)] = kernel.floats(0)
    end, count = Offset(ends[0]), (stop - first).value
    share = (count + (_LONE_CHUNK - 1)) / count
    _Head(kernel, plan, stack, first // rows // heads, first // rows % heads).prefetch(
        0, kernel.smaller(end, _LONE_CHUNK)
    )
    for start, keys in _chunks(kernel, end, _LONE_CHUNK):
        for head, row, slot in each_query():
            ahead = start + Offset(kernel.integer(slot) * share) + _LONE_CHUNK
            head.prefetch(ahead, kernel.smaller(ahead + Offset(share), end))
            state = [states[slot, 0], states[slot, 1]]
            head.attend_alone(row, slot, start, keys, state)
            states[slot, 0], states[slot, 1] = state
    for head, row, slot in each_query():
        head.store_alone(row, slot, states[slot, 1])


def emit_attention(kernel: Kernel, plan: AttentionPlan) -> None:
    lanes, (_, heads, rows, width) = kernel.lanes, plan.output.shape
    lines = static(plan.keys.shape[TERMS]), _CHUNK, align(static(width), lanes)
    stack = [_Vectors(kernel, count, QUERY_VECTORS) for count in lines]
    (first, end), tiled = kernel.span("queries"), _tiled_rows(kernel, rows)
    widest = max(min(QUERY_VECTORS, upper_bound(rows) // lanes), upper_bound(rows) * _LONE_SHARE > lanes)
    for number in kernel.over((first // rows, (end - 1) // rows + 1)) if widest else ():
        head = _Head(kernel, plan, stack, number // heads, number % heads)
        start, stop = kernel.larger(first - number * rows, 0), kernel.smaller(end - number * rows, rows)
        row, last = start, kernel.smaller(stop, tiled)
        for vectors in range(widest, 0, -1):
            size = vectors * lanes
            # A tile leaves to a narrower one what that can do, and steps back rather than pass the last query.
            limit = (
                last if vectors == 1 else Offset((kernel.integer(rows) < size).select(0, kernel.integer(last - lanes)))
            )
            for own in kernel.loop(row, limit, size):
                head.attend_tile(kernel.larger(kernel.smaller(own, rows - size), 0), vectors, (own, last))
            row = row + (kernel.larger(limit - row, 0) + (size - 1)) // size * size
    if not (isinstance(rows, int) and rows % lanes == 0):
        for run in _lone_runs(kernel, plan, tiled):
            _attend_together(kernel, plan, stack, *run)
