"""Where each tensor of a graph lies, and the stages that have been planned so far."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.ir import Graph, Node, TensorType, build, ops
from lowtide.ir.control import Control
from lowtide.ir.evaluate import real_values
from lowtide.ir.graph import Origin
from lowtide.ir.types import FLOAT32, INT32
from lowtide.kernels.abi import Region
from lowtide.kernels.place.fusion import Group
from lowtide.kernels.place.views import View, dense, weights
from lowtide.micro.plan.formula import Cellwise, Formula, PlainFormula, Sums, constant_leaf, plan_formula, takes_vectors
from lowtide.micro.plan.stages import ROW, Bins, Copy, Map, Plan, Read, Stage

# For each axis of a stage, the axes of its tensors that it runs over, outermost first.
Axes = Sequence[Sequence[int]]

_MAGNIFYING = ("log", "sqrt", "rsqrt", "pow", "div")


@dataclass(frozen=True)
class Algorithm:
    """What a stage does before its formula. `plan` is told whether the formula can take a vector of cells at once."""

    name: str
    axes: Axes
    plan: Callable[[bool], Plan]
    sums: Sums | None = None
    reads: Sequence[Read] = ()
    has_rows: bool = False


def each_of(axes: Sequence[int]) -> Axes:
    return [(axis,) for axis in axes] or [()]


def is_in_floats(view: View) -> bool:
    return view.dtype == FLOAT32


def _flat(axes: Axes) -> list[int]:
    return [axis for group in axes for axis in group]


def _along(view: View, axes: Axes) -> View | None:
    return view.transposed(_flat(axes)).reshaped([view.extent(group) for group in axes])


def _converts(node: Node) -> bool:
    """Whether it is what quantizing or dequantizing is made of, with a gain for each channel."""
    has_gains = node.op == ops.Binary("mul") and any(source.is_constant for source in node.inputs)
    return has_gains or isinstance(node.op, ops.Cast | ops.Clamp)


def _uses_floats(group: Group, formula: Formula, algorithm: Algorithm, target: View) -> bool:
    if group.seed and algorithm.sums is None and group.seed.type.real.is_float:
        return True
    if not isinstance(formula, PlainFormula):
        return False
    touched = [target] if group.seed else [target, *formula.operands]
    is_boundary = any(view.buffer.region >= Region.ARGUMENTS and is_in_floats(view) for view in touched)
    if is_boundary and all(map(_converts, group.nodes)):
        return False
    return any(it.type.real.is_float for node in group.nodes for it in (node, *node.inputs)) or bool(algorithm.sums)


def _magnified(graph: Graph) -> set[Node]:
    """The float tensors whose smallest values matter later, to a steep function or to an order."""
    found: set[Node] = set()
    for node in reversed(graph.operations):
        is_steep = isinstance(node.op, ops.Unary | ops.Binary) and node.op.function in _MAGNIFYING
        if is_steep or node in found or isinstance(node.op, ops.ArgSort | Control):
            found.update(source for source in node.inputs if source.type.is_float)
    return found


class Tensors:
    """A tensor's *home* is where it is best written at once, such as in the caller's output."""

    def __init__(self, graph: Graph, inputs: Sequence[View], stages: list[Stage]) -> None:
        self.graph, self.stages, self.origin = graph, stages, Origin()
        self.views = dict(zip(graph.inputs, inputs, strict=True))
        self.homes: dict[Node, View] = {}
        self.magnified = _magnified(graph)

    def give_home(self, node: Node, view: View | None, *, is_lent: bool = False) -> None:
        """A home that `is_lent` is overwritten by the node's reader, so it suits only what nothing else needs."""
        if view is None or node in self.homes:
            return
        self.homes[node] = view
        if not (isinstance(node.op, ops.Transpose | ops.Reshape) and node.quant == (source := node.inputs[0]).quant):
            return
        if is_lent and not self.is_only_for(source, [node]):
            return
        if isinstance(node.op, ops.Transpose):
            self.give_home(source, view.transposed(ops.inverse(node.op.order)), is_lent=is_lent)
        else:
            self.give_home(source, view.reshaped(source.shape), is_lent=is_lent)

    def is_only_for(self, node: Node, readers: Sequence[Node]) -> bool:
        return node not in self.graph.outputs and all(user in readers for user in self.graph.users[node])

    def view(self, node: Node) -> View:
        if node not in self.views:
            is_plain = not node.quant or (node.quant.axis is None and node.dtype != INT32)
            data = node.data if is_plain else real_values(node.data, node.type)
            self.views[node] = weights(data.shape, data.dtype, lambda: data, node.quant if is_plain else None)
        return self.views[node]

    def order(self, node: Node, sources: Sequence[Node]) -> Sequence[int]:
        """The order in memory of a tensor that no algorithm lays out: its readers', or else its largest source's."""
        if node in self.homes:
            return self.homes[node].order
        if any(isinstance(user.op, ops.Conv) for user in self.graph.users[node]):
            return ops.channels_last_order(node.rank)
        views = [self.view(source) for source in sources if not source.is_constant]
        if not views:
            return range(node.rank)
        return max(views, key=lambda view: (view.size, view.buffer.region == Region.ARENA)).order

    def new(self, node: Node, sources: Sequence[Node] = ()) -> View:
        """The place for a node that is stored as its type says."""
        self.views[node] = self.homes.get(node) or dense(node.shape, node.dtype, node.quant, self.order(node, sources))
        return self.views[node]

    def keep(self, node: Node, view: View) -> None:
        """A moved tensor may have steps of its own."""
        if node.quant and node.quant != view.quant:
            self.copy(view, view := dense(view.shape, node.dtype, node.quant, view.order))
        self.views[node] = view

    def add(self, name: str, plan: Plan, target: View, *reads: View, uses_floats: bool = False) -> None:
        """A stage that has no formula."""
        self.stages.append(Stage(name, self.origin, plan, target, None, list(map(Read, reads)), False, uses_floats))

    def copy(self, source: View, target: View) -> None:
        if 0 in target.shape:
            return
        if source.stores_like(target):
            source, target = source.transposed(target.order), target.transposed(target.order)
            self.add("copy", Copy(source), target, source)
            return
        leaf = build.placeholder("source", TensorType(source.shape, source.dtype, source.quant))
        self.views[leaf] = source
        cast = Node(ops.Cast(FLOAT32 if target.quant else target.dtype), [leaf], target.quant, self.origin)
        self.homes[cast] = target
        self.compute(Group(cast, None, [cast]), Algorithm("convert", each_of(target.order), lambda _: Map()))

    def deliver(self, node: Node, target: View) -> None:
        """Copy it there, unless that was its home."""
        view = self.view(node)
        if (view.buffer, view.offset) != (target.buffer, target.offset):
            self.copy(view, target)

    def copied(self, view: View, order: Sequence[int] | None) -> View:
        self.copy(view, copy := dense(view.shape, view.dtype, view.quant, order))
        return copy

    def along(self, view: View, axes: Axes, *, is_contiguous: bool = False) -> View:
        """With a stage's axes, after a copy if need be. `is_contiguous` is asked of the last."""
        found = _along(view, axes)
        if found is None or (is_contiguous and not found.is_contiguous_along(found.rank - 1)):
            found = _along(self.copied(view, _flat(axes)), axes)
        assert found
        return found

    def _leaf(self, node: Node, shape: Sequence[int], axes: Axes) -> View | np.ndarray:
        if not node.is_constant:
            return self.along(self.view(node).broadcast(shape), axes)
        values = constant_leaf(node)
        sizes = list(values.shape)
        for group in axes:
            if any(sizes[axis] != 1 for axis in group):
                for axis in group:
                    sizes[axis] = shape[axis]
        values = np.broadcast_to(values, sizes).transpose(_flat(axes))
        return values.reshape([math.prod(sizes[axis] for axis in group) for group in axes])

    def compute(self, group: Group, algorithm: Algorithm) -> None:
        """A stage whose formula is the group's elementwise nodes."""
        root, axes, sizes = group.root, algorithm.axes, group.root.type.sizes
        shape = tuple(math.prod(sizes[axis] for axis in merged) for merged in axes)
        leaves = {source: self._leaf(source, sizes, axes) for source in group.operands}
        home = self.homes.get(root)
        cellwise = Cellwise(shape, root, group.nodes, leaves, group.seed)
        # Fixed point would round a sigmoid's tail to zero.
        needs_floats = root in self.magnified and any(node.op == ops.Unary("sigmoid") for node in group.nodes)
        formula, quant = plan_formula(cellwise, algorithm.sums, bool(home) or needs_floats)
        if not (home and _along(home, axes)):
            home = dense(sizes, quant.dtype if quant else root.dtype, quant, _flat(axes))
        self.views[root], target = home, self.along(home, axes)
        has_rows = algorithm.has_rows
        reads = [Read(view, Bins.each(view.sizes[ROW]) if has_rows else None) for view in formula.operands]
        plan = algorithm.plan(takes_vectors(formula, target))
        uses_floats = _uses_floats(group, formula, algorithm, target)
        self.stages.append(
            Stage(algorithm.name, self.origin, plan, target, formula, [*algorithm.reads, *reads], has_rows, uses_floats)
        )
