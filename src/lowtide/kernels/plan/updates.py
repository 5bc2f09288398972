"""Writing at the cells that indices name: a copy of the base, then a stage that touches only those cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lowtide.ir import Node, ops
from lowtide.ir.dims import usual
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32
from lowtide.kernels.place.operators import PutRows
from lowtide.kernels.place.views import View, dense
from lowtide.kernels.plan.context import Context
from lowtide.kernels.plan.formula import Lookup
from lowtide.kernels.plan.stage import Access, Stage, in_step
from lowtide.kernels.plan.walks import Loop, loops_over, shared_loop
from lowtide.kernels.processor import Processor

_INDEX_CYCLES = 3
_VECTOR_CYCLES = 2


@dataclass(frozen=True)
class PutPlan:
    """`loops` lead to each list of indices. One index moves all the cells of the `inner` axes, a vector at a time.

    With a `lookup`, `updates` is its data. `gains` then scale each of the looked-up rows.
    """

    output: View
    updates: View
    indices: Sequence[View]
    op: ops.Put
    loops: Sequence[Loop]
    inner: Sequence[int]
    lookup: Lookup | None = None
    gains: View | None = None


def put_stage(output: View, updates: View, indices: Sequence[View], op: ops.Put, processor: Processor) -> Stage:
    """`output` holds the base already. `indices` are stretched to the shape of `updates`."""
    others = [axis for axis in output.order if axis not in op.axes]
    within = output.order[output.order.index(op.axes[0]) :]
    inner = [axis for axis in others if axis in within and all(index.strides[axis] == 0 for index in indices)]
    loops = loops_over([axis for axis in others if axis not in inner], [updates, output, *indices])
    reads = [Access(view.unstretched(), in_step(others)) for view in (updates, *indices)]
    vectors = updates.usual_size / processor.isa.lanes
    return Stage(
        "put",
        PutPlan(output, updates, indices, op, loops, inner),
        output,
        shared_loop(loops),
        [Access(output, in_step(others), charged=updates.nbytes), *reads],
        cycles=updates.usual_size / usual(updates.extent(inner)) * _INDEX_CYCLES + vectors * _VECTOR_CYCLES,
    )


def _stretched(index: View, axis: int, updates: View) -> View:
    if index.rank > 1:
        return index.broadcast(updates.shape)
    return replace(index, shape=updates.shape, strides=ops.replaced((0,) * updates.rank, axis, index.strides[0]))


def plan_put(context: Context, node: Node) -> None:
    """The copy is left out if the node already has its base's view, as state that is updated in place does."""
    assert isinstance(node.op, ops.Put)
    x, updates, *indices = map(context.view, node.inputs)
    output = context.allocate(node, x.order)
    rounds_steps = node.op.combine != "set" and (node.quant or node.dtype in (FLOAT16, BFLOAT16))
    written = dense(output.shape, FLOAT32, order=output.order) if rounds_steps else output
    context.copy(written, x)
    indices = [_stretched(index, node.op.axes[0], updates) for index in indices]
    context.add(put_stage(written, updates, indices, node.op, context.processor))
    context.copy(output, written)


def plan_put_rows(context: Context, node: Node) -> None:
    assert isinstance(node.op, PutRows)
    x, table, rows, places, *columns = map(context.view, node.inputs)
    output = context.allocate(node, range(node.rank))
    context.copy(output, x)
    updates = table.sliced(0, 0, 1).broadcast((rows.shape[0], table.shape[1]))
    lookup = Lookup(updates, _stretched(rows, 0, updates), table.strides[0], table.shape[0])
    op = ops.Put((0,), node.op.combine, node.op.wraps)
    stage = put_stage(output, updates, [_stretched(places, 0, updates)], op, context.processor)
    assert isinstance(stage.plan, PutPlan)
    plan = replace(stage.plan, lookup=lookup, gains=columns[0].broadcast(updates.shape) if columns else None)
    reads = [Access(view) for view in (table, rows, places, *columns)]
    context.add(replace(stage, plan=plan, reads=[stage.reads[0], *reads]))
