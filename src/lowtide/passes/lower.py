"""Trial lowering: a node is supported if it passes a check, or if rules turn it into pieces that all do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lowtide.ir.control import Control
from lowtide.ir.graph import Graph, Node, Origin, topological
from lowtide.ir.ops import Constant, Input
from lowtide.ir.rewrite import Rule, rule_name, try_rule

# Rules that keep undoing each other end in a refusal here.
MAX_DEPTH = 24


@dataclass(frozen=True)
class Refusal:
    """Why a target cannot run a node: the limit that it breaks, with the offending value, and what to change."""

    limit: str  # "a pool's stride is at most 3, and this one is 4"
    remedy: str  # "use a smaller stride"

    def __str__(self) -> str:
        return f"{self.limit}; {self.remedy}"


Check: TypeAlias = Callable[[Node], Refusal | None]


@dataclass(frozen=True)
class Rewrite:
    """The rules, outermost first, that got one node round an obstacle."""

    origin: Origin
    rules: tuple[str, ...]
    obstacle: Refusal


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    refused: dict[Node, Refusal]  # nodes of `graph` that no rule could help
    rewrites: list[Rewrite]


class _Trial:
    def __init__(self, check: Check, rules: Sequence[Rule]) -> None:
        self.check, self.rules = check, rules
        self.settled: set[Node] = set()

    def refusal(self, node: Node) -> Refusal | None:
        return None if isinstance(node.op, Input | Constant) else self.check(node)

    def replace(self, node: Node, depth: int = 0) -> tuple[Node, list[str]] | None:
        """The first replacement that works out, and the rules that it took."""
        is_open_to_rules = depth < MAX_DEPTH and not isinstance(node.op, Control)  # its bodies fix its types
        for rule in self.rules if is_open_to_rules else ():
            replacement = try_rule(rule, node)
            if replacement and (outcome := self._lower_pieces(replacement, depth + 1)):
                return outcome[0], [rule_name(rule), *outcome[1]]
        return None

    def _lower_pieces(self, root: Node, depth: int) -> tuple[Node, list[str]] | None:
        new: dict[Node, Node] = {}
        rules: list[str] = []
        for piece in topological([root], self.settled):
            node = piece.with_inputs([new.get(source, source) for source in piece.inputs])
            if self.refusal(node):
                if not (outcome := self.replace(node, depth)):
                    return None
                node = outcome[0]
                rules += outcome[1]
            new[piece] = node
            self.settled.add(node)
        return new.get(root, root), rules


def lower(graph: Graph, check: Check, rules: Sequence[Rule]) -> Lowered:
    """Rewrite the nodes that `check` refuses. Rules are tried in order, so list the cheapest form first.

    A rule is offered only refused nodes. Its result is kept if every new piece passes, or can be lowered in turn.
    Otherwise the next rule is tried, and in the end the node stays whole, with its refusal.
    """
    trial = _Trial(check, rules)
    new: dict[Node, Node] = {}
    refused: dict[Node, Refusal] = {}
    rewrites: list[Rewrite] = []
    for old in graph.nodes:
        node = old.with_inputs([new[source] for source in old.inputs])
        if refusal := trial.refusal(node):
            if outcome := trial.replace(node):
                rewrites.append(Rewrite(node.origin, tuple(dict.fromkeys(outcome[1])), refusal))
                node = outcome[0]
            else:
                refused[node] = refusal
        new[old] = node
        trial.settled.add(node)
    result = Graph(graph.inputs, tuple(new[node] for node in graph.outputs))
    return Lowered(result, {node: refused[node] for node in result.nodes if node in refused}, rewrites)
