"""A microkernel for columns that would leave much of a vector empty, such as 24 of them in lanes of 16.

Each column has several lanes side by side, which sum different terms. They are added when the tile is finished.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lowtide.ir.memory import ceil_div
from lowtide.ir.types import FLOAT32
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import SsaValue

_FOLDING_CYCLES = 1.5  # to add the neighbouring lanes of two registers


def _folded(registers: Sequence[SsaValue]) -> list[SsaValue]:
    """Half as many, with the sums of neighbouring lanes."""
    lanes, last = registers[0].lanes, len(registers) - 1
    even, odd = (range(first, 2 * lanes, 2) for first in (0, 1))
    pairs = ((registers[at], registers[min(at + 1, last)]) for at in range(0, len(registers), 2))
    return [a.shuffle(b, [*even]) + a.shuffle(b, [*odd]) for a, b in pairs]


@dataclass(frozen=True)
class SlimMicrokernel(Microkernel):
    """A column has `spread` lanes. A tile has all the columns, and so each of its rows has `width` registers."""

    spread: int = 2
    width: int = 1

    has_plain_lanes = False

    @property
    def _lane_element(self) -> str:
        return "float" if self.left == FLOAT32 else "i32"

    def fits(self, rows: int, vectors: int, *, evenly_spaced: bool) -> bool:
        has_all_columns = vectors == ceil_div(self.width, self.spread)
        return has_all_columns and super().fits(rows, self.width, evenly_spaced=evenly_spaced)

    def step_cycles(self, model: MachineModel, rows: int, vectors: int) -> float:
        return super().step_cycles(model, rows, self.width)

    def tile_cycles(self, model: MachineModel, rows: int, vectors: int) -> float:
        return model.tile_cycles + _FOLDING_CYCLES * rows * self.width

    def start(self, code: FunctionBuilder, initial: list[SsaValue], rows: int) -> list[SsaValue]:
        def in_first_lanes(register: int) -> SsaValue:
            vector, first = divmod(register * self.lanes // self.spread, self.lanes)
            picks = [self.lanes if lane % self.spread else first + lane // self.spread for lane in range(self.lanes)]
            return initial[vector].shuffle(initial[vector].like(0), [*picks])

        return list(map(in_first_lanes, range(self.width))) * rows

    def read_left(self, code: FunctionBuilder, row: SsaValue, step: int, steps: int) -> SsaValue:
        terms = code.read(row, self._lane_element, self.spread)
        return terms.shuffle(None, [lane % self.spread for lane in range(self.lanes)])

    def read_right(self, code: FunctionBuilder, packed: SsaValue) -> SsaValue:
        """Only its address, since a vector of columns is several registers."""
        return packed

    def accumulate(
        self,
        code: FunctionBuilder,
        totals: list[SsaValue],
        rows: Sequence[SsaValue],
        rights: Sequence[SsaValue],
        step: int,
        steps: int,
    ) -> None:
        places = (code.address(rights[0], at, 4 * self.lanes) for at in range(self.width))
        weights = [code.read(place, self._lane_element, self.lanes) for place in places]
        super().accumulate(code, totals, rows, weights, step, steps)

    def finish(self, code: FunctionBuilder, state: list[SsaValue], rows: int, vectors: int) -> list[SsaValue]:
        sums = []
        for first in range(0, len(state), self.width):
            registers = state[first : first + self.width]
            for _ in range(self.spread.bit_length() - 1):
                registers = _folded(registers)
            sums += registers
        return sums
