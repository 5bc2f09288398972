"""Which channels must have the same gain, and what it costs to give them any.

A layer takes up any gain in its weights. ReLU, pooling and moving values pass one on. Anything else needs the true
values, so the gain must be undone before it, which takes a pass over the tensor unless the target fuses that.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.types import FLOAT32
from lowtide.quantize.channels import Channels, carried_axis, layer_axis
from lowtide.quantize.costs import FLOAT_PASS, Costs
from lowtide.quantize.formats import Formats
from lowtide.quantize.gates import GATE_PASSES, can_gate, gating_operands
from lowtide.quantize.ranges import Bounds
from lowtide.quantize.roles import function_of, is_layer, is_relu, is_tap, variables, weights_of

UNCHANGED = 0  # the variable of channels whose gain must be 1


@dataclass(frozen=True, eq=False)
class Component:
    """Tensors whose gains depend on each other's."""

    variables: dict[Node, np.ndarray]  # for each channel of each tensor
    limits: np.ndarray  # the largest gain of each variable
    cost: float
    needs_host: bool


def takes_up_gains(node: Node, formats: Formats) -> bool:
    """Whether an integer product by a vector can, which it does with 16-bit factors."""
    is_scaling = function_of(node) == "mul" and any(x.is_constant and x.data.size > 1 for x in node.inputs)
    return is_scaling and formats.scheme.constraints.integer_only


