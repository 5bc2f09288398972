"""Winograd convolution: transform tiles of the input, multiply matrices, transform back. It does less arithmetic.

A NaN or an infinity would spread over its whole tile, so a tile that is not finite is computed again directly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from lowtide.ir import Sliding
from lowtide.ir.memory import align
from lowtide.ir.ops import Order
from lowtide.ir.types import FLOAT32
from lowtide.kernels.emit import lanes
from lowtide.kernels.emit.kernel import Kernel, Site
from lowtide.kernels.emit.values import Index, Value
from lowtide.kernels.formula import Formula
from lowtide.kernels.processor import Processor
from lowtide.kernels.stage import MEMORY_RATE, Banding, Rows, Span, Stage, same_rows
from lowtide.kernels.stages.maps import rows_read
from lowtide.kernels.stages.packing import Matrices
from lowtide.kernels.stages.products import Product, Run, product_stage
from lowtide.kernels.stages.tiles import choose_tile
from lowtide.kernels.views import View, dense, weights

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
_MAX_POSITIONS = 49  # rounding errors grow quickly with the size of the transform
_CYCLES_PER_TRANSFORMED_VECTOR = 3.5


@dataclass(frozen=True)
class Transform:
    """Toom-Cook on one axis: `outputs` results of a filter with `taps` taps, from `size` products."""

    outputs: int
    taps: int

    @property
    def size(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def points(self) -> tuple[float, ...]:
        """Where the polynomials are evaluated, besides at infinity."""
        return _POINTS[: self.size - 1]

    def _others(self, point: float | None) -> np.ndarray:
        """The polynomial, constant term first, whose roots are the other points."""
        roots = [other for other in self.points if other != point]
        return np.polynomial.polynomial.polyfromroots(roots)

    def filter_matrix(self) -> np.ndarray:
        scale = {point: np.polynomial.polynomial.polyval(point, self._others(point)) for point in self.points}
        rows = [[point**tap / scale[point] for tap in range(self.taps)] for point in self.points]
        return np.array([*rows, np.eye(self.taps)[-1]])

    def forward(self, cells: Sequence[Value]) -> list[Value]:
        results = []
        for point in (*self.points, None):
            terms = list(zip(self._others(point), cells, strict=False))
            # Opposite points share their even and odd halves.
            halves = [_monic([term for term in terms[start::2] if term[0]]) for start in (0, 1)]
            results.append(_weighted_sum([half for half in halves if half]))
        return results

    def backward(self, products: Sequence[Value]) -> list[Value]:
        at = dict(zip(self.points, products, strict=False))
        results = []
        for power in range(self.outputs):
            terms = [(1.0, products[-1])] if power == self.outputs - 1 else []
            for point, value in at.items():
                if point > 0 and -point in at:
                    terms.append((point**power, value - at[-point] if power % 2 else value + at[-point]))
                elif point >= 0 and point**power:
                    terms.append((point**power, value))
            results.append(_weighted_sum(terms))
        return results


def _monic(terms: Sequence[tuple[float, Value]]) -> tuple[float, Value] | None:
    if not terms:
        return None
    leading = terms[-1][0]
    return leading, _weighted_sum([(weight / leading, value) for weight, value in terms])


def _weighted_sum(terms: Sequence[tuple[float, Value]]) -> Value:
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        total = total + value if weight == 1 else total - value if weight == -1 else value.fma(weight, total)
    return total


Tiling = tuple[Transform, Transform]


@cache
def choose_tiling(
    processor: Processor, shape: tuple[int, ...], channels: int, windows: tuple[Sliding, ...]
) -> Tiling | None:
    """The transforms that beat direct convolution by most, counting arithmetic and the weights' traffic."""
    if len(windows) != 2 or any(w.stride > 1 or w.dilation > 1 or w.size == 2 or w.size > 7 for w in windows):
        return None
    images, columns, *sizes = shape

    def product_cycles(matrices: int, rows: int, width: int) -> float:
        arithmetic = choose_tile(processor, None, rows, columns, channels, width).cycles
        traffic = channels * columns * 4 / MEMORY_RATE
        return matrices * (max(arithmetic, traffic) + min(arithmetic, traffic) / 4)

    def cycles(tiling: Tiling) -> float:
        down, across = (-(-size // transform.outputs) for size, transform in zip(sizes, tiling, strict=True))
        positions, tiles = tiling[0].size * tiling[1].size, images * down * across
        vectors = tiles * positions * (-(-channels // processor.lanes) + -(-columns // processor.lanes))
        return product_cycles(positions, tiles, across) + vectors * _CYCLES_PER_TRANSFORMED_VECTOR

    choices = [[Transform(m, w.size) for m in range(1, 10 - w.size if w.size > 1 else 2)] for w in windows]
    tilings = [
        (down, across) for down, across in itertools.product(*choices) if down.size * across.size <= _MAX_POSITIONS
    ]
    best = min(tilings, key=cycles)
    direct = (
        windows[0].size
        * windows[1].size
        * max(
            choose_tile(processor, None, images * math.prod(sizes), columns, channels * 9, sizes[1]).cycles / 9,
            channels * columns * 4 / MEMORY_RATE,
        )
    )
    return best if cycles(best) < 0.9 * direct and channels >= processor.lanes // 2 else None


def _transformed(tiles: Sequence[int], positions: int, channels: int, lanes: int) -> View:
    """Image, tile row, tile column, position, channel. Odd strides, in vectors, spread them over the cache's sets."""
    vectors = -(-channels // lanes) | 1
    view = dense((*tiles, (positions * vectors | 1) * lanes), FLOAT32)
    return replace(view, shape=(*tiles, positions, channels), strides=(*view.strides[:3], vectors * lanes, 1))


def _tile_cycles(view: View, processor: Processor) -> float:
    return view.extent(range(4)) * -(-view.shape[4] // processor.lanes) * _CYCLES_PER_TRANSFORMED_VECTOR


def _input_stage(x: View, output: View, tiling: Tiling, windows: Sequence[Sliding], processor: Processor) -> Stage:
    kernel = Kernel(processor)

    def cells(axis: int, tile: Index) -> list[tuple[Index, Value | None]]:
        """Each cell of a tile, clamped to the image, and for those that can be padding, whether it is data."""
        transform, pad, length = tiling[axis - 2], windows[axis - 2].pad[0], x.shape[axis]
        reach = (output.shape[axis - 1] - 1) * transform.outputs - pad
        result: list[tuple[Index, Value | None]] = []
        for step in range(transform.size):
            cell = tile * transform.outputs + (step - pad)
            if step >= pad and reach + step < length:
                result.append((cell, None))
            else:
                inside = kernel.integer(cell).below_unsigned(length).splat(kernel.lanes)
                result.append((kernel.larger(kernel.smaller(cell, length - 1), 0), inside))
        return result

    def masked(value: Value, inside: Value | None) -> Value:
        return inside.select(value, 0) if inside else value

    images, tile_rows, channels = (
        kernel.span(x.shape[0]),
        kernel.span(output.shape[1]),
        kernel.span(x.shape[1], kernel.lanes),
    )
    for image in kernel.over(images):
        for tile_row in kernel.over(tile_rows):
            rows = cells(2, tile_row)
            for tile_column in kernel.loop(0, output.shape[2]):
                columns = cells(3, tile_column)
                for channel, count in kernel.tiles(x.shape[1], kernel.lanes, channels):
                    lines = []
                    for row, row_inside in rows:
                        at: dict[Order, Index] = {(0,): image, (2,): row, (1,): channel}
                        line = [masked(kernel.get(x, Site(at | {(3,): it}, 1, count)), ok) for it, ok in columns]
                        lines.append([masked(value, row_inside) for value in tiling[1].forward(line)])
                    tile: dict[Order, Index] = {
                        (0, 1, 2): (image * output.shape[1] + tile_row) * output.shape[2] + tile_column
                    }
                    for across, column in enumerate(zip(*lines, strict=True)):
                        for down, value in enumerate(tiling[0].forward(column)):
                            place = tile | {(3,): down * tiling[1].size + across, (4,): channel}
                            kernel.put(output, Site(place, 4, kernel.lanes), value)

    reads = {Rows(x, 2): rows_read(x.shape[2], tiling[0].size, tiling[0].outputs, windows[0].pad[0])}
    banding = Banding(
        Rows(output, 1), lambda image, band: [(image, image + 1), band, (0, x.shape[1])], reads, channels=2
    )
    cuts = [0, 1, 2] if output.shape[1] >= 8 else [0, 2, 1]
    return kernel.finish("winograd input", output, _tile_cycles(output, processor), cuts=cuts, banding=banding)


class _OutputEmitter:
    def __init__(
        self,
        formula: Formula,
        x: View,
        weight: np.ndarray,
        bias: np.ndarray,
        windows: Sequence[Sliding],
        kernel: Kernel,
    ) -> None:
        self.formula, self.x, self.windows, self.kernel = formula, x, windows, kernel
        columns = align(len(weight), kernel.lanes)
        spare = [(0, columns - len(weight))]
        self.bias = weights((columns,), FLOAT32, lambda: np.pad(bias, spare))
        shape = (*weight.shape[2:], weight.shape[1], columns)
        self.filters = weights(shape, FLOAT32, lambda: np.pad(weight.transpose(2, 3, 1, 0), [(0, 0)] * 3 + spare))
        self.filters.buffer.is_cold = True

    def _vector(self, view: View, offset: Index) -> Value:
        return self.kernel.read(self.kernel.pointer(view, offset), "float", self.kernel.lanes)

    def _store(self, image: Index, row: Index, column: Index, channel: Index, count: int, value: Value) -> None:
        site = Site({(0,): image, (2,): row, (3,): column, (1,): channel}, 1, count)
        self.formula.store(self.kernel, site, value)

    def emit(self, products: View, tiling: Tiling) -> None:
        kernel, (_, all_channels, height, width) = self.kernel, self.formula.output.shape
        down, across = tiling
        images, tile_rows = kernel.span(products.shape[0]), kernel.span(products.shape[1])
        channels = kernel.span(all_channels, kernel.lanes)
        for image in kernel.over(images):
            for tile_row in kernel.over(tile_rows):
                for tile_column in kernel.loop(0, products.shape[2]):
                    tile = (
                        (image * products.shape[1] + tile_row) * products.shape[2] + tile_column
                    ) * products.strides[2]
                    top, left = tile_row * down.outputs, tile_column * across.outputs
                    poison = [kernel.floats(0)]
                    for channel, count in kernel.tiles(all_channels, kernel.lanes, channels, poison):
                        grid = self._untransform(products, tile + channel, channel, tiling)
                        # Between them, the corners depend on every product.
                        corners = dict.fromkeys([grid[0][0], grid[0][-1], grid[-1][0], grid[-1][-1]])
                        corner_sum = lanes.keep_first(lanes.fold(list(corners), Value.__add__), count, 0)
                        poison[0] = corner_sum.fma(0, poison[0])
                        for row, line in enumerate(grid):
                            with kernel.when_below(top + row, height, certain=row <= (height - 1) % down.outputs):
                                for column, value in enumerate(line):
                                    with kernel.when_below(
                                        left + column, width, certain=column <= (width - 1) % across.outputs
                                    ):
                                        self._store(image, top + row, left + column, channel, count, value)
                    with kernel.when(poison[0].is_nan().any()):
                        for at_row in kernel.over((top, kernel.smaller(top + down.outputs, height))):
                            for at_column in kernel.over((left, kernel.smaller(left + across.outputs, width))):
                                for channel, count in kernel.tiles(all_channels, kernel.lanes, channels):
                                    value = self._direct(image, at_row, at_column, channel)
                                    self._store(image, at_row, at_column, channel, count, value)

    def _untransform(self, products: View, start: Index, channel: Index, tiling: Tiling) -> list[list[Value]]:
        down, across = tiling
        # The product at the point 1 on both axes adds to every output, so it carries the bias.
        carrier = min(1, down.size - 1) * across.size + min(1, across.size - 1)
        columns = []
        for column in range(across.size):
            positions = range(column, products.shape[3], across.size)
            values = {at: self._vector(products, start + at * products.strides[3]) for at in positions}
            if carrier in values:
                values[carrier] += self._vector(self.bias, channel)
            columns.append(down.backward(list(values.values())))
        return [across.backward(line) for line in zip(*columns, strict=True)]

    def _direct(self, image: Index, row: Index, column: Index, channel: Index) -> Value:
        kernel, x, (down, across) = self.kernel, self.x, self.windows
        total = [self._vector(self.bias, channel)]
        for tap in kernel.loop(0, down.size * across.size, 1, total):
            at_row, at_column = row + tap // across.size - down.pad[0], column + tap % across.size - across.pad[0]
            inside = kernel.integer(at_row).below_unsigned(x.shape[2]) & kernel.integer(at_column).below_unsigned(
                x.shape[3]
            )
            with kernel.when(inside, total):
                for source in kernel.loop(0, x.shape[1], 1, total):
                    value = kernel.get(
                        x, Site({(0,): image, (1,): source, (2,): at_row, (3,): at_column}, None, kernel.lanes)
                    )
                    factor = self._vector(self.filters, (tap * x.shape[1] + source) * self.filters.shape[3] + channel)
                    total[0] = value.fma(factor, total[0])
        return total[0]


def winograd_stages(
    formula: Formula,
    x: View,
    weight: np.ndarray,
    bias: np.ndarray,
    windows: Sequence[Sliding],
    tiling: Tiling,
    processor: Processor,
) -> list[Stage]:
    """`x` is N, C, H, W with contiguous channels."""
    output, (down, across) = formula.output, tiling
    columns, channels = weight.shape[:2]
    positions = down.size * across.size
    tiles = (x.shape[0], -(-output.shape[2] // down.outputs), -(-output.shape[3] // across.outputs))
    inputs = _transformed(tiles, positions, channels, processor.lanes)
    products = _transformed(tiles, positions, columns, processor.lanes)

    def filters() -> np.ndarray:
        both = np.kron(down.filter_matrix(), across.filter_matrix()).astype(np.float32)
        return (both @ weight.transpose(2, 3, 1, 0).reshape(-1, channels * columns)).reshape(
            positions, channels, columns
        )

    left = replace(inputs, shape=products.shape, strides=(*inputs.strides[:4], 0))
    right = Matrices((positions, channels, columns), filters)
    product = Product(Formula(products), left, [Run(channels, 1)], right, (0, 1, 2), 4, batch_axes=(3,))
    multiply = product_stage(
        f"winograd F({down.outputs}x{across.outputs})", product, processor, {Rows(inputs, 1): same_rows}
    )

    kernel = Kernel(processor)
    _OutputEmitter(formula, x, weight, bias, windows, kernel).emit(products, tiling)

    def tile_rows(band: Span) -> Span:
        return band[0] // down.outputs, -(-band[1] // down.outputs)

    reads = {Rows(products, 1): tile_rows, Rows(x, 2): rows_read(x.shape[2], down.taps, 1, windows[0].pad[0])}
    banding = Banding(
        Rows(output, 2),
        lambda image, band: [(image, image + 1), tile_rows(band), (0, columns)],
        formula.row_reads(2) | reads,
        channels=2,
        mixed=x,
        granule=down.outputs,
    )
    cycles = _tile_cycles(products, processor) + output.size / processor.lanes * formula.cost / 2
    finish = kernel.finish(
        "winograd output", output, cycles, cuts=[0, 1, 2] if tiles[1] >= 8 else [0, 2, 1], banding=banding
    )
    return [_input_stage(x, inputs, tiling, windows, processor), multiply, finish]
