"""The stages of a packed linear layer and of a packed embedding."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.ir import Node, ops
from lowtide.ir.dims import Dim, upper_bound, usual
from lowtide.ir.packed import bias_of, matrix_of
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.place.fusion import Group
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.context import Context
from lowtide.kernels.plan.formula import Formula
from lowtide.kernels.plan.packed.panels import STRETCH, Panels, lay_out
from lowtide.kernels.plan.packed.records import Record, records_stage
from lowtide.kernels.plan.packing import padded_vectors
from lowtide.kernels.plan.stage import Access, Stage, WorkAxis, in_step
from lowtide.kernels.processor import Processor

_TALLEST = 12
_MIDDLE_HEIGHT = 4
# Instructions for each vector: of sums after a stretch, and of weights in a step.
_SCALING, _UNPACKING = 3, 2
_LOOKUP_CYCLES = 40  # for a stretch


@dataclass(frozen=True)
class PackedProductPlan:
    """A call takes its rows in tiles of each of `heights` in turn, for as long as they fit.

    `chunk` rows meet every panel before the next rows do, so that they stay in cache.
    """

    formula: Formula
    records: View
    record: Record
    panels: Panels
    bias: View | None
    microkernel: Microkernel
    heights: tuple[int, ...]
    chunk: int


@dataclass(frozen=True)
class PackedLookupPlan:
    formula: Formula
    indices: View
    panels: Panels


def plan_packed(context: Context, group: Group, node: Node) -> None:
    x, formula = context.view(node.inputs[0]), context.formula(group, range(node.rank))
    values, processor = node.inputs[1], context.processor
    # A table that an output layer shares lies as that layer wants it.
    layer = next((it for it in (node, *context.graph.users[values]) if isinstance(it.op, ops.PackedLinear)), node)
    microkernel = _microkernel(layer, processor)
    assert isinstance(node.op, ops.Packed)
    key = (*node.inputs[1 : 1 + node.op.parts], microkernel)
    panels = context.once(key, lambda: lay_out(matrix_of(node), microkernel))
    if isinstance(node.op, ops.PackedTake):
        context.add(_lookup_stage(PackedLookupPlan(formula, x, panels), processor))
        return
    record = Record.of(panels, microkernel)

    def prepared() -> View:
        context.add(stage := records_stage(context.with_innermost(x, [x.rank - 1]), record, processor))
        return stage.output

    records, bias = context.once((x, record), prepared), bias_of(node)
    biases = padded_vectors(bias.data.shape, lambda: bias.data, panels.width) if bias else None
    heights = _heights(microkernel, panels, records.extent(range(records.rank - 1)))
    cached_rows = processor.model.private_cache // 3 // (panels.stretches * record.size)
    chunk = max(cached_rows // heights[0], 1) * heights[0]
    plan = PackedProductPlan(formula, records, record, panels, biases, microkernel, heights, chunk)
    context.add(_product_stage(plan, processor))


def _microkernel(layer: Node, processor: Processor) -> Microkernel:
    """With blocks that end inside a stretch, activations stay exact."""
    op = layer.op
    if isinstance(op, ops.PackedLinear) and op.rounding and (op.block == op.depth or op.block % STRETCH == 0):
        return processor.isa.packed_microkernel(op.bits)
    return processor.isa.float_microkernel


def _heights(microkernel: Microkernel, panels: Panels, rows: Dim) -> tuple[int, ...]:
    vectors = panels.width // microkernel.lanes
    # The words that are being unpacked and their mask take about as many registers as another row or two.
    spare = 1 if microkernel.instructions == 1 else 2
    tallest = max(
        it for it in range(1, _TALLEST + 1) if it == 1 or microkernel.fits(it + spare, vectors, evenly_spaced=True)
    )
    if isinstance(rows, int):
        return tuple(height for height in (tallest * (rows >= tallest), rows % tallest) if height)
    return tuple(
        sorted({it for it in (tallest, min(_MIDDLE_HEIGHT, tallest), 1) if it <= upper_bound(rows)}, reverse=True)
    )


def _product_stage(plan: PackedProductPlan, processor: Processor) -> Stage:
    formula, panels, microkernel, height = plan.formula, plan.panels, plan.microkernel, plan.heights[0]
    output, matrix = formula.output, panels.matrix
    row_axes = tuple(range(output.rank - 1))
    rows, steps = usual(output.extent(row_axes)), STRETCH // microkernel.depth
    per_stretch = steps * (microkernel.instructions + _UNPACKING / min(height, max(rows, 1))) + _SCALING
    instructions = output.usual_size / microkernel.lanes * panels.stretches * per_stretch
    constants = [*panels.views, *([plan.bias] if plan.bias else [])]
    # Threads that share rows each read all the weights, and threads that share columns each read all the rows.
    # A dynamic number of rows may be one.
    by_columns = panels.words.nbytes > plan.records.nbytes or not isinstance(output.size, int)
    return Stage(
        f"linear w{matrix.bits} {height}x{panels.width}",
        plan,
        output,
        [
            WorkAxis.over("rows", output, row_axes, height),
            WorkAxis.over("columns", output, (output.rank - 1,), panels.width),
        ],
        [Access(plan.records, in_step(row_axes)), *map(Access, constants), *formula.accesses],
        cycles=instructions / processor.model.arithmetic_rate + formula.cycles(processor),
        flops=2 * output.size * matrix.depth,
        sharing=("columns", "rows") if by_columns else (),
        is_integer=microkernel.is_integer,
    )


def _lookup_stage(plan: PackedLookupPlan, processor: Processor) -> Stage:
    formula, panels, output = plan.formula, plan.panels, plan.formula.output
    rows = usual(output.shape[0])
    tables = [Access(view, charged=view.nbytes * rows // len(panels.matrix.values)) for view in panels.views]
    reads = [Access(plan.indices, in_step([0])), *tables, *formula.accesses]
    cycles = rows * panels.stretches * _LOOKUP_CYCLES + formula.cycles(processor)
    return Stage(f"take w{panels.matrix.bits}", plan, output, [WorkAxis.over("rows", output, (0,))], reads, cycles)