class Ties:
    def __init__(self, formats: Formats, channels: Channels, bounds: Mapping[Node, Bounds], costs: Costs) -> None:
        self.formats, self.channels, self.bounds, self.costs = formats, channels, bounds, costs
        graph = formats.graph
        carrying = (n for n in graph.nodes if n in formats.dtypes or (formats.is_integer(n) and not is_layer(n)))
        self.ids: dict[Node, np.ndarray] = {}
        self.count = UNCHANGED + 1
        for node in filter(channels.axes.__contains__, carrying):
            self.ids[node] = self.count + np.arange(channels.count(node))
            self.count += channels.count(node)
        self.limits = np.full(self.count, np.inf)
        self._equal: list[tuple[np.ndarray, np.ndarray]] = []
        self._neighbours: list[tuple[Node, Node]] = []
        self._paid: Counter[Node] = Counter()
        self._on_host: set[Node] = set()
        self._readers = Counter(weights_of(node) for node in graph.operations if is_layer(node))
        self._readers.update(weights_of(node) for node in formats.int8_weights if not is_layer(node))
        for node in graph.inputs:
            self._convert(node)
        for node in graph.operations:
            self._add(node)
        for node in graph.outputs:
            self._convert(node)

    def components(self) -> Iterator[Component]:
        merged = _merged(self.count, self._equal)
        limits = np.full(self.count, np.inf)
        np.minimum.at(limits, merged, self.limits)
        numbers = {node: number for number, node in enumerate(self.ids)}
        families = _merged(
            len(numbers), [(np.array([numbers[a]]), np.array([numbers[b]])) for a, b in self._neighbours]
        )
        members: dict[int, list[Node]] = {}
        for node, number in numbers.items():
            if merged[self.ids[node]].any():
                members.setdefault(families[number], []).append(node)
        for nodes in members.values():
            used = np.unique(np.concatenate([[UNCHANGED], *(merged[self.ids[node]] for node in nodes)]))
            local = {node: np.searchsorted(used, merged[self.ids[node]]) for node in nodes}
            cost = sum(self._paid[node] for node in nodes)
            yield Component(local, limits[used], cost, not self._on_host.isdisjoint(nodes))

    def _add(self, node: Node) -> None:
        if is_layer(node):
            is_alone = self._readers[weights_of(node)] == 1 and all(x.is_constant for x in node.inputs[1:])
            for tensor in (node.inputs[0], node):
                if not is_alone or self.channels.axes.get(tensor) != layer_axis(node):
                    self._pin(tensor)
            for bias in node.inputs[2:]:
                self._convert(bias)
        elif not self.formats.is_integer(node):
            gating = gating_operands(node, self.channels)
            for tensor in (*node.inputs, node):
                self._convert(tensor, is_free=gating is not None and tensor is not gating[1])
        elif not takes_up_gains(node, self.formats):
            passed = self._passed_on(node)
            for source in node.inputs:
                if source not in passed:
                    self._pin(source)
            if not passed:
                self._pin(node)
            self._pass_on(node, passed)
        elif len({self.channels.axes.get(tensor) for tensor in (*variables(node), node)}) > 1:
            self._pin(node, *variables(node))

    def _passed_on(self, node: Node) -> list[Node]:
        """The operands whose gains the result has."""
        operands = variables(node)
        match node.op:
            case ops.Clamp(0, high) if not is_relu(node) and node in self.ids:
                # A channel that stays below the top may grow up to it.
                self.limits[self.ids[node]] = high / np.maximum(self.bounds[node].highs, high * 1e-6)
                self._pin_ids(self.ids[node][self.bounds[node].highs >= high])
            case ops.Unary() if can_gate(node, self.channels):
                self._paid[node] += GATE_PASSES * self.costs.sizes[node]
            case ops.Binary("mul") if node.inputs[0] is not node.inputs[1]:
                return [max(operands, key=self.costs.sizes.__getitem__)]
            case ops.Binary("add" | "sub" | "maximum" | "minimum") | ops.Concat() | ops.Where():
                constants = [source for source in node.inputs if source.is_constant and source.dtype == FLOAT32]
                if not all(_has_channels(source, self.channels.axes.get(node)) for source in constants):
                    return []
            case _ if not _is_homogeneous(node):
                return []
        return operands

    def _pass_on(self, node: Node, operands: Sequence[Node]) -> None:
        axes = self.channels.axes
        if not operands:
            return
        if not all(x in axes and node in axes and carried_axis(node, x, axes[x]) == axes[node] for x in operands):
            self._pin(node, *operands)
            return
        axis, ids = axes[node], self.ids[node]
        if node.op == ops.Concat(axis):
            own = [self.ids.get(x, np.full(x.type.max_sizes[axis], UNCHANGED)) for x in node.inputs]
            self._equal.append((np.concatenate(own), ids))
        elif isinstance(node.op, ops.Slice):
            if not isinstance(start := node.op.starts[axis], int):
                self._pin(node, *operands)
                return
            self._equal.append((self.ids[operands[0]][start :: node.op.steps[axis]][: len(ids)], ids))
        else:
            self._equal += [(self.ids[source], ids) for source in operands]
        self._neighbours += [(source, node) for source in operands]

    def _convert(self, node: Node, is_free: bool = False) -> None:
        """The tensor is wanted in its true values, or arrives in them."""
        scheme = self.formats.scheme
        if node not in self.ids:
            return
        if scheme.options.integer_io and self.formats.is_at_boundary(node):
            self._pin(node)
        elif scheme.constraints.integer_only:
            self._on_host.add(node)
        if not (scheme.constraints.fuses or is_free):
            self._paid[node] += FLOAT_PASS * self.costs.sizes[node]

    def _pin(self, *nodes: Node) -> None:
        for node in nodes:
            if node in self.ids:
                self._pin_ids(self.ids[node])

    def _pin_ids(self, ids: np.ndarray) -> None:
        self._equal.append((ids, np.full_like(ids, UNCHANGED)))


def _has_channels(constant: Node, axis: int | None) -> bool:
    """Whether it can take a gain without growing."""
    return axis is not None and (constant.shape[axis] != 1 or not constant.data.any())


def _is_homogeneous(node: Node) -> bool:
    """Whether scaling the only operand by a positive number scales the result alike."""
    match node.op:
        case ops.Pad(_, value):
            return value in (0, -math.inf)
        case ops.Reduce(kind):
            return kind != "prod"
        case ops.Movement() | ops.Pool() | ops.Resize():
            return True
    return is_tap(node) or is_relu(node) or function_of(node) in ("leaky_relu", "abs", "neg")


def _merged(count: int, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """For each number below `count`, the least one that the pairs connect it to."""
    least = np.arange(count)
    if not pairs:
        return least
    left, right = (np.concatenate(side) for side in zip(*pairs, strict=True))
    while (least[left] != least[right]).any():
        a, b = least[left], least[right]
        np.minimum.at(least, np.maximum(a, b), np.minimum(a, b))
        while (least != least[least]).any():
            least = least[least]
    return least
