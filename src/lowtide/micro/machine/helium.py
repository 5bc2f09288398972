"""Helium: eight vectors of 128 bits, and dot products that add into general registers."""

from __future__ import annotations

from collections.abc import Sequence

from lowtide.ir.memory import ceil_div
from lowtide.ir.types import INT8, INT16, INT32, UINT8, DType
from lowtide.kernels.emit.formats import stored_element
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import WORD, Code
from lowtide.micro.machine.dsp import Cells, Dsp, reduced

_VECTOR_BYTES = 16
_LANES = 8
_LOAD_REACH = 512  # bytes from its base register
_FREE_VECTORS = 6  # beside two of weights
_EVEN: list[int | None] = [0, 2, 4, 6]
_ODD: list[int | None] = [1, 3, 5, 7]
_INTERLEAVED: list[int | None] = [0, 4, 1, 5, 2, 6, 3, 7]


def _mve(code: Code, name: str, result: SsaValue, *arguments: SsaValue | int) -> SsaValue:
    return code.intrinsic(f"llvm.arm.mve.{name}", result.element, result.lanes, [code.number(it) for it in arguments])


def _mask(code: Code, count: int, lanes: int) -> SsaValue:
    return code.vector([lane < count for lane in range(lanes)], "i1")


def _load(code: Code, pointer: SsaValue, element: str, lanes: int, count: int, align: int) -> SsaValue:
    if count == lanes:
        return code.get(pointer, element, lanes, align)
    zeros = code.constant(0, element, lanes)
    arguments = [pointer, code.number(align), _mask(code, count, lanes), zeros]
    return code.intrinsic(f"llvm.masked.load.{zeros.suffix}.p0", element, lanes, arguments)


def _store(code: Code, pointer: SsaValue, vector: SsaValue, count: int, align: int) -> None:
    if count == vector.lanes:
        code.put(pointer, vector, align)
    else:
        mask = _mask(code, count, vector.lanes)
        code.call(f"llvm.masked.store.{vector.suffix}.p0", vector, pointer, code.number(align), mask)


