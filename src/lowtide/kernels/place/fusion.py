"""Grouping elementwise nodes with each other and with their producer, so that one kernel computes them."""

from __future__ import annotations

from dataclasses import dataclass, field

from lowtide.ir import Graph, Node, ops

_MAX_NODES = 32
_PRODUCERS = (
    ops.Conv
    | ops.Linear
    | ops.MatMul
    | ops.Packed
    | ops.Pool
    | ops.PoolIndices
    | ops.Reduce
    | ops.ArgReduce
    | ops.Softmax
    | ops.Normalize
)


@dataclass(eq=False)
class Group:
    """Only `root` reaches memory. `nodes` are elementwise and in order. A group has a `seed` or `lookups`."""

    root: Node
    seed: Node | None = None
    nodes: list[Node] = field(default_factory=list)
    lookups: list[Node] = field(default_factory=list)

    @property
    def operands(self) -> list[Node]:
        """What the elementwise nodes read from outside the group."""
        inside = {self.seed, *self.nodes, *self.lookups}
        return list(dict.fromkeys(source for node in self.nodes for source in node.inputs if source not in inside))

    def absorb(self, node: Node) -> bool:
        if node.shape != self.root.shape or len(self.nodes) >= _MAX_NODES:
            return False
        is_lookup = isinstance(node.op, ops.Take | ops.Gather)
        if isinstance(node.op, ops.Elementwise):
            self.nodes.insert(0, node)
        elif isinstance(node.op, _PRODUCERS) and not (self.seed or self.lookups):
            self.seed = node
        elif is_lookup and not self.seed and (node is self.root or _keeps_format(node)):
            self.lookups.append(node)
        else:
            return False
        return True


def _keeps_format(node: Node) -> bool:
    return node.quant == node.inputs[0].quant


def fuse(graph: Graph) -> dict[Node, Group]:
    """The group of each node that has one."""
    groups: dict[Node, Group] = {}
    outputs = set(graph.outputs)
    for node in reversed(graph.operations):
        readers = {groups[user] if isinstance(user.op, ops.Elementwise) else None for user in graph.users[node]}
        only = readers.pop() if len(readers) == 1 and node not in outputs else None
        for group in (only, Group(node)):
            if group and group.absorb(node):
                groups[node] = group
                break
    return groups
