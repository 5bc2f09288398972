"""Operators that hold graphs of their own: a branch and two loops.

A node has one result, so a call with several is several nodes that differ only in `index`. A body's inputs stand for
the node's, its constants are its own, and it may name the dynamic sizes of the graph around it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from lowtide.ir import build
from lowtide.ir.evaluate import evaluate
from lowtide.ir.graph import Graph, Node
from lowtide.ir.ops import Unquantized
from lowtide.ir.rewrite import rewrite, transform
from lowtide.ir.types import BOOL, TensorType

SHORT_SCAN = 8  # steps; so few are written out, which lets each be fused with its neighbours


@dataclass(frozen=True)
class Control(Unquantized):
    index: int
    bodies: tuple[Graph, ...]

    def results(self, *inputs: TensorType) -> list[TensorType]:
        raise NotImplementedError

    def run(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def infer(self, *inputs: TensorType) -> TensorType:
        results = self.results(*inputs)
        self.require(0 <= self.index < len(results), "has no result {}", self.index)
        return results[self.index]

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return self.run(*inputs)[self.index]

    def require_types(self, nodes: Sequence[Node], types: Sequence[TensorType], problem: str) -> None:
        self.require(_types(nodes) == list(types), "{}: {} and {}", problem, *map(_listed, (_types(nodes), types)))

    def require_bodies(self, count: int, inputs: Sequence[TensorType]) -> None:
        self.require(len(self.bodies) == count, "needs {} bodies", count)
        for body in self.bodies:
            self.require_types(body.inputs, inputs, "a body takes other tensors than it is given")

    def require_flag(self, types: Sequence[TensorType]) -> None:
        self.require(list(types) == [TensorType((), BOOL)], "the condition is {}, not one boolean", _listed(types))


def _types(nodes: Sequence[Node]) -> list[TensorType]:
    return [node.type for node in nodes]


def _listed(types: Sequence[TensorType]) -> str:
    return f"({', '.join(map(str, types))})"


def _call(body: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    return evaluate(body, [x.astype(node.dtype, copy=False) for x, node in zip(inputs, body.inputs, strict=True)])


@dataclass(frozen=True)
class Cond(Control, name="cond"):
    """What the first body gives for the other inputs if the first input is true, and otherwise what the second does."""

    def results(self, *inputs: TensorType) -> list[TensorType]:
        self.require_flag(inputs[:1])
        self.require_bodies(2, inputs[1:])
        self.require_types(self.bodies[0].outputs, _types(self.bodies[1].outputs), "the branches give other types")
        return _types(self.bodies[0].outputs)

    def run(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return _call(self.bodies[0 if inputs[0] else 1], inputs[1:])


@dataclass(frozen=True)
class While(Control, name="while"):
    """While the first body gives true for the inputs, the second gives new values for the first of them."""

    def results(self, *inputs: TensorType) -> list[TensorType]:
        self.require_bodies(2, inputs)
        test, step = self.bodies
        self.require_flag(_types(test.outputs))
        self.require_types(step.outputs, inputs[: len(step.outputs)], "a step changes what the loop carries")
        return _types(step.outputs)

    def run(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        (test, step), values = self.bodies, list(inputs)
        while _call(test, values)[0]:
            values[: len(step.outputs)] = _call(step, values)
        return values


@dataclass(frozen=True)
class Scan(Control, name="scan"):
    """One step for each cell along the first axis of the `sliced` inputs, which follow the `carried` ones.

    The body gives new values for those that are carried. Its other results are stacked along a new first axis.
    """

    carried: int
    sliced: int
    backward: bool = False  # from the last cell to the first

    def results(self, *inputs: TensorType) -> list[TensorType]:
        end = self.carried + self.sliced
        self.require(0 <= self.carried < end <= len(inputs), "has nothing to step through")
        steps = {x.shape[:1] for x in inputs[self.carried : end]}
        self.require(len(steps) == 1 and () not in steps, "the tensors to step through have other lengths")
        slices = [x.with_shape(x.shape[1:]) for x in inputs[self.carried : end]]
        self.require_bodies(1, [*inputs[: self.carried], *slices, *inputs[end:]])
        outputs, length = self.bodies[0].outputs, steps.pop()
        self.require_types(outputs[: self.carried], inputs[: self.carried], "a step changes what the loop carries")
        return [*inputs[: self.carried], *(it.type.with_shape(length + it.shape) for it in outputs[self.carried :])]

    def run(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        (body,), end, carried = self.bodies, self.carried + self.sliced, inputs[: self.carried]
        steps = len(inputs[self.carried])
        stacks = [np.empty((steps, *node.type.sizes), node.dtype) for node in body.outputs[self.carried :]]
        for step in range(steps)[:: -1 if self.backward else 1]:
            results = _call(body, [*carried, *(x[step, ...] for x in inputs[self.carried : end]), *inputs[end:]])
            carried = tuple(results[: self.carried])
            for stack, result in zip(stacks, results[self.carried :], strict=True):
                stack[step] = result
        return [*carried, *stacks]


def call(op: Control, inputs: Sequence[Node]) -> list[Node]:
    """A node for each result."""
    count = len(op.results(*(x.type.real for x in inputs)))
    return [Node(replace(op, index=index), inputs) for index in range(count)]


def siblings(graph: Graph, node: Node) -> Iterator[tuple[int, Node]]:
    """The results of the node's call that the graph uses, each with its index."""
    assert isinstance(node.op, Control)
    for other in graph.users[node.inputs[0]]:
        if isinstance(other.op, Control) and (other.op.bodies, other.inputs) == (node.op.bodies, node.inputs):
            yield other.op.index, other


