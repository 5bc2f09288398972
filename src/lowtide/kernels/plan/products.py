"""The matrix product, which serves convolutions, linear layers, batched products and Winograd's middle step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lowtide.ir import Sliding
from lowtide.ir.dims import Dim, Symbolic, lower_bound, static, upper_bound, usual
from lowtide.ir.dims import product as multiplied
from lowtide.ir.memory import ceil_div
from lowtide.ir.ops import Order
from lowtide.ir.types import FLOAT32
from lowtide.kernels.abi import Region
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.machine.slim import SlimMicrokernel
from lowtide.kernels.place.views import View, dense, merge_axes
from lowtide.kernels.plan.balancing import (
    Balancing,
    balancing_cycles,
    can_balance,
    pack_balanced,
    paired_microkernel,
    paired_tile,
)
from lowtide.kernels.plan.formula import Formula
from lowtide.kernels.plan.packing import Matrices, Packed, pack_matrices
from lowtide.kernels.plan.skipping import MOST_ROWS, Skipping, skipping_tile
from lowtide.kernels.plan.slim import slim_microkernels
from lowtide.kernels.plan.stage import Access, Stage, WorkAxis
from lowtide.kernels.plan.tiles import ProductShape, Tile, choose_tile, with_weights
from lowtide.kernels.plan.walks import Run
from lowtide.kernels.processor import Processor

_LEAST_CHUNK_TILES = 4
_FEW_ROWS = 8
_DYNAMIC_TILE_ROWS = 6  # lower tiles are charged as short, since a call of few rows reads all the weights for each
_WORTH_PAIRING, _WORTH_SKIPPING = 0.95, 0.95  # of the time that a product takes without
_LEAST_SKIPPING_ROWS = 16
# A tile is chosen as if dynamic sizes were these: rows that every height divides, in lines that none does. Columns
# are taken to be few, since those that remain go one vector at a time.
_ANY_ROWS = 720_720
_ANY_WIDTH = 1009
_ANY_VECTORS = 3


class Taps(NamedTuple):
    """A loop of the sum walks this window's taps, on an output axis whose input has `length` cells of data."""

    axis: int
    window: Sliding
    length: Dim


@dataclass(frozen=True)
class Product:
    """`output[batch, row, column] = sum(left[batch, row, depth] * right[batch, depth, column])`, then `formula`.

    `left` has the output's shape and points at each row's first term; `depth` walks on from there. Without
    `batch_axes`, the `groups` batches lie side by side on the column axis, `group_stride` apart in `left`.
    A `right` that is not constant has its batch axes first and contiguous columns. `taps` describes the loops of
    `depth` in which a tile may skip what is all padding. Where `left` `is_rectified`, about half of it is zeros.
    """

    formula: Formula
    microkernel: Microkernel
    left: View
    depth: Sequence[Run]
    right: Matrices | View
    row_axes: Order
    column_axis: int
    batch_axes: Order = ()
    groups: int = 1
    group_stride: Dim = 0
    taps: Mapping[int, Taps] = field(default_factory=dict)
    is_rectified: bool = False

    @property
    def batches(self) -> Dim:
        return self.formula.output.extent(self.batch_axes) * self.groups

    @property
    def terms(self) -> Dim:
        return multiplied(run.length for run in self.depth)


class Extents(NamedTuple):
    """A `ProductShape` whose sizes may be dynamic."""

    rows: Dim
    columns: Dim
    steps: Dim
    width: Dim
    row_bytes: Dim
    is_even: bool


@dataclass(frozen=True)
class ProductPlan:
    """`loops` are those of the sum, with the innermost counting the microkernel's steps.

    `chunk` rows meet every block of columns before the next rows do, so that they stay in cache. With `balancing`, the
    microkernel reads a copy of them. One that `waits_for_weights` in calls of few rows takes those in a single tile.
    """

    product: Product
    microkernel: Microkernel
    shape: Extents
    loops: Sequence[Run]
    tile: Tile
    chunk: int
    right: View
    packed: Packed | None
    balancing: Balancing | None = None
    waits_for_weights: bool = False
    skipping: Skipping | None = None

    @property
    def block(self) -> int:
        """The columns of a tile."""
        return self.tile.vectors * self.microkernel.lanes

    @property
    def is_ragged(self) -> bool:
        """Whether a line of rows may end within a tile."""
        return self.shape.width % self.tile.rows != 0

    @property
    def heights(self) -> list[int]:
        """Of the tiles. Dynamic rows may be fewer than one tile has, so they get lower ones too."""
        rows, microkernel = self.tile.rows, self.microkernel
        if not (self.is_ragged and isinstance(self.shape.rows, Symbolic)):
            return [rows]
        exact = (it for it in microkernel.heights if it < min(rows, _FEW_ROWS) and self.waits_for_weights)
        return sorted({rows, *microkernel.lower_heights(rows), *exact}, reverse=True)


