"""Masks of attention. They hide cells behind minus infinity, or nearly so, which no fixed point holds.

Where only differences from a line's maximum matter, a value that is merely far below all others does as well.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lowtide.ir import Node, build, ops
from lowtide.ir.types import BOOL, FLOAT32, INT8

_HIDING = -1e8  # or less. Added to a score, it leaves nothing of it in a float32
_VANISHING = 32.0  # below a line's maximum, where an exponential is zero in fixed point


class _Masked(NamedTuple):
    """`scores`, which are within `bound` of zero, where `shown` holds. Elsewhere it is `hiding`."""

    scores: Node
    bound: float
    shown: Node
    hiding: float

    def softened(self, depth: float) -> Node:
        return build.where(self.shown, self.scores, -self.bound - depth)


def _bound(x: Node) -> float:
    assert x.quant
    return max(abs(limit - x.quant.zero_point) for limit in x.quant.limits) * x.quant.scale


def _choice(node: Node) -> tuple[Node, Node, float] | None:
    """Where a cell is shown, what it then is, and what hides the others."""
    if node.is_constant and node.type.is_float and len(hiding := np.unique(node.data[node.data <= _HIDING])) == 1:
        shown = node.data != hiding[0]
        return build.constant(shown, BOOL), build.constant(np.where(shown, node.data, 0), FLOAT32), float(hiding[0])
    if isinstance(node.op, ops.Where) and node.type.is_float:
        condition, first, second = node.inputs
        for shown, value, other in ((condition, first, second), (build.unary("not", condition), second, first)):
            if other.is_constant and not other.quant and other.data.size == 1 and other.data.item() <= _HIDING:
                return shown, value, other.data.item()
    return None


def _masked(node: Node) -> _Masked | None:
    if (choice := _choice(node)) and choice[1].quant:
        return _Masked(choice[1], _bound(choice[1]), choice[0], choice[2])
    for x, mask in (node.inputs, node.inputs[::-1]) if node.op == ops.Binary("add") and not node.quant else ():
        if x.quant and (choice := _choice(mask)) and (bias := choice[1]).is_constant and not bias.quant:
            scores = build.binary("add", x, bias) if bias.data.any() else x
            return _Masked(scores, _bound(x) + float(np.abs(bias.data).max()), choice[0], choice[2])
    return None


def soften_masked_softmax(node: Node) -> Node | None:
    if not (isinstance(node.op, ops.Softmax) and not node.op.log and (masked := _masked(node.inputs[0]))):
        return None
    scores = build.broadcast(masked.softened(_VANISHING), node.shape)
    if masked.hiding > -math.inf:
        return node.with_inputs([scores])
    # A line with nothing shown has no softmax. Its NaNs would be quantized as zeros.
    has_any = build.cast(build.reduce("max", build.cast(masked.shown, INT8), [node.op.axis]), BOOL)
    if has_any.is_constant and has_any.data.all():
        return node.with_inputs([scores])
    return build.where(has_any, Node(node.op, [scores]), 0, node.quant)


def soften_masked_differences(node: Node) -> Node | None:
    """The same for a softmax that the quantizer has written out."""
    below = node.inputs[0] if isinstance(node.op, ops.Cast) else node
    if not node.quant or below.op != ops.Binary("sub") or (below is not node and below.quant):
        return None
    x, peak = below.inputs
    if not (isinstance(peak.op, ops.Reduce) and peak.op.kind == "max" and peak.inputs[0] is x):
        return None
    if not (masked := _masked(x)):
        return None
    scores = build.broadcast(masked.softened(_bound(node)), x.shape)
    return build.binary("sub", scores, peak.with_inputs([scores]), node.quant)
