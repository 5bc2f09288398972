"""A float32 microkernel for cores that have adders beside their multiply-add units, and so would leave them idle.

It rests on Winograd's identity for inner products, which does two products with one multiplication:

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two terms depend on the row alone and on the column alone, so they are summed once, outside the tile. A step
takes one such pair and one plain term. That is two additions and two multiply-adds, where three multiply-adds would be.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.ir.memory import align
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import SsaValue

_MULTIPLY_ADDS = 2  # in a step, for each sum
_LOADS_OF_A_CYCLE = 24  # that take as many places in the core's front end as a cycle's arithmetic
_FINISHING_CYCLES = 1.5  # for each sum


@dataclass(frozen=True)
class PairedMicrokernel(Microkernel):
    """Its sums include the products of each pair's own terms, and are accurate only if both operands are balanced."""

    depth: int = 3

    has_plain_lanes = False

    def fits(self, rows: int, vectors: int, *, evenly_spaced: bool) -> bool:
        sums, rights, lefts, temporaries = rows * vectors, 2 * vectors, 2, 2
        return sums + rights + lefts + temporaries <= self.registers

    def step_cycles(self, model: MachineModel, rows: int, vectors: int) -> float:
        arithmetic, loads = _MULTIPLY_ADDS * rows * vectors / model.arithmetic_rate, self.depth * (rows + vectors)
        least = max(arithmetic, (loads + 2) / model.load_rate, _MULTIPLY_ADDS * model.multiply_add_latency)
        return least + loads / _LOADS_OF_A_CYCLE

    def tile_cycles(self, model: MachineModel, rows: int, vectors: int) -> float:
        return model.tile_cycles + _FINISHING_CYCLES * rows * vectors

    def pack(self, matrices: np.ndarray, run: int, block: int) -> np.ndarray:
        """A step has a line of the block's columns for each of its terms."""
        batches, terms, columns = matrices.shape
        steps, padded = align(terms, self.depth), align(columns, self.lanes)
        packed = np.zeros((batches, steps * padded), self.right)
        for first in range(0, columns, block):
            width = min(block, padded - first)
            panel = packed[:, first * steps : (first + width) * steps].reshape(batches, steps, width)
            panel[:, :terms, : columns - first] = matrices[:, :, first : first + block]
        return packed

    def read_right(self, code: FunctionBuilder, packed: SsaValue) -> SsaValue:
        """Only its address, since `accumulate` loads each term's weights as it needs them."""
        return packed

    def operands(
        self, code: FunctionBuilder, row: SsaValue, panel: SsaValue, vectors: int, term: int
    ) -> tuple[SsaValue, list[SsaValue]]:
        """One term of a step: the row's value in every lane, and its weights."""
        places = [code.address(panel, term * vectors + vector, 4 * self.lanes) for vector in range(vectors)]
        weights = [code.read(place, "float", self.lanes) for place in places]
        return code.read(code.address(row, term, 4), "float").splat(self.lanes), weights

    def accumulate(
        self,
        code: FunctionBuilder,
        totals: list[SsaValue],
        rows: Sequence[SsaValue],
        rights: Sequence[SsaValue],
        step: int,
        steps: int,
    ) -> None:
        vectors = len(rights)
        for number, row in enumerate(rows):
            (x0, firsts), (x1, seconds) = (self.operands(code, row, rights[0], vectors, term) for term in (0, 1))
            for index, (w0, w1) in enumerate(zip(firsts, seconds, strict=True), number * vectors):
                totals[index] = (x0 + w1).fma(x1 + w0, totals[index])
        for number, row in enumerate(rows):
            x2, thirds = self.operands(code, row, rights[0], vectors, 2)
            for index, w2 in enumerate(thirds, number * vectors):
                totals[index] = x2.fma(w2, totals[index])
