"""Scaling both operands of a product to about one, which the paired microkernel needs since it adds them together.

Weights are divided by a factor for each term and one for each column. As it runs, the kernel multiplies a row by the
terms' factors and divides it by its own size. All are powers of two, so scaling rounds nothing.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir.dims import static
from lowtide.ir.memory import align, ceil_div
from lowtide.ir.types import FLOAT32
from lowtide.kernels.abi import Region
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.machine.pairs import PairedMicrokernel
from lowtide.kernels.place.views import View, dense, weights
from lowtide.kernels.plan.packing import ALL_COLUMNS, Matrices, Packed, padded_vectors
from lowtide.kernels.plan.tiles import ProductShape, Tile, choose_tile, with_weights
from lowtide.kernels.processor import Processor

_VECTOR_CYCLES = 9  # to balance a vector of a row, with no arithmetic to hide the wait for it
_ROW_CYCLES = 30
_LEAST_FACTOR = 2.0**-100
_MOST_SPREAD = 16  # the mean square of a term's or a column's weights, when their mean size is one. It is 1.6 if normal
_SMALL_WEIGHT = 1 / 64
_MOST_SMALL_WEIGHTS = 0.1
_ABSENT_WEIGHT = 2.0**-14
_MOST_ABSENT_WEIGHTS = 5e-4  # ten times what chance gives


@dataclass(frozen=True)
class Balancing:
    """`factors` has one for each batch and term. A chunk's balanced `rows` lie in the thread's own memory.

    So do `sizes`, by which each row's sums are to be multiplied, and `excesses`, which must then be subtracted.
    `cycles` are those of balancing one batch.
    """

    factors: View
    rows: View
    sizes: View
    excesses: View
    cycles: float

    @staticmethod
    def of(factors: View, rows: int, lanes: int, cycles: float) -> Balancing:
        """Rows are an odd number of vectors apart, which spreads them over the cache's sets."""
        stride, count = (static(factors.shape[1]) // lanes | 1) * lanes, align(rows, lanes) + lanes
        memory = dense((2 * count + rows * stride,), FLOAT32, region=Region.THREAD)
        balanced = replace(memory, offset=2 * count, shape=(rows, stride), strides=(stride, 1))
        return Balancing(factors, balanced, memory.sliced(0, 0, count), memory.sliced(0, count, count), cycles)


def paired_microkernel(processor: Processor, plain: Microkernel) -> PairedMicrokernel | None:
    """The one that can take another's place."""
    found = (it for it in processor.microkernels if isinstance(it, PairedMicrokernel))
    return next(found, None) if plain.right == FLOAT32 else None


def balancing_cycles(rows: int, terms: int, runs: int, lanes: int) -> float:
    return rows * (runs * ceil_div(terms // runs, lanes) * _VECTOR_CYCLES + _ROW_CYCLES)


def paired_tile(model: MachineModel, microkernel: Microkernel, shape: ProductShape, runs: int) -> Tile:
    """For a product whose `steps` are single terms, in so many `runs`. Its cycles include balancing the rows."""
    steps = ceil_div(shape.steps, microkernel.depth)
    tile = choose_tile(model, microkernel, shape._replace(steps=steps, row_bytes=0, is_even=True))
    return tile._replace(cycles=tile.cycles + balancing_cycles(shape.rows, shape.steps, runs, microkernel.lanes))


def product_cycles(processor: Processor, microkernel: Microkernel, shape: ProductShape, runs: int = 1) -> float:
    """With its weights' traffic, and in pairs if that is quicker."""
    model, paired = processor.model, paired_microkernel(processor, microkernel)
    tiles = [choose_tile(model, microkernel, shape), *([paired_tile(model, paired, shape, runs)] if paired else [])]
    weight_bytes = shape.steps * microkernel.depth * shape.columns * microkernel.right.itemsize
    return with_weights(model, min(tiles).cycles, weight_bytes)


def _normalize(sizes: np.ndarray, axis: int) -> np.ndarray:
    """Divide each line along an axis by its mean, in place, and give the means."""
    shares = np.full(sizes.shape[axis], 1 / sizes.shape[axis], FLOAT32)
    means = np.expand_dims(sizes @ shares if axis == -1 else shares @ sizes, axis)
    sizes /= np.maximum(means, _LEAST_FACTOR)
    return means


def can_balance(filters: np.ndarray) -> bool:
    """Whether weights, output channels first, are dense.

    Each output takes rounding errors in proportion to its whole row. With sparse weights, a large input would so spoil
    outputs that have nothing to do with it.
    """
    sizes = np.abs(filters.reshape(len(filters), -1), dtype=FLOAT32)
    with np.errstate(invalid="ignore", over="ignore"):
        live = [np.count_nonzero(_normalize(sizes, axis) > _LEAST_FACTOR) for axis in (-1, -2, -1)]
        spreads = (np.einsum(f"ct,ct->{axis}", sizes, sizes) / sizes.shape[1 - at] for at, axis in enumerate("ct"))
        is_even = all(spread.max() <= _MOST_SPREAD for spread in spreads)
    limits = [(_SMALL_WEIGHT, _MOST_SMALL_WEIGHTS), (_ABSENT_WEIGHT, _MOST_ABSENT_WEIGHTS)]
    count = int(live[0] * live[1])
    return is_even and all(np.count_nonzero(sizes > size) >= (1 - share) * count > 0 for size, share in limits)


def _powers_of_two(sizes: np.ndarray) -> np.ndarray:
    """The nearest ones. Zero stays zero."""
    return np.exp2(np.rint(np.log2(np.maximum(sizes, _LEAST_FACTOR)))).astype(FLOAT32) * (sizes > 0)


def _balanced(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights over their factors, those of the terms, and those of the columns."""
    sizes = np.abs(matrices)
    by_column = _normalize(sizes, -2)
    by_term = _powers_of_two(_normalize(sizes, -1) * by_column.max(-1, keepdims=True))
    # With these signs, the products of a pair's own terms cancel rather than pile up.
    by_term *= np.random.default_rng(0).choice(np.array([-1, 1], FLOAT32), (matrices.shape[1], 1))
    values = np.divide(matrices, np.where(by_term, by_term, 1), out=sizes)
    by_column = _powers_of_two(np.sqrt(np.einsum("btc,btc->bc", values, values, dtype=np.float64) / values.shape[1]))
    values /= np.where(by_column, by_column, 1)[:, None]
    return values, by_term[..., 0], by_column


def pack_balanced(matrices: Matrices, microkernel: Microkernel, block: int) -> tuple[Packed, View]:
    """The packed weights, and the terms' factors. One buffer holds all that depends on the weights."""
    (batches, terms, columns), lanes, depth = matrices.shape, microkernel.lanes, microkernel.depth
    padded, width = align(columns, lanes), align(terms, lanes) + lanes
    lengths = [width, padded, padded, align(terms, depth) * padded]

    def content() -> np.ndarray:
        values, by_term, by_column = _balanced(matrices.values(ALL_COLUMNS))
        excesses = np.einsum("btc,btc->bc", values[:, :-1:depth], values[:, 1::depth], dtype=np.float64)
        parts = zip((by_term, by_column, -excesses, microkernel.pack(values, terms, block)), lengths, strict=True)
        result, start = np.zeros(batches * sum(lengths), FLOAT32), 0
        for part, length in parts:
            result[start : start + batches * length].reshape(batches, length)[:, : part.shape[1]] = part
            start += batches * length
        return result

    whole = matrices.panels.setdefault((microkernel, block), weights((batches * sum(lengths),), FLOAT32, content))
    factors, scales, initial, panels = (
        replace(whole, offset=batches * sum(lengths[:at]), shape=(batches, length), strides=(length, 1))
        for at, length in enumerate(lengths)
    )
    bias = np.zeros((batches, columns)) if matrices.bias is None else matrices.bias
    return Packed(panels, padded, initial, (scales, padded_vectors(bias.shape, lambda: bias, lanes))), factors
