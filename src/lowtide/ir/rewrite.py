"""The rewrite driver. A rule is a function from a node to its replacement, or to None."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from lowtide.ir import build
from lowtide.ir.dims import Dim, Symbol, Symbolic, bind, symbols_of
from lowtide.ir.graph import Graph, Node, originating, topological
from lowtide.ir.ops import Constant, Input

Rule: TypeAlias = Callable[[Node], Node | None]


def rule_name(rule: Rule) -> str:
    return str(getattr(getattr(rule, "func", rule), "__name__", rule))


def try_rule(rule: Rule, node: Node) -> Node | None:
    """The rule's replacement for the node, if it has one. It must have the node's type, and inherits its origin."""
    with originating(node.origin):
        replacement = rule(node)
    if replacement is None or replacement is node:
        return None
    if replacement.type != node.type:
        raise AssertionError(f"{rule_name(rule)} turned {node.type} into {replacement.type}")
    return replacement


class Rewriter:
    """One pass over a graph, inputs first. The nodes that a rule builds are offered to the rules in turn.

    `limit` stops after that many rewrites, to bisect a faulty one.
    """

    def __init__(self, graph: Graph, limit: int | None = None) -> None:
        self.graph = graph
        self._rewrites_left = math.inf if limit is None else limit
        self._uses = Counter(source for node in graph.nodes for source in node.inputs) + Counter(graph.outputs)
        self._settled: dict[Node, Node] = {}

    def is_shared(self, node: Node) -> bool:
        """Whether more than one reader needs the node, so that folding it into one of them would repeat work."""
        return self._uses[node] > 1

    def run(self, rules: Sequence[Rule]) -> Graph:
        self._settled = {node: node for node in self.graph.inputs}
        self._settle(self.graph.nodes[len(self.graph.inputs) :], rules)
        return replace(self.graph, outputs=tuple(self._settled[node] for node in self.graph.outputs))

    def _settle(self, nodes: Sequence[Node], rules: Sequence[Rule]) -> None:
        for node in nodes:
            result = self._rewritten(node.with_inputs([self._settled[source] for source in node.inputs]), rules)
            self._settled[node] = self._settled[result] = result
            if result is not node:
                self._uses[result] += self._uses[node]

    def _rewritten(self, node: Node, rules: Sequence[Rule]) -> Node:
        for rule in rules if self._rewrites_left else ():
            if replacement := try_rule(rule, node):
                self._rewrites_left -= 1
                fresh = topological([replacement], self._settled)
                self._uses.update(source for new in fresh for source in new.inputs)
                self._release(node.inputs, replacement)
                self._settle(fresh, rules)
                return self._settled[replacement]
        return node

    def _release(self, nodes: Sequence[Node], kept: Node) -> None:
        """Count one reader less for each node, and likewise for the inputs of those that are left with none."""
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            self._uses[node] -= 1
            if self._uses[node] == 0 and node is not kept:
                waiting.extend(node.inputs)


def rewrite(graph: Graph, rules: Sequence[Rule], limit: int | None = None) -> Graph:
    return Rewriter(graph, limit).run(rules)


def transform(graph: Graph, rebuild: Callable[[Node, list[Node]], Node]) -> Graph:
    """Build a new graph by calling `rebuild` on every node with its new inputs. Types may change."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        with originating(node.origin):
            new[node] = rebuild(node, [new[source] for source in node.inputs])
    inputs, outputs = (tuple(new[node] for node in nodes) for nodes in (graph.inputs, graph.outputs))
    return Graph(inputs, outputs, graph.state_pairs)


def _changed(value: Any, change: Callable[[Symbolic], Dim], bodies: dict[Graph, Graph]) -> Any:
    """`bodies` has the graphs inside ops that are done already, so that the ops that share one still do."""
    if isinstance(value, Symbolic):
        return change(value)
    if isinstance(value, tuple):
        return tuple(_changed(item, change, bodies) for item in value)
    if isinstance(value, Graph):
        if value not in bodies:
            bodies[value] = with_dims(value, change)
        return bodies[value]
    if is_dataclass(value) and not isinstance(value, type):
        changed = {field.name: _changed(getattr(value, field.name), change, bodies) for field in fields(value)}
        return replace(value, **changed)
    return value


def symbols_in(value: Any) -> list[Symbol]:
    """Those that an op, or any of its fields, names."""
    found: dict[Symbol, None] = {}

    def note(dim: Symbolic) -> Dim:
        found.update(dict.fromkeys(symbols_of(dim)))
        return dim

    _changed(value, note, {})
    return list(found)


def bound(value: Any, sizes: Mapping[str, int]) -> Any:
    """An op, or any of its fields, with these values for the symbols."""
    return _changed(value, partial(bind, sizes=sizes), {})


def specialize(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """The static graph for these values of the symbols."""
    return with_dims(graph, partial(bind, sizes=sizes))


def with_dims(graph: Graph, change: Callable[[Symbolic], Dim]) -> Graph:
    """The graph with another dimension for each dynamic one that its ops name."""
    bodies: dict[Graph, Graph] = {}

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.op, Constant):
            return node
        if isinstance(node.op, Input):
            return Node(_changed(node.op, change, bodies))
        return build.apply(_changed(node.op, change, bodies), *inputs, quant=node.quant)

    return transform(graph, rebuild)
