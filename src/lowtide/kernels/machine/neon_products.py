"""NEON's microkernels, and the instructions that they use."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from lowtide.ir.memory import ceil_div
from lowtide.ir.types import INT8
from lowtide.kernels.machine.microkernel import Instruction, Microkernel, Sums
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import SsaValue

_SPLITTING = 3  # instructions that part 16 low bytes from their high ones
# Instruction schedulers for Arm start the next step's loads early, which takes registers.
_EARLY_LOADS = 4


def _instruction(name: str, element: str, terms: int) -> Instruction:
    """Each operand is a register of this many `terms`. The weights go first, as only the last may be a lane."""

    def multiply_add(total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
        operands = [it.bitcast(element, terms) for it in (right, left)]
        return total.code.intrinsic(f"llvm.aarch64.neon.{name}", total.element, total.lanes, [total, *operands])

    return multiply_add


DOT_OF_BYTES = _instruction("sdot.v4i32.v16i8", "i8", 16)
DOT_OF_BFLOAT16 = _instruction("bfdot.v4f32.v8bf16", "bfloat", 8)
MATRIX_OF_BYTES = _instruction("smmla.v4i32.v16i8", "i8", 16)
MATRIX_OF_BFLOAT16 = _instruction("bfmmla", "bfloat", 8)


def long_dot_of_bytes(total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
    """Without the instruction. Two products fit 16 bits, unless all four factors are -128."""
    code, halves = total.code, (range(8), range(8, 16))
    factors = [[it.bitcast("i8", 16).shuffle(None, [*half]) for it in (left, right)] for half in halves]
    products = [code.intrinsic("llvm.aarch64.neon.smull.v8i16", "i16", 8, pair) for pair in factors]
    pairs = code.intrinsic("llvm.aarch64.neon.addp.v8i16", "i16", 8, products)
    return total + code.intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", "i32", 4, [pairs])


class ByLane(Microkernel):
    """NEON multiplies by a lane, so each row loads a vector of terms that lasts several steps."""

    prefetches_rows = False

    def fits(self, rows: int, vectors: int, *, evenly_spaced: bool) -> bool:
        sums, rights, lefts = rows * vectors, vectors, rows
        return sums + rights + lefts + _EARLY_LOADS <= self.registers and rows <= self.row_pointers

    def left_loads(self, rows: int) -> float:
        return rows / self.lanes

    def steps_at_once(self, *, consecutive: bool) -> int:
        return self.lanes if consecutive else 1

    def read_left(self, code: FunctionBuilder, row: SsaValue, step: int, steps: int) -> SsaValue:
        if steps == 1:
            return super().read_left(code, row, step, steps)
        return code.read(row, self.term_element, steps).shuffle(None, [step] * self.lanes)


class ByHalves(ByLane):
    """For activations of 16 bits. Their low bytes and their high ones each go through the dot product of bytes.

    The totals are those of the low bytes, then those of the high ones.
    """

    left_shift = -128  # which makes a low byte signed
    most_wide_terms = 1 << 15
    has_plain_lanes = False

    def fits(self, rows: int, vectors: int, *, evenly_spaced: bool) -> bool:
        return super().fits(2 * rows, vectors, evenly_spaced=evenly_spaced)

    def step_cycles(self, model: MachineModel, rows: int, vectors: int) -> float:
        splitting = rows * _SPLITTING / self.lanes / model.arithmetic_rate
        return super().step_cycles(model, 2 * rows, vectors) + splitting

    def start(self, code: FunctionBuilder, initial: list[SsaValue], rows: int) -> list[SsaValue]:
        return [*initial * rows, *[initial[0].like(0)] * (rows * len(initial))]

    def accumulate(
        self,
        code: FunctionBuilder,
        totals: list[SsaValue],
        rows: Sequence[SsaValue],
        rights: Sequence[SsaValue],
        step: int,
        steps: int,
    ) -> None:
        dots, terms = replace(self, left=INT8), steps * self.depth
        for number, (half, row) in enumerate(itertools.product((0, 1), rows)):
            halves = code.read(row, "i8", 2 * terms).shuffle(None, list(range(half, 2 * terms, 2)))
            signed = halves if half else halves ^ self.left_shift
            left = signed.bitcast("i32", steps).shuffle(None, [step] * self.lanes)
            for index, right in enumerate(rights, number * len(rights)):
                totals[index] = dots.multiply_add(totals[index], left, right)

    def finish(self, code: FunctionBuilder, state: list[SsaValue], rows: int, vectors: int) -> Sums:
        sums = [total.convert("sitofp", "float") for total in state]
        return [high.fma(256, low) for low, high in zip(sums, sums[rows * vectors :], strict=False)]


class ByPairs(Microkernel):
    """A matrix instruction multiplies 8 bytes of two columns by 8 bytes of two rows, into a square of four sums.

    Until a tile is finished, the two vectors that two rows have in the same four columns hold two such squares.
    """

    prefetches_rows = False
    heights = range(2, 17, 2)
    has_plain_lanes = False

    def fits(self, rows: int, vectors: int, *, evenly_spaced: bool) -> bool:
        sums, lefts = rows * vectors, rows
        return rows in self.heights and sums + lefts + _EARLY_LOADS <= self.registers

    def step_cycles(self, model: MachineModel, rows: int, vectors: int) -> float:
        joins = rows // 2
        arithmetic = (rows * vectors * self.instructions + joins) / model.arithmetic_rate
        return max(arithmetic, (2 * vectors + joins) / model.load_rate, model.multiply_add_latency) + model.loop_cycles

    def lower_heights(self, rows: int) -> set[int]:
        """A lone row is its own pair."""
        return {2, 1}

    def steps_at_once(self, *, consecutive: bool) -> int:
        return 2 if consecutive else 1

    def start(self, code: FunctionBuilder, initial: list[SsaValue], rows: int) -> list[SsaValue]:
        squares = [vector.shuffle(None, [at, at, at + 1, at + 1]) for at in (0, 2) for vector in initial]
        return squares * ceil_div(rows, 2)

    def multiply_add(self, total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
        if self.instruction:
            return self.instruction(total, left, right)
        return self.add_products(total, left.shuffle(None, [0, 1, 0, 1]), right.shuffle(None, [0, 0, 1, 1]))

    def accumulate(
        self,
        code: FunctionBuilder,
        totals: list[SsaValue],
        rows: Sequence[SsaValue],
        rights: Sequence[SsaValue],
        step: int,
        steps: int,
    ) -> None:
        terms = [code.read(row, self.term_element, steps) for row in (*rows, *rows[: len(rows) % 2])]
        lefts = [
            upper.shuffle(lower, [step, steps + step]) for upper, lower in zip(terms[::2], terms[1::2], strict=True)
        ]
        for vector, right in enumerate(rights):
            for half in (0, 1):
                columns = right.shuffle(None, [2 * half, 2 * half + 1])
                for pair, left in enumerate(lefts):
                    index = (2 * pair + half) * len(rights) + vector
                    totals[index] = self.multiply_add(totals[index], left, columns)

    def finish(self, code: FunctionBuilder, state: list[SsaValue], rows: int, vectors: int) -> Sums:
        def sums(row: int, vector: int) -> SsaValue:
            first = row // 2 * 2 * vectors + vector
            return state[first].shuffle(state[first + vectors], [*range(row % 2, 2 * self.lanes, 2)])

        return [sums(row, vector) for row in range(rows) for vector in range(vectors)]
