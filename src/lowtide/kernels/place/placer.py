"""Where each tensor lives. A producer writes straight into the output or the concatenation that wants its result."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from lowtide.ir import Graph, Node, ops
from lowtide.ir.dims import Dim
from lowtide.ir.evaluate import real_values
from lowtide.ir.types import BFLOAT16, INT8, UINT8
from lowtide.kernels.abi import Region
from lowtide.kernels.place.views import View, dense, weights
from lowtide.kernels.processor import Processor

_MAX_DEPTH = 150


def same_place(a: View, b: View) -> bool:
    walks_alike = all(size == 1 or s == t for size, s, t in zip(a.shape, a.strides, b.strides, strict=True))
    return a.buffer is b.buffer and a.offset == b.offset and walks_alike


def concat_parts(node: Node, whole: View) -> list[View]:
    assert isinstance(node.op, ops.Concat)
    parts: list[View] = []
    start: Dim = 0
    for source in node.inputs:
        parts.append(whole.sliced(node.op.axis, start, source.shape[node.op.axis]))
        start += parts[-1].shape[node.op.axis]
    return parts


class Placer:
    """Gives each node its view. `results` are the outputs', but for state. The `rounded` are stored in bfloat16."""

    def __init__(self, graph: Graph, processor: Processor, rounded: Container[Node]) -> None:
        self.graph, self.processor, self.rounded = graph, processor, rounded
        arguments = [
            dense(node.shape, node.dtype, node.quant, region=Region.ARGUMENTS + index)
            for index, node in enumerate((*graph.inputs, *graph.results))
        ]
        self.views = dict(zip(graph.inputs, arguments, strict=False))
        self.results = arguments[len(graph.inputs) :]
        self._outputs = dict(zip(graph.results, self.results, strict=True))
        for state, _ in graph.state:
            self.views[state].buffer.is_state = True
        self._parts: dict[Node, dict[Node, View]] = {}

    def view(self, node: Node, order: Sequence[int] | None = None) -> View:
        """A computed node's view. A constant is stored on demand, with its axes in `order`."""
        if node.is_constant and node not in self.views:
            order = order or range(node.rank)
            stored = node.type if node.quant is None or node.quant.axis is None else node.type.real
            data = node.data if stored == node.type else real_values(node.data, node.type)
            takes = [user for user in self.graph.users[node] if isinstance(user.op, ops.Take)]
            is_embedding = any(user.inputs[0] is node for user in takes)
            region = Region.WEIGHTS if is_embedding else Region.TABLES
            shape = ops.reorder(data.shape, order)
            view = weights(shape, stored.dtype, lambda: data.transpose(order), stored.quant, region)
            self.views[node] = view.transposed(ops.inverse(order))
        return self.views[node]

    def scratch(self, node: Node, order: Sequence[int] | None) -> View:
        """Room in the arena. Quantized bytes are unsigned there if the dot product wants them so."""
        quant, dtype = node.quant, BFLOAT16 if node in self.rounded else node.dtype
        if quant and quant.dtype == INT8 and self.processor.isa.integer_microkernel.left == UINT8:
            quant = replace(quant, dtype=UINT8, zero_point=quant.zero_point + 128)
        return dense(node.shape, quant.dtype if quant else dtype, quant, order)

    def allocate(self, node: Node, order: Sequence[int], *, any_layout: bool = False, depth: int = 0) -> View:
        """Give a node its view, with the innermost axis of `order` contiguous unless `any_layout` will do."""
        if node not in self.views:
            home = self._home(node, order, depth)
            innermost = [axis for axis in order if node.shape[axis] != 1][-1:]
            suits = home and (any_layout or all(map(home.is_contiguous_along, innermost)))
            self.views[node] = home if home and suits else self.scratch(node, order)
        return self.views[node]

    def _home(self, node: Node, order: Sequence[int], depth: int) -> View | None:
        """The place where a later node needs these elements."""
        if node in self._outputs:
            return self._outputs[node]
        for user in self.graph.users[node] if depth < _MAX_DEPTH else []:
            if user.quant != node.quant or (user in self.rounded) != (node in self.rounded):
                continue
            match user.op:
                case ops.Concat():
                    if user not in self._parts:
                        whole = self.allocate(user, order, depth=depth + 1)
                        self._parts[user] = dict(zip(user.inputs, concat_parts(user, whole), strict=True))
                    return self._parts[user][node]
                case ops.Reshape() if len(self.graph.users[node]) == 1:
                    home = self._home(user, self._order_after_reshape(node, user, order), depth + 1)
                    return home and home.reshaped(node.shape)
                case ops.Transpose(moved) if len(self.graph.users[node]) == 1:
                    home = self._home(user, [moved.index(axis) for axis in order], depth + 1)
                    if home is None and any(isinstance(it.op, ops.Reshape) for it in self.graph.users[user]):
                        home = self.scratch(user, None)
                    return home and home.transposed(ops.inverse(moved))
        return None

    def _order_after_reshape(self, node: Node, reshape: Node, order: Sequence[int]) -> Sequence[int]:
        view = dense(node.shape, node.dtype, order=order).reshaped(reshape.shape)
        return view.order if view else range(reshape.rank)
