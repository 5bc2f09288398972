"""Rules that move quantization out of an operator."""

from __future__ import annotations

from lowtide.ir import Node, build, ops
from lowtide.ir.types import FLOAT32


def separate_requantization(node: Node) -> Node | None:
    """An operator that only picks values gets operands that already have its quantization."""
    picks = node.op.selects or isinstance(node.op, ops.Clamp | ops.Where)
    if not node.quant or not (picks or node.op in (ops.Binary("maximum"), ops.Binary("minimum"))):
        return None
    inputs = [build.quantize(x, node.quant) if x.type.real.is_float else x for x in node.inputs]
    return node.with_inputs(inputs)


def through_float(node: Node) -> Node | None:
    """Dequantize, compute in float32 and quantize."""
    if isinstance(node.op, ops.Cast) or not any(x.quant for x in (node, *node.inputs)):
        return None
    result = Node(node.op, [build.cast(x, FLOAT32) if x.quant else x for x in node.inputs])
    return build.quantize(result, node.quant) if node.quant else result
