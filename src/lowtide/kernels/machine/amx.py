"""Intel's matrix unit. It has eight tile registers of 16 rows by 64 bytes, and multiplies two of them into a third."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from lowtide.kernels.machine.microkernel import Microkernel, Sums
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import Index, Offset, SsaValue

TILE_ROWS, ROW_BYTES = 16, 64
_TILES, _TILE_BYTES, _LANE_BYTES = 8, TILE_ROWS * ROW_BYTES, 4
# The sums are two tiles down by two across, in registers 0 to 3. The operands follow.
_ACROSS, _FIRST_LEFT, _FIRST_RIGHT = 2, 4, 6
_VECTOR_ROWS = 4
# Palette 1, each tile's bytes in a row from byte 16, and each tile's rows from byte 48.
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[ROW_BYTES] * _TILES, *[TILE_ROWS] * _TILES)

# Cycles, from Intel's optimisation manual.
_PRODUCT_CYCLES, _PRODUCT_LATENCY = 16, 52
_STORE_CYCLES, _STORE_LATENCY = 16, 200

# From Linux's syscall_64.tbl and asm/prctl.h.
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def request_tiles(triple: str) -> bool:
    """Linux ends a process that uses a tile before asking. The answer holds for all its threads, and after a fork."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return "linux" in triple and ctypes.CDLL(None).syscall(*arguments) == 0


class _Tiles:
    """The instructions. `state` is what a loop over them has to carry."""

    def __init__(self, code: FunctionBuilder, microkernel: Microkernel, state: Sequence[SsaValue]) -> None:
        self.code, self.microkernel, self.state = code, microkernel, state

    def _call(self, name: str, tiles: Sequence[int], *others: SsaValue) -> None:
        self.code.call(f"llvm.x86.{name}", *(self.code.constant(tile, "i8") for tile in tiles), *others)

    def configure(self) -> None:
        memory = self.code.stack(len(_CONFIGURATION))
        self.code.store(memory, self.code.vector(list(_CONFIGURATION), "i8"))
        self._call("ldtilecfg", [], memory)

    def release(self) -> None:
        self._call("tilerelease", [])

    def load(self, tile: int, pointer: SsaValue, stride: SsaValue) -> None:
        self._call("tileloadd64", [tile], pointer, stride)

    def store(self, tile: int, pointer: SsaValue, stride: SsaValue) -> None:
        self._call("tilestored64", [tile], pointer, stride)

    def zero(self, tile: int) -> None:
        self._call("tilezero", [tile])

    def multiply_add(self, total: int, left: int, right: int) -> None:
        self._call("tdpbusd" if self.microkernel.is_integer else "tdpbf16ps", [total, left, right])


class _PlainTiles(_Tiles):
    """What each instruction does, in plain vectors. The state is the address of the tiles."""

    def _row(self, tile: int, row: Index) -> SsaValue:
        return self.code.address(self.state[0], row + tile * TILE_ROWS, ROW_BYTES)

    def _rows(self, tile: int, pointer: SsaValue, stride: SsaValue) -> Iterator[tuple[SsaValue, SsaValue]]:
        for row in self.code.loop(0, TILE_ROWS):
            yield self._row(tile, row), self.code.address(pointer, Offset(self.code.integer(row) * stride))

    def configure(self) -> None:
        pass

    def release(self) -> None:
        pass

    def load(self, tile: int, pointer: SsaValue, stride: SsaValue) -> None:
        for own, other in self._rows(tile, pointer, stride):
            self.code.store(own, self.code.load(other, "i32", self.microkernel.lanes))

    def store(self, tile: int, pointer: SsaValue, stride: SsaValue) -> None:
        for own, other in self._rows(tile, pointer, stride):
            self.code.store(other, self.code.load(own, "i32", self.microkernel.lanes))

    def zero(self, tile: int) -> None:
        for row in self.code.loop(0, TILE_ROWS):
            self.code.store(self._row(tile, row), self.code.constant(0, "i32", self.microkernel.lanes))

    def multiply_add(self, total: int, left: int, right: int) -> None:
        code, lanes = self.code, self.microkernel.lanes
        for row in code.loop(0, TILE_ROWS):
            sums = [code.load(self._row(total, row), self.microkernel.sum_element, lanes)]
            for group in code.loop(0, TILE_ROWS, 1, sums):
                terms = code.load(code.address(self._row(left, row), group, _LANE_BYTES), "i32").splat(lanes)
                weights = code.load(self._row(right, group), "i32", lanes)
                sums[0] = self.microkernel.add_products(sums[0], terms, weights)
            code.store(self._row(total, row), sums[0])


