"""The stages that find cells by comparing them: extremes, sorting, and the places of a pool's maxima."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lowtide.kernels.place.views import View
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import WORD
from lowtide.micro.emit.formulas import read_real
from lowtide.micro.emit.kernel import Kernel
from lowtide.micro.emit.pools import BIN_BYTES, read_bin
from lowtide.micro.plan.stages import Extreme, PoolIndices, Sort, byte_strides


def _read(kernel: Kernel, source: View, pointer: SsaValue) -> SsaValue:
    if source.quant:
        return kernel.isa.load(kernel, pointer, source.dtype, 1)[0]
    return read_real(kernel, source, pointer).lane(0)


def _write(kernel: Kernel, pointer: SsaValue, position: SsaValue) -> None:
    kernel.put(pointer, position.convert("zext", "i64"), WORD)


def _or_only_nan(wins: SsaValue, value: SsaValue, other: SsaValue) -> SsaValue:
    return wins | (value.is_nan() & ~other.is_nan()) if value.is_float else wins


def emit_extreme(kernel: Kernel, plan: Extreme) -> None:
    source = plan.source
    for target, first in kernel.cells([kernel.stage.target, source], source.rank - 1):
        state, steps = [_read(kernel, source, first), kernel.number(0)], [byte_strides(source)[-1], 1]
        for pointer, index in kernel.walk(source.sizes[-1], [first, kernel.number(0)], steps, state):
            value, best = _read(kernel, source, pointer), state[0]
            wins = _or_only_nan(value > best if plan.kind == "max" else value < best, value, best)
            state[:] = wins.select(value, best), wins.select(index, state[1])
        _write(kernel, target, state[1])


class _Heap:
    """Of positions in one line, kept in the target. Its top is the one that sorts last."""

    def __init__(self, kernel: Kernel, plan: Sort, target: SsaValue, source: SsaValue) -> None:
        self.kernel, self.plan, self.target, self.source = kernel, plan, target, source

    def _slot(self, place: SsaValue) -> SsaValue:
        return self.kernel.at(self.target, place * byte_strides(self.kernel.stage.target)[-1])

    def __getitem__(self, place: SsaValue) -> SsaValue:
        return self.kernel.fetch(self._slot(place), "i32", align=WORD)

    def __setitem__(self, place: SsaValue, position: SsaValue) -> None:
        _write(self.kernel, self._slot(place), position)

    def precedes(self, one: SsaValue, other: SsaValue) -> SsaValue:
        kernel, source = self.kernel, self.plan.source
        a, b = (_read(kernel, source, kernel.at(self.source, it * byte_strides(source)[-1])) for it in (one, other))
        a, b = (a, b) if self.plan.descending else (b, a)
        return _or_only_nan(a > b, a, b) | (~_or_only_nan(b > a, b, a) & (one < other))

    def sink(self, position: SsaValue, start: SsaValue, size: SsaValue) -> None:
        """Put a position at `start`, or as far below as it belongs."""
        kernel, place = self.kernel, [start]
        with kernel.repeat(place) as again:
            left, state = place[0] * 2 + 1, [place[0], kernel.constant(0, "i1")]
            with kernel.when(left < size, state):
                right = (left + 1).apply("smin", size - 1)
                child = self.precedes(self[left], self[right]).select(right, left)
                with kernel.when(self.precedes(position, later := self[child]), state):
                    self[place[0]] = later
                    state[:] = child, kernel.constant(1, "i1")
            place[0] = state[0]
            again.append(state[1])
        self[place[0]] = position


def emit_sort(kernel: Kernel, plan: Sort) -> None:
    """A heap sort, which keeps only as many positions as are wanted."""
    count, length, top = kernel.stage.target.sizes[-1], plan.source.sizes[-1], kernel.number(0)
    size = kernel.number(count)
    for starts in kernel.cells([kernel.stage.target, plan.source], plan.source.rank - 1):
        heap = _Heap(kernel, plan, *starts)
        for (place,) in kernel.walk(count, [size - 1], [-1]):
            heap.sink(place, place, size)
        for (position,) in kernel.walk(length - count, [size], [1]):
            with kernel.when(heap.precedes(position, heap[top])):
                heap.sink(position, top, size)
        for (end,) in kernel.walk(count - 1, [size - 1], [-1]):
            displaced, heap[end] = heap[end], heap[top]
            heap.sink(displaced, top, end)


_Bin = tuple[SsaValue, SsaValue | int]


def emit_pool_indices(kernel: Kernel, plan: PoolIndices) -> None:
    source, target, count = plan.source, kernel.stage.target, len(plan.bins)
    lengths, strides = source.sizes[-count:], byte_strides(source)[-count:]

    def outputs(place: SsaValue, bins: Sequence[_Bin]) -> Iterator[tuple[SsaValue, Sequence[_Bin]]]:
        if (axis := len(bins)) == count:
            yield place, bins
            return
        moving, steps = [place, kernel.pointer(plan.tables[axis])], [byte_strides(target)[axis - count], BIN_BYTES]
        for inner, entry in kernel.walk(target.sizes[axis - count], moving, steps):
            yield from outputs(inner, [*bins, read_bin(kernel, plan.bins[axis], entry)])

    def window(cell: Sequence[SsaValue], bins: Sequence[_Bin], state: list[SsaValue]) -> Iterator[Sequence[SsaValue]]:
        """A loop over the pointer and the index of each cell."""
        if not bins:
            yield cell
            return
        axis, (first, taps) = count - len(bins), bins[0]
        moving = [kernel.at(cell[0], first * strides[axis]), cell[1] * lengths[axis] + first]
        dilation = plan.bins[axis].dilation
        for inner in kernel.walk(taps, moving, [strides[axis] * dilation, dilation], state):
            yield from window(inner, bins[1:], state)

    for place, start in kernel.cells([target, source], source.rank - count):
        for output, bins in outputs(place, []):
            corner = kernel.number(0)
            for length, (first, _) in zip(lengths, bins, strict=True):
                corner = corner * length + first
            state = [kernel.number(-(2**31)) if source.quant else kernel.constant(float("-inf"), "float"), corner]
            for pointer, index in window([start, kernel.number(0)], bins, state):
                value = _read(kernel, source, pointer)
                wins = (value > state[0]) | value.is_nan() if value.is_float else value > state[0]
                state[:] = wins.select(value, state[0]), wins.select(index, state[1])
            _write(kernel, output, state[1])
