"""The stages that go cell by cell: maps, copies, lookups and indexed writes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lowtide.kernels.abi import Fault
from lowtide.kernels.emit import elementwise, formats
from lowtide.kernels.place.views import View
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import WORD
from lowtide.micro.emit.formulas import Site, formula_views, lanes_of, read_real, report_fault, write_real
from lowtide.micro.emit.kernel import Kernel
from lowtide.micro.plan.formula import IntegerFormula
from lowtide.micro.plan.stages import CHANNEL, PIXEL, Copy, Index, Map, Put, Take

_COPIED_AT_ONCE = 64  # bytes in a turn of a loop


def copy_bytes(kernel: Kernel, target: SsaValue, source: SsaValue, size: int, align: int) -> None:
    if size < 2 * _COPIED_AT_ONCE:
        kernel.isa.copy(kernel, target, source, size, align)
        return
    for pointers, count in kernel.cut(size, _COPIED_AT_ONCE, [target, source], [1, 1]):
        kernel.isa.copy(kernel, pointers[0], pointers[1], count, align)


def _runs(kernel: Kernel, views: Sequence[View]) -> Iterator[tuple[list[SsaValue], int, list[int]]]:
    if not kernel.stage.has_rows:
        yield from kernel.nest(views, [kernel.pointer(view) for view in views], range(views[0].rank))
        return
    for batch, row in kernel.rows():
        yield from kernel.nest(views, [kernel.row(view, batch, row) for view in views], (PIXEL, CHANNEL))


def emit_map(kernel: Kernel, plan: Map) -> None:
    views, is_integer = formula_views(kernel), isinstance(kernel.stage.formula, IntegerFormula)
    for pointers, length, strides in _runs(kernel, views):
        is_dense = all(stride in (0, view.dtype.itemsize) for stride, view in zip(strides, views, strict=True))
        lanes = lanes_of(kernel) if is_dense else 1
        if lanes == 1 and is_integer:
            for current in kernel.unrolled(length, kernel.isa.unrolling, pointers, strides):
                Site(kernel, current, 1, strides).finish([])
            continue
        for current, count in kernel.cut(length, lanes, pointers, strides):
            Site(kernel, current, count, strides).finish([])


def _move_cell(kernel: Kernel, target: SsaValue, source: SsaValue) -> None:
    itemsize = kernel.stage.target.dtype.itemsize
    kernel.isa.copy(kernel, target, source, itemsize, min(itemsize, WORD))


def _move_run(kernel: Kernel, pointers: Sequence[SsaValue], length: int, strides: Sequence[int]) -> None:
    itemsize = kernel.stage.target.dtype.itemsize
    if strides[0] == strides[1] == itemsize:
        copy_bytes(kernel, pointers[0], pointers[1], length * itemsize, min(itemsize, WORD))
        return
    for target, source in kernel.unrolled(length, WORD, pointers, strides):
        _move_cell(kernel, target, source)


def emit_copy(kernel: Kernel, plan: Copy) -> None:
    for pointers, length, strides in _runs(kernel, [kernel.stage.target, plan.source]):
        _move_run(kernel, pointers, length, strides)


def _offset(kernel: Kernel, index: Index, pointer: SsaValue) -> SsaValue:
    """One that is out of range is a fault, and stands for zero."""
    value = kernel.get(pointer, formats.stored_element(index.view.dtype), align=WORD)
    value = (value < 0).select(value + index.length, value) if index.wraps else value
    is_inside = value.below_unsigned(index.length)
    report_fault(kernel, ~is_inside, Fault.INDEX_OUT_OF_RANGE)
    return is_inside.select(value.convert("trunc", "i32"), 0) * index.stride


def emit_take(kernel: Kernel, plan: Take) -> None:
    for pointers, length, strides in _runs(kernel, [kernel.stage.target, plan.source, plan.index.view]):
        if not strides[2]:
            target, source, index = pointers
            _move_run(kernel, [target, kernel.at(source, _offset(kernel, plan.index, index))], length, strides[:2])
            continue
        for target, source, index in kernel.walk(length, pointers, strides):
            _move_cell(kernel, target, kernel.at(source, _offset(kernel, plan.index, index)))


def emit_put(kernel: Kernel, plan: Put) -> None:
    target = kernel.stage.target
    for place, update, *indices in kernel.cells([target, plan.updates, *(it.view for it in plan.indices)], target.rank):
        for index, pointer in zip(plan.indices, indices, strict=True):
            place = kernel.at(place, _offset(kernel, index, pointer))
        if plan.combine == "set":
            _move_cell(kernel, place, update)
        else:
            values = read_real(kernel, target, place), read_real(kernel, plan.updates, update)
            write_real(kernel, target, place, elementwise.BINARY[plan.combine](*values))
