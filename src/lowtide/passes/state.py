"""Dropping the state on which no result depends, such as a count of batches."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from lowtide.ir import Graph, Node, topological
from lowtide.ir.signature import Signature, StateTensor

Method = tuple[Graph, Signature]


def without_idle_state(methods: Sequence[Method]) -> list[Method]:
    """The methods share state by name, so what one only writes may matter to another."""
    needed: set[str] = set()
    while True:
        kept = [_keeping(*method, needed) for method in methods]
        read = {tensor.name for _, signature in kept for tensor in signature.state}
        if read <= needed:
            return kept
        needed |= read


def _keeping(graph: Graph, signature: Signature, needed: Collection[str]) -> Method:
    """The method with only the `needed` updates, and the state that it then reads."""
    if not signature.state:
        return graph, signature
    inputs = dict(zip(_names(signature.state), graph.inputs[len(signature.input_names) :], strict=True))
    updates = dict(zip(_names(signature.written), graph.outputs[len(signature.output_names) :], strict=True))
    written = [tensor for tensor in signature.written if tensor.name in needed]
    outputs = (*graph.outputs[: len(signature.output_names)], *(updates[tensor.name] for tensor in written))
    used: set[Node] = set(topological(outputs))
    read = [replace(it, is_written=False) for it in signature.state if inputs[it.name] in used and it not in written]
    state = (*read, *written)
    kept = (*graph.inputs[: len(signature.input_names)], *(inputs[tensor.name] for tensor in state))
    return Graph(kept, outputs), replace(signature, state=state)


def _names(state: Iterable[StateTensor]) -> list[str]:
    return [tensor.name for tensor in state]
