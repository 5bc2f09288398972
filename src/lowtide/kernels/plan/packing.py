"""Laying constant weights out in the order that a matrix product reads them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from lowtide.ir import Quant
from lowtide.ir.memory import align
from lowtide.ir.types import FLOAT32, INT32, DType
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.place.views import View, filled_weights, weights

ALL_COLUMNS = slice(None)
_PIECE_VALUES = 1 << 18  # packed at a time, so that the copies on the way stay in a cache


@dataclass(frozen=True)
class Matrices:
    """Constant right operands. `values` makes some columns, batch by depth by column; the rest is batch by column.

    With `scales`, the values are int8 steps. With `has_gaps`, a negative zero stands where there is no weight at all.
    `panels` has each way in which the values are packed so far, for layers that share a weight. `filters` are the
    layer's own weights, output channels first, where the values are those.
    """

    shape: tuple[int, int, int]
    values: Callable[[slice], np.ndarray]
    bias: np.ndarray | None = None
    scales: np.ndarray | None = None
    has_gaps: bool = False
    panels: dict[Hashable, View] = field(default_factory=dict)
    filters: np.ndarray | None = None


@dataclass(frozen=True)
class Packed:
    """Sums start from `initial`. An integer sum becomes a real number through `affine`, a scale and an offset."""

    panels: View
    padded_columns: int
    initial: View | None
    affine: tuple[View, View] | None

    @property
    def views(self) -> list[View]:
        return [view for view in (self.panels, self.initial, *(self.affine or ())) if view]


def padded_vectors(shape: Sequence[int], values: Callable[[], np.ndarray], lanes: int, dtype: DType = FLOAT32) -> View:
    """Constants whose last axis is filled up to whole vectors with zeros."""
    pads = [*[(0, 0)] * (len(shape) - 1), (0, -shape[-1] % lanes)]
    return weights((*shape[:-1], align(shape[-1], lanes)), dtype, lambda: np.pad(values(), pads))


def pack_matrices(
    matrices: Matrices, microkernel: Microkernel, run: int, block: int, left: Quant | None, folding: tuple[float, int]
) -> Packed:
    """The views that will hold them. The innermost loop has `run` terms, and a tile `block` columns.

    `folding` is that of the product's formula.
    """
    batches, _, columns = matrices.shape
    shape = microkernel.packed_shape(matrices.shape, run)
    gain, shift = folding
    factor = 1.0 if left else gain

    def fill(panels: np.ndarray) -> None:
        terms = shape[1]
        piece = align(_PIECE_VALUES // max(batches * terms, 1) + 1, block)
        for first in range(0, columns, piece):
            values = matrices.values(slice(first, first + piece))
            packed = microkernel.pack(values if factor == 1 else values * np.float32(factor), run, block)
            panels.reshape(batches, terms * shape[2])[:, first * terms : (first + piece) * terms] = packed

    def per_column(values: Callable[[], np.ndarray], dtype: DType = FLOAT32) -> View:
        return padded_vectors((batches, columns), values, microkernel.lanes, dtype)

    bias = np.zeros((batches, columns)) if matrices.bias is None else matrices.bias
    offsets = per_column(lambda: bias * gain + shift)
    fresh = filled_weights((math.prod(shape),), microkernel.right, fill)
    panels = matrices.panels.setdefault((microkernel, run, block, factor), fresh)
    if left is None:
        return Packed(panels, shape[2], offsets if shift or matrices.bias is not None else None, None)
    scales = matrices.scales
    assert scales is not None
    excess = left.zero_point + microkernel.left_shift
    correction = per_column(lambda: matrices.values(ALL_COLUMNS).sum(1, np.int64) * -excess, INT32)
    affine = per_column(lambda: scales * (left.scale * gain)), offsets
    return Packed(panels, shape[2], correction if excess else None, affine)
