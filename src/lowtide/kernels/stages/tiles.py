"""Choosing the register tile of a matrix product."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from lowtide.kernels.processor import Dot, Processor

_LATENCY = 4
_TILE_OVERHEAD = 20
_PAGE = 4096
_CACHE_WAYS = 8


class Tile(NamedTuple):
    """`rows` by `vectors` accumulators, and the cycles that the whole product then takes."""

    cycles: float
    rows: int
    vectors: int


def _step_cycles(processor: Processor, dot: Dot | None, rows: int, vectors: int) -> float:
    """Two multiply-adds and two loads issue in a cycle. Two of the loads are prefetches."""
    loads = vectors + 2 + (rows / processor.lanes if processor.is_arm else rows)
    return max(rows * vectors * (dot.instructions if dot else 1) / 2, loads / 2, _LATENCY) + 0.3


def _registers(processor: Processor, dot: Dot | None, rows: int, vectors: int) -> int:
    # Arm's instruction schedulers start the next term's loads early, which takes registers of its own.
    spare = 4 if processor.is_arm else dot.instructions - 1 if dot else 0
    return rows * vectors + vectors + (rows if processor.is_arm else 1) + spare


@cache
def choose_tile(
    processor: Processor,
    dot: Dot | None,
    rows: int,
    columns: int,
    steps: int,
    width: int,
    row_bytes: int = 0,
    *,
    is_even: bool = True,
) -> Tile:
    """The cheapest tile that fits the registers.

    The rows form lines of `width`, within which they are `row_bytes` apart; if `is_even`, across lines too.
    """
    all_vectors = -(-columns // processor.lanes)
    options = []
    for vectors in range(1, min(all_vectors, 8) + 1):
        blocks, rest = divmod(all_vectors, vectors)
        for height in range(1, min(rows, 16) + 1):
            needs_pointers = processor.is_arm or not (is_even or width % height == 0)
            if _registers(processor, dot, height, vectors) > processor.registers:
                break
            if needs_pointers and height > processor.pointer_registers:
                continue
            step = blocks * _step_cycles(processor, dot, height, vectors)
            step += _step_cycles(processor, dot, height, rest) if rest else 0
            cycles = -(-rows // height) * (steps * step + (blocks + bool(rest)) * _TILE_OVERHEAD)
            if row_bytes and row_bytes % _PAGE == 0 and height > _CACHE_WAYS:
                cycles *= 1.3  # the rows evict one another from one set of the nearest cache
            # Short tiles want weights faster than the caches deliver them, and tall ones walk too many rows at once.
            cycles *= 1 + max(6 - height, 0) ** 2 * 0.02 + (height > 9) * 0.03
            if width % height:
                cycles *= 1.02  # bands of whole lines end in a partial tile
            options.append(Tile(cycles, height, vectors))
    return min(options)
