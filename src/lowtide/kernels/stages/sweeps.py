"""Walking windows over an image: what pooling and depthwise convolution share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.ir import Window
from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.emit.values import Index, Value
from lowtide.kernels.views import table


@dataclass
class Stretch:
    """`repeats` consecutive tiles of outputs, from `output` on, that read the same pattern of cells.

    The first tile's cells count from `cell`, and each further one's from `advance` more. `firsts` and `counts` give
    each output's cells. The padded ends of a row are stretches of their own, so no tile checks a bound.
    """

    output: int
    cell: int
    firsts: list[int]
    counts: list[int]
    repeats: int = 1
    advance: int = 0

    @property
    def outputs(self) -> int:
        return len(self.firsts)

    def tiles(self, kernel: Kernel, span: tuple[Index, Index], tile: int) -> Iterator[tuple[Index, Index]]:
        """The first output and first cell of each of its tiles within a span that counts tiles."""
        own = self.output // tile
        for index in kernel.loop(kernel.larger(span[0], own), kernel.smaller(span[1], own + self.repeats)):
            turn = index - own if self.repeats > 1 else 0
            yield turn * tile + self.output, turn * self.advance + self.cell


def stretches(window: Window, length: int, tile: int, detail: np.ndarray) -> list[Stretch]:
    """Cut a row of outputs into tiles and group those that are alike, in their cells and in `detail`."""
    firsts, counts = window.cells(length)
    result: list[Stretch] = []
    for output in range(0, len(firsts), tile):
        part = slice(output, output + tile)
        cell = int(firsts[part].min())
        new = Stretch(output, cell, (firsts[part] - cell).tolist(), counts[part].tolist())
        old = result[-1] if result else None
        if (
            old
            and (old.firsts, old.counts) == (new.firsts, new.counts)
            and np.array_equal(detail[part], detail[old.output : old.output + tile])
            and (old.repeats == 1 or cell == old.cell + old.repeats * old.advance)
        ):
            old.advance = (cell - old.cell) // old.repeats
            old.repeats += 1
        else:
            result.append(new)
    return result


def even_tile(size: int, largest: int, multiple: int = 1) -> int:
    """A tile, no larger than `largest`, that cuts `size` into nearly equal parts."""
    parts = -(-size // largest)
    return min(-(-size // (parts * multiple)) * multiple, largest)


class Column:
    """A per-output integer, read from a table when it is not a linear function of the output."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values.astype(np.int64)
        steps = np.diff(self.values)
        self.step = int(steps[0]) if len(steps) else 0
        self.table = None if (steps == self.step).all() else table(self.values)

    def at(self, kernel: Kernel, output: Index) -> Index:
        if self.table is None:
            return output * self.step + int(self.values[0])
        return kernel.word(kernel.pointer(self.table), output)


class Sweep:
    """A window on an axis that a kernel walks at run time."""

    def __init__(self, axis: int, window: Window, length: int) -> None:
        self.axis, self.window, self.length = axis, window, length
        firsts, counts = window.cells(length)
        self.first, self.count = Column(firsts), Column(counts)
        self.outputs, self.fewest, self.most = len(counts), int(counts.min()), int(counts.max())

    def taps(self, kernel: Kernel, output: Index, state: list[Value]) -> Iterator[tuple[Index, Index]]:
        """A loop over one output's window, giving the number and the input cell of each step."""
        first = self.first.at(kernel, output)
        for tap in kernel.loop(0, self.count.at(kernel, output), 1, state, entered=self.fewest > 0):
            yield tap, first + tap * self.window.dilation


def window_cells(
    kernel: Kernel, sweeps: Sequence[Sweep], outputs: Sequence[Index], state: list[Value]
) -> Iterator[list[tuple[Index, Index]]]:
    """Nested loops over a window on several axes, in row-major order."""
    if not sweeps:
        yield []
        return
    for step in sweeps[0].taps(kernel, outputs[0], state):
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
