"""Moving a graph to the axis orders that a target needs, with as few transposes as it can.

Each tensor is held in whatever order its producer gave it. The model's own transposes only change that order, and data
moves when an operation needs another one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from lowtide.ir import build, ops
from lowtide.ir.dims import Dim, Shape, upper_bound
from lowtide.ir.graph import Graph, Node, originating
from lowtide.ir.ops import Order, inverse, reorder
from lowtide.passes.partition import with_own_outputs

Layout: TypeAlias = Callable[[Node], Order | None]
"""The transpose that a node's operands of its own rank must undergo, or None if it takes any order."""

_Group: TypeAlias = tuple[list[int], list[int]]  # input axes of a reshape, and the output axes that they become


def channels_last(node: Node) -> Order | None:
    """N, spatial..., C for convolutions, and for pools and resizes of rank 4 over at most two axes."""
    if isinstance(node.op, ops.Conv):
        return _identity(node) if node.op.channels_last else ops.channels_last_order(node.rank)
    if isinstance(node.op, ops.Pool | ops.Resize) and node.rank == 4 and len(node.op.axes) <= 2:
        for order in ((0, 2, 3, 1), (0, 1, 2, 3), (0, 1, 3, 2), (1, 0, 2, 3), (1, 0, 3, 2), (2, 0, 1, 3)):
            if set(node.op.axes) <= set(order[1:3]):
                return order
    return None


def apply_layout(graph: Graph, layout: Layout) -> Graph:
    """The same function, with the same inputs and outputs, in which each node has the order that `layout` asks."""
    placer = _Placer(graph, layout)
    for node in graph.operations:
        with originating(node.origin):
            placer.place(node)
    outputs = []
    for node in graph.outputs:
        with originating(node.origin):
            outputs.append(placer.form(node, _identity(node)))
    return with_own_outputs(Graph(graph.inputs, tuple(outputs)))


def _identity(node: Node) -> Order:
    return tuple(range(node.rank))


def _long_axes(shape: Shape, order: Sequence[int]) -> list[int]:
    return [axis for axis in order if shape[axis] != 1]


def _reshape_groups(before: Shape, after: Shape) -> list[_Group]:
    """The shortest runs of axes that hold the same cells before and after a reshape. Axes of size 1 are left out."""
    sources, results = (_long_axes(shape, range(len(shape))) for shape in (before, after))
    groups: list[_Group] = []
    left: Dim = 1
    right: Dim = 1
    while sources or results:
        if left == right:
            groups.append(([], []))
        if sources and (not results or upper_bound(left) <= upper_bound(right)):
            groups[-1][0].append(sources.pop(0))
            left = left * before[groups[-1][0][-1]]
        else:
            groups[-1][1].append(results.pop(0))
            right = right * after[groups[-1][1][-1]]
    return groups


def _completed(long_axes: Sequence[int], like: Order) -> Order:
    """An order of all axes that has `long_axes` in turn, and the others where `like` has them."""
    remaining = iter(long_axes)
    return tuple(next(remaining) if axis in long_axes else axis for axis in like)


