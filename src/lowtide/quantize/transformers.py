"""The forms of attention and layer norm that suit a target without floats."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lowtide.ir import Node, build, ops
from lowtide.quantize.roles import function_of, is_layer

_NEGLIGIBLE = -14.0  # this far below its row's peak, a score's exponential is zero even in 16 bits


def normalize_after_product(is_shared: Callable[[Node], bool], node: Node) -> Node | None:
    """Most of a softmax's shares are below one 8-bit step. Before they are divided by their sum, each row reaches 1."""
    if not isinstance(node.op, ops.MatMul) or is_shared(shares := node.inputs[0]):
        return None
    axis = shares.rank - 1
    if shares.op != ops.Softmax(axis):
        return None
    (scores,) = shares.inputs
    below = build.binary("sub", scores, build.reduce("max", scores, [axis]))
    powers = build.unary("exp", build.clamp(below, _NEGLIGIBLE, 0))
    inverse = build.binary("div", 1.0, build.reduce("sum", powers, [axis]))
    return build.binary("mul", Node(node.op, [powers, node.inputs[1]]), inverse)


def shift_into_bias(node: Node) -> Node | None:
    """A norm's shift costs a pass and a rounding, unless the linear layer after it adds its image."""
    if not (is_layer(node) and isinstance(node.op, ops.Linear) and function_of(shifted := node.inputs[0]) == "add"):
        return None
    (scaled, shift), (_, weight, *bias) = shifted.inputs, node.inputs
    if function_of(scaled) != "mul" or not isinstance(scaled.inputs[0].op, ops.Normalize):
        return None
    is_vector = shift.is_constant and shift.data.size == shift.shape[-1] == scaled.shape[-1]
    if not is_vector or scaled.shape != shifted.shape or not all(it.is_constant for it in bias):
        return None
    total = np.einsum("ij,j->i", weight.data, shift.data.ravel()) + sum(it.data for it in bias)
    return Node(node.op, [scaled, weight, build.constant(total, weight.dtype)])