def _shape(product: Product, steps: Dim) -> Extents:
    output, left, axes = product.formula.output, product.left, product.row_axes
    return Extents(
        rows=output.extent(axes),
        columns=output.shape[product.column_axis] // product.groups,
        steps=steps,
        width=output.extent(axes[-1:]),
        row_bytes=left.strides[axes[-1]] * left.dtype.itemsize if axes else 0,
        is_even=len(merge_axes(axes, [left])) <= 1,
    )


def _choose_tile(product: Product, shape: Extents, choose: Callable[[ProductShape], Tile]) -> Tile:
    def taken(dim: Dim, stand_in: int) -> int:
        return min(upper_bound(dim), stand_in) if isinstance(dim, Symbolic) else dim

    rows, columns = taken(shape.rows, _ANY_ROWS), taken(shape.columns, _ANY_VECTORS * product.microkernel.lanes)
    has_one_pointer = isinstance(shape.row_bytes, int)
    width = shape.width if has_one_pointer and isinstance(shape.width, int) else _ANY_WIDTH
    row_bytes, is_even = taken(shape.row_bytes, 0), shape.is_even and has_one_pointer
    tile = choose(ProductShape(rows, columns, usual(shape.steps), width, row_bytes, is_even, product.batches == 1))
    return tile._replace(cycles=tile.cycles * (usual(shape.rows) / rows) * (usual(shape.columns) / columns))


def is_resident(right: View, model: MachineModel) -> bool:
    """Whether weights are too few to be worth prefetching."""
    return right.nbytes <= 2 * model.resident_bytes


def _waits_for_weights(shape: Extents, tile: Tile, right: View, model: MachineModel) -> bool:
    return lower_bound(shape.rows) < tile.rows and right.nbytes > model.private_cache


