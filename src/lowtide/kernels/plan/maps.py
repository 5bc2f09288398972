"""Elementwise stages: formulas, copies between layouts, padding and counting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lowtide.ir.dims import Dim, usual
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.formula import Formula, Lookup
from lowtide.kernels.plan.stage import Access, Reach, Stage, WorkAxis
from lowtide.kernels.plan.walks import Loop, banded_axis, outermost_in_image, plan_walk, shared_loop
from lowtide.kernels.processor import Processor

_BANDED_ROW = 256  # elements in a row that make up for its partial last vector
_SLICED_VECTORS = 4  # of channels, from which they are worth a work axis


@dataclass(frozen=True)
class MapPlan:
    """With a `row_axis`, the outer loops are over images and rows. With `by_channels`, the innermost is over axis 1."""

    formula: Formula
    row_axis: int | None = None
    by_channels: bool = False


@dataclass(frozen=True)
class PadPlan:
    """`loops`, inside those over images and rows if there is a `row_axis`, lead up to the last of the `padded` axes."""

    output: View
    source: View
    before: Sequence[Dim]
    value: float
    padded: Sequence[int]
    loops: Sequence[Loop]
    row_axis: int | None


@dataclass(frozen=True)
class IotaPlan:
    output: View
    start: Dim
    loops: Sequence[Loop]


def _lanes(formula: Formula, processor: Processor) -> int:
    """A plain copy of narrow elements fills whole registers."""
    output, source = formula.output, formula.operands.get(None)
    plain = isinstance(source, View) and source.stores_like(output) and output.rank > 0
    wide = plain and all(view.strides[output.order[-1]] == 1 for view in formula.views)
    return processor.isa.lanes * (max(4 // output.dtype.itemsize, 1) if wide else 1)


def _row_axis(view: View) -> int | None:
    """The outermost axis within an image, if its rows are long."""
    axis = outermost_in_image(view)
    row = view.extent(other for other in range(1, view.rank) if other != axis)
    return axis if usual(row) >= _BANDED_ROW else None


def _images_and_rows(output: View, axis: int) -> list[WorkAxis]:
    return [WorkAxis.over("images", output, (0,)), WorkAxis.over("rows", output, (axis,))]


def map_stage(formula: Formula, processor: Processor) -> Stage:
    output, lanes, axis = formula.output, _lanes(formula, processor), _row_axis(formula.output)
    looks_up = any(isinstance(operand, Lookup) for operand in formula.operands.values())
    crosses = axis is not None and any(v.strides[axis] == 1 and v.strides[output.order[-1]] for v in formula.inputs)
    if axis is None or looks_up or crosses:
        plan, work = MapPlan(formula), shared_loop(plan_walk(formula.views, output.order, lanes).loops)
    elif usual(output.shape[1]) >= _SLICED_VECTORS * lanes and all(view.strides[1] in (0, 1) for view in formula.views):
        plan = MapPlan(formula, axis, by_channels=True)
        work = [*_images_and_rows(output, axis), WorkAxis.over("channels", output, (1,), lanes)]
    else:
        plan, work = MapPlan(formula, axis), _images_and_rows(output, axis)
    traffic = sum(view.nbytes for view in formula.views) / processor.model.private_rate
    return Stage(
        "elementwise" if formula.nodes else "copy",
        plan,
        output,
        work,
        formula.accesses,
        cycles=max(formula.cycles(processor), traffic),
        flops=output.size * len(formula.nodes),
        row_axis=plan.row_axis or (None if looks_up or crosses else banded_axis(work, output)),
        sliced_by="channels" if plan.by_channels else None,
        lanes=lanes,
    )


def iota_stage(output: View, start: Dim, processor: Processor) -> Stage:
    loops = [Loop((0,), output.shape[0], processor.isa.lanes)]
    return Stage("iota", IotaPlan(output, start, loops), output, shared_loop(loops), [], cycles=output.usual_size)


def pad_stage(output: View, source: View, before: Sequence[Dim], value: float, processor: Processor) -> Stage:
    """Copy `source` into `output`, `before` cells in on each axis, and fill the rest."""
    padded = [axis for axis in output.order if output.shape[axis] != source.shape[axis]]
    outer, row_axis = output.order[: output.order.index(padded[-1])], _row_axis(output)
    if row_axis is not None and row_axis in outer and 0 in outer and 0 not in padded:
        loops = [Loop((axis,), output.shape[axis]) for axis in outer if axis not in (0, row_axis)]
        work = _images_and_rows(output, row_axis)
    else:
        loops, row_axis = [Loop((axis,), output.shape[axis]) for axis in outer], None
        work = shared_loop(loops)
    return Stage(
        "pad",
        PadPlan(output, source, before, value, padded, loops, row_axis),
        output,
        work,
        [Access(source, [Reach(axis, axis, pad=pad) for axis, pad in enumerate(before)])],
        cycles=(output.nbytes + source.nbytes) / processor.model.private_rate,
        row_axis=row_axis,
        lanes=_lanes(Formula.copy(output, source), processor),
    )
