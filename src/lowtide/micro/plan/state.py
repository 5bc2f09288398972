"""State that is stored quantized. A graph has it in floats, but one that only ever quantizes it cannot tell."""

from __future__ import annotations

from collections.abc import Mapping

from lowtide.ir import Graph, Node, Quant, TensorType, build, ops
from lowtide.ir.rewrite import transform
from lowtide.ir.types import FLOAT32
from lowtide.micro.plan.rules import moves_floats


def formats_read(graph: Graph, state: Node) -> set[Quant | None]:
    """Those in which the graph looks at an input's cells, wherever it moves them first. None stands for their own."""
    own_update = dict(graph.state).get(state)
    holders, formats = {state}, set[Quant | None]()
    for node in graph.operations:
        if holders.intersection(node.inputs):
            if moves_floats(node):
                holders.add(node)
            else:
                formats.add(node.quant if isinstance(node.op, ops.Cast) else None)
    leaves = any(graph.outputs.count(node) > (node is own_update) for node in holders.intersection(graph.outputs))
    return formats | {None} if leaves or state.dtype != FLOAT32 else formats


def with_quantized_state(graph: Graph, formats: Mapping[Node, Quant]) -> Graph:
    stored = {
        state: build.placeholder("", TensorType(state.shape, quant.dtype, quant)) for state, quant in formats.items()
    }

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        return build.cast(stored[node], FLOAT32) if node in stored else node.with_inputs(inputs)

    outputs, count = transform(graph, rebuild).outputs, len(graph.results)
    updates = [
        build.quantize(new, formats.get(old)) for (old, _), new in zip(graph.state, outputs[count:], strict=True)
    ]
    return Graph(tuple(stored.get(node, node) for node in graph.inputs), (*outputs[:count], *updates), len(updates))
