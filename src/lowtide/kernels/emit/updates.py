"""The code that writes at the cells that indices name."""

from __future__ import annotations

from dataclasses import replace

from lowtide.kernels.emit import formats
from lowtide.kernels.emit.elementwise import BINARY
from lowtide.kernels.emit.faults import checked_indices
from lowtide.kernels.emit.kernel import Kernel, Position, VectorSite, offset_of
from lowtide.kernels.emit.walks import nest, sites
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.updates import PutPlan
from lowtide.kernels.ssa.values import Index, Offset, SsaValue


def emit_put(kernel: Kernel, plan: PutPlan) -> None:
    op, output = plan.op, plan.output
    for row, _ in nest(kernel, plan.loops, {}):
        for cell in kernel.loop(0, plan.updates.shape[op.axes[0]]):
            source, place = {**row, op.axes[:1]: cell}, dict(row)
            inside = kernel.constant(1, "i1")
            for axis, indices in zip(op.axes, plan.indices, strict=True):
                index = _index(kernel, indices, source)
                if op.wraps:
                    index = (index < 0).select(index + kernel.integer(output.shape[axis]), index)
                checked = checked_indices(kernel, index, output.shape[axis])
                place[axis,], inside = Offset(checked), inside & checked.equals(index)
            with kernel.when(inside):  # a call that fails must not spoil other cells of a state
                _write_slice(kernel, plan, source, place)


def _index(kernel: Kernel, indices: View, position: Position) -> SsaValue:
    pointer = kernel.pointer(indices, offset_of(indices, position))
    return kernel.read(pointer, formats.stored_element(indices.dtype)).convert("sext", "i64")


def _write_slice(kernel: Kernel, plan: PutPlan, source: Position, place: Position) -> None:
    output, updates, combine, lookup = plan.output, plan.updates, plan.op.combine, plan.lookup
    shift: Index = 0
    if lookup:
        shift = Offset(checked_indices(kernel, _index(kernel, lookup.indices, source), lookup.length)) * lookup.stride
    gain = kernel.get(plan.gains, VectorSite(source, None, 1)) if plan.gains else None
    for site in sites(kernel, [output, updates], plan.inner, source):
        target = replace(site, position={**site.position, **place})
        if combine == "set" and gain is None and updates.stores_like(output):
            kernel.put_stored(output, target, kernel.get_stored(updates, site, shift))
            continue
        value = kernel.get(updates, site, shift)
        value = value if gain is None else value * gain.lane(0).splat(kernel.lanes)
        kernel.put(output, target, value if combine == "set" else BINARY[combine](kernel.get(output, target), value))
