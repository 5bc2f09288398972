"""The code that finds where each window has its maximum."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowtide.ir.dims import upper_bound
from lowtide.kernels.emit import formats
from lowtide.kernels.emit.formulas import store_result
from lowtide.kernels.emit.kernel import Kernel, Position, VectorSite, offset_of
from lowtide.kernels.emit.pooling import PoolLoops
from lowtide.kernels.emit.sweeps import RowTile, row_tiles, window_at, window_cells
from lowtide.kernels.plan.pooling import PoolIndicesPlan
from lowtide.kernels.ssa.lanes import fold_tree
from lowtide.kernels.ssa.values import Index, SsaValue


def _winner(earlier: list[SsaValue], later: list[SsaValue]) -> list[SsaValue]:
    """Each is a value and its index. As in PyTorch, the first maximum wins, or the last NaN."""
    wins = (later[0] > earlier[0]) | later[0].is_nan()
    return list(map(wins.select, later, earlier))


class _IndicesEmitter(PoolLoops):
    def __init__(self, kernel: Kernel, plan: PoolIndicesPlan) -> None:
        super().__init__(kernel, plan)
        self.across, self.tiling = plan.across, plan.tiling
        self.element = "i32" if upper_bound(plan.x.extent(plan.op.axes)) < 1 << 30 else "i64"

    def _flat(self, cells: Sequence[Index]) -> SsaValue:
        """The index of a cell, in every lane."""
        index: Index = 0
        for sweep, cell in zip((*self.sweeps, self.across), cells, strict=False):
            index = index * sweep.length + cell
        return self.kernel.integer(index).convert("trunc", self.element).splat(self.kernel.lanes)

    def _firsts(self, outputs: Sequence[Index]) -> list[Index]:
        return [window_at(self.kernel, sweep, output)[0] for sweep, output in zip(self.sweeps, outputs, strict=True)]

    def _emit_channels(self, plane: Position, outputs: list[Index]) -> None:
        kernel = self.kernel
        for channel, count in kernel.tiles(self.channels, kernel.lanes, self.channel_span):
            position = {**plane, self.channel_axes: channel}
            best = [kernel.floats(-math.inf), self._flat(self._firsts(outputs))]
            for steps in window_cells(kernel, self.sweeps, outputs, best):
                cells = [cell for _, cell in steps]
                value = kernel.get(self.x, self.channel_site(position | self.on_sweeps(cells), count))
                best[:] = _winner(best, [value, self._flat(cells)])
            site = self.channel_site(position | self.on_sweeps(outputs), count)
            store_result(kernel, self.formula, site, best[1].convert("sext", "i64"))

    def _emit_lanes(self, tile: RowTile, plane: Position, outputs: list[Index]) -> None:
        kernel, x, axis, lanes = self.kernel, self.x, self.across.axis, self.kernel.lanes
        every = tile.stretch.windows(self.across.window.dilation)
        for first in range(0, len(every), lanes):
            windows = every[first : first + lanes]
            # A clipped window meets its last cell again, which changes nothing.
            taps = [[it[min(tap, len(it) - 1)] for it in windows] for tap in range(max(map(len, windows)))]
            places = [kernel.vector([*tap, *[0] * (lanes - len(tap))], self.element) for tap in taps]
            best = [kernel.floats(-math.inf), self._flat([*self._firsts(outputs), tile.cell]) + places[0]]
            for steps in window_cells(kernel, self.sweeps, outputs, best):
                cells = [cell for _, cell in steps]
                start = offset_of(x, {**plane, **self.on_sweeps(cells), (axis,): tile.cell})
                values = [formats.decode(kernel.read_lanes(x, start, tap), x.dtype, x.quant) for tap in taps]
                value, place = fold_tree([list(pair) for pair in zip(values, places, strict=True)], _winner)
                best[:] = _winner(best, [value, self._flat([*cells, tile.cell]) + place])
            site = VectorSite({**plane, **self.on_sweeps(outputs), (axis,): tile.output + first}, axis, len(windows))
            store_result(kernel, self.formula, site, best[1].convert("sext", "i64"))

    def emit(self) -> None:
        for plane, outputs in self.rows():
            if self.tiling:
                for tile in row_tiles(self.kernel, self.across, self.tiling, self.tile_span):
                    self._emit_lanes(tile, plane, outputs)
            else:
                self._emit_channels(plane, outputs)


def emit_pool_indices(kernel: Kernel, plan: PoolIndicesPlan) -> None:
    _IndicesEmitter(kernel, plan).emit()
