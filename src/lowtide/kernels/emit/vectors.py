"""A function that computes on vectors, in the way that suits its processor."""

from __future__ import annotations

from collections.abc import Iterator

from lowtide.ir.dims import Dim
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.lanes import first_lanes
from lowtide.kernels.ssa.values import Index, Offset, SsaValue

_WORD_BITS = 64


def _bits(element: str) -> int:
    return 32 if element == "float" else int(element[1:])


class VectorBuilder(FunctionBuilder):
    """`lanes` is the length of its vectors."""

    def __init__(self, processor: Processor, lanes: int, *parameters: str) -> None:
        super().__init__(*parameters)
        self.processor, self.lanes = processor, lanes

    def floats(self, number: float) -> SsaValue:
        return self.constant(number, "float", self.lanes)

    def real(self, count: Index) -> SsaValue:
        """A whole number, as a float in every lane."""
        if isinstance(count, int):
            return self.floats(count)
        return self.integer(count).convert("sitofp", "float").splat(self.lanes)

    def mask(self, count: Index) -> SsaValue:
        return first_lanes(self, count, self.lanes)

    def vector_tiles(
        self, size: Dim, tile: int, span: tuple[Index, Index] | None = None, state: list[SsaValue] | None = None
    ) -> Iterator[tuple[Index, Index]]:
        """As `tiles`, for an axis along the lanes. A dynamic remainder goes by vectors, whose lengths are dynamic."""
        if isinstance(size, int):
            yield from self.tiles(size, tile, span, state)
            return
        start, stop = span or (0, size)
        rest = yield from self.whole_tiles(size, tile, (start, stop), state)
        yield from self.partial_vectors(rest, stop, state)

    def partial_vectors(self, start: Index, stop: Index, state: list[SsaValue] | None) -> Iterator[tuple[Index, Index]]:
        """A loop over the start and the dynamic length of each vector."""
        for index in self.loop(start, stop, self.lanes, state):
            yield index, self.smaller(Offset(self.integer(stop)) - index, self.lanes)

    def vector_lengths(self, count: Index) -> list[Index]:
        """Of the vectors of one of `vector_tiles`."""
        if not isinstance(count, int):
            return [count]
        return [min(self.lanes, count - start) for start in range(0, count, self.lanes)]

    def _is_masked(self, count: int, element: str, *, stores: bool) -> bool:
        return count.bit_count() > 1 and self.processor.isa.masks(_bits(element) // 8, stores=stores)

    def read_masked(self, place: SsaValue, element: str, mask: SsaValue) -> SsaValue:
        """From a pointer, or from a vector of them. The other lanes are zero, and their memory is not touched."""
        zero = self.constant(0, element, self.lanes)
        name = f"llvm.masked.{'gather' if place.lanes else 'load'}.{zero.suffix}.{place.suffix}"
        return self.intrinsic(name, element, self.lanes, [place, self.constant(1, "i32"), mask, zero])

    def write_masked(self, place: SsaValue, vector: SsaValue, mask: SsaValue) -> None:
        name = f"llvm.masked.{'scatter' if place.lanes else 'store'}.{vector.suffix}.{place.suffix}"
        self.call(name, vector, place, self.constant(1, "i32"), mask)

    def read_run(self, pointer: SsaValue, element: str, count: Index) -> SsaValue:
        """`count` consecutive elements, touching nothing beyond them. The other lanes are zero."""
        if count == self.lanes:
            return self.read(pointer, element, self.lanes)
        if not isinstance(count, int) or self._is_masked(count, element, stores=False):
            return self.read_masked(pointer, element, self.mask(count))
        bits = count * _bits(element)
        if count.bit_count() == 1 and bits <= _WORD_BITS:
            # As one integer. LLVM widens a short vector by joining it to many others, and aborts if it then
            # permutes, with AVX-512, a register of more than four such parts.
            words = self.constant(0, f"i{bits}", self.lanes // count)
            return words.with_lane(0, self.read(pointer, words.element)).bitcast(element, self.lanes)
        part = self.read(pointer, element, count)
        return part.shuffle(part.like(0), [min(lane, count) for lane in range(self.lanes)])

    def write_run(self, pointer: SsaValue, vector: SsaValue, count: Index) -> None:
        if not isinstance(count, int) or (count < self.lanes and self._is_masked(count, vector.element, stores=True)):
            self.write_masked(pointer, vector, self.mask(count))
        else:
            self.store(pointer, vector.shuffle(None, list(range(count))))

    def prefetch(self, pointer: SsaValue) -> None:
        """Into the core's private cache. An address outside every buffer is harmless."""
        access, locality, data = (self.constant(number, "i32") for number in (0, 2, 1))
        self.call("llvm.prefetch.p0", pointer, access, locality, data)

    def maximum(self, a: SsaValue, b: SsaValue) -> SsaValue:
        """NaN wins."""
        return self.processor.isa.maximum(a, b) if a.is_float else a.apply("smax", b)

    def minimum(self, a: SsaValue, b: SsaValue) -> SsaValue:
        return self.processor.isa.minimum(a, b) if a.is_float else a.apply("smin", b)


def builder_of(value: SsaValue) -> VectorBuilder:
    assert isinstance(value.code, VectorBuilder)
    return value.code