def _widened(halfwords: SsaValue) -> Cells:
    pairs = halfwords.bitcast("i32", _LANES // 2)
    return [pairs << 16 >> 16, pairs >> 16]


class Helium(Dsp):
    """A single cell is left to the general registers."""

    name = "Helium"
    lanes = _LANES
    unrolling = 2
    depthwise_pixels = 2
    has_loop_instructions = True  # which LLVM does not use in a loop that pins a value

    def load(self, code: Code, pointer: SsaValue, dtype: DType, count: int) -> Cells:
        if count == 1:
            return super().load(code, pointer, dtype, count)
        vector = _load(code, pointer, stored_element(dtype), _LANES, count, dtype.itemsize)
        if dtype == INT32:
            return [vector.shuffle(None, _EVEN), vector.shuffle(None, _ODD)]
        return _widened(vector.convert("zext" if dtype == UINT8 else "sext", "i16"))

    def store(self, code: Code, pointer: SsaValue, cells: Cells, dtype: DType, count: int, zero: int = 0) -> None:
        if count == 1:
            return super().store(code, pointer, cells, dtype, count, zero)
        if zero and dtype != INT8:
            cells, zero = [half + zero for half in cells], 0
        if dtype == INT32:
            return _store(code, pointer, cells[0].shuffle(cells[1], _INTERLEAVED), count, WORD)
        narrow = SsaValue(code, "i16", _LANES, "undef")
        for top, half in enumerate(cells):
            narrow = _mve(code, "vqmovn.v8i16.v4i32", narrow, narrow, half, 0, 0, top)
        if dtype == INT8:
            narrow = narrow.apply("sadd.sat", zero) if zero else narrow
            unused = SsaValue(code, "i8", _VECTOR_BYTES, "undef")
            narrow = _mve(code, "vqmovn.v16i8.v8i16", unused, unused, narrow, 0, 0, 0)
            narrow = narrow.bitcast("i16", _LANES).convert("trunc", "i8")
        return _store(code, pointer, narrow, count, dtype.itemsize)

    def multiply_high(self, code: Code, a: SsaValue, b: SsaValue) -> SsaValue:
        return _mve(code, "vrmulh.v4i32", a, a, b, 0) if a.lanes else super().multiply_high(code, a, b)

    def look_up(self, code: Code, table: SsaValue, index: SsaValue) -> SsaValue:
        if not index.lanes:
            return super().look_up(code, table, index)
        return _mve(code, "vldr.gather.offset.v4i32.p0.v4i32", index, table, index, 32, 2, 0)

    def tile(self, pixels: int, is_wide: bool) -> tuple[int, int]:
        # Sums go to even registers only, of which six are free.
        return (min(pixels, 2), 2) if is_wide else (1, 4) if pixels == 1 else (3, 2)

    def step(self, dtype: DType) -> int:
        return _VECTOR_BYTES // dtype.itemsize

    def unrolled_steps(self, steps: int, channels: int) -> int:
        turns = ceil_div(steps, _LOAD_REACH // (_VECTOR_BYTES * channels))
        return steps // turns

    def held_steps(self, wanted: int) -> int:
        return wanted if wanted <= _FREE_VECTORS else _FREE_VECTORS - 1

    def patch_dtype(self, dtype: DType, pixels: int) -> DType:
        return dtype

    def term_order(self, dtype: DType, is_by_words: bool) -> Sequence[int]:
        return range(self.step(dtype))

    def activations(self, code: Code, pointer: SsaValue, dtype: DType, align: int) -> list[SsaValue]:
        return [code.get(pointer, stored_element(dtype), self.step(dtype), align)]

    def weights(self, code: Code, pointer: SsaValue, dtype: DType) -> list[SsaValue]:
        return [code.get(pointer, "i8", self.step(dtype), WORD).convert("sext", stored_element(dtype))]

    def multiply_add(self, code: Code, total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
        if total.element == "i32":
            return _mve(code, f"vmldava.{left.suffix}", total, 0, 0, 0, total, left, right)
        return total + reduced("add", left.convert("sext", "i64") * right.convert("sext", "i64"))

    def copy(self, code: Code, target: SsaValue, source: SsaValue, size: int, align: int) -> None:
        if size < _VECTOR_BYTES:
            return super().copy(code, target, source, size, align)
        for start in range(0, size, _VECTOR_BYTES):
            start = min(start, size - _VECTOR_BYTES)  # the last vector overlaps the one before
            aligned = 1 if start % WORD else align
            code.put(code.at(target, start), code.fetch(code.at(source, start), "i8", _VECTOR_BYTES, aligned), aligned)
        return None

    def depthwise_operand(self, code: Code, pointer: SsaValue, dtype: DType, count: int) -> SsaValue:
        if count == 1:
            return super().depthwise_operand(code, pointer, dtype, count)
        return _load(code, pointer, stored_element(dtype), _LANES, count, dtype.itemsize).convert("sext", "i16")

    def depthwise_add(
        self, code: Code, totals: Cells, factors: Sequence[tuple[SsaValue, SsaValue]], dtype: DType
    ) -> Cells:
        if len(totals) == 1:
            return super().depthwise_add(code, totals, factors, dtype)
        if dtype == INT16:
            for pair in factors:
                totals = [
                    total + _mve(code, "vmull.v4i32.v8i16", total, *pair, 0, top) for top, total in enumerate(totals)
                ]
            return totals
        # Two products of bytes fit a halfword, so only their sum is widened.
        first, *others = (activation * weight for activation, weight in factors)
        pairs = sum(others, first).bitcast("i32", _LANES // 2)
        # The high half of twice the product by 2**15 is the odd halfword: a shift and an addition in one.
        return [totals[0] + (pairs << 16 >> 16), _mve(code, "vqdmlah.v4i32", pairs, totals[1], pairs, 1 << 15)]
