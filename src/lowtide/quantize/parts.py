"""Divides a tensor into parts whose values may have different units, so that large ones cannot hide small ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lowtide.ir import Graph, Node, ops, topological
from lowtide.ir.dims import bind, static
from lowtide.ir.rewrite import bound
from lowtide.quantize.channels import Channels
from lowtide.quantize.roles import function_of, variables

FILL = 0  # the label of elements that a mask or padding has replaced
_GATING = ("sigmoid", "hardsigmoid", "silu", "hardswish", "gelu", "gelu_tanh", "mish", "softplus", "exp")


class Labels:
    """Numbers each element of a tensor by the operation that computed it and its channel there.

    An operation whose small values mean "nothing here", as scores and rectified features do, gets one label for all.
    """

    def __init__(
        self, node: Node, channels: Channels, passing: Mapping[Node, list[Node]], sparse: set[Node], ranked: set[Node]
    ) -> None:
        self.node, self.is_amount, self.is_ranked = node, _is_amount(node), node in ranked
        self._steps = _steps_to(node, passing)
        self._axes: dict[Node, int | None] = {}
        self._firsts: dict[Node, int] = {}
        sizes = [1]
        for step in self._steps:
            if step not in passing:
                axis = None if step in sparse else channels.axes.get(step, _usual_axis(step))
                if step in ranked and isinstance(step.op, ops.Gather | ops.Take) and axis == step.op.axis:
                    axis = None  # the places of a ranking are no channels
                self._axes[step], self._firsts[step] = axis, sum(sizes)
                sizes.append(1 if axis is None else static(step.shape[axis]))
        self.makers = np.repeat(np.arange(len(sizes)), sizes)  # for each label, which operation it is a channel of
        self._sources = passing
        self._fills = [fill for step in self._steps if (fill := _fill(step)) is not None]
        self._static: np.ndarray | None = None

    def of(self, values: np.ndarray, sizes: Mapping[str, int]) -> np.ndarray:
        """The label of each of the tensor's true `values`, flattened."""
        if self._static is None or sizes:
            self._static = self._laid_out(sizes).ravel()
        return np.where(np.isin(values.ravel(), self._fills), FILL, self._static) if self._fills else self._static

    def _laid_out(self, sizes: Mapping[str, int]) -> np.ndarray:
        labels: dict[Node, np.ndarray] = {}
        for step in self._steps:
            shape = [bind(dim, sizes) for dim in step.shape]
            if step in self._firsts:
                axis, first = self._axes[step], np.int32(self._firsts[step])
                own = first if axis is None else first + ops.along(np.arange(shape[axis]), axis, step.rank)
            elif isinstance(step.op, ops.Movement):
                op = replace(step.op, value=FILL) if isinstance(step.op, ops.Pad) else step.op
                own = bound(op, sizes).evaluate(*(labels[source] for source in step.inputs))
            else:
                own = labels[self._sources[step][0]]
            labels[step] = np.broadcast_to(own, shape)
        return labels[self.node]


def label(graph: Graph, nodes: Sequence[Node], channels: Channels) -> list[Labels]:
    passing, sparse, ranked = _passing_nodes(graph), _sparse_nodes(graph), _ranked_nodes(graph)
    return [Labels(node, channels, passing, sparse, ranked) for node in nodes]


def _is_amount(node: Node) -> bool:
    """Floats, and integers rounded from them, such as pixels. Other integers name things, and are right or wrong."""
    while (
        not node.type.real.is_float and node.dtype.kind != "b" and isinstance(node.op, ops.Elementwise | ops.Movement)
    ):
        node = next((x for x in node.inputs if not x.is_constant and x.dtype.kind != "b"), node.inputs[0])
    return node.type.real.is_float


def _usual_axis(node: Node) -> int | None:
    axis = 1 if node.rank > 3 else node.rank - 1
    return axis if node.rank and node.type.is_float and isinstance(node.shape[axis], int) else None


def _fill(node: Node) -> np.ndarray | None:
    if not isinstance(node.op, ops.Where):
        return None
    return next((x.data.ravel()[0] for x in node.inputs[1:] if x.is_constant and x.data.size == 1), None)


def _passing_nodes(graph: Graph) -> dict[Node, list[Node]]:
    """The nodes that keep their operands' labels, with those operands."""
    passing: dict[Node, list[Node]] = {}
    joined: set[Node] = set()
    for node in graph.operations:
        operands = variables(node)
        is_function = isinstance(node.op, ops.Elementwise) and node.type.is_float and len(operands) == 1
        if isinstance(node.op, ops.Movement) and not isinstance(node.op, ops.Indexed) and node.type.is_float:
            passing[node] = list(node.inputs)
        elif is_function and (isinstance(node.op, ops.Cast | ops.Where) or operands[0] in joined):
            passing[node] = operands
        if node in passing and (isinstance(node.op, ops.Concat) or not joined.isdisjoint(passing[node])):
            joined.add(node)
    return passing


def _steps_to(node: Node, passing: Mapping[Node, list[Node]]) -> list[Node]:
    reached, waiting = {node}, [node]
    for step in waiting:
        waiting += [source for source in passing.get(step, ()) if source not in reached]
        reached.update(passing.get(step, ()))
    outside = {source for step in reached for source in step.inputs} - reached
    return topological([node], outside)


def _sparse_nodes(graph: Graph) -> set[Node]:
    sparse: set[Node] = set()
    for node in graph.operations:
        operands = variables(node)
        is_plain = all(source.type.size == 1 for source in node.inputs if source.is_constant)
        match node.op:
            case ops.Softmax(log=False) | ops.Clamp():
                found = True
            case ops.Unary():
                found = function_of(node) in _GATING or not sparse.isdisjoint(operands)
            case ops.Binary("mul" | "div"):
                found = is_plain and not sparse.isdisjoint(operands)
            case ops.Elementwise() | ops.Movement() | ops.Pool() | ops.Reduce() | ops.Resize():
                found = is_plain and bool(operands) and sparse.issuperset(operands)
            case _:
                found = False
        if found:
            sparse.add(node)
    return sparse


def _ranked_nodes(graph: Graph) -> set[Node]:
    """The indices that a ranking gives, and what they pick."""
    ranked: set[Node] = set()
    for node in graph.operations:
        ranks = isinstance(node.op, ops.ArgSort)
        if ranks or (isinstance(node.op, ops.Elementwise | ops.Movement) and not ranked.isdisjoint(node.inputs)):
            ranked.add(node)
    return ranked
