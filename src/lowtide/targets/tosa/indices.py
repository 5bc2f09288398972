"""TOSA has no int64. Indices are int32 in the delegate, and the host converts them at its boundary."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.types import INT32, INT64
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


def _counts_from_end(x: Node) -> bool:
    """Whether it is `where(i < 0, i + length, i)`, which is a valid index only if `i` fits."""
    if not isinstance(x.op, ops.Where):
        return False
    test, shifted, index = x.inputs
    if (test.op, shifted.op) != (ops.Binary("lt"), ops.Binary("add")):
        return False
    return all(
        side.inputs[0] is index and side.inputs[1].is_constant and _fitting(side.inputs[1]) for side in (test, shifted)
    )


def _narrowed(x: Node, depth: int = 0) -> Node:
    """Valid indices fit. Sums and products that lead to one can be narrowed too, since their low bits stay right."""
    is_arithmetic = isinstance(x.op, ops.Binary) and x.op.function in ("add", "sub", "mul")
    keeps_low_bits = is_arithmetic or isinstance(x.op, ops.Reshape | ops.Broadcast)
    if depth < _DEEPEST and keeps_low_bits:
        return Node(x.op, [_narrowed(source, depth + 1) for source in x.inputs])
    if depth < _DEEPEST and _counts_from_end(x):
        index = _narrowed(x.inputs[2], depth + 1)
        return Node(x.op, [*(side.with_inputs([index, _narrowed(side.inputs[1])]) for side in x.inputs[:2]), index])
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
