"""How a packed matrix lies in memory, which is the same for one row of activations, for many, and for lookups."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lowtide.ir.blocks import ACTIVATION_BLOCK, NIBBLE_ZERO, BlockMatrix
from lowtide.ir.memory import align, ceil_div
from lowtide.ir.types import UINT8
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.place.views import View, weights

STRETCH = ACTIVATION_BLOCK  # consecutive terms that are rounded with one scale, and summed in integers
WORD_BITS = 32
_VECTORS = 2  # across a panel. With more, fewer rows would share the work of unpacking
_WORD = np.dtype(np.int32)
_SIGN_BITS = np.uint32(0x80808080).view(_WORD)
_BYTE_ZERO = 128


@dataclass(frozen=True)
class Panels:
    """Each panel has some of the matrix's rows as its columns, since each gives a column of the result.

    `words` is panel by word by column, and a word has consecutive steps, each plus `zero`, from its low bits up.
    `scales` and `offsets` are panel by block by column, and `units` panel by 1 by column.
    """

    matrix: BlockMatrix
    zero: int
    words: View
    scales: View
    units: View | None
    offsets: View | None

    @property
    def width(self) -> int:
        return self.words.sizes[2]

    @property
    def stretches(self) -> int:
        return ceil_div(self.matrix.depth, STRETCH)

    @property
    def word_terms(self) -> int:
        return WORD_BITS // self.matrix.bits

    @property
    def stretch_words(self) -> int:
        return STRETCH // self.word_terms

    @property
    def views(self) -> list[View]:
        return [view for view in (self.words, self.scales, self.units, self.offsets) if view]


def _in_panels(rows: np.ndarray, width: int) -> np.ndarray:
    if len(rows) % width:
        rows = np.pad(rows, [(0, -len(rows) % width), (0, 0)])
    return rows.reshape(-1, width, rows.shape[1]).swapaxes(1, 2)


def lay_out(matrix: BlockMatrix, microkernel: Microkernel) -> Panels:
    """Steps are unsigned, so that a mask unpacks them, unless the dot product takes them as they are."""
    width = microkernel.lanes * _VECTORS
    count, row_bytes = ceil_div(len(matrix.values), width), align(matrix.depth, STRETCH) * matrix.bits // 8
    takes_signed = microkernel.left != UINT8 and microkernel.depth * matrix.bits == WORD_BITS
    zero = NIBBLE_ZERO if matrix.bits == 4 else 0 if takes_signed else _BYTE_ZERO

    def words() -> np.ndarray:
        values = matrix.values
        if spare := row_bytes - values.shape[1]:  # these meet activations of zero
            values = np.pad(values, [(0, 0), (0, spare)])
        panels = _in_panels(np.ascontiguousarray(values).view(_WORD), width)
        return panels ^ _SIGN_BITS if zero == _BYTE_ZERO else panels

    def per_block(rows: np.ndarray) -> View:
        return weights((count, rows.shape[1], width), rows.dtype, lambda: _in_panels(rows, width))

    return Panels(
        matrix,
        zero,
        weights((count, row_bytes // _WORD.itemsize, width), _WORD, words),
        per_block(matrix.scales),
        None if matrix.units is None else per_block(matrix.units[:, None]),
        None if matrix.offsets is None else per_block(matrix.offsets),
    )
