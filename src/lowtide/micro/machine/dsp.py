"""The DSP instructions, which every supported core has: two 16-bit products at once, in the general registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from lowtide.ir.types import INT8, INT16, UINT8, DType
from lowtide.kernels.emit.formats import stored_element
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import WORD, Code

# The 32-bit values of consecutive cells: one scalar, or a vector of the even cells and one of the odd.
Cells: TypeAlias = list[SsaValue]


def saturated(value: SsaValue, low: int, high: int) -> SsaValue:
    return value.apply("smax", low).apply("smin", high)


def reduced(operation: str, value: SsaValue) -> SsaValue:
    """A vector's lanes, combined. A scalar stays as it is."""
    if not value.lanes:
        return value
    return value.code.intrinsic(f"llvm.vector.reduce.{operation}.{value.suffix}", value.element, 0, [value])


class Dsp:
    name = "DSP"
    lanes = 1  # cells that elementwise work takes at once
    unrolling = 4  # of the innermost elementwise loop
    depthwise_pixels = 4
    has_loop_instructions = False

    # Elementwise work

    def load(self, code: Code, pointer: SsaValue, dtype: DType, count: int) -> Cells:
        value = code.get(pointer, stored_element(dtype), align=dtype.itemsize)
        return [value.convert("zext" if dtype == UINT8 else "sext", "i32")]

    def store(self, code: Code, pointer: SsaValue, cells: Cells, dtype: DType, count: int, zero: int = 0) -> None:
        """Add `zero`, and saturate."""
        (value,), limits = cells, np.iinfo(dtype)
        value = value + zero if zero else value
        if dtype.itemsize < WORD:
            value = saturated(value, limits.min, limits.max).convert("trunc", stored_element(dtype))
        code.put(pointer, value, dtype.itemsize)

    def multiply_high(self, code: Code, a: SsaValue, b: SsaValue) -> SsaValue:
        """`a * b / 2**32`, rounded."""
        return ((a.convert("sext", "i64") * b.convert("sext", "i64") + (1 << 31)) >> 32).convert("trunc", "i32")

    def look_up(self, code: Code, table: SsaValue, index: SsaValue) -> SsaValue:
        return code.get(code.at(table, index << 2), "i32", align=WORD)

    # Matrix products

    def tile(self, pixels: int, is_wide: bool) -> tuple[int, int]:
        """The pixels and channels whose sums stay in registers. Wide sums have 64 bits."""
        if is_wide:
            return min(pixels, 2), 2 if pixels == 1 else 1
        return (1, 4) if pixels == 1 else (3, 2)

    def step(self, dtype: DType) -> int:
        """The terms of a sum that `multiply_add` takes."""
        return WORD

    def unrolled_steps(self, steps: int, channels: int) -> int:
        """How many of a sum's steps are written out in each turn of its loop."""
        return steps if steps <= 12 else 8

    def held_steps(self, wanted: int) -> int:
        """How many steps of activations stay in registers from one tile of channels to the next."""
        return 0

    def patch_dtype(self, dtype: DType, pixels: int) -> DType:
        """What activations are best read as. Widening them beforehand pays if there are several pixels."""
        return dtype if pixels == 1 else INT16

    def term_order(self, dtype: DType, is_by_words: bool) -> Sequence[int]:
        """Where a step's weights are among its terms. `is_by_words`: 16-bit terms were widened by `widen_word`."""
        return (0, 1, 2, 3) if dtype == INT8 or is_by_words else (0, 2, 1, 3)

    def even_bytes(self, code: Code, word: SsaValue) -> SsaValue:
        """Bytes 0 and 2, each widened to 16 bits."""
        return code.intrinsic("llvm.arm.sxtb16", "i32", 0, [word])

    def _halves(self, code: Code, word: SsaValue) -> list[SsaValue]:
        return [self.even_bytes(code, it) for it in (word, word.apply("fshr", word, 8))]

    def activations(self, code: Code, pointer: SsaValue, dtype: DType, align: int) -> list[SsaValue]:
        if dtype == INT8:
            return self._halves(code, code.get(pointer, "i32", align=align))
        return [code.get(code.at(pointer, offset), "i32", align=align) for offset in (0, WORD)]

    def weights(self, code: Code, pointer: SsaValue, dtype: DType) -> list[SsaValue]:
        return self._halves(code, code.get(pointer, "i32", align=WORD))

    def multiply_add(self, code: Code, total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
        name = "llvm.arm.smlad" if total.element == "i32" else "llvm.arm.smlald"
        return code.intrinsic(name, total.element, 0, [left, right, total])

    def widen_word(self, code: Code, target: SsaValue, source: SsaValue, align: int) -> None:
        """Four bytes to four halfwords, with the middle two swapped."""
        for index, half in enumerate(self._halves(code, code.fetch(source, "i32", align=align))):
            code.put(code.at(target, WORD * index), half, WORD)

    def copy(self, code: Code, target: SsaValue, source: SsaValue, size: int, align: int) -> None:
        """Of a few bytes, without a loop."""
        done = 0
        for width in (4, 2, 1):
            while size - done >= width:
                value = code.fetch(code.at(source, done), f"i{8 * width}", align=min(align, width))
                code.put(code.at(target, done), value, min(align, width))
                done += width

    # Depthwise convolutions

    def depthwise_operand(self, code: Code, pointer: SsaValue, dtype: DType, count: int) -> SsaValue:
        return self.load(code, pointer, dtype, count)[0]

    def depthwise_add(
        self, code: Code, totals: Cells, factors: Sequence[tuple[SsaValue, SsaValue]], dtype: DType
    ) -> Cells:
        """Add one or two products of an activation of `dtype` and a weight, which is never -128 if there are two."""
        (total,) = totals
        for activation, weight in factors:
            total += activation * weight
        return [total]
