"""Rounding rows of activations, a stretch at a time, into the records that a packed product reads."""

from __future__ import annotations

from lowtide.ir.blocks import LEAST_PEAK, ROUNDED_PEAK
from lowtide.ir.dims import static
from lowtide.ir.types import FLOAT32
from lowtide.kernels.emit import formats
from lowtide.kernels.emit.kernel import Kernel, VectorSite, offset_of
from lowtide.kernels.emit.packed.stretches import folded, joined, rotated
from lowtide.kernels.plan.packed.panels import STRETCH
from lowtide.kernels.plan.packed.records import Record, RecordsPlan
from lowtide.kernels.ssa.values import SsaValue


def emit_records(kernel: Kernel, plan: RecordsPlan) -> None:
    x, record, last = plan.x, plan.record, plan.x.rank - 1
    for row in kernel.over(kernel.span("rows")):
        at = {tuple(range(last)): row}
        records = kernel.pointer(plan.output, offset_of(plan.output, at))
        for first, count in kernel.tiles(static(x.shape[last]), STRETCH):
            vectors = [kernel.floats(0)] * (STRETCH // kernel.lanes)
            for index, start in enumerate(range(0, count, kernel.lanes)):
                lanes = min(kernel.lanes, count - start)
                vector = kernel.get(x, VectorSite({**at, (last,): first + start}, last, lanes))
                vectors[index] = vector if lanes == kernel.lanes else kernel.mask(lanes).select(vector, 0)
            stretch = rotated(joined(vectors)) if record.is_rotated else joined(vectors)
            place = kernel.address(records, first // STRETCH, record.size)
            if record.dtype == FLOAT32:
                kernel.store(place, stretch)
            else:
                _store_rounded(kernel, record, place, stretch)


def _store_rounded(kernel: Kernel, record: Record, place: SsaValue, stretch: SsaValue) -> None:
    # Sizes compare as integers do, and so NaN wins.
    peak = folded(abs(stretch).bitcast("i32"), kernel.maximum).bitcast("float")
    peak = (peak < LEAST_PEAK).select(LEAST_PEAK, peak)
    biased = stretch.fma((ROUNDED_PEAK / peak).splat(STRETCH), formats.ROUNDER).bitcast("i32")
    kernel.store(place, formats.narrow(biased, record.dtype).shuffle(None, list(record.order)))
    scale = peak.fma(1 / ROUNDED_PEAK, peak - peak)  # NaN for an infinity
    total = folded(biased, SsaValue.__add__) - kernel.constant(formats.ROUNDER, "float").bitcast("i32") * STRETCH
    kernel.store(kernel.address(place, record.scale_at), scale)
    kernel.store(kernel.address(place, record.start_at), total * -record.zero)
    if record.has_offsets:
        kernel.store(kernel.address(place, record.sum_at), total.convert("sitofp", "float") * scale)
