"""The code of pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce

import numpy as np

from lowtide.ir import Adaptive, Sliding
from lowtide.ir.dims import static
from lowtide.ir.memory import ceil_div
from lowtide.ir.ops import Order
from lowtide.kernels.emit import formats
from lowtide.kernels.emit.formulas import store_result
from lowtide.kernels.emit.kernel import Kernel, Position, VectorSite, offset_of
from lowtide.kernels.emit.row_windows import RowWindows
from lowtide.kernels.emit.sweeps import (
    RowTile,
    clamped_cell,
    output_rows,
    row_tiles,
    taps_within,
    window_at,
    window_cells,
)
from lowtide.kernels.place.views import View, lookup_table
from lowtide.kernels.plan.pooling import UNROLLED_ROWS, PoolIndicesPlan, PoolPlan, TallTiles
from lowtide.kernels.plan.sweeps import Sweep
from lowtide.kernels.ssa import lanes
from lowtide.kernels.ssa.values import Index, SsaValue


def _reciprocals(sweep: Sweep) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return 1 / sweep.window.divisors(static(sweep.length)).astype(np.float32)


def _pivots(windows: Sequence[range]) -> list[int]:
    """For each window, a cell from which it is combined outwards. Windows with the same one share their first steps."""
    pivots: list[int] = []
    for window in windows:
        pivots.append(pivots[-1] if pivots and window[0] < pivots[-1] else window[-1] + 1)
    return pivots


class PoolLoops:
    """The loops over a pool's outputs. Work is cut by plane, row, tile of columns and vector of channels."""

    def __init__(self, kernel: Kernel, plan: PoolPlan | PoolIndicesPlan) -> None:
        self.kernel, self.formula, self.x, self.output = kernel, plan.formula, plan.x, plan.formula.output
        self.plane_axes, self.sweeps, self.channel_axes = plan.axes.planes, plan.axes.sweeps, plan.axes.channels
        self.channels, self.channel_tile = plan.x.extent(self.channel_axes), kernel.stage.axes["channels"].granule
        self.channel_axis = self.channel_axes[-1] if self.channel_axes else None

    def rows(self) -> Iterator[tuple[Position, list[Index]]]:
        kernel = self.kernel
        planes, self.row_span, self.tile_span, self.channel_span = map(
            kernel.span, ("planes", "rows", "tiles", "channels")
        )
        for plane in kernel.over(planes):
            for outputs in output_rows(kernel, self.sweeps, self.row_span):
                yield {self.plane_axes: plane}, outputs

    def on_sweeps(self, indices: Sequence[Index]) -> dict[Order, Index]:
        return {(sweep.axis,): index for sweep, index in zip(self.sweeps, indices, strict=True)}

    def channel_site(self, position: Position, count: int) -> VectorSite:
        return VectorSite(position, self.channel_axis, count)


