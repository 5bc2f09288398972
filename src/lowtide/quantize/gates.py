"""SiLU and hard swish on channels that have gains. Each is `x * gate(x)`, and only the gate needs the true `x`."""

from __future__ import annotations

import numpy as np

from lowtide.ir import Node, Quant, Sliding, build, ops
from lowtide.ir.types import FLOAT32, INT8, INT16
from lowtide.quantize.channels import Channels
from lowtide.quantize.roles import function_of, variables

GATE_PASSES = 3  # what this form costs beyond the plain function
_UNIT = {INT8: Quant(INT8, (1 / 255,), -128), INT16: Quant(INT16, (1 / 32767,))}  # from 0 to 1
_LOGITS = {INT8: Quant(INT8, (6.25 / 127,)), INT16: Quant(INT16, (11 / 32767,))}  # as far as a sigmoid shows them


def can_gate(node: Node, channels: Channels) -> bool:
    return function_of(node) in ("silu", "hardswish") and node.rank in (3, 4) and channels.axes.get(node) == 1


def gating_operands(node: Node, channels: Channels) -> tuple[Node, Node] | None:
    """For a product of features and one computed factor a channel, as in squeeze and excitation, those two."""
    if function_of(node) != "mul" or len(variables(node)) != 2 or (axis := channels.axes.get(node)) is None:
        return None
    for features, gate in (node.inputs, node.inputs[::-1]):
        is_smaller = gate.shape != node.shape and gate.shape[axis] == node.shape[axis]
        if is_smaller and features.shape == node.shape and channels.axes.get(features) == axis:
            return features, gate
    return None


def gated(function: str, x: Node, gains: np.ndarray, quant: Quant) -> Node:
    """`gains * function(x / gains)`."""
    dtype = max(x.dtype, quant.dtype, key=lambda it: it.itemsize)
    if function == "silu":
        gate = build.unary("sigmoid", _affine(x, 1 / gains, 0, _LOGITS[dtype]), quant=_UNIT[dtype])
    else:
        gate = _affine(x, 1 / (6 * gains), 0.5, _UNIT[dtype])
        gate = gate if _UNIT[dtype].saturates_at(0, 1) else build.clamp(gate, 0, 1, gate.quant)
    return build.binary("mul", x, gate, quant)


def _affine(x: Node, factors: np.ndarray, shift: float, quant: Quant) -> Node:
    """As a depthwise convolution, whose scale for each channel makes any factor exact."""
    spatial, largest = x.rank - 2, np.iinfo(INT8).max // 2  # some processors saturate on larger weights
    scales = Quant(INT8, tuple((factors / largest).astype(FLOAT32).tolist()), axis=0)
    weight = build.constant(np.full((len(factors), 1, *[1] * spatial), largest), quant=scales)
    bias = build.constant(np.full(len(factors), shift), FLOAT32)
    return Node(ops.Conv((Sliding(1),) * spatial, len(factors)), [x, weight, bias], quant)