def stand_ins(nodes: Sequence[Node], *, sliced: bool = False) -> list[Node]:
    """A body's inputs."""
    return [build.placeholder("", node.type.real.with_shape(node.shape[sliced:])) for node in nodes]


def inlined(body: Graph, inputs: Sequence[Node]) -> list[Node]:
    """What the body gives for these nodes."""
    given = dict(zip(body.inputs, inputs, strict=True))

    def rebuild(node: Node, sources: list[Node]) -> Node:
        if not sources or isinstance(node.op, Control):
            return given.get(node) or node.with_inputs(sources)
        return build.apply(node.op, *sources, quant=node.quant)

    return list(transform(body, rebuild).outputs)


def _written_out(op: Scan, inputs: Sequence[Node], steps: int) -> list[Node]:
    end, carried, stacks = op.carried + op.sliced, inputs[: op.carried], []
    direction = -1 if op.backward else 1
    for step in range(steps)[::direction]:
        slices = [build.reshape(build.slice_axis(x, 0, step, 1), x.shape[1:]) for x in inputs[op.carried : end]]
        results = inlined(op.bodies[0], [*carried, *slices, *inputs[end:]])
        carried = results[: op.carried]
        stacks.append([build.with_rank(result, result.rank + 1) for result in results[op.carried :]])
    return [*carried, *(build.concat(parts[::direction], 0) for parts in zip(*stacks, strict=True))]


def scan(
    body: Graph, carried: Sequence[Node], sliced: Sequence[Node], others: Sequence[Node], *, backward: bool = False
) -> list[Node]:
    """The last carried values, then the stacked results."""
    op, inputs = Scan(0, (body,), len(carried), len(sliced), backward), [*carried, *sliced, *others]
    results, steps = call(op, inputs), sliced[0].shape[0]
    return _written_out(op, inputs, steps) if isinstance(steps, int) and 0 < steps <= SHORT_SCAN else results


def unrolled(graph: Graph) -> Graph:
    """Write out each scan of a static length, for what cannot look inside one. Without any, the graph itself."""
    results = cache(_written_out)

    def fixed_steps(node: Node) -> int:
        steps = node.inputs[node.op.carried].shape[0] if isinstance(node.op, Scan) else 0
        return steps if isinstance(steps, int) else 0

    def unroll(node: Node) -> Node | None:
        if not (isinstance(node.op, Scan) and (steps := fixed_steps(node))):
            return None
        return results(replace(node.op, index=0), node.inputs, steps)[node.op.index]

    return rewrite(graph, [unroll]) if any(map(fixed_steps, graph.operations)) else graph


def with_bodies(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """The graph with each of its own operations' bodies changed."""
    change = cache(change)

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if not isinstance(node.op, Control):
            return node.with_inputs(inputs)
        return Node(replace(node.op, bodies=tuple(map(change, node.op.bodies))), inputs, node.quant)

    return transform(graph, rebuild) if bodies_of(graph) else graph


def throughout(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """The change, made in the bodies of loops and branches and then in the graph."""
    return change(with_bodies(graph, lambda body: throughout(body, change)))


def bodies_of(graph: Graph) -> list[Graph]:
    return list({body: None for node in graph.operations for body in own_bodies(node)})


def own_bodies(node: Node) -> tuple[Graph, ...]:
    return node.op.bodies if isinstance(node.op, Control) else ()


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Those of its bodies too."""
    yield from graph.nodes
    for body in bodies_of(graph):
        yield from all_nodes(body)
