"""Moving quantization out of an operator."""

from __future__ import annotations

from lowtide.ir import Node, build, ops
from lowtide.ir.types import FLOAT32


def through_float(node: Node) -> Node | None:
    """Dequantize, compute in float32 and quantize."""
    if isinstance(node.op, ops.Cast) or not any(x.quant for x in (node, *node.inputs)):
        return None
    result = Node(node.op, [build.cast(x, FLOAT32) if x.quant else x for x in node.inputs])
    return build.quantize(result, node.quant)
