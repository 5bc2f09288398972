"""A microkernel sums one tile of a matrix product in registers. One driver loops over the tiles for all of them."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeAlias

import numpy as np

from lowtide.ir.dims import Dim
from lowtide.ir.memory import align, ceil_div
from lowtide.ir.types import BFLOAT16, FLOAT32, FLOATS, UINT8, DType
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import Index, SsaValue

_PREFETCHES = 2  # loads in each step that only prefetch
_WIDENING = 2  # instructions that turn a vector of bfloat16 into float32
_NEGATIVE_ZERO = -(1 << 31)

Instruction: TypeAlias = Callable[[SsaValue, SsaValue, SsaValue], SsaValue]
# A tile's vectors, row by row. Or the address where they lie so, and then they lack their initial values.
Sums: TypeAlias = list[SsaValue] | SsaValue


def _element(dtype: DType, depth: int) -> str:
    return "float" if dtype == FLOAT32 else f"i{8 * dtype.itemsize * depth}"


def split_terms(packed: SsaValue, dtype: DType) -> list[SsaValue]:
    """Each of the terms that lie side by side in a lane, as float32 or int32."""
    if dtype == FLOAT32:
        return [packed]
    bits, lane_bits = 8 * dtype.itemsize, int(packed.element[1:])
    terms = [(packed >> shift if shift else packed).convert("trunc", f"i{bits}") for shift in range(0, lane_bits, bits)]
    if dtype == BFLOAT16:
        return [(term.convert("zext", "i32") << 16).bitcast("float") for term in terms]
    return [term.convert("zext" if dtype == UINT8 else "sext", "i32") for term in terms]


@dataclass(frozen=True)
class Microkernel:
    """A tile is rows by vectors of sums. A step adds `depth` products of `left` and `right` into each 32-bit lane.

    This one broadcasts each row's terms from memory, and needs nothing that LLVM cannot do everywhere. `instruction`
    replaces its arithmetic, and takes as long as `instructions` multiply-adds. `row_pointers` is how many rows can each
    have a pointer register of their own. With `skips_gaps`, a weight of negative zero adds nothing, whatever it meets.

    The driver calls `start`, then `accumulate` in each of the `turns` of each run of terms, then `finish`.
    """

    lanes: int
    registers: int
    row_pointers: int
    left: DType = FLOAT32
    right: DType = FLOAT32
    depth: int = 1
    instruction: Instruction | None = None
    instructions: float = 1
    skips_gaps: bool = False

    prefetches_rows: ClassVar[bool] = True
    heights: ClassVar[Sequence[int]] = range(1, 17)  # of its tiles
    needs_even_rows: ClassVar[bool] = False  # it walks all of a tile's rows with one stride
    left_shift: ClassVar[int] = 0  # what it adds to each term of a row, and so the sums must start without
    most_wide_terms: ClassVar[int] = 511  # products of 16 bits by 8 that it can sum, whatever their values
    has_plain_lanes: ClassVar[bool] = True  # `multiply_add` is a whole step of one row and one vector

    @property
    def is_integer(self) -> bool:
        return self.left not in FLOATS

    @property
    def needs_whole_steps(self) -> bool:
        """Whether a run must be filled up to a whole step with zeros. An integer times a zero weight does no harm."""
        return not self.is_integer

    @property
    def term_element(self) -> str:
        """The LLVM type of a row's terms for one step."""
        return _element(self.left, self.depth)

    @property
    def weight_element(self) -> str:
        """The same for a column's."""
        return _element(self.right, self.depth)

    @property
    def sum_element(self) -> str:
        return "i32" if self.is_integer else "float"

    @property
    def widens(self) -> bool:
        return self.left == FLOAT32 != self.right

    def expanded(self) -> Self:
        """The same microkernel in plain vectors, which any processor can run."""
        return replace(self, instruction=None)

    def fits(self, rows: int, vectors: int, *, evenly_spaced: bool) -> bool:
        """Whether a tile stays in registers. Rows that are `evenly_spaced` can share a pointer."""
        sums, rights, left, temporaries = rows * vectors, vectors, 1, math.ceil(self.instructions) - 1
        return sums + rights + left + temporaries <= self.registers and (evenly_spaced or rows <= self.row_pointers)

    def lower_heights(self, rows: int) -> set[int]:
        """Of the tiles for a call that has fewer `rows` than one of its usual ones."""
        return {ceil_div(rows, 2), 1}

    def left_loads(self, rows: int) -> float:
        return rows

    def step_cycles(self, model: MachineModel, rows: int, vectors: int) -> float:
        arithmetic = vectors * (rows * self.instructions + _WIDENING * self.widens) / model.arithmetic_rate
        loads = (vectors + _PREFETCHES + self.left_loads(rows)) / model.load_rate
        return max(arithmetic, loads, model.multiply_add_latency) + model.loop_cycles

    def tile_cycles(self, model: MachineModel, rows: int, vectors: int) -> float:
        """Starting and finishing a tile."""
        return model.tile_cycles

    def packed_shape(self, shape: Sequence[int], run: int) -> tuple[int, int, int]:
        """Batch, depth and column, with each `run` of terms filled up to whole steps and the columns to vectors."""
        batches, terms, columns = shape
        return batches, terms // run * align(run, self.depth), align(columns, self.lanes)

    def pack(self, matrices: np.ndarray, run: int, block: int) -> np.ndarray:
        """Panels of `block` columns, each read from start to end by one tile."""
        batches, terms, padded_columns = self.packed_shape(matrices.shape, run)
        columns = matrices.shape[2]
        if run % self.depth:
            runs = matrices.reshape(batches, -1, run, columns)
            matrices = np.pad(runs, [(0, 0), (0, 0), (0, -run % self.depth), (0, 0)])
        steps = matrices.reshape(batches, terms // self.depth, self.depth, columns).swapaxes(2, 3)
        packed = np.zeros((batches, terms * padded_columns), self.right)
        for first in range(0, columns, block):
            width = min(block, padded_columns - first)
            panel = packed[:, first * terms : (first + width) * terms].reshape(batches, -1, width, self.depth)
            panel[:, :, : columns - first] = steps[:, :, first : first + block]
        return packed

    def set_up(self, code: FunctionBuilder) -> AbstractContextManager[None]:
        """What a kernel does before its first tile and after its last."""
        return nullcontext()

    def start(self, code: FunctionBuilder, initial: list[SsaValue], rows: int) -> list[SsaValue]:
        """What a tile's loops carry, if each row's sums start from the `initial` vectors."""
        return initial * rows

    def steps_at_once(self, *, consecutive: bool) -> int:
        """How many steps one turn of the innermost loop takes, if a row's terms are `consecutive` or not."""
        return 1

    def turns(
        self, code: FunctionBuilder, steps: Dim, state: list[SsaValue], *, consecutive: bool
    ) -> Iterator[tuple[Index, int, list[SsaValue]]]:
        """The innermost loop: each turn's first step, its number of steps, and the totals that it adds to."""
        for first, count in code.tiles(steps, self.steps_at_once(consecutive=consecutive), state=state):
            yield first, count, state

    def read_left(self, code: FunctionBuilder, row: SsaValue, step: int, steps: int) -> SsaValue:
        """In every lane, a row's terms for one of a turn's `steps`."""
        return code.read(row, self.term_element).splat(self.lanes)

    def read_right(self, code: FunctionBuilder, packed: SsaValue) -> SsaValue:
        """One step's weights for a vector of columns."""
        return code.read(packed, self.weight_element, self.lanes)

    def multiply_add(self, total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
        if self.instruction and not self.skips_gaps:
            return self.instruction(total, left, right)
        return self.add_products(total, left, right)

    def add_products(self, total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
        """A dot product in each lane, in plain vectors."""
        for term, weight in zip(split_terms(left, self.left), split_terms(right, self.right), strict=True):
            added = total + term * weight if self.is_integer else term.fma(weight, total)
            total = weight.bitcast("i32").equals(_NEGATIVE_ZERO).select(total, added) if self.skips_gaps else added
        return total

    def accumulate(
        self,
        code: FunctionBuilder,
        totals: list[SsaValue],
        rows: Sequence[SsaValue],
        rights: Sequence[SsaValue],
        step: int,
        steps: int,
    ) -> None:
        """Add one step to `totals`, which has a sum for each of `rights` in each row."""
        for number, row in enumerate(rows):
            left = self.read_left(code, row, step, steps)
            for index, right in enumerate(rights, number * len(rights)):
                totals[index] = self.multiply_add(totals[index], left, right)

    def finish(self, code: FunctionBuilder, state: list[SsaValue], rows: int, vectors: int) -> Sums:
        return state


class LongSums(Microkernel):
    """For activations of 16 bits. It moves its integer sums into floats before they can overflow."""

    most_wide_terms = sys.maxsize

    def start(self, code: FunctionBuilder, initial: list[SsaValue], rows: int) -> list[SsaValue]:
        return [vector.convert("sitofp", "float") for vector in initial] * rows

    def turns(
        self, code: FunctionBuilder, steps: Dim, state: list[SsaValue], *, consecutive: bool
    ) -> Iterator[tuple[Index, int, list[SsaValue]]]:
        for start, length in code.tiles(steps, Microkernel.most_wide_terms // self.depth, state=state):
            totals = [code.constant(0, "i32", self.lanes)] * len(state)
            for first, count, _ in super().turns(code, length, totals, consecutive=consecutive):
                yield start + first, count, totals
            state[:] = [real + total.convert("sitofp", "float") for real, total in zip(state, totals, strict=True)]
