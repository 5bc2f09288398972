"""Builds the quantized graph, once every format, gain and scale is known."""

from __future__ import annotations

from functools import partial

import numpy as np

from lowtide.errors import CalibrationError
from lowtide.ir import Graph, Node, Quant, build, ops, originating
from lowtide.ir.ops.products import row_steps
from lowtide.ir.types import FLOAT32, INT16, DType
from lowtide.quantize.blame import Rounding
from lowtide.quantize.channels import Channels
from lowtide.quantize.formats import Site
from lowtide.quantize.gates import can_gate, gated, gating_operands
from lowtide.quantize.layers import Parameters
from lowtide.quantize.ranges import Range, possible_range
from lowtide.quantize.roles import PRODUCTS, function_of, is_layer, is_tap, real_operands, variables
from lowtide.quantize.scales import is_join, quant_for
from lowtide.quantize.ties import takes_up_gains


class Conversion:
    """`graph` keeps the float graph's inputs, and its outputs their types.

    `made` holds each tensor of the float graph as it is stored: times its gains, and rounded.
    """

    def __init__(self, channels: Channels, parameters: Parameters) -> None:
        self.channels, self.parameters = channels, parameters
        self.formats, self.gains, self.quants = parameters.formats, parameters.gains, parameters.quants
        formats = self.formats
        self.made: dict[Node, Node] = {}
        self._restored: dict[Node, Node] = {}
        self._constants: dict[tuple[Node, Quant], Node] = {}
        self.layers: dict[Node, Node] = {}
        self.by_rows: dict[Node, Node] = {}  # the products of layers that round rows since a tensor was widened
        for node in formats.graph.nodes:
            with originating(node.origin):
                self._add(node)
        self.graph = Graph(formats.graph.inputs, tuple(map(self._real, formats.graph.outputs)))

    def roundings(self) -> dict[Node, Rounding]:
        """The nodes of `graph` that round something."""
        found = {}
        for node, quant in self.quants.items():
            # The function that a gain passes through saturates at the true values.
            kept = self.formats.relevant[node].within(possible_range(node))  # a clamp may be left to the rounding
            low, high = (np.float32(end) * self._gains(node) for end in kept)
            if self.made[node] not in found and (self.formats.heads[node] is node or not node.op.selects):
                error = partial(_activation_error, quant, low, high)
                found[self.made[node]] = Rounding(Site(self.formats.heads[node], False), error)
        for node, layer in self.layers.items():
            site, (x, weights, *bias) = Site(node, True), self.by_rows.get(node, layer).inputs
            if node in self.by_rows:  # float weights are the remedy for this too
                found.setdefault(x, Rounding(site, _rows_error))
            if weights.quant:
                found[weights] = Rounding(site, partial(self.parameters.weights_error, node, weights.quant))
                if bias and bias[0].is_constant:
                    found[bias[0]] = Rounding(site, partial(self.parameters.bias_error, node))
        return found

    def _add(self, node: Node) -> None:
        if is_layer(node):
            self.made[node] = self._layer(node)
        elif node in self.parameters.rounded:
            rows = self.parameters.look_up(node, self._real(node.inputs[1]))
            self.made[node] = rows if rows.quant else self._stored(node, rows)
        elif self.formats.is_integer(node):
            self.made[node] = self._integer(node)
        elif is_tap(node):
            self.made[node] = self._stored(node, self._real(node.inputs[0]))
        elif (gating := gating_operands(node, self.channels)) and (node in self.gains or gating[0] in self.gains):
            self.made[node] = self._float_gating(node, *gating)
        else:
            self.made[node] = self._stored(node, node.with_inputs(list(map(self._real, node.inputs))))

    def _float_gating(self, node: Node, features: Node, gate: Node) -> Node:
        """The gate is far smaller than the features, so it takes up the gains on both sides."""
        factors = build.binary("mul", self._real(gate), build.constant(self._gains(node) / self._gains(features)))
        product = build.binary("mul", build.cast(self.made[features], FLOAT32), factors)
        return build.quantize(product, self.quants.get(node))

    def _real(self, node: Node) -> Node:
        """The tensor's true values."""
        if node not in self.quants and node not in self.gains:
            return self.made[node]
        # Where conversions fuse, each reader makes its own, in registers.
        if node not in self._restored or self.formats.scheme.constraints.fuses:
            value = build.cast(self.made[node], FLOAT32)
            if node in self.gains:
                value = build.binary("mul", value, build.constant(1 / self._gains(node)))
            self._restored[node] = value
        return self._restored[node]

    def _gains(self, node: Node) -> np.ndarray:
        return self.channels.along(node, self.gains[node]) if node in self.gains else np.ones((), FLOAT32)

    def _stored(self, node: Node, value: Node) -> Node:
        quant = self.quants.get(node)
        if node in self.gains:
            value = build.binary("mul", value, build.constant(self._gains(node)))
        elif quant and isinstance(value.op, ops.Clamp) and quant.saturates_at(value.op.low, value.op.high):
            value = value.inputs[0]
        return build.quantize(value, quant)

    def _layer(self, node: Node) -> Node:
        weights, bias = self.parameters.of(node)
        rest = [bias] if bias else list(map(self._real, node.inputs[2:]))
        quant = self.quants.get(node)
        if self.formats.is_integer(node) and node.inputs[0] in self.formats.rounded_by_readers:
            self.layers[node] = Node(ops.Linear(rounds_rows=True), [self.made[node.inputs[0]], weights, *rest])
        elif self.formats.is_integer(node):
            self.layers[node] = Node(node.op, [self._operand(node, node.inputs[0]), weights, *rest], quant)
        elif self.formats.can_round_rows(node):
            order = ops.channels_last_order(node.rank) if isinstance(node.op, ops.Conv) else range(node.rank)
            rows = build.transpose(build.cast(self.made[node.inputs[0]], FLOAT32), order)
            weights = build.reshape(weights, weights.shape[:2])
            self.by_rows[node] = Node(ops.Linear(rounds_rows=True), [rows, weights, *rest])
            self.layers[node] = build.transpose(self.by_rows[node], ops.inverse(order))
        else:
            self.layers[node] = Node(node.op, [build.cast(self.made[node.inputs[0]], FLOAT32), weights, *rest])
        return build.quantize(self.layers[node], quant)

    def _integer(self, node: Node) -> Node:
        quant = self.quants.get(node)
        operands = {source: self._operand(node, source) for source in real_operands(node)}
        inputs = [operands.get(source) or self._real(source) for source in node.inputs]
        if is_tap(node):
            return inputs[0]
        if quant and node in self.gains and can_gate(node, self.channels):
            return gated(function_of(node), inputs[0], self.gains[node], quant)
        is_free = isinstance(node.op, ops.Clamp) and quant and quant.saturates_at(node.op.low, node.op.high)
        # A clamp of an input stays, or a model that is nothing else would leave its delegate empty.
        if is_free and inputs[0].quant == quant and node.inputs[0].inputs and not isinstance(inputs[0].op, ops.Cast):
            return inputs[0]
        return Node(node.op, inputs, quant)

    def _operand(self, node: Node, source: Node) -> Node:
        quant = self.quants.get(node) if is_join(node) or is_tap(node) or node.op.selects else None
        if source.is_constant:
            return self._constant(node, source, quant)
        value = self.made[source]
        if isinstance(node.op, PRODUCTS) and self._widest(variables(node)) != value.dtype:
            assert value.quant
            quant = quant_for(Range(*value.quant.dequantize(np.array(value.quant.limits))), INT16, self.formats.scheme)
        return build.quantize(value, quant)

    def _widest(self, nodes: list[Node]) -> DType:
        dtypes = [self.formats.dtypes[node] for node in nodes if node in self.formats.dtypes]
        return max(dtypes, key=lambda dtype: dtype.itemsize, default=self.formats.scheme.dtype)

    def _constant(self, node: Node, source: Node, quant: Quant | None) -> Node:
        is_product = isinstance(node.op, PRODUCTS)
        dtype = self._widest(variables(node) if is_product else [node, *variables(node)])
        if takes_up_gains(node, self.formats) and (node in self.gains or variables(node)[0] in self.gains):
            source, dtype = build.constant(source.data * self._gains(node) / self._gains(variables(node)[0])), INT16
        elif node in self.gains and function_of(node) != "mul" and source.data.any():
            is_beside = node.op == ops.Concat(self.channels.axes[node])  # so its own channels have no gain
            source = source if is_beside else build.constant(source.data * self._gains(node))
        if np.isnan(source.data).any():
            raise CalibrationError("a constant of the model holds NaN, and NaN has no integer form: check the model")
        quant = quant or quant_for(Range.of(source.data), dtype, self.formats.scheme)
        if (source, quant) not in self._constants:
            self._constants[source, quant] = build.quantize(source, quant)
        return self._constants[source, quant]


def _activation_error(
    quant: Quant, low: np.ndarray, high: np.ndarray, values: np.ndarray, gradient: np.ndarray
) -> float:
    values = np.clip(values, low, high)
    return float(np.vdot(quant.dequantize(quant.quantize(values)) - values, gradient))


def _rows_error(values: np.ndarray, gradient: np.ndarray) -> float:
    steps = row_steps(values)
    return float(np.vdot(np.rint(values / steps) * steps - values, gradient))
