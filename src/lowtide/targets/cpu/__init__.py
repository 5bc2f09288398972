"""The `cpu` target. Its payload is the graph itself: machine code is generated when the file is loaded."""

from __future__ import annotations

from functools import partial

from lowtide.errors import LowtideError
from lowtide.ir import ops
from lowtide.ir.graph import Graph, Node
from lowtide.ir.sections import has_sections
from lowtide.ir.types import FLOAT64
from lowtide.passes.decompose import expand_foreign
from lowtide.passes.precision import weights_in_bfloat16
from lowtide.passes.simplify import nest_concats
from lowtide.quantize.options import Constraints
from lowtide.runtime.delegate import CPU_BACKEND
from lowtide.runtime.sections import SECTIONS_SPEC
from lowtide.targets.base import Payload, Refusal, Target
from lowtide.targets.cpu.rows import expand_row_rounding
from lowtide.targets.portable.foreign import STOCK_KERNELS


def check(node: Node) -> Refusal | None:
    if isinstance(node.op, ops.Foreign):
        remedy = "express it with other operators"
        if node.op.operator in STOCK_KERNELS:
            remedy += ", or compile for xnnpack or portable, where it runs as a stock kernel"
        return Refusal("Lowtide has no kernel for this operator", remedy)
    if any(tensor.dtype == FLOAT64 for tensor in (node, *node.inputs)):
        return Refusal("there are no float64 kernels", "convert the model and its inputs with .float()")
    return None


def prepare(precision: str, graph: Graph) -> Graph:
    if precision == "bfloat16":
        graph = weights_in_bfloat16(graph)
    return nest_concats(expand_row_rounding(graph))


def emit(graph: Graph, number: int) -> Payload:
    return Payload(CPU_BACKEND, graph, {SECTIONS_SPEC: b""} if has_sections(graph) else {})


def target(name: str, precision: str, *, integer_only: bool = False) -> Target:
    if integer_only and precision not in ("int8", "a16w8"):
        raise LowtideError(f"integer_only would have no effect in {precision}: choose int8 or a16w8")
    constraints = Constraints(integer_only=True) if integer_only else Constraints(fuses=True, rounds_rows=True)
    return Target(
        name,
        check,
        emit,
        (expand_foreign,),
        constraints=constraints,
        dynamic=True,
        takes_empty=True,
        has_control_flow=True,
        falls_back=False,
        prepare=partial(prepare, precision),
    )
