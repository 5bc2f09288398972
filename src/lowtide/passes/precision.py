"""Computing on 16-bit floats in float32."""

from __future__ import annotations

from lowtide.ir import Node, build, ops
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32

NARROW_FLOATS = (FLOAT16, BFLOAT16)


def in_float32(node: Node) -> Node | None:
    if isinstance(node.op, ops.Cast | ops.Foreign) or not any(x.dtype in NARROW_FLOATS for x in node.inputs):
        return None
    inputs = [build.cast(x, FLOAT32) if x.dtype in NARROW_FLOATS else x for x in node.inputs]
    return build.cast(Node(node.op, inputs), node.dtype)
