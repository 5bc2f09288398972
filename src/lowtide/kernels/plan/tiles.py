"""Choosing the register tile of a matrix product."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from statistics import fmean
from typing import NamedTuple

from lowtide.ir.memory import ceil_div
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.machine.model import MachineModel

_MAX_VECTORS = 8
_THREADS = (1, 2, 4)  # a tile suits them all, so that packed weights do not depend on their number
_TOLERATED_IMBALANCE = 1.1  # for the sake of a tile that is faster on each thread
_UNHIDDEN = 1 / 4  # of the shorter of two things that overlap


class ProductShape(NamedTuple):
    """The rows form lines of `width`, within which they are `row_bytes` apart; if `is_even`, across lines too.

    One that `is_alone` has no batch of others beside it, so threads must share its own tiles.
    """

    rows: int
    columns: int
    steps: int
    width: int
    row_bytes: int = 0
    is_even: bool = True
    is_alone: bool = False


class Tile(NamedTuple):
    """`rows` by `vectors` accumulators, and the cycles that the whole product then takes."""

    cycles: float
    rows: int
    vectors: int


def _imbalance(size: int, tile: int, threads: int) -> float:
    """The busiest thread's work over an even share."""
    ratio = min(ceil_div(size, tile * threads) * tile, size) * threads / size
    return ratio if ratio > _TOLERATED_IMBALANCE else 1


def _cycles(model: MachineModel, microkernel: Microkernel, shape: ProductShape, rows: int, vectors: int) -> float:
    def tile(width: int) -> float:
        return shape.steps * microkernel.step_cycles(model, rows, width) + microkernel.tile_cycles(model, rows, width)

    blocks, rest = divmod(ceil_div(shape.columns, microkernel.lanes), vectors)
    cycles = ceil_div(shape.rows, rows) * (blocks * tile(vectors) + (tile(rest) if rest else 0))
    if shape.is_alone and shape.rows < shape.columns:
        block = vectors * microkernel.lanes
        cycles *= fmean(min(_imbalance(shape.rows, rows, it), _imbalance(shape.columns, block, it)) for it in _THREADS)
    if microkernel.needs_even_rows:  # its loads take whole lines, and what follows was fitted to broadcasts
        return cycles

    share_a_set = shape.row_bytes != 0 and shape.row_bytes % model.conflict_stride == 0
    if share_a_set and rows > model.nearest_ways:
        cycles *= 1 + model.conflict_penalty
    if rows < model.short_tile_rows:
        cycles *= 1 + (model.short_tile_rows - rows) ** 2 * model.short_tile_penalty
    if rows > model.tall_tile_rows:
        cycles *= 1 + model.tall_tile_penalty
    if shape.width % rows:
        cycles *= 1 + model.ragged_penalty
    return cycles


def legal_tiles(model: MachineModel, microkernel: Microkernel, shape: ProductShape) -> Iterator[Tile]:
    """All that fit the product and the registers."""
    for vectors in range(1, min(ceil_div(shape.columns, microkernel.lanes), _MAX_VECTORS) + 1):
        for rows in (height for height in microkernel.heights if height <= shape.rows):
            if microkernel.fits(rows, vectors, evenly_spaced=shape.is_even or shape.width % rows == 0):
                yield Tile(_cycles(model, microkernel, shape, rows, vectors), rows, vectors)


@cache
def choose_tile(model: MachineModel, microkernel: Microkernel, shape: ProductShape) -> Tile:
    return min(legal_tiles(model, microkernel, shape))


def with_weights(model: MachineModel, arithmetic: float, weight_bytes: int) -> float:
    """The cycles of a product that fetches its weights from memory as it goes."""
    traffic = weight_bytes / model.prefetched_rate
    return max(arithmetic, traffic) + min(arithmetic, traffic) * _UNHIDDEN
