"""The stage that makes rows of activations ready for a packed product, which reads them once for each panel."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.ir.dims import static
from lowtide.ir.memory import ceil_div
from lowtide.ir.types import FLOAT32, INT8, INT16, UINT8, DType
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.place.views import View, dense
from lowtide.kernels.plan.packed.panels import STRETCH, Panels
from lowtide.kernels.plan.stage import Access, Stage, WorkAxis, in_step
from lowtide.kernels.processor import Processor

_FIELD_BYTES = 4
_VECTOR_CYCLES, _ROTATION_CYCLES = 8, 5  # for a vector of floats


@dataclass(frozen=True)
class Record:
    """What a product reads for one stretch of one row: its terms, as `dtype`.

    Integer terms are in the order in which shifting a word of `word_terms` weights gives them, `depth` at a time. After
    them come their float32 scale, the int32 that their sum starts from to cancel the weights' `zero`, and, if the
    weights `has_offsets`, their real sum.
    """

    dtype: DType
    depth: int
    word_terms: int
    zero: int
    has_offsets: bool
    is_rotated: bool

    @staticmethod
    def of(panels: Panels, microkernel: Microkernel) -> Record:
        dtype = FLOAT32 if not microkernel.is_integer else INT16 if microkernel.left == INT16 else INT8
        has_offsets, is_rotated = panels.offsets is not None, panels.matrix.is_rotated
        return Record(dtype, microkernel.depth, panels.word_terms, panels.zero, has_offsets, is_rotated)

    @property
    def order(self) -> list[int]:
        """The term in each place."""
        shifts = self.word_terms // self.depth
        starts = range(0, STRETCH, self.word_terms)
        return [
            start + part * shifts + shift for start in starts for shift in range(shifts) for part in range(self.depth)
        ]

    @property
    def scale_at(self) -> int:
        return STRETCH * self.dtype.itemsize

    @property
    def start_at(self) -> int:
        return self.scale_at + _FIELD_BYTES

    @property
    def sum_at(self) -> int:
        return self.start_at + _FIELD_BYTES

    @property
    def size(self) -> int:
        return self.scale_at if self.dtype == FLOAT32 else self.sum_at + _FIELD_BYTES * self.has_offsets


@dataclass(frozen=True)
class RecordsPlan:
    """`output` has the bytes of each row's records on its last axis."""

    output: View
    x: View
    record: Record


def records_stage(x: View, record: Record, processor: Processor) -> Stage:
    axes = tuple(range(x.rank - 1))
    output = dense((*x.shape[:-1], ceil_div(static(x.shape[-1]), STRETCH) * record.size), UINT8)
    cycles = x.usual_size / processor.isa.lanes * (_VECTOR_CYCLES + _ROTATION_CYCLES * record.is_rotated)
    work = [WorkAxis.over("rows", output, axes)]
    return Stage("round", RecordsPlan(output, x, record), output, work, [Access(x, in_step(axes))], cycles)
