"""From a file's methods to what their object offers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lowtide.c_export.interface import Interface, Method, prefixed
from lowtide.c_export.npu_program import is_for_npu, read_npu_method
from lowtide.errors import LowtideError
from lowtide.formats import pte
from lowtide.ir import Graph
from lowtide.ir.rewrite import specialize
from lowtide.ir.sections import has_sections
from lowtide.ir.serialize import decode_graph
from lowtide.ir.signature import Signature
from lowtide.ir.sizes import bind_sizes
from lowtide.runtime.cpu.payloads import cpu_methods


def _method(name: str, graph: Graph, signature: Signature, shapes: Sequence[Sequence[int]]) -> Method:
    if has_sections(graph):
        raise LowtideError(
            "exported code cannot have sizes that depend on values, as those of nonzero, nms and x[mask] do: "
            "return a result of a fixed size, such as from topk, and filter it in the application"
        )
    if shapes:
        state = [tensor.initial.shape for tensor in signature.state]
        graph = specialize(graph, bind_sizes(graph.inputs, [*shapes, *state]))
    return Method(graph, signature.output_names, [tensor.name for tensor in signature.state], name)


def read_interface(
    programs: Mapping[str, pte.StoredProgram], name: str, shapes: Sequence[Sequence[int]] = ()
) -> Interface:
    if shapes and len(programs) > 1:
        raise LowtideError("--shape is for a program with one method: compile each method for its own shapes")
    if is_for_npu(programs):
        stored = {own: read_npu_method(program) for own, program in programs.items()}
    else:
        stored = {own: (decode_graph(it.payload), it.signature) for own, it in cpu_methods(programs).items()}
    methods = prefixed(name, {own: _method(own, *method, shapes) for own, method in stored.items()})
    state = {tensor.name: tensor.initial for _, signature in stored.values() for tensor in signature.state}
    return Interface(name, methods, state)