def _paired_plan(product: Product, processor: Processor, plain: Tile) -> ProductPlan | None:
    """None unless it is legal, and worth its longer code."""
    microkernel, right, model = paired_microkernel(processor, product.microkernel), product.right, processor.model
    if not (microkernel and isinstance(right, Matrices)) or right.filters is None or right.has_gaps:
        return None
    if product.formula.integer_limits or product.depth[-1].stride != 1:
        return None
    terms = right.shape[1]
    runs, steps = terms // static(product.depth[-1].length), ceil_div(terms, microkernel.depth)
    tile = _choose_tile(product, _shape(product, terms), partial(paired_tile, model, microkernel, runs=runs))
    cycles, plain_cycles = (with_weights(model, it.cycles, terms * right.shape[2] * 4) for it in (tile, plain))
    shape, block = _shape(product, steps), tile.vectors * microkernel.lanes
    is_packed = (microkernel, block) in right.panels  # for an earlier layer with the same weights
    if cycles > _WORTH_PAIRING * plain_cycles:
        return None
    if not (is_packed or can_balance(right.filters)):
        return None
    packed, factors = pack_balanced(right, microkernel, block)
    chunk = tile.rows
    if upper_bound(shape.columns) > block and packed.panels.nbytes // right.shape[0] > model.resident_bytes:
        # Each chunk reads all the weights, so one that they outweigh may fill more of the cache.
        room = model.private_cache // (2 if packed.panels.nbytes // right.shape[0] > model.private_cache // 2 else 4)
        chunk *= max(room // (terms * 4) // tile.rows, _LEAST_CHUNK_TILES)
    cycles = balancing_cycles(usual(shape.rows), terms, runs, microkernel.lanes)
    balancing = Balancing.of(factors, min(chunk, upper_bound(shape.rows)) + tile.rows, microkernel.lanes, cycles)
    loops = [Run(steps, microkernel.depth)]
    waits = len(product.depth) == 1 and _waits_for_weights(shape, tile, packed.panels, model)
    return ProductPlan(product, microkernel, shape, loops, tile, chunk, packed.panels, packed, balancing, waits)


def _skipping_plan(product: Product, processor: Processor, plain: Tile) -> ProductPlan | None:
    """None unless it is legal, and worth it. A zero times a weight that is not finite could not be skipped."""
    microkernel, right, model, lanes = product.microkernel, product.right, processor.model, processor.isa.lanes
    if not (model.skipping_bytes and product.is_rectified and microkernel.right == FLOAT32):
        return None
    if not isinstance(right, Matrices) or right.filters is None or right.has_gaps or product.depth[-1].stride != 1:
        return None
    _, depth, columns = right.shape
    shape, run = _shape(product, depth), static(product.depth[-1].length)
    if usual(shape.rows) < _LEAST_SKIPPING_ROWS:
        return None
    tile, terms = skipping_tile(model, ProductShape(usual(shape.rows), columns, depth, 1), run, lanes)
    if tile.cycles > _WORTH_SKIPPING * plain.cycles or not np.isfinite(right.filters).all():
        return None
    block = tile.vectors * lanes
    packed = pack_matrices(right, microkernel, run, block, None, product.formula.folding)
    chunk = min(max(model.private_cache // 3 // (4 * depth), MOST_ROWS // 2), MOST_ROWS)
    sums, panels = dense((chunk * block,), FLOAT32, region=Region.THREAD), packed.panels
    skipping = Skipping(terms, sums, prefetches=not is_resident(panels, model))
    return ProductPlan(product, microkernel, shape, product.depth, tile, chunk, panels, packed, skipping=skipping)


def _plain_plan(product: Product, microkernel: Microkernel, model: MachineModel) -> ProductPlan:
    formula, left = product.formula, product.left
    *outer, inner = product.depth
    loops = [*outer, Run(ceil_div(inner.length, microkernel.depth), inner.stride * microkernel.depth)]
    shape = _shape(product, multiplied(run.length for run in loops))
    if isinstance(shape.rows, Symbolic):
        model = replace(model, short_tile_rows=max(model.short_tile_rows, _DYNAMIC_TILE_ROWS))
    tile = _choose_tile(product, shape, partial(choose_tile, model, microkernel))
    block = tile.vectors * microkernel.lanes

    if isinstance(product.right, Matrices):
        packed = pack_matrices(product.right, microkernel, static(inner.length), block, left.quant, formula.folding)
        right = packed.panels
    else:
        right, packed = product.right, None

    if upper_bound(shape.columns) <= block:
        chunk = upper_bound(shape.rows)
    elif right.nbytes // usual(product.batches) <= model.resident_bytes:
        chunk = tile.rows
    else:
        # Neighbouring windows overlap, so a row brings only some of its terms into the cache.
        fresh_terms = max(usual(loops[-1].length) * microkernel.depth, usual(product.terms) // 2)
        cached_rows = model.private_cache // 3 // (fresh_terms * left.dtype.itemsize)
        chunk = max(cached_rows // tile.rows, _LEAST_CHUNK_TILES) * tile.rows
    waits = not outer and _waits_for_weights(shape, tile, right, model)
    return ProductPlan(product, microkernel, shape, loops, tile, chunk, right, packed, waits_for_weights=waits)


def _plan(product: Product, processor: Processor) -> ProductPlan:
    right, (*_, run), microkernels = product.right, product.depth, [product.microkernel]
    if isinstance(right, Matrices) and run.stride == 1:
        microkernels += slim_microkernels(processor, product.microkernel, right.shape[2], static(run.length))
    plain = min((_plain_plan(product, it, processor.model) for it in microkernels), key=lambda plan: plan.tile.cycles)
    return _skipping_plan(product, processor, plain.tile) or _paired_plan(product, processor, plain.tile) or plain


def _work(plan: ProductPlan) -> list[WorkAxis]:
    product, shape, rows = plan.product, plan.shape, plan.tile.rows
    if product.batch_axes:
        batches = WorkAxis("batches", product.batch_axes, product.batches)
    else:
        batches = WorkAxis("batches", (product.column_axis,), product.groups, unit=shape.columns)
    setup = plan.balancing.cycles * usual(product.batches) if plan.balancing else 0
    return [
        batches,
        WorkAxis("rows", product.row_axes, shape.rows, rows, steps_back=plan.is_ragged, is_exact=len(plan.heights) > 1),
        WorkAxis("columns", (product.column_axis,), shape.columns, plan.block, setup=setup),
    ]


def product_stage(name: str, product: Product, source: Access, processor: Processor) -> Stage:
    """`source` is the tensor that `product.left` walks."""
    plan, formula, axes = _plan(product, processor), product.formula, product.row_axes
    rights = plan.packed.views if plan.packed else [plan.right]
    # The model's rates are fitted with the left operand charged for one term of each row.
    reads = [replace(source, charged=product.left.nbytes), *map(Access, rights), *formula.accesses]
    if plan.balancing:
        reads.append(Access(plan.balancing.rows, charged=0))
    if plan.skipping:
        reads.append(Access(plan.skipping.sums, charged=0))
    # Threads that share rows each read all the weights, and threads that share columns each read all the rows.
    batches, run_steps = usual(product.batches), ceil_div(usual(product.depth[-1].length), product.microkernel.depth)
    by_columns = plan.right.nbytes // batches > usual(plan.shape.rows) * run_steps * 4
    has_bands = plan.packed is not None and len(axes) > 1 and axes[0] == 0
    kind = "skipping " if plan.skipping else "slim " * isinstance(plan.microkernel, SlimMicrokernel)
    return Stage(
        f"{name} {kind}{plan.tile.rows}x{plan.block}",
        plan,
        formula.output,
        _work(plan),
        reads,
        cycles=plan.tile.cycles * batches + formula.cycles(processor),
        flops=2 * formula.output.size * product.terms,
        sharing=("batches", "columns", "rows") if by_columns else (),
        row_axis=axes[1] if has_bands else None,
        sliced_by="columns" if has_bands and product.groups == 1 else None,
        is_integer=plan.microkernel.is_integer,
    )
