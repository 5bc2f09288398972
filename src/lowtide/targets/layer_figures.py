"""The report's layers. A layer is one call in the user's model, with the nodes that it has become."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate

from lowtide.ir import Graph, Node, Origin, ops
from lowtide.ir.control import all_nodes, own_bodies
from lowtide.ir.memory import Lifetime
from lowtide.ir.text import op_label
from lowtide.ir.types import BFLOAT16, INT8, INT16
from lowtide.passes.budget import multiply_adds
from lowtide.quantize import Accuracy
from lowtide.quantize.accuracy import EXACT
from lowtide.quantize.layer_errors import layer_origin
from lowtide.report.schema import FIGURES, Data


def lifetimes(graph: Graph) -> dict[Node, Lifetime]:
    """Of each tensor if nothing were fused, in steps of one node."""
    steps = {node: step for step, node in enumerate(graph.nodes) if not node.is_constant}
    last = {node: steps[graph.users[node][-1]] if graph.users[node] else step for node, step in steps.items()}
    last |= dict.fromkeys(graph.outputs, len(graph.nodes))
    return {node: Lifetime(node.type.nbytes, step, last[node]) for node, step in steps.items()}


def _live_bytes(graph: Graph, lives: Mapping[Node, Lifetime]) -> dict[Node, int]:
    changes = [0] * (len(graph.nodes) + 2)
    for life in lives.values():
        changes[life.first] += life.size
        changes[life.last + 1] -= life.size
    return dict(zip(graph.nodes, accumulate(changes), strict=False))


def _multiply_adds(node: Node) -> int:
    is_packed = isinstance(node.op, ops.PackedLinear)
    return node.inputs[0].type.max_sizes[-1] * math.prod(node.type.max_sizes) if is_packed else multiply_adds(node)


def _precision(node: Node, last: Node) -> str:
    """A product goes by its operands, in the words of `compile`. Any other layer goes by its `last` result."""
    if isinstance(node.op, ops.Packed):
        return f"w{node.op.bits}"
    if not isinstance(node.op, ops.Conv | ops.Linear | ops.MatMul):
        return last.dtype.name
    x, weights = (source.dtype for source in node.inputs[:2])
    if weights == INT8 and x != INT8:
        return "a16w8" if x == INT16 else "w8"
    return weights.name if weights == BFLOAT16 else x.name


def _constants(node: Node) -> Iterator[Node]:
    inner = (it for body in own_bodies(node) for it in all_nodes(body))
    return (it for it in (*node.inputs, *inner) if it.is_constant)


def _decibels(value: float) -> float:
    return round(min(max(value, -EXACT), EXACT), 1) if not math.isnan(value) else -EXACT


class Layers:
    """`rows` are in the order of the run. `numbers` has each node's row, but for the state, which is no layer."""

    def __init__(
        self, graph: Graph, inputs: int, partitions: Mapping[Node, int], lives: Mapping[Node, Lifetime]
    ) -> None:
        members: dict[Origin | Node, list[Node]] = defaultdict(list)
        for node in (*graph.inputs[:inputs], *graph.operations):
            members[node.origin if node.origin.operator and node.inputs else node].append(node)
        ordered = sorted(members.values(), key=lambda nodes: lives[nodes[-1]].first)
        self.numbers = {node: number for number, nodes in enumerate(ordered) for node in nodes}
        self._partitions, self._live, self._counted = partitions, _live_bytes(graph, lives), set[Node]()
        self.rows = list(map(self._row, ordered))
        self._by_origin = {layer_origin(nodes[-1]): row for nodes, row in zip(ordered, self.rows, strict=True)}
        self._by_origin.pop(Origin(), None)

    def _row(self, nodes: Sequence[Node]) -> Data:
        last = nodes[-1]
        main = max(nodes, key=lambda it: (_multiply_adds(it), not isinstance(it.op, ops.Cast | ops.Movement)))
        weights = {constant for node in nodes for constant in _constants(node)} - self._counted
        self._counted |= weights
        places = [self._partitions.get(node) for node in nodes if not isinstance(node.op, ops.Cast)]
        return (
            asdict(Origin(label=last.op.label) if isinstance(last.op, ops.Input) else last.origin)
            | dict.fromkeys(FIGURES)
            | {
                "op": op_label(main.op),
                "type": str(last.type).partition("(scale")[0],
                "precision": _precision(main, last),
                "partition": None if None in places else self._partitions.get(main),
                "inputs": self._sources(nodes),
                "weight_bytes": sum(constant.type.nbytes for constant in weights),
                "result_bytes": last.type.nbytes,
                "live_bytes": max(self._live[node] for node in nodes),
                "multiply_adds": sum(map(_multiply_adds, nodes)),
            }
        )

    def _sources(self, nodes: Sequence[Node]) -> list[int]:
        """A reshape or a conversion that several layers share may belong to a later one, and is then passed over."""
        own, found, waiting = self.numbers[nodes[0]], set(), list(nodes)
        seen = set(nodes)
        while waiting:
            for source in waiting.pop().inputs:
                if source in self.numbers and source not in seen:
                    seen.add(source)
                    if self.numbers[source] < own:
                        found.add(self.numbers[source])
                    else:
                        waiting.append(source)
        return sorted(found)

    def add_steps(self, steps: Iterable[tuple[Origin, int, int]]) -> None:
        """An NPU's cycles and SRAM."""
        for origin, cycles, size in steps:
            if row := self._by_origin.get(origin):
                row["cycles"] = (row["cycles"] or 0) + cycles
                row["planned_bytes"] = max(row["planned_bytes"] or 0, size) or None

    def add_errors(self, accuracy: Accuracy) -> None:
        for error in accuracy.layers:
            if row := self._by_origin.get(error.origin):
                row["snr_db"], row["drop_db"] = _decibels(error.signal_to_noise), _decibels(error.drop)
                row["clipped"] = round(error.clipped, 4)
        for (origin, is_weights), share in accuracy.shares.items():
            if (row := self._by_origin.get(origin)) and math.isfinite(share):
                for key in ("error_share", "weights_error_share")[: 1 + is_weights]:
                    row[key] = round((row[key] or 0.0) + share, 4)
