"""What has no stage. Each refusal names the limit and the remedy."""

from __future__ import annotations

from lowtide.errors import UnsupportedError
from lowtide.ir import Graph, Node, ops
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT64, INT8

_QUANTIZE = "compile with precision='int8' or 'a16w8'"


def is_integer_layer(node: Node) -> bool:
    """A convolution or linear layer of quantized activations, and constant bytes with a scale for each output."""
    if not isinstance(node.op, ops.Conv | ops.Linear):
        return False
    x, weight = node.inputs[:2]
    has_bytes = weight.is_constant and weight.quant and weight.dtype == INT8 and not weight.quant.zero_point
    return bool(x.quant and x.dtype.itemsize <= 2 and has_bytes and weight.quant and weight.quant.axis in (None, 0))


def _obstacle(node: Node) -> str | None:
    op = node.op
    if isinstance(op, ops.Packed) or any(tensor.dtype in (FLOAT16, BFLOAT16) for tensor in (node, *node.inputs)):
        return f"there are no kernels for packed weights or 16-bit floats: {_QUANTIZE}"
    if isinstance(op, ops.Foreign | ops.RoiAlign | ops.Suppress):
        return "it has no kernel: leave this step to the application, or express it with other layers"
    if isinstance(op, ops.Conv) and len(op.windows) > 2:
        return "a convolution has one or two spatial axes: split it into 2-d and 1-d ones"
    if any(tensor.dtype == FLOAT64 for tensor in (node, *node.inputs)):
        return "there are no float64 kernels: convert the model and its inputs with .float()"
    if isinstance(op, ops.Linear) and op.rounds_rows:
        return f"there is no kernel for dynamic quantization: {_QUANTIZE}"
    if any(not source.is_constant and source.quant and source.quant.axis is not None for source in node.inputs):
        return "activations have one scale for the whole tensor: let Lowtide quantize the model"
    if any(not tensor.is_constant and tensor.quant and tensor.dtype.itemsize > 2 for tensor in (node, *node.inputs)):
        return "activations have 8 or 16 bits: let Lowtide quantize the model"
    return None


def check_graph(graph: Graph) -> None:
    for node in graph.operations:
        if obstacle := _obstacle(node):
            raise UnsupportedError(f"cannot export {node.origin} for Cortex-M, where {obstacle}")
