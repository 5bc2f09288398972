"""The loops that walk windows over an image."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lowtide.ir import Adaptive, Sliding
from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.plan.sweeps import Column, RowTiling, Stretch, Sweep, whole_windows
from lowtide.kernels.ssa.values import Index, Offset, SsaValue


class RowTile(NamedTuple):
    """Outputs from `output` on, whose cells count from `cell`. At an `edge`, either may lie outside the row."""

    stretch: Stretch
    output: Index
    cell: Index
    edge: bool = False


def row_tiles(kernel: Kernel, across: Sweep, tiling: RowTiling, span: tuple[Index, Index]) -> Iterator[RowTile]:
    """Loops over a row's tiles, within a span that counts them."""
    if not across.columns:
        yield from _dynamic_tiles(kernel, across, tiling, span)
    for stretch in tiling.stretches:
        own = stretch.output // tiling.tile
        for index in kernel.loop(kernel.larger(span[0], own), kernel.smaller(span[1], own + stretch.repeats)):
            turn = index - own if stretch.repeats > 1 else 0
            yield RowTile(stretch, turn * tiling.tile + stretch.output, turn * stretch.advance + stretch.cell)


def _dynamic_tiles(kernel: Kernel, across: Sweep, tiling: RowTiling, span: tuple[Index, Index]) -> Iterator[RowTile]:
    window, outputs, end = across.window, tiling.tile * tiling.wide, kernel.integer(span[1])
    assert isinstance(window, Sliding)
    position = [kernel.integer(span[0])]
    with kernel.repeat(position) as again:
        output = Offset(position[0]) * tiling.tile
        cell = output * window.stride - window.pad[0]
        last_cell = cell + (outputs - 1) * window.stride + window.span - 1
        is_inside = (kernel.integer(cell) >= 0) & (kernel.integer(last_cell) < kernel.integer(across.length))
        is_inside &= position[0] + tiling.wide <= end
        with kernel.when(is_inside):
            yield RowTile(whole_windows(window, outputs), output, cell)
        with kernel.when(~is_inside):
            yield RowTile(whole_windows(window, tiling.tile), output, cell, edge=True)
        position[0] += is_inside.select(kernel.integer(tiling.wide), 1)
        again.append(position[0] < end)


def clamped_cell(kernel: Kernel, cell: Index, length: Index) -> tuple[Index, SsaValue]:
    """The nearest cell of the axis, and in every lane whether that is the cell itself."""
    inside = kernel.integer(cell).below_unsigned(kernel.integer(length)).splat(kernel.lanes)
    return kernel.larger(kernel.smaller(cell, length - 1), 0), inside


def value_at(kernel: Kernel, column: Column, output: Index) -> Index:
    if column.table is None:
        return output * column.step + int(column.values[0])
    return kernel.word(kernel.pointer(column.table), output)


def taps_within(kernel: Kernel, window: Sliding, output: Index, low: Index, high: Index) -> tuple[Index, Index]:
    """How many of an output's taps fall before cell `low`, and how many from there up to `high`."""
    start = output * window.stride - window.pad[0]
    skipped, reached = (kernel.larger(edge - start + window.dilation - 1, 0) // window.dilation for edge in (low, high))
    return skipped, kernel.larger(kernel.smaller(reached, window.size) - skipped, 0)


def window_at(kernel: Kernel, sweep: Sweep, output: Index) -> tuple[Index, Index]:
    """The first cell that an output reads, and how many it reads."""
    window = sweep.window
    if sweep.columns:
        return value_at(kernel, sweep.columns[0], output), value_at(kernel, sweep.columns[1], output)
    if isinstance(window, Adaptive):
        first = output * sweep.length // window.outputs
        return first, ((output + 1) * sweep.length + window.outputs - 1) // window.outputs - first
    if window.pad == (0, 0):
        return output * window.stride, window.size
    skipped, count = taps_within(kernel, window, output, 0, sweep.length)
    return output * window.stride - window.pad[0] + skipped * window.dilation, count


def _taps(kernel: Kernel, sweep: Sweep, output: Index, state: list[SsaValue]) -> Iterator[tuple[Index, Index]]:
    """A loop over one output's window, giving the number and the input cell of each step."""
    first, count = window_at(kernel, sweep, output)
    for tap in kernel.loop(0, count, 1, state, entered=sweep.fewest > 0):
        yield tap, first + tap * sweep.window.dilation


def window_cells(
    kernel: Kernel, sweeps: Sequence[Sweep], outputs: Sequence[Index], state: list[SsaValue]
) -> Iterator[list[tuple[Index, Index]]]:
    """Nested loops over a window on several axes, in row-major order."""
    if not sweeps:
        yield []
        return
    for step in _taps(kernel, sweeps[0], outputs[0], state):
        for rest in window_cells(kernel, sweeps[1:], outputs[1:], state):
            yield [step, *rest]


def output_rows(kernel: Kernel, sweeps: Sequence[Sweep], span: tuple[Index, Index]) -> Iterator[list[Index]]:
    """Nested loops over the outputs of several axes. `span` limits the first."""
    if not sweeps:
        yield []
        return
    for output in kernel.over(span):
        for rest in output_rows(kernel, sweeps[1:], (0, sweeps[1].outputs if sweeps[1:] else 1)):
            yield [output, *rest]
