"""Reductions over whole axes, in the layout that the data has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lowtide.ir import ops
from lowtide.ir.dims import usual
from lowtide.kernels.place.views import View, merge_axes
from lowtide.kernels.plan.formula import Formula
from lowtide.kernels.plan.stage import Access, Reach, Stage, WorkAxis
from lowtide.kernels.plan.walks import Loop, Run, banded_axis, loops_over, shared_loop
from lowtide.kernels.processor import Processor

ACCUMULATORS = 8
_SHORT_ROW_VECTORS = 16
_MANY_VECTORS = 1024  # of results, from which a tile takes most of the registers


@dataclass(frozen=True)
class ReducePlan:
    """`loops` cover the results, and `runs` the terms of each. Vectors lie along `lane_axis`, or else across results.

    With `by_channels`, each channel of an image has one result, as in squeeze-and-excite, and a chain can take a slice.
    """

    formula: Formula
    x: View
    op: ops.Reduce
    loops: Sequence[Loop]
    runs: Sequence[Run]
    lane_axis: int | None
    by_channels: bool


@dataclass(frozen=True)
class ArgReducePlan:
    formula: Formula
    x: View
    op: ops.ArgReduce
    loops: Sequence[Loop]


def _kept_loops(formula: Formula, x: View, axes: Sequence[int], tile: int) -> list[Loop]:
    kept = [axis for axis in x.order if axis not in axes]
    *outer, inner = loops_over(kept, [x, *formula.views]) or [Loop((), 1)]
    return [*outer, inner._replace(tile=tile)]


def _reads(formula: Formula, x: View, axes: Sequence[int]) -> list[Access]:
    reaches = [Reach(axis, axis, span=x.shape[axis] if axis in axes else 1) for axis in range(x.rank)]
    return [Access(x, reaches), *formula.accesses]


def _cycles(x: View, processor: Processor) -> float:
    return max(x.nbytes / processor.model.private_rate, x.usual_size / processor.isa.lanes)


def _rows_at_once(length: int, results: int, lanes: int) -> int:
    """Long rows are read a few at a time; short ones fill a vector of results, to share the final shuffles."""
    if length <= _SHORT_ROW_VECTORS * lanes:
        return lanes
    return min(2, lanes) if results >= 32 else 1


def _vectors_at_once(vectors: int, registers: int) -> int:
    if vectors >= _MANY_VECTORS:
        return registers * 3 // 4
    return min(ACCUMULATORS, max(vectors // 4, 2))


def reduce_stage(formula: Formula, x: View, op: ops.Reduce, processor: Processor) -> Stage:
    output, lanes = formula.output, processor.isa.lanes
    groups = merge_axes([axis for axis in x.order if axis in op.axes], [x])
    runs = [Run(x.extent(group), x.strides[group[-1]]) for group in groups]
    along_lanes = bool(runs) and x.order[-1] in op.axes and usual(runs[-1].length) > 3
    if along_lanes:
        tile = _rows_at_once(usual(runs[-1].length), output.usual_size, lanes)
    else:
        tile = lanes * _vectors_at_once(output.usual_size // lanes, processor.isa.registers)
    loops = _kept_loops(formula, x, op.axes, tile)
    by_channels = loops[-1].axes == (1,) and op.axes[0] > 1 and not along_lanes and output.size == x.extent((0, 1))
    by_channels = by_channels and isinstance(x.shape[1], int)
    if by_channels:
        work = [WorkAxis.over("images", output, (0,)), WorkAxis.over("channels", output, (1,), lanes)]
    else:
        work = shared_loop(loops)
    return Stage(
        op.kind,
        ReducePlan(formula, x, op, loops, runs, groups[-1][-1] if along_lanes else None, by_channels),
        output,
        work,
        _reads(formula, x, op.axes),
        cycles=_cycles(x, processor),
        flops=x.size,
        row_axis=2 if by_channels else banded_axis(work, output) if along_lanes else None,
        sliced_by="channels" if by_channels else None,
    )


def arg_reduce_stage(formula: Formula, x: View, op: ops.ArgReduce, processor: Processor) -> Stage:
    loops = _kept_loops(formula, x, [op.axis], processor.isa.lanes)
    plan, reads = ArgReducePlan(formula, x, op, loops), _reads(formula, x, [op.axis])
    return Stage(f"arg{op.kind}", plan, formula.output, shared_loop(loops), reads, 4 * _cycles(x, processor), x.size)
