"""What an exported object offers its caller: methods, the state that they share, and the names that C knows them by."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lowtide.errors import LowtideError
from lowtide.ir import Graph, Node, ops
from lowtide.ir.signature import DEFAULT_METHOD

_LONGEST_LABEL = 60


def plain_label(text: str) -> str:
    """Nothing that a file supplies reaches C but numbers and these."""
    return re.sub(r"[^A-Za-z0-9_]", "_", text[:_LONGEST_LABEL])


@dataclass(frozen=True)
class Method:
    """The graph takes the caller's inputs, and then the named `state`."""

    graph: Graph
    output_names: Sequence[str] = ()
    state: Sequence[str] = ()
    name: str = DEFAULT_METHOD

    @property
    def inputs(self) -> list[tuple[str, Node]]:
        nodes = self.graph.inputs[: len(self.graph.inputs) - len(self.state)]
        return [(node.op.label, node) for node in nodes if isinstance(node.op, ops.Input)]

    @property
    def outputs(self) -> list[tuple[str, Node]]:
        nodes = self.graph.results
        return list(zip(self.output_names or ["output"] * len(nodes), nodes, strict=True))


@dataclass(frozen=True)
class Interface:
    """`methods` are under the prefixes of their C names. `state` has the initial values.

    With a `fingerprint`, the object also has the entries of an ExecuTorch backend, and can say which program it holds.
    """

    name: str
    methods: Mapping[str, Method]
    state: Mapping[str, np.ndarray] = field(default_factory=dict)
    threads: int = 1
    fingerprint: int | None = None


def prefixed(name: str, methods: Mapping[str, Method]) -> dict[str, Method]:
    """`forward`, or an only method, goes by the object's name. The others add their own."""
    result = {
        name if own == DEFAULT_METHOD or len(methods) == 1 else f"{name}_{plain_label(own)}": method
        for own, method in methods.items()
    }
    if len({prefix.upper() for prefix in result}) < len(methods):
        raise LowtideError(
            f"the methods {', '.join(map(repr, methods))} would not have distinct names in C: rename them"
        )
    return result