class _PoolEmitter(PoolLoops):
    def __init__(self, kernel: Kernel, plan: PoolPlan) -> None:
        super().__init__(kernel, plan)
        x, self.op, self.is_max, self.is_raw = plan.x, plan.op, plan.op.kind == "max", plan.is_raw
        self.across, self.tiling, self.along_lanes, self.tall = plan.across, plan.tiling, plan.along_lanes, plan.tall
        rows = math.prod(sweep.most for sweep in self.sweeps)
        self.unrolls_rows = rows <= UNROLLED_ROWS and all(sweep.fewest for sweep in self.sweeps)
        self.tables: dict[Sweep, View] = {}
        if self.is_raw and x.quant:
            self.neutral = self.kernel.constant(x.quant.limits[0], formats.stored_element(x.dtype), self.kernel.lanes)
        else:
            self.neutral = self.kernel.floats(-math.inf if self.is_max else 0)

    def _combine(self, total: SsaValue, value: SsaValue) -> SsaValue:
        if self.is_raw:
            return total.apply("umax" if self.x.dtype.kind == "u" else "smax", value)
        return self.kernel.maximum(value, total) if self.is_max else total + value

    def _decoded(self, stored: SsaValue) -> SsaValue:
        return stored if self.is_raw else formats.decode(stored, self.x.dtype, self.x.quant)

    def _read(self, offset: Index, axis: int | None, count: int) -> SsaValue:
        return self._decoded(self.kernel.get_stored(self.x, VectorSite({}, axis, count), offset))

    def _unrolled_rows(self, outputs: Sequence[Index]) -> list[tuple[Index, SsaValue | None]]:
        """Each row of a window. One that the window may lack repeats the last, and a sum masks it."""
        kernel, per_axis = self.kernel, []
        for sweep, output in zip(self.sweeps, outputs, strict=True):
            first, count = window_at(kernel, sweep, output)
            taps = [tap if tap < sweep.fewest else kernel.smaller(tap, count - 1) for tap in range(sweep.most)]
            cells = [(first + tap * sweep.window.dilation) * self.x.strides[sweep.axis] for tap in taps]
            certain = sweep.most if self.is_max else sweep.fewest
            present = [[kernel.integer(count) > tap] if tap >= certain else [] for tap in range(sweep.most)]
            per_axis.append(list(zip(cells, present, strict=True)))
        rows = []
        for parts in itertools.product(*per_axis):
            conditions = [condition for _, present in parts for condition in present]
            mask = lanes.fold_tree(conditions, SsaValue.__and__).splat(kernel.lanes) if conditions else None
            rows.append((sum(cell for cell, _ in parts), mask))
        return rows

    def _columns(
        self, start: Index, outputs: Sequence[Index], keys: Sequence[int], read: Callable[[Index, int], SsaValue]
    ) -> Callable[[int], SsaValue]:
        """Combine the window's rows, for each key. `read` takes the offset of a row and a key."""
        if self.unrolls_rows:
            rows = self._unrolled_rows(outputs)

            def column(key: int) -> SsaValue:
                values = [(read(start + row, key), mask) for row, mask in rows]
                total = values[0][0]
                for value, mask in values[1:]:
                    total = self._combine(total, value) if mask is None else mask.select(total + value, total)
                return total

            return column
        totals = [self.neutral] * len(keys)
        for steps in window_cells(self.kernel, self.sweeps, outputs, totals):
            row = start + offset_of(self.x, self.on_sweeps([cell for _, cell in steps]))
            for at, key in enumerate(keys):
                totals[at] = self._combine(totals[at], read(row, key))
        return dict(zip(keys, totals, strict=True)).__getitem__

    def _share(self, sweep: Sweep, output: Index) -> SsaValue | float:
        """An axis's factor of an output's average."""
        kernel, window = self.kernel, sweep.window
        if sweep.columns:
            values = _reciprocals(sweep)
            if (values == values[0]).all():
                return float(values[0])
            if sweep not in self.tables:
                self.tables[sweep] = lookup_table(values)
            return kernel.read(kernel.pointer(self.tables[sweep], output), "float").splat(kernel.lanes)
        if isinstance(window, Adaptive):
            return 1 / kernel.real(window_at(kernel, sweep, output)[1])
        if window.counted == window.pad:
            return 1 / window.size
        before, after = window.counted
        return 1 / kernel.real(taps_within(kernel, window, output, -before, sweep.length + after)[1])

    def _shares_across(self, tile: RowTile, first: int, count: int) -> SsaValue | np.ndarray:
        """The innermost axis's factors of `count` outputs of a tile, from its `first`: one in each lane, or in all."""
        window = self.across.window
        if self.across.columns:
            return _reciprocals(self.across)[tile.stretch.output + first :][:count]
        assert isinstance(window, Sliding)
        if not tile.edge or window.counted == window.pad:
            return np.array([1 / window.size])
        starts = self._cells(tile.cell + first * window.stride, window.stride if count > 1 else 0)
        ends = (starts + window.size).apply("smin", self._cells(self.across.length + window.counted[1], 0))
        return 1 / (ends - starts.apply("smax", -window.counted[0])).convert("sitofp", "float")

    def _cells(self, first: Index, step: int) -> SsaValue:
        """A vector of positions on an axis."""
        kernel = self.kernel
        start = kernel.integer(first).convert("trunc", "i32").splat(kernel.lanes)
        return start + kernel.vector([lane * step for lane in range(kernel.lanes)], "i32")

    def _store(
        self, site: VectorSite, total: SsaValue, outputs: Sequence[Index], across: Callable[[], SsaValue | np.ndarray]
    ) -> None:
        """`across` gives the innermost axis's factor of the average."""
        kernel = self.kernel
        if self.is_raw:
            kernel.put_stored(self.output, site, total)
            return
        if not self.is_max:
            factors = np.full(kernel.lanes, 1 / (self.op.divisor or 1))
            for share in () if self.op.divisor else (across(), *map(self._share, self.sweeps, outputs)):
                if isinstance(share, SsaValue):
                    total *= share
                else:
                    factors *= np.resize(share, kernel.lanes)
            total = total if (factors == 1).all() else total * kernel.vector(factors.tolist(), "float")
        store_result(kernel, self.formula, site, total)

    def _row_reader(self, tile: RowTile, vectors: Mapping[int, int]) -> Callable[[Index, int], SsaValue]:
        """It takes the offset of a row of the tile, and the number of one of these `vectors` of `RowWindows`."""
        kernel, stretch, width = self.kernel, tile.stretch, self.kernel.lanes

        def read(offset: Index, number: int) -> SsaValue:
            if not tile.edge:
                count = vectors[number]
                if self.across.columns:  # a whole vector is cheaper to read than a part
                    room = static(self.across.length) - stretch.cell - (stretch.repeats - 1) * stretch.advance
                    count = min(width, room - number * width)
                return self._read(offset + number * width, self.across.axis, count)
            inside = self._cells(tile.cell + number * width, 1).below_unsigned(self._cells(self.across.length, 0))
            pointer, element = kernel.pointer(self.x, offset + number * width), formats.stored_element(self.x.dtype)
            return inside.select(self._decoded(kernel.read_masked(pointer, element, inside)), self.neutral)

        return read

    def _row_windows(self, firsts: Sequence[int], counts: Sequence[int]) -> RowWindows:
        return RowWindows(firsts, counts, self.across.window.dilation, self.kernel.lanes, may_overlap=self.is_max)

    def _emit_lanes(self, tile: RowTile, plane: Position, outputs: list[Index]) -> None:
        kernel, stretch, width, axis = self.kernel, tile.stretch, self.kernel.lanes, self.across.axis
        row = self._row_windows(stretch.firsts, stretch.counts)
        start = offset_of(self.x, {**plane, (axis,): tile.cell})
        column = self._columns(start, outputs, list(row.vectors), self._row_reader(tile, row.vectors))
        result = row.emit(column, self._combine, self.neutral)
        for number, first in enumerate(range(0, stretch.outputs, width)):
            count = min(width, stretch.outputs - first)
            stored = kernel.smaller(self.across.outputs - tile.output - first, count) if tile.edge else count
            site = VectorSite({**plane, **self.on_sweeps(outputs), (axis,): tile.output + first}, axis, stored)
            self._store(site, result(number), outputs, partial(self._shares_across, tile, first, count))

    def _emit_tall(self, tall: TallTiles, rows: RowTile, tile: RowTile, plane: Position, outputs: list[Index]) -> None:
        """A tile of several `rows`. Rows of results that are joined are pooled as one long row."""
        down, axis, stretch, width = tall.down, self.across.axis, tile.stretch, self.kernel.lanes
        row = self._row_windows(stretch.firsts, stretch.counts)
        read, pitch = self._row_reader(tile, row.vectors), max(row.vectors) + 1
        windows, cells = rows.stretch.windows(down.window.dilation), rows.stretch.cells(down.window.dilation)
        column = self._columns(
            offset_of(self.x, {**plane, (down.axis,): rows.cell, (axis,): tile.cell}),
            outputs,
            [cell * pitch + number for cell in cells for number in row.vectors],
            lambda offset, key: read(offset + key // pitch * self.x.strides[down.axis], key % pitch),
        )
        pivots = _pivots(windows)

        def combined(line: int, key: int) -> SsaValue:
            """A vector of the rows of results from `line` on, before their own axis is pooled."""
            line, number = line + key // pitch, key % pitch
            window, pivot = windows[line], pivots[line]
            halves = [it for it in reversed(window) if it < pivot], [it for it in window if it >= pivot]
            totals = [reduce(self._combine, (column(it * pitch + number) for it in half)) for half in halves if half]
            return reduce(self._combine, totals)

        joined = len(windows) if tall.joins_rows else 1
        firsts = [line * pitch * width + first for line in range(joined) for first in stretch.firsts]
        long_row = self._row_windows(firsts, stretch.counts * joined) if tall.joins_rows else row
        across = _reciprocals(self.across)[stretch.output :][: stretch.outputs]
        shares = np.outer(_reciprocals(down)[rows.stretch.output :][: len(windows)], across)
        lane_axis = down.axis if tall.joins_rows and stretch.outputs == 1 else axis
        for line in range(0, len(windows), joined):
            result = long_row.emit(partial(combined, line), self._combine, self.neutral)
            for number, first in enumerate(range(0, len(firsts), width)):
                count, at = min(width, len(firsts) - first), rows.output + line
                cell: Position = {(down.axis,): at, (axis,): tile.output + first}
                if tall.joins_rows:
                    cell = {(down.axis, axis): at * stretch.outputs + first}
                site = VectorSite({**plane, **self.on_sweeps(outputs), **cell}, lane_axis, count)
                self._store(site, result(number), outputs, shares[line:].ravel()[first:][:count].copy)

    def _emit_channels(self, tile: RowTile, plane: Position, outputs: list[Index]) -> None:
        kernel, stretch, axis, dilation = self.kernel, tile.stretch, self.across.axis, self.across.window.dilation
        windows = stretch.windows(dilation)

        def read(count: int, offset: Index, distance: int) -> SsaValue:
            cell = tile.cell + distance
            cell, inside = clamped_cell(kernel, cell, self.across.length) if tile.edge else (cell, None)
            value = self._read(offset + cell * self.x.strides[axis], self.channel_axis, count)
            # The nearest cell is in any window that this one is in, so a maximum may as well take it twice.
            return value if inside is None or self.is_max else inside.select(value, self.neutral)

        for channel, count in kernel.tiles(self.channels, kernel.lanes, self.channel_span):
            source = {**plane, self.channel_axes: channel}
            column = self._columns(offset_of(self.x, source), outputs, stretch.cells(dilation), partial(read, count))
            # No load can move past a store, which would leave a core that runs in order waiting for each.
            totals = [lanes.fold_tree([column(cell) for cell in window], self._combine) for window in windows]
            for at, total in enumerate(totals):
                site = self.channel_site({**source, **self.on_sweeps(outputs), (axis,): tile.output + at}, count)
                with kernel.when_below(tile.output + at, self.across.outputs, certain=at == 0 or not tile.edge):
                    self._store(site, total, outputs, partial(self._shares_across, tile, at, 1))

    def _emit_untiled(self, plane: Position, outputs: list[Index]) -> None:
        width, stride = self.kernel.lanes, 0 if self.channel_axis is None else self.x.strides[self.channel_axis]

        def read(total: int, offset: Index, at: int) -> SsaValue:
            return self._read(offset + at * stride, self.channel_axis, min(width, total - at))

        for channel, total in self.kernel.tiles(self.channels, self.channel_tile, self.channel_span):
            start, vectors = offset_of(self.x, {**plane, self.channel_axes: channel}), range(0, total, width)
            column = self._columns(start, outputs, vectors, partial(read, total))
            for at in vectors:
                position = {**plane, **self.on_sweeps(outputs), self.channel_axes: channel + at}
                self._store(
                    self.channel_site(position, min(width, total - at)), column(at), outputs, lambda: np.ones(1)
                )

    def emit(self) -> None:
        for plane, outputs in self.rows():
            if self.unrolls_rows:
                self._unrolled_rows(outputs)  # worked out here, they are not in the loops below
            if not self.tiling:
                self._emit_untiled(plane, outputs)
            elif tall := self.tall:
                span = (0, ceil_div(tall.down.outputs, tall.tiling.tile)) if self.sweeps else self.row_span
                for rows in row_tiles(self.kernel, tall.down, tall.tiling, span):
                    for tile in row_tiles(self.kernel, self.across, self.tiling, self.tile_span):
                        self._emit_tall(tall, rows, tile, plane, outputs)
            else:
                for tile in row_tiles(self.kernel, self.across, self.tiling, self.tile_span):
                    (self._emit_lanes if self.along_lanes else self._emit_channels)(tile, plane, outputs)


def emit_pool(kernel: Kernel, plan: PoolPlan) -> None:
    _PoolEmitter(kernel, plan).emit()
