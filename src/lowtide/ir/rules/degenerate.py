"""Operations that have no data, or no windows."""

from __future__ import annotations

import numpy as np

from lowtide.ir import Node, build, ops
from lowtide.ir.control import Control
from lowtide.ir.evaluate import evaluate_node


def fold_without_data(node: Node) -> Node | None:
    """Nothing that is read at run time decides the result."""
    if isinstance(node.op, ops.Iota):
        folded = build.apply(node.op)
        return folded if folded.is_constant else None
    has_empty_input = any(0 in source.shape for source in node.inputs)
    if node.is_constant or not has_empty_input or isinstance(node.op, ops.Concat | Control) or 0 in node.shape:
        return None
    if isinstance(node.op, ops.Put):
        return build.as_type_of(node, node.inputs[0])
    inputs = [
        source.data if source.is_constant else np.zeros(source.type.sizes, source.dtype) for source in node.inputs
    ]
    return build.constant(evaluate_node(node, inputs), quant=node.quant)


def pool_without_windows(node: Node) -> Node | None:
    if isinstance(node.op, ops.PoolIndices) and not node.op.axes:
        return build.broadcast(build.constant(np.zeros((1,) * node.rank), node.dtype), node.shape)
    if isinstance(node.op, ops.Pool) and not node.op.axes:
        return build.as_type_of(node, build.binary("div", node.inputs[0], node.op.divisor or 1))
    return None
