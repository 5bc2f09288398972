"""The code of short Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from lowtide.ir.fourier import roots_of_unity
from lowtide.ir.types import FLOAT32
from lowtide.kernels.emit.kernel import Kernel, offset_of
from lowtide.kernels.emit.walks import nest
from lowtide.kernels.place.operators import radices
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.spectra import ButterfliesPlan
from lowtide.kernels.ssa.lanes import transpose
from lowtide.kernels.ssa.values import Index, SsaValue


@dataclass(frozen=True)
class _Complex:
    real: SsaValue
    imag: SsaValue

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: _Complex) -> _Complex:
        real = self.real.fma(other.real, -(self.imag * other.imag))
        return _Complex(real, self.real.fma(other.imag, self.imag * other.real))

    def each(self, change: Callable[[SsaValue], SsaValue]) -> _Complex:
        return _Complex(change(self.real), change(self.imag))

    def scaled(self, factor: float) -> _Complex:
        return _Complex(self.real * factor, self.imag * factor)

    def plus(self, other: _Complex, factor: float) -> _Complex:
        return _Complex(other.real.fma(factor, self.real), other.imag.fma(factor, self.imag))

    def exchanged(self) -> _Complex:
        """With its parts exchanged before and after, a transform is the inverse one."""
        return _Complex(self.imag, self.real)

    def turned(self, root: complex) -> _Complex:
        if root == 1:
            return self
        if root == -1j:
            return _Complex(self.imag, -self.real)
        return self * _Complex(self.real.like(root.real), self.real.like(root.imag))


def _butterfly(points: Sequence[_Complex]) -> list[_Complex]:
    """The transform of a few points, in each lane."""
    count, half = len(points), len(points) // 2
    roots: list[complex] = roots_of_unity(np.arange(count), count).tolist()
    if count == 1:
        return list(points)
    if count % 2 == 0:
        odds = (point.turned(root) for point, root in zip(_butterfly(points[1::2]), roots, strict=False))
        pairs = list(zip(_butterfly(points[::2]), odds, strict=True))
        return [even + odd for even, odd in pairs] + [even - odd for even, odd in pairs]
    # Opposite points have conjugate factors, and so do opposite frequencies.
    sums, gaps = zip(*((points[at] + points[-at], points[at] - points[-at]) for at in range(1, half + 1)), strict=True)
    result = [reduce(add, sums, points[0])] * count
    for frequency in range(1, half + 1):
        factors = [roots[frequency * at % count] for at in range(1, half + 1)]
        cosines, sines = points[0].plus(sums[0], factors[0].real), gaps[0].scaled(factors[0].imag)
        for total, gap, factor in zip(sums[1:], gaps[1:], factors[1:], strict=True):
            cosines, sines = cosines.plus(total, factor.real), sines.plus(gap, factor.imag)
        result[frequency], result[-frequency] = cosines - sines.turned(-1j), cosines + sines.turned(-1j)
    return result


@dataclass(frozen=True)
class _Planes:
    """Where the real parts lie, and where the imaginary."""

    kernel: Kernel
    real: SsaValue
    imag: SsaValue

    @staticmethod
    def of(kernel: Kernel, view: View, offset: Index = 0) -> _Planes:
        return _Planes(kernel, kernel.pointer(view, offset), kernel.pointer(view, offset + view.strides[-2]))

    def _at(self, index: Index) -> _Complex:
        return _Complex(self.real, self.imag).each(lambda start: self.kernel.address(start, index, FLOAT32.itemsize))

    def load(self, index: Index) -> _Complex:
        return self._at(index).each(lambda place: self.kernel.load(place, "float", self.kernel.lanes))

    def read(self, index: Index, count: int) -> _Complex:
        """From memory that the kernel does not write, and no further than `count`."""
        return self._at(index).each(lambda place: self.kernel.read_run(place, "float", count))

    def spread(self, index: Index) -> _Complex:
        return self._at(index).each(lambda place: self.kernel.read(place, "float").splat(self.kernel.lanes))

    def write(self, index: Index, value: _Complex, count: int) -> None:
        places = self._at(index)
        self.kernel.write_run(places.real, value.real, count)
        self.kernel.write_run(places.imag, value.imag, count)


_Source = Callable[[Index], _Complex]  # gives a row of the matrix of points
_Sink = Callable[[Index, _Complex, int], None]  # takes so many frequencies, from this one on


class _Transformer:
    def __init__(self, kernel: Kernel, plan: ButterfliesPlan) -> None:
        self.kernel, self.plan, self.lanes, self.points = kernel, plan, kernel.lanes, plan.height * plan.width
        self._rooms = [_Planes(kernel, self._plane(), self._plane()) for _ in range(2)]

    def _plane(self) -> SsaValue:
        """With a vector to spare on each side."""
        vector = self.lanes * FLOAT32.itemsize
        return self.kernel.address(self.kernel.stack((self.plan.height + 2) * vector), vector)

    def _next_room(self) -> _Planes:
        self._rooms.reverse()
        return self._rooms[0]

    def _pass(self, source: _Source, radix: int, done: int) -> _Source:
        """One of Stockham's, after others whose radices multiply to `done`."""
        kernel, room, groups = self.kernel, self._next_room(), self.plan.height // done // radix
        for group in kernel.loop(0, groups):
            for at in kernel.loop(0, done):
                points = _butterfly([source((group + groups * term) * done + at) for term in range(radix)])
                for term, point in enumerate(points):
                    roots = _Planes.of(kernel, self.plan.roots)
                    value = point * roots.spread(group * (term * done)) if term and groups > 1 else point
                    room.write(((group * radix + term) * done + at) * self.lanes, value, self.lanes)
        return lambda row: room.load(row * self.lanes)

    def _columns(self, source: _Source) -> _Source:
        done = 1
        for radix in radices(self.plan.height):
            source, done = self._pass(source, radix, done), done * radix
        return source

    def _rows(self, source: _Source, sink: _Sink) -> None:
        plan, turns = self.plan, _Planes.of(self.kernel, self.plan.turns)
        for first, count in self.kernel.tiles(plan.height, self.lanes):
            rows = [source(first + at) * turns.read((first + at) * self.lanes, self.lanes) for at in range(count)]
            columns = map(_Complex, transpose([it.real for it in rows]), transpose([it.imag for it in rows]))
            for at, value in enumerate(_butterfly(list(columns)[: plan.width])):
                sink(first + at * plan.height, value, count)

    def _mirror(self, room: _Planes, count: int, share: float, sink: _Sink) -> None:
        """Combines each of the first `count` frequencies with the conjugate of its opposite."""
        mirrors, backward = _Planes.of(self.kernel, self.plan.mirrors), list(range(self.lanes))[::-1]
        for first, length in self.kernel.tiles(count, self.lanes):
            own = room.load(first)
            opposite = room.load(self.points - self.lanes + 1 - first).each(lambda it: it.shuffle(None, [*backward]))
            opposite = _Complex(opposite.real, -opposite.imag)
            sink(first, ((own - opposite) * mirrors.read(first, self.lanes)).plus(own + opposite, share), length)

    def complex(self, x: _Planes, output: _Planes) -> None:
        self._rows(self._columns(lambda row: x.read(row * self.plan.width, self.plan.width)), output.write)

    def from_real(self, x: _Planes, output: _Planes) -> None:
        """Even samples are the real parts, and odd ones the imaginary."""
        width = self.plan.width

        def source(row: Index) -> _Complex:
            starts = (self.kernel.address(x.real, (row * 2 + half) * width, FLOAT32.itemsize) for half in range(2))
            low, high = (self.kernel.read_run(start, "float", width) for start in starts)
            cells = [*range(width), *range(self.lanes, self.lanes + width)]
            return _Complex(*(low.shuffle(high, [*cells[odd::2], *[None] * (self.lanes - width)]) for odd in range(2)))

        columns, room = self._columns(source), self._next_room()
        self._rows(columns, room.write)
        room.write(self.points, room.load(0), 1)
        self._mirror(room, self.points + 1, 0.5, output.write)

    def to_real(self, x: _Planes, output: _Planes) -> None:
        kernel, width, spectrum, room = self.kernel, self.plan.width, self._next_room(), self._next_room()
        for first, count in kernel.tiles(self.points, self.lanes):
            spectrum.write(first, x.read(first, count), self.lanes)
        for end in (0, self.points):  # their imaginary parts are ignored
            spectrum.write(end, _Complex(x.read(end, 1).real, kernel.floats(0)), 1)
        self._mirror(spectrum, self.points, 1, lambda first, value, _: room.write(first, value, self.lanes))

        def sink(first: Index, value: _Complex, count: int) -> None:
            cells: list[int | None] = [lane + odd for lane in range(self.lanes) for odd in (0, self.lanes)]
            for start in range(0, 2 * count, self.lanes):
                samples = value.imag.shuffle(value.real, cells[start : start + self.lanes])
                place = kernel.address(output.real, first * 2 + start, FLOAT32.itemsize)
                kernel.write_run(place, samples, min(2 * count - start, self.lanes))

        self._rows(self._columns(lambda row: room.load(row * width).exchanged()), sink)


def emit_butterflies(kernel: Kernel, plan: ButterfliesPlan) -> None:
    transform = getattr(_Transformer(kernel, plan), plan.kind)
    for row, _ in nest(kernel, plan.loops, {}):
        transform(*(_Planes.of(kernel, view, offset_of(view, row)) for view in (plan.x, plan.output)))
