"""Reading the parts of a packed matrix."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.kernels.emit import formats
from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.packed.panels import Panels
from lowtide.kernels.ssa.values import Index, SsaValue


@dataclass(frozen=True)
class Columns:
    """`lanes` columns of one panel, from its column `first`."""

    kernel: Kernel
    panels: Panels
    panel: Index
    first: Index
    lanes: int

    def address(self, view: View, line: Index) -> SsaValue:
        return self.kernel.pointer(view, (self.panel * view.sizes[1] + line) * self.panels.width + self.first)

    def _read(self, view: View, line: Index) -> SsaValue:
        stored = self.kernel.read(self.address(view, line), formats.stored_element(view.dtype), self.lanes)
        return formats.widen(stored, view.dtype)

    def _block(self, term: Index) -> Index:
        matrix = self.panels.matrix
        block = term // matrix.block if matrix.block < matrix.depth else 0
        last, terms = matrix.scales.shape[1] - 1, self.panels.words.sizes[1] * self.panels.word_terms
        return block if (terms - 1) // matrix.block <= last else self.kernel.smaller(block, last)

    def word(self, index: Index) -> SsaValue:
        return self._read(self.panels.words, index)

    def scales(self, term: Index) -> SsaValue:
        """Those of the block that has this term."""
        scales = self._read(self.panels.scales, self._block(term))
        return scales.convert("sitofp", "float") * self._read(self.panels.units, 0) if self.panels.units else scales

    def offsets(self, term: Index) -> SsaValue | None:
        return self._read(self.panels.offsets, self._block(term)) if self.panels.offsets else None

    def real(self, steps: SsaValue, term: Index) -> SsaValue:
        """From int32 steps that still have the panels' `zero` added."""
        scales, offsets = self.scales(term), self.offsets(term)
        start = scales * -self.panels.zero if offsets is None else scales.fma(-self.panels.zero, offsets)
        if steps.lanes != scales.lanes:
            scales, start = (it.shuffle(None, [0] * steps.lanes) for it in (scales, start))
        return steps.convert("sitofp", "float").fma(scales, start)
