"""An embedding reads one column of a panel for each index."""

from __future__ import annotations

import math

from lowtide.ir.blocks import BLOCK_UNIT
from lowtide.kernels.emit import formats
from lowtide.kernels.emit.faults import checked_indices
from lowtide.kernels.emit.formulas import store_result
from lowtide.kernels.emit.kernel import Kernel, VectorSite, offset_of
from lowtide.kernels.emit.packed.panels import Columns
from lowtide.kernels.emit.packed.stretches import joined, part, rotated
from lowtide.kernels.plan.packed.panels import STRETCH, WORD_BITS
from lowtide.kernels.plan.packed.stages import PackedLookupPlan
from lowtide.kernels.ssa.values import Index, Offset, SsaValue


def emit_packed_lookup(kernel: Kernel, plan: PackedLookupPlan) -> None:
    panels, indices, matrix = plan.panels, plan.indices, plan.panels.matrix
    for row in kernel.over(kernel.span("rows")):
        index = kernel.read(
            kernel.pointer(indices, offset_of(indices, {(0,): row})), formats.stored_element(indices.dtype)
        )
        chosen = Offset(checked_indices(kernel, index, len(matrix.values)))
        column = Columns(kernel, panels, chosen // panels.width, chosen % panels.width, 1)
        for first, count in kernel.tiles(matrix.depth, STRETCH):
            stretch = _stretch(column, first)
            for start in range(0, count, kernel.lanes):
                site = VectorSite({(0,): row, (1,): first + start}, 1, min(kernel.lanes, count - start))
                store_result(kernel, plan.formula, site, part(stretch, start, kernel.lanes))


def _stretch(column: Columns, first: Index) -> SsaValue:
    panels, bits = column.panels, column.panels.matrix.bits
    words = joined([column.word(first // panels.word_terms + word) for word in range(panels.stretch_words)])
    shifts = column.kernel.vector([WORD_BITS - bits - term * bits % WORD_BITS for term in range(STRETCH)], "i32")
    signed = (words.shuffle(None, [term // panels.word_terms for term in range(STRETCH)]) << shifts) >> WORD_BITS - bits
    steps = signed & (1 << bits) - 1 if panels.zero else signed
    alike = max(math.gcd(panels.matrix.block, STRETCH), BLOCK_UNIT)  # terms that are sure to share a scale
    stretch = joined([column.real(part(steps, start, alike), first + start) for start in range(0, STRETCH, alike)])
    return rotated(stretch) if panels.matrix.is_rotated else stretch
