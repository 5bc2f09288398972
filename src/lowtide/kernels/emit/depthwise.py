"""The code of a depthwise convolution."""

from __future__ import annotations

from lowtide.ir.dims import static
from lowtide.kernels.emit import formats
from lowtide.kernels.emit.formulas import store_sums
from lowtide.kernels.emit.kernel import Kernel, VectorSite, offset_of
from lowtide.kernels.emit.sweeps import RowTile, clamped_cell, output_rows, row_tiles, window_cells
from lowtide.kernels.plan.depthwise import DepthwisePlan
from lowtide.kernels.ssa.values import Index, SsaValue


def _readers(plan: DepthwisePlan, tile: RowTile) -> list[tuple[int, list[tuple[int, int]]]]:
    """Each cell of a tile's row, with the outputs that read it and the tap that each does so by."""
    stretch, window = tile.stretch, plan.windows[-1]
    # The cells of a static stretch count from the first that is data.
    start = stretch.output * window.stride - window.pad[0] - stretch.cell if plan.across.columns else 0
    readers: dict[int, list[tuple[int, int]]] = {}
    for at, (first, taps) in enumerate(zip(stretch.firsts, stretch.counts, strict=True)):
        for cell in range(first, first + taps * window.dilation, window.dilation):
            readers.setdefault(cell, []).append((at, (cell - start - at * window.stride) // window.dilation))
    return sorted(readers.items())


def emit_depthwise(kernel: Kernel, plan: DepthwisePlan) -> None:
    formula, x, packed, windows, sweeps = plan.formula, plan.x, plan.packed, plan.windows, plan.sweeps
    lanes, last = kernel.lanes, x.rank - 1

    def read(start: Index, cell: Index, count: int, *, may_be_padding: bool) -> SsaValue:
        cell, inside = clamped_cell(kernel, cell, x.shape[last]) if may_be_padding else (cell, None)
        stored = kernel.read_lanes(x, start + cell * x.strides[last], range(count))
        value = formats.steps(stored, x.quant) if x.quant else formats.widen(stored, x.dtype)
        return value if inside is None else inside.select(value, 0)

    def emit_tile(tile: RowTile, image: Index, rows: list[Index], channel: Index, count: int) -> None:
        def constants(index: Index) -> SsaValue:
            return kernel.read(kernel.pointer(packed, channel * packed.shape[1] + index * lanes), "float", lanes)

        totals = [constants(0)] * tile.stretch.outputs
        for steps in window_cells(kernel, sweeps, rows, totals):
            line: Index = 0
            for (_, cell), row, window in zip(steps, rows, windows, strict=False):
                line = line * window.size + (cell + window.pad[0] - row * window.stride) // window.dilation
            position = {(sweep.axis,): row for sweep, (_, row) in zip(sweeps, steps, strict=True)}
            start = offset_of(x, position | {(0,): image, (1,): channel})
            for distance, uses in _readers(plan, tile):
                value = read(start, tile.cell + distance, count, may_be_padding=tile.edge)
                for at, tap in uses:
                    totals[at] = value.fma(constants(line * windows[-1].size + tap + 1), totals[at])
        position = {(sweep.axis,): row for sweep, row in zip(sweeps, rows, strict=True)}
        position |= {(0,): image, (1,): channel}
        sites = [VectorSite(position | {(last,): tile.output + at}, 1, count) for at in range(len(totals))]
        certain = 1 if tile.edge else len(totals)
        store_sums(kernel, formula, sites[:certain], totals[:certain], run=1)
        for at in range(certain, len(totals)):
            with kernel.when_below(tile.output + at, plan.across.outputs, certain=False):
                store_sums(kernel, formula, [sites[at]], [totals[at]], run=1)

    images, row_span, tiles, channels = map(kernel.span, ("images", "rows", "tiles", "channels"))
    for image in kernel.over(images):
        for tile in row_tiles(kernel, plan.across, plan.tiling, tiles):
            for channel, count in kernel.tiles(static(x.shape[1]), lanes, channels):
                # Rows come last, so that the lines which their windows share are still in the nearest cache.
                for rows in output_rows(kernel, sweeps, row_span):
                    emit_tile(tile, image, rows, channel, count)
