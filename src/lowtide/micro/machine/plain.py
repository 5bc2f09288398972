"""The DSP instructions in plain arithmetic, so that firmware can be tried on a processor that is no Cortex-M."""

from __future__ import annotations

from collections.abc import Sequence

from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import Code
from lowtide.micro.machine.dsp import Dsp


class Plain(Dsp):
    name = "plain"

    def even_bytes(self, code: Code, word: SsaValue) -> SsaValue:
        return (word.bitcast("i16", 2) << 8 >> 8).bitcast("i32", 0)

    def multiply_add(self, code: Code, total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
        halves: Sequence[SsaValue] = [it.bitcast("i16", 2).convert("sext", total.element) for it in (left, right)]
        products = halves[0] * halves[1]
        return total + products.lane(0) + products.lane(1)
