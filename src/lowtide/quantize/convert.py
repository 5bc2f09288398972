"""Builds the quantized graph, once every scale is known."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from lowtide.ir import Graph, Node, Quant, TensorType, build, ops, originating
from lowtide.ir.types import FLOAT32
from lowtide.quantize.covariance import Covariance, WeightsKey, weights_key
from lowtide.quantize.options import Scheme
from lowtide.quantize.regions import PRODUCTS, has_constant_weights, is_float_cast, real_operands
from lowtide.quantize.scales import Scales
from lowtide.quantize.weights import Use, quantize_weights


def convert(
    graph: Graph, integer: Container[Node], scales: Scales, covariances: Mapping[WeightsKey, Covariance], scheme: Scheme
) -> Graph:
    converter = _Converter(graph, scales, scheme)
    converter.round_weights([node for node in graph.operations if node in integer], covariances)
    inputs = tuple(map(converter.add_input, graph.inputs))
    outputs = {_before_cast(node) for node in graph.outputs}
    for node in graph.operations:
        with originating(node.origin):
            if node in integer:
                is_read_as_float = node not in outputs and not any(user in integer for user in graph.users[node])
                gives_float = scheme.constraints.float_results and isinstance(node.op, PRODUCTS) and is_read_as_float
                converter.add_integer(node, gives_float)
            else:
                converter.add_float(node)
    return Graph(inputs, tuple(map(converter.output, graph.outputs)))


def _before_cast(node: Node) -> Node:
    return node.inputs[0] if is_float_cast(node) else node


class _Converter:
    """Holds each tensor of the float graph in the form that made it, and in the other once a reader asks."""

    def __init__(self, graph: Graph, scales: Scales, scheme: Scheme) -> None:
        self.graph, self.scales, self.scheme = graph, scales, scheme
        self.made: dict[Node, Node] = {}
        self.converted: dict[Node, Node] = {}
        self.weights: dict[WeightsKey, Node] = {}
        self.constants: dict[tuple[Node, Quant], Node] = {}

    def round_weights(self, nodes: Iterable[Node], covariances: Mapping[WeightsKey, Covariance]) -> None:
        uses: dict[WeightsKey, list[Use]] = defaultdict(list)
        for node in filter(has_constant_weights, nodes):
            uses[weights_key(node)].append(Use(node, self.scales.quants[node.inputs[0]], self.scales.quants[node]))
        for key, alike in uses.items():
            self.weights[key] = quantize_weights(key[0], alike, covariances.get(key), self.scheme)

    def add_input(self, node: Node) -> Node:
        assert isinstance(node.op, ops.Input)
        order = self.scheme.options.boundary_order(node.rank)
        type = node.type.with_shape(ops.reorder(node.shape, order))
        quant = self._input_quant(node)
        if quant and self.scheme.options.integer_io:
            type = TensorType(type.shape, quant.dtype, quant)
        placeholder = build.placeholder(node.op.label, type)
        self.made[node] = build.transpose(placeholder, ops.inverse(order))
        if quant and not type.quant:
            # Quantizing first leaves the transpose to the accelerator.
            self.converted[node] = build.transpose(build.quantize(placeholder, quant), ops.inverse(order))
        return placeholder

    def add_float(self, node: Node) -> None:
        self.made[node] = node.with_inputs([self._real(source) for source in node.inputs])

    def add_integer(self, node: Node, gives_float: bool) -> None:
        quant = self.scales.quants.get(node)
        shared = quant if node in self.scales.sharing else None
        operands = {source: self._quantized(source, shared) for source in real_operands(node)}
        inputs = [operands.get(source) or self._real(source) for source in node.inputs]
        if has_constant_weights(node):
            inputs[1] = self.weights[weights_key(node)]
        is_free = isinstance(node.op, ops.Clamp) and shared and shared.saturates_at(node.op.low, node.op.high)
        # A clamp of an input stays, or a model that is nothing else would leave its delegate empty.
        is_free = is_free and not isinstance(inputs[0].op, ops.Cast | ops.Input)
        self.made[node] = inputs[0] if is_free else Node(node.op, inputs, None if gives_float else quant)

    def output(self, node: Node) -> Node:
        order = self.scheme.options.boundary_order(node.rank)
        source = _before_cast(node)
        result = self.made.get(source, source)
        if not result.quant:
            return build.transpose(self._real(node), order)
        result = build.transpose(result, order)
        return result if self.scheme.options.integer_io else build.cast(result, node.dtype)

    def _input_quant(self, node: Node) -> Quant | None:
        """An input of another float type is measured after its cast to float32."""
        casts = (user for user in self.graph.users[node] if is_float_cast(user))
        return self.scales.quants.get(node if node.dtype == FLOAT32 else next(casts, node))

    def _real(self, node: Node) -> Node:
        made = self.made.get(node, node)
        if not made.quant:
            return made
        if node not in self.converted:
            self.converted[node] = build.cast(made, node.dtype)
        return self.converted[node]

    def _quantized(self, node: Node, shared: Quant | None) -> Node:
        quant = shared or self.scales.quants[node]
        if node.is_constant:
            if (node, quant) not in self.constants:
                self.constants[node, quant] = build.quantize(node, quant)
            return self.constants[node, quant]
        if is_float_cast(node) and isinstance(node.inputs[0].op, ops.Input):
            node = node.inputs[0]
        if self.made[node].quant:
            return self.made[node]
        if node not in self.converted:
            self.converted[node] = build.quantize(self.made[node], quant)
        return self.converted[node]