class _Placer:
    def __init__(self, graph: Graph, layout: Layout) -> None:
        self.graph, self.layout = graph, layout
        # For each node, its transposes that exist so far. The first is the one that its producer gave.
        self.forms: dict[Node, dict[Order, Node]] = {
            node: {_identity(node): node} for node in graph.nodes if isinstance(node.op, ops.Input | ops.Constant)
        }
        self.wanted = {node: _identity(node) for node in graph.outputs}
        for node in reversed(graph.operations):
            if (order := self._order_wanted_by(node)) is not None:
                self.wanted.update((source, order) for source in node.inputs if source.rank == len(order))

    def _order_wanted_by(self, node: Node) -> Order | None:
        """A guess at the order in which a node will be best served, from what follows it."""
        if order := self.layout(node):
            return order
        later = self.wanted.get(node)
        if later is None or isinstance(node.op, ops.Reshape):
            return None
        if isinstance(node.op, ops.Transpose):
            return reorder(node.op.order, later)
        return later if node.op.permuted(later) else _identity(node)

    def held(self, node: Node) -> Order:
        return next(iter(self.forms[node]))

    def _equivalent(self, node: Node, order: Order) -> Node | None:
        """An existing form whose cells lie as they would in `order`."""
        wanted = _long_axes(node.shape, order)
        return next((form for have, form in self.forms[node].items() if _long_axes(node.shape, have) == wanted), None)

    def form(self, node: Node, order: Order) -> Node:
        forms = self.forms[node]
        if order not in forms:
            if not node.is_constant and (alike := self._equivalent(node, order)):
                forms[order] = build.reshape(alike, reorder(node.shape, order))
            else:
                held = self.held(node)
                forms[order] = build.transpose(forms[held], reorder(inverse(held), order))
        return forms[order]

    def place(self, node: Node) -> None:
        source = node.inputs[0] if node.inputs else None
        if isinstance(node.op, ops.Transpose | ops.Reshape) and source and source.quant == node.quant:
            if isinstance(node.op, ops.Reshape):
                self._place_reshape(node, source)
            else:
                back = inverse(node.op.order)
                self.forms[node] = {reorder(back, order): form for order, form in self.forms[source].items()}
        elif not self._place_flattened_linear(node):
            order = self.layout(node) or self._cheapest_order(node)
            op = node.op if order == _identity(node) else node.op.permuted(order)
            assert op, f"{node} cannot take the order {order}"
            inputs = [self.form(x, order if x.rank == node.rank else _identity(x)) for x in node.inputs]
            self.forms[node] = {order: Node(op, inputs, node.quant)}

    def _cheapest_order(self, node: Node) -> Order:
        operands = [x for x in node.inputs if x.rank == node.rank and not x.is_constant]
        wanted = self.wanted.get(node, _identity(node))
        largest_first = sorted(operands, key=lambda x: -x.type.nbytes)
        choices = dict.fromkeys([wanted, *map(self.held, largest_first), _identity(node)])

        def bytes_moved(order: Order) -> int:
            return sum(x.type.nbytes for x in operands if not self._equivalent(x, order))

        return min((order for order in choices if order == _identity(node) or node.op.permuted(order)), key=bytes_moved)

    def _place_reshape(self, node: Node, source: Node) -> None:
        """Keep each run of merged or split axes where it lies, if its axes lie in turn."""
        held, wanted = self.held(source), self.wanted.get(node, _identity(node))
        groups = _reshape_groups(source.shape, node.shape)
        if node.type.nbytes == 0:
            self.forms[node] = {_identity(node): build.reshape(self.form(source, _identity(source)), node.shape)}
            return

        def source_order() -> Order:
            return _completed([axis for group in groups for axis in group[0]], held)

        groups.sort(key=lambda group: held.index(group[0][-1]))
        if not self._equivalent(source, source_order()):  # data must move anyway, so move it where it is wanted
            groups.sort(key=lambda group: wanted.index(group[1][-1]))
        order = _completed([axis for group in groups for axis in group[1]], wanted)
        self.forms[node] = {order: build.reshape(self.form(source, source_order()), reorder(node.shape, order))}

    def _place_flattened_linear(self, node: Node) -> bool:
        """After a flatten, reorder the weight's columns and leave the data as it lies."""
        if not isinstance(node.op, ops.Linear):
            return False
        flat, weight, *bias = node.inputs
        if not (isinstance(flat.op, ops.Reshape) and weight.is_constant and flat.quant == flat.inputs[0].quant):
            return False
        (source,) = flat.inputs
        held, kept = self.held(source), flat.rank - 1
        rows_lead = held[:kept] == tuple(range(kept)) and source.shape[:kept] == flat.shape[:kept]
        if not rows_lead or _long_axes(source.shape, held) == _long_axes(source.shape, _identity(source)):
            return False
        columns = build.reshape(weight, (weight.shape[0], *source.shape[kept:]))
        columns = build.transpose(columns, [0, *(axis - kept + 1 for axis in held[kept:])])
        inputs = [build.reshape(self.form(source, held), flat.shape), build.reshape(columns, weight.shape)]
        inputs += [self.form(x, _identity(x)) for x in bias]
        self.forms[node] = {_identity(node): Node(node.op, inputs, node.quant)}
        return True
