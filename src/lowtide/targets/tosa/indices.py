"""TOSA has no int64. Indices are int32 in the delegate, and the host converts them at its boundary."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.types import BOOL, INT32, INT64
from lowtide.passes.lower import Refusal

_DEEPEST = 6
_CONVERSION = Refusal("TOSA has no int64 tensors", "use int32")


@dataclass(frozen=True)
class ArgReduce32(ops.ArgReduce):
    def infer(self, x: TensorType) -> TensorType:
        return TensorType(super().infer(x).shape, INT32)


def host_conversion(node: Node) -> Refusal | None:
    is_conversion = isinstance(node.op, ops.Cast) and {node.dtype, node.inputs[0].dtype} == {INT32, INT64}
    return _CONVERSION if is_conversion else None


def _fitting(x: Node) -> Node | None:
    """`x` without int64, if that is known to lose nothing."""
    if x.dtype != INT64:
        return x
    if x.is_constant:
        return build.cast(x, INT32) if (x.data == x.data.astype(INT32)).all() else None
    return x.inputs[0] if host_conversion(x) else None


def _narrowed(x: Node, depth: int = 0) -> Node:
    """Valid indices fit, so what computes them can be narrowed too, and left to the delegate."""
    is_arithmetic = isinstance(x.op, ops.Binary | ops.Where | ops.Reshape | ops.Broadcast) and x.dtype in (INT64, BOOL)
    if is_arithmetic and depth < _DEEPEST:
        return Node(x.op, [_narrowed(source, depth + 1) for source in x.inputs])
    return _fitting(x) or build.cast(x, INT32)


def indices_in_32_bits(node: Node) -> Node | None:
    if isinstance(node.op, ops.ArgReduce) and node.dtype == INT64:
        return build.cast(Node(ArgReduce32(node.op.kind, node.op.axis), node.inputs), INT64)
    if isinstance(node.op, ops.Take | ops.Gather) and node.inputs[1].dtype == INT64:
        return node.with_inputs([node.inputs[0], _narrowed(node.inputs[1])])
    keeps_values = node.op.selects or isinstance(node.op, ops.Cast | ops.Where) or node.dtype.kind == "b"
    inputs = [x for source in node.inputs if (x := _fitting(source))]
    if (
        not keeps_values
        or isinstance(node.op, ops.Foreign)
        or len(inputs) < len(node.inputs)
        or tuple(inputs) == node.inputs
    ):
        return None
    result = Node(node.op, inputs, node.quant)
    return result if result.type == node.type else build.cast(result, node.dtype)
