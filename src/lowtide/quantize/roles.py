"""What a node is to the quantizer."""

from __future__ import annotations

import math

from lowtide.ir import Node, ops
from lowtide.ir.types import FLOAT32

PRODUCTS = (ops.Conv, ops.Linear, ops.MatMul)
_SHORTEST_ROW = 16  # a table of shorter rows holds coordinates rather than embeddings, and its scales would be large


def is_layer(node: Node) -> bool:
    """A convolution or a linear layer with constant weights."""
    return isinstance(node.op, ops.Conv | ops.Linear) and node.inputs[1].is_constant


def is_depthwise(node: Node) -> bool:
    return isinstance(node.op, ops.Conv) and node.op.groups > 1 and node.inputs[1].shape[1] == 1


def is_pointwise(node: Node) -> bool:
    """A layer that reads one position at a time."""
    is_1x1 = isinstance(node.op, ops.Conv) and node.op.groups == 1 and all(it.is_identity for it in node.op.windows)
    return is_layer(node) and (is_1x1 or isinstance(node.op, ops.Linear))


def is_embedding(node: Node) -> bool:
    if node.op != ops.Take(0) or node.dtype != FLOAT32 or not (table := node.inputs[0]).is_constant:
        return False
    return table.rank == 2 and table.type.sizes[1] >= _SHORTEST_ROW


def weights_of(node: Node) -> Node:
    """Of a layer or an embedding."""
    return node.inputs[1 if is_layer(node) else 0]


def groups_of(node: Node) -> int:
    return node.op.groups if isinstance(node.op, ops.Conv) else 1


def is_tap(node: Node) -> bool:
    """A copy of a tensor for some of its readers, which lets them have it in another format than the rest."""
    return isinstance(node.op, ops.Cast) and node.dtype == node.inputs[0].dtype == FLOAT32


def is_relu(node: Node) -> bool:
    return node.op == ops.Clamp(0, math.inf)


def real_operands(node: Node) -> list[Node]:
    """The float inputs that are quantized as activations: not indices, conditions, constant weights or biases."""
    operands = node.inputs
    if isinstance(node.op, ops.Conv | ops.Linear):
        operands = operands[: 1 if is_layer(node) else 2]
    return [source for source in operands if source.type.is_float]


def variables(node: Node) -> list[Node]:
    """The real operands that are computed at run time."""
    return [source for source in real_operands(node) if not source.is_constant]


def function_of(node: Node) -> str:
    return node.op.function if isinstance(node.op, ops.Unary | ops.Binary) else ""
