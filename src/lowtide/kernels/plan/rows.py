"""Stages that work through one row at a time: softmax, normalisation and scatter. `loops` lead to each row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lowtide.ir import ops
from lowtide.ir.dims import Dim, usual
from lowtide.ir.ops import Order
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.formula import Formula
from lowtide.kernels.plan.stage import Access, Stage, in_step
from lowtide.kernels.plan.walks import Loop, banded_axis, loops_over, shared_loop
from lowtide.kernels.processor import Processor

# Cycles for a vector.
_SOFTMAX_CYCLES = 12
_NORMALIZE_CYCLES = 5


@dataclass(frozen=True)
class SoftmaxPlan:
    formula: Formula
    x: View
    op: ops.Softmax
    loops: Sequence[Loop]


@dataclass(frozen=True)
class NormalizePlan:
    formula: Formula
    x: View
    op: ops.Normalize
    loops: Sequence[Loop]


@dataclass(frozen=True)
class ScatterPlan:
    output: View
    x: View
    indices: View
    axis: int
    loops: Sequence[Loop]


def _row_loops(views: Sequence[View], axes: Order) -> list[Loop]:
    return loops_over([axis for axis in views[0].order if axis not in axes], views)


def _whole_rows(view: View, axes: Order) -> Access:
    return Access(view, in_step(axis for axis in range(view.rank) if axis not in axes))


def _cycles(x: View, axes: Order, per_vector: float, processor: Processor) -> float:
    return x.usual_size * (per_vector / processor.isa.lanes + processor.model.row_cycles / usual(x.extent(axes)))


def _stage(name: str, plan: SoftmaxPlan | NormalizePlan, reads: Sequence[Access], cycles: float, flops: Dim) -> Stage:
    output, work = plan.formula.output, shared_loop(plan.loops)
    return Stage(name, plan, output, work, reads, cycles, flops, row_axis=banded_axis(work, output))


def softmax_stage(formula: Formula, x: View, op: ops.Softmax, processor: Processor) -> Stage:
    """The axis is contiguous in `x`."""
    axes = (op.axis,)
    plan = SoftmaxPlan(formula, x, op, _row_loops([x, *formula.views], axes))
    reads, cycles = [_whole_rows(x, axes), *formula.accesses], _cycles(x, axes, _SOFTMAX_CYCLES, processor)
    return _stage("softmax", plan, reads, cycles, flops=20 * x.size)


def normalize_stage(formula: Formula, x: View, op: ops.Normalize, processor: Processor) -> Stage:
    """The axes form one contiguous run in `x`."""
    plan = NormalizePlan(formula, x, op, _row_loops([x, *formula.views], op.axes))
    reads, cycles = [_whole_rows(x, op.axes), *formula.accesses], _cycles(x, op.axes, _NORMALIZE_CYCLES, processor)
    return _stage("normalize", plan, reads, cycles, flops=7 * x.size)


def scatter_stage(output: View, x: View, indices: View, axis: int, processor: Processor) -> Stage:
    """`x` and `output` store their elements alike."""
    plan = ScatterPlan(output, x, indices, axis, _row_loops([x, indices, output], (axis,)))
    reads = [_whole_rows(view, (axis,)) for view in (indices, x)]
    cycles = 3 * x.usual_size + output.usual_size / processor.isa.lanes
    return Stage("scatter", plan, output, shared_loop(plan.loops), reads, cycles)
