"""Products that skip the zeros of a rectified input.

Rows have their zeros in different places, so a tile is one row, and each multiply-add loads its own weights. Those must
come from the nearest cache: a block of terms meets all the rows of a chunk before the next block does.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from lowtide.ir import Node, ops
from lowtide.ir.memory import ceil_div
from lowtide.kernels.machine.model import CACHE_LINE, MachineModel
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.sweeps import even_tile
from lowtide.kernels.plan.tiles import ProductShape, Tile

MASK_BITS = 64  # one for each term of a block
MOST_ROWS = 128  # of a chunk

_DENSITY = 0.5  # the share of terms that a ReLU is taken to leave
_MOST_VECTORS = 12
_LOADING_FACTOR = 1.1  # loads that follow no pattern do not quite reach their peak
_BLOCK_CYCLES = 30  # for each row, to find its terms and to leave a loop whose length cannot be predicted
_FARTHEST_MOVE = 8  # operators between a ReLU and its reader


@dataclass(frozen=True)
class Skipping:
    """A block has up to so many `terms`. Between blocks, a chunk's `sums` lie in the thread's own memory."""

    terms: int
    sums: View
    prefetches: bool


class SkippingTile(NamedTuple):
    tile: Tile
    terms: int


def is_rectified(x: Node) -> bool:
    """Whether about half of its values are zero, or more. A residual sum has far fewer that are negative."""

    @cache
    def has_zeros(node: Node, moves: int) -> bool:
        match node.op:
            case ops.Clamp(low=0):
                (source,) = node.inputs
                return not isinstance(source.op, ops.Binary) or any(it.is_constant for it in source.inputs)
            case ops.Reshape() | ops.Transpose() | ops.Slice() | ops.Pad() | ops.Concat() if moves:
                return all(has_zeros(source, moves - 1) for source in node.inputs)
            case ops.Binary("mul") if moves:
                return any(it.shape == node.shape and has_zeros(it, moves - 1) for it in node.inputs)
        return False

    return has_zeros(x, _FARTHEST_MOVE)


def skipping_tile(model: MachineModel, shape: ProductShape, run: int, lanes: int) -> SkippingTile:
    """For a product whose terms are consecutive in runs of this length."""

    def option(vectors: int) -> SkippingTile:
        room = model.skipping_bytes // (4 * lanes * vectors) // lanes * lanes
        terms = even_tile(run, min(max(room, lanes), MASK_BITS), lanes)
        blocks = shape.steps // run * ceil_div(run, terms)

        def cycles(width: int) -> float:
            term = max((width + 1) / model.load_rate * _LOADING_FACTOR, model.multiply_add_latency)
            row = shape.steps * _DENSITY * term + blocks * (_BLOCK_CYCLES + width) + model.tile_cycles
            return shape.rows * row + shape.steps * width * CACHE_LINE / model.private_rate

        whole, rest = divmod(ceil_div(shape.columns, lanes), vectors)
        return SkippingTile(Tile(whole * cycles(vectors) + (cycles(rest) if rest else 0), 1, vectors), terms)

    return min(map(option, range(1, min(ceil_div(shape.columns, lanes), _MOST_VECTORS) + 1)))
