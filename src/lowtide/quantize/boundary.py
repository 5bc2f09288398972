"""Gives the quantized graph the inputs and outputs that the user asked for."""

from __future__ import annotations

from lowtide.ir import Graph, Node, TensorType, build, ops
from lowtide.ir.rewrite import transform
from lowtide.quantize.axis_orders import boundary_orders
from lowtide.quantize.options import Quantization


def with_boundary(graph: Graph, original: Graph, options: Quantization) -> Graph:
    """`graph` takes and gives float32, and `original` has the model's own dtypes."""
    models = dict(zip(graph.inputs, original.inputs, strict=True))
    orders = boundary_orders(original, options)
    placeholders = {node: _placeholder(graph, node, model, orders[model], options) for node, model in models.items()}

    def arriving(node: Node, value: Node) -> Node:
        return build.transpose(value, ops.inverse(orders[models[node]]))

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if node in placeholders:
            return arriving(node, build.cast(placeholders[node], node.dtype))
        if node.quant and isinstance(node.op, ops.Cast) and (source := node.inputs[0]) in placeholders:
            # Quantizing first leaves the transpose to the accelerator.
            return arriving(source, build.quantize(placeholders[source], node.quant))
        return node.with_inputs(inputs)

    def leaving(node: Node, model: Node) -> Node:
        order = orders[model]
        if not (isinstance(node.op, ops.Cast) and node.inputs[0].quant and model.type.is_float):
            return build.transpose(build.cast(node, model.dtype), order)
        stored = build.transpose(node.inputs[0], order)
        return stored if options.integer_io else build.cast(stored, model.dtype)

    outputs = map(leaving, transform(graph, rebuild).outputs, original.outputs)
    return Graph(tuple(placeholders.values()), tuple(outputs))


def _placeholder(graph: Graph, node: Node, model: Node, order: ops.Order, options: Quantization) -> Node:
    assert isinstance(node.op, ops.Input)
    shape = ops.reorder(node.shape, order)
    quants = [user.quant for user in graph.users[node] if isinstance(user.op, ops.Cast) and user.quant]
    if options.integer_io and quants and node.type.is_float:
        return build.placeholder(node.op.label, TensorType(shape, quants[0].dtype, quants[0]))
    return build.placeholder(node.op.label, model.type.with_shape(shape))
