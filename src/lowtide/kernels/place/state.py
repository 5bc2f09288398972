"""State: inputs that a call replaces with their next values. Where it can, a `Put` writes into the input itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from lowtide.ir import Graph, Node, ops
from lowtide.kernels.place.fusion import Group

_MAY_BE_VIEWS = ops.Reshape | ops.Transpose | ops.Slice | ops.Broadcast | ops.Pad | ops.Cast


def _aliases(graph: Graph, node: Node) -> set[Node]:
    found, waiting = {node}, [node]
    while waiting:
        views = {user for user in graph.users[waiting.pop()] if isinstance(user.op, _MAY_BE_VIEWS)} - found
        found |= views
        waiting += views
    return found


def updates_in_place(graph: Graph, groups: Mapping[Node, Group]) -> Iterator[tuple[Node, Node]]:
    """Each `Put` that is the last to need what a state holds, with that state's input."""
    turns = {node: turn for turn, node in enumerate(graph.operations)}

    def is_last_reader(put: Node, held: Node) -> bool:
        aliases = _aliases(graph, held)
        if put.type != held.type or not aliases.isdisjoint([*graph.outputs, *put.inputs[1:]]):
            return False
        # A fused node is computed when its group's root is.
        readers = (groups[it].root if it in groups else it for alias in aliases for it in graph.users[alias])
        return all(turns[reader] <= turns[put] for reader in readers)

    def next_update(held: Node) -> Node | None:
        puts = (user for user in graph.users[held] if isinstance(user.op, ops.Put) and user.inputs[0] is held)
        return next((put for put in puts if is_last_reader(put, held)), None)

    for state, _ in graph.state:
        held = state
        while put := next_update(held):
            yield put, state
            held = put
