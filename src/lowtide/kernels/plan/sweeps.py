"""Walking windows over an image: what pooling and depthwise convolution share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.ir import Adaptive, Sliding, Window
from lowtide.ir.dims import Dim, lower_bound, upper_bound, usual
from lowtide.ir.memory import ceil_div
from lowtide.kernels.place.views import lookup_table
from lowtide.kernels.plan.stage import BinReach, Reach, WorkAxis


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

    def windows(self, dilation: int) -> list[range]:
        """Each output's cells."""
        return [range(a, a + n * dilation, dilation) for a, n in zip(self.firsts, self.counts, strict=True)]

    def cells(self, dilation: int) -> list[int]:
        """Those of all outputs, in order."""
        return sorted(set().union(*self.windows(dilation)))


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


def whole_windows(window: Sliding, outputs: int) -> Stretch:
    """The pattern of a tile that meets no padding."""
    return Stretch(0, 0, [output * window.stride for output in range(outputs)], [window.size] * outputs)


@dataclass(frozen=True)
class RowTiling:
    """How the outputs of a window's innermost axis are unrolled. Its work axis counts tiles of `tile` outputs.

    A static row has its `stretches`. A dynamic one has none: it takes `wide` tiles at once where they meet no padding,
    and elsewhere one at a time, with a check of every cell.
    """

    tile: int
    stretches: Sequence[Stretch] = ()
    wide: int = 1

    def work(self, axis: int, outputs: Dim, *, is_shared: bool) -> WorkAxis:
        tiles = ceil_div(outputs, self.tile)
        return WorkAxis("tiles", (axis,), tiles, granule=self.wide if is_shared else upper_bound(tiles), unit=self.tile)


def even_tile(size: int, largest: int, multiple: int = 1) -> int:
    """A tile, no larger than `largest`, that cuts `size` into nearly equal parts."""
    parts = ceil_div(size, largest)
    return min(ceil_div(size, parts * multiple) * multiple, largest)


class Column:
    """A per-output integer, read from a table when it is not a linear function of the output."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values.astype(np.int64)
        steps = np.diff(self.values)
        self.step = int(steps[0]) if len(steps) else 0
        self.table = None if (steps == self.step).all() else lookup_table(self.values)


class Sweep:
    """A window on an axis that a kernel walks at run time. Each window has from `fewest` to `most` cells.

    A static one has `columns`: each output's first cell, and its count of them.
    """

    def __init__(self, axis: int, window: Window, length: Dim) -> None:
        self.axis, self.window, self.length, self.outputs = axis, window, length, window.output_size(length)
        self.columns: tuple[Column, Column] | None = None
        if isinstance(length, int) and isinstance(self.outputs, int):
            firsts, counts = window.cells(length)
            self.columns = Column(firsts), Column(counts)
            self.fewest, self.most = int(counts.min()), int(counts.max())
        elif isinstance(window, Adaptive):
            self.fewest, self.most = 1, ceil_div(upper_bound(length), max(lower_bound(self.outputs), 1)) + 1
        else:
            meets_data = window.dilation == 1 and max(window.pad) < window.size
            self.fewest, self.most = window.size if window.pad == (0, 0) else int(meets_data), window.size

    @property
    def usual_cells(self) -> int:
        if self.columns or isinstance(self.window, Sliding):
            return self.most
        return ceil_div(usual(self.length), usual(self.outputs))

    @property
    def reach(self) -> Reach | BinReach:
        if isinstance(window := self.window, Adaptive):
            return BinReach(self.axis, self.axis, window.outputs)
        return Reach(self.axis, self.axis, window.span, window.stride, window.pad[0])
