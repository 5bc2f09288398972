"""The code of a depthwise convolution of bytes."""

from __future__ import annotations

from typing import NamedTuple

from lowtide.ir.dims import static
from lowtide.ir.memory import ceil_div
from lowtide.kernels.emit.formulas import store_sums
from lowtide.kernels.emit.kernel import Kernel, VectorSite, offset_of
from lowtide.kernels.plan.byte_depthwise import LINES, ByteDepthwisePlan
from lowtide.kernels.ssa.values import Index, Offset, SsaValue

_BLOCK_BYTES = 16  # the cheap shuffles keep within blocks of a register this long
_TEMPORARIES = 8


def _zipped(a: SsaValue, b: SsaValue, element: str) -> list[SsaValue]:
    """In each block, the lower halves of both interleaved, and then the upper halves."""
    per_lane = 32 // int(element[1:])
    count, block = a.lanes * per_lane, min(_BLOCK_BYTES // 4, a.lanes) * per_lane
    picks = [at // block * block + at % block // 2 + at % 2 * count for at in range(count)]
    first, second = (it.bitcast(element, count) for it in (a, b))
    return [first.shuffle(second, [at + half for at in picks]).bitcast("i32", a.lanes) for half in (0, block // 2)]


def _interleaved(lines: list[SsaValue]) -> list[SsaValue]:
    """From up to four registers of channels, four vectors in which a lane has one channel's byte of each."""
    lanes = lines[0].lanes
    blocks = lanes * 4 // _BLOCK_BYTES
    # Zipping takes a quarter of each block, so each vector's channels are first dealt out among the blocks.
    dealt = [line.shuffle(None, [at % LINES * blocks + at // LINES for at in range(lanes)]) for line in lines]
    a, b, c, d = [*dealt, *[lines[0].like(0)] * (LINES - len(lines))]
    pairs = zip(_zipped(a, b, "i8"), _zipped(c, d, "i8"), strict=True)
    return [vector for upper, lower in pairs for vector in _zipped(upper, lower, "i16")]


class _Line(NamedTuple):
    """Where a line of the window has its first cell, and the bytes to its next. In the padding, it stays put."""

    start: SsaValue
    stride: SsaValue


class _Block:
    """One line of outputs, in `count` channels from `channel`."""

    def __init__(self, kernel: Kernel, plan: ByteDepthwisePlan, image: Index, row: Index, channel: Index, count: int):
        self.kernel, self.plan, self.channel, self.count = kernel, plan, channel, count
        self.position = {(0,): image, (2,): row}
        self.vectors, self.groups = ceil_div(count, kernel.lanes), static(plan.taps.shape[2])
        down = plan.windows[0]
        self.lines = [
            self._line(image, row * down.stride - down.pad[0] + tap * down.dilation) for tap in range(down.size)
        ]

    def _line(self, image: Index, row: Index) -> _Line:
        kernel, x = self.kernel, self.plan.x
        is_data = kernel.integer(row).below_unsigned(kernel.integer(x.shape[2]))
        start = kernel.pointer(x, offset_of(x, {(0,): image, (1,): self.channel}) + row * x.strides[2])
        return _Line(
            is_data.select(start, kernel.pointer(self.plan.padding)), is_data.select(kernel.integer(x.strides[3]), 0)
        )

    def _cells(self, column: Index, *, is_data: bool) -> list[SsaValue]:
        """A column of the window, by group of lines and by vector."""
        kernel, at = self.kernel, self.kernel.integer(column)
        places = [kernel.address(line.start, Offset(line.stride * at)) for line in self.lines]
        if not is_data:
            inside = at.below_unsigned(kernel.integer(self.plan.x.shape[3]))
            places = [inside.select(place, kernel.pointer(self.plan.padding)) for place in places]
        lines = [kernel.read_run(place, "i32", self.count // LINES) for place in places]
        groups = (_interleaved(lines[first : first + LINES]) for first in range(0, len(lines), LINES))
        return [cells for group in groups for cells in group[: self.vectors]]

    def _taps(self) -> list[SsaValue]:
        """In the order of the cells: by column, group of lines and vector."""
        kernel, taps, dots = self.kernel, self.plan.taps, self.plan.windows[1].size * self.groups
        first = self.channel * (dots * LINES)
        places = (
            first + (vector * dots + dot) * LINES * kernel.lanes
            for dot in range(dots)
            for vector in range(self.vectors)
        )
        return [kernel.read(kernel.pointer(taps, place), "i32", kernel.lanes) for place in places]

    def _store(self, output: Index, cells: list[SsaValue]) -> None:
        kernel, lanes, taps = self.kernel, self.kernel.lanes, self._taps()
        sites, sums = [], []
        for vector in range(self.vectors):
            total, channel = kernel.constant(0, "i32", lanes), self.channel + vector * lanes
            for cell, tap in zip(cells[vector :: self.vectors], taps[vector :: self.vectors], strict=True):
                total = kernel.processor.isa.integer_microkernel.multiply_add(total, cell, tap)
            scale, offset = (kernel.read_vector(self.plan.affine, channel * 2 + at * lanes) for at in (0, 1))
            sums.append(total.convert("sitofp", "float").fma(scale, offset))
            sites.append(
                VectorSite(self.position | {(1,): channel, (3,): output}, 1, min(lanes, self.count - vector * lanes))
            )
        store_sums(kernel, self.plan.formula, sites, sums, run=len(sites))

    def emit(self) -> None:
        kernel, across, outputs = self.kernel, self.plan.windows[1], self.plan.formula.output.shape[3]
        per_column, shared = self.groups * self.vectors, max(across.size - across.stride, 0)
        if 2 * across.size * per_column + _TEMPORARIES <= kernel.processor.isa.registers:
            self._taps()  # read here, they stay in registers
        kept = [cells for column in range(shared) for cells in self._cells(column - across.pad[0], is_data=False)]
        # From here on, an output's last cells fall in the padding.
        room = kernel.larger(self.plan.x.shape[3] + across.pad[0] - across.size + across.stride, 0)
        inner = kernel.smaller(room // across.stride, outputs) if shared >= across.pad[0] else 0
        for first, end, is_data in ((0, inner, True), (inner, outputs, False)):
            for output in kernel.loop(first, end, 1, kept):
                columns = (output * across.stride - across.pad[0] + tap for tap in range(shared, across.size))
                cells = [*kept, *(cells for column in columns for cells in self._cells(column, is_data=is_data))]
                self._store(output, cells)
                kept[:] = cells[len(cells) - len(kept) :]


def emit_byte_depthwise(kernel: Kernel, plan: ByteDepthwisePlan) -> None:
    images, rows, channels = map(kernel.span, ("images", "rows", "channels"))
    for image in kernel.over(images):
        for row in kernel.over(rows):
            for channel, count in kernel.tiles(static(plan.x.shape[1]), plan.vectors * kernel.lanes, channels):
                _Block(kernel, plan, image, row, channel, count).emit()