def _sum_tiles(rows: int, vectors: int) -> Iterator[tuple[int, int, int]]:
    """Each register of sums, with its place down and across."""
    for down in range(rows // TILE_ROWS):
        for across in range(vectors):
            yield down * _ACROSS + across, down, across


@dataclass(frozen=True)
class TileMicrokernel(Microkernel):
    """A step is 64 bytes of each row. A load cannot stop short, so it is given only whole steps and whole tiles.

    Fewer rows are summed in vectors, by `instruction`, from the same packed weights.
    """

    is_native: bool = True

    prefetches_rows: ClassVar[bool] = False
    heights: ClassVar[Sequence[int]] = (TILE_ROWS, 2 * TILE_ROWS)
    needs_even_rows: ClassVar[bool] = True
    has_plain_lanes: ClassVar[bool] = False

    @property
    def needs_whole_steps(self) -> bool:
        return True

    def expanded(self) -> Self:
        return replace(self, instruction=None, is_native=False)

    def _tiles(self, code: FunctionBuilder, state: Sequence[SsaValue] = ()) -> _Tiles:
        return (_Tiles if self.is_native else _PlainTiles)(code, self, state)

    def fits(self, rows: int, vectors: int, *, evenly_spaced: bool) -> bool:
        return vectors <= _ACROSS and rows in self.heights and evenly_spaced

    def lower_heights(self, rows: int) -> set[int]:
        return {TILE_ROWS, _VECTOR_ROWS, 1}

    def step_cycles(self, model: MachineModel, rows: int, vectors: int) -> float:
        """The operands of a long sum do not fit the nearest cache."""
        down = rows // TILE_ROWS
        loads = (down + vectors) * _TILE_BYTES / model.private_rate
        return max(down * vectors * _PRODUCT_CYCLES, _PRODUCT_LATENCY, loads)

    def tile_cycles(self, model: MachineModel, rows: int, vectors: int) -> float:
        """The sums pass through memory on their way to the formula."""
        stores = rows // TILE_ROWS * vectors * _STORE_CYCLES
        return _PRODUCT_LATENCY + _STORE_LATENCY + stores + rows * vectors / model.load_rate

    def pack(self, matrices: np.ndarray, run: int, block: int) -> np.ndarray:
        """Each step of each vector is one tile. Its row `r` has, for each column, the 4 bytes from byte `4 * r`."""
        packed = super().pack(matrices, run, block)
        by_column = packed.view(np.uint32).reshape(-1, self.lanes, TILE_ROWS)
        return np.ascontiguousarray(by_column.swapaxes(1, 2)).view(self.right).reshape(packed.shape)

    @contextmanager
    def set_up(self, code: FunctionBuilder) -> Iterator[None]:
        """In every call, since any thread may make it, and other libraries configure the tiles in their own ways."""
        self._tiles(code).configure()
        yield
        self._tiles(code).release()

    def start(self, code: FunctionBuilder, initial: list[SsaValue], rows: int) -> list[SsaValue]:
        if rows < TILE_ROWS:
            return super().start(code, initial, rows)
        state = [] if self.is_native else [code.stack(_TILES * _TILE_BYTES)]
        for tile, _, _ in _sum_tiles(rows, len(initial)):
            self._tiles(code, state).zero(tile)
        return state

    def read_right(self, code: FunctionBuilder, packed: SsaValue) -> SsaValue:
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
        if len(rows) < TILE_ROWS:
            self._accumulate_in_vectors(code, totals, rows, rights)
            return
        tiles = self._tiles(code, totals)
        stride = rows[1].convert("ptrtoint", "i64") - rows[0].convert("ptrtoint", "i64")
        for tile, down, across in _sum_tiles(len(rows), len(rights)):
            if across == 0:
                tiles.load(_FIRST_LEFT + down, rows[down * TILE_ROWS], stride)
            if down == 0:
                tiles.load(_FIRST_RIGHT + across, rights[across], code.integer(ROW_BYTES))
            tiles.multiply_add(tile, _FIRST_LEFT + down, _FIRST_RIGHT + across)

    def _accumulate_in_vectors(
        self, code: FunctionBuilder, totals: list[SsaValue], rows: Sequence[SsaValue], rights: Sequence[SsaValue]
    ) -> None:
        depth = _LANE_BYTES // self.left.itemsize
        dots = Microkernel(
            self.lanes, self.registers, self.row_pointers, self.left, self.right, depth, self.instruction
        )
        for group in code.loop(0, TILE_ROWS, 1, totals):
            weights = [dots.read_right(code, code.address(tile, group, ROW_BYTES)) for tile in rights]
            dots.accumulate(code, totals, [code.address(row, group, _LANE_BYTES) for row in rows], weights, 0, 1)

    def finish(self, code: FunctionBuilder, state: list[SsaValue], rows: int, vectors: int) -> Sums:
        if rows < TILE_ROWS:
            return state
        sums = code.stack(rows * vectors * ROW_BYTES)
        for tile, down, across in _sum_tiles(rows, vectors):
            corner = code.address(sums, down * TILE_ROWS * vectors + across, ROW_BYTES)
            self._tiles(code, state).store(tile, corner, code.integer(vectors * ROW_BYTES))
        return sums
