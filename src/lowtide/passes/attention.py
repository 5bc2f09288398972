"""Attention, in the form that a target with a plain softmax and a batched product runs soonest."""

from __future__ import annotations

from functools import cache

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.build import add, div, mul, sub
from lowtide.ir.rewrite import transform
from lowtide.ir.types import FLOAT32, FLOAT64
from lowtide.passes.masks import may_be_infinite

_ABOVE_ANY_HALF = 1.75e38
_MORE_THAN_ANY_ROW = 2.0**40


def share_heads(node: Node) -> Node | None:
    """Where several heads of queries share their keys or values, they are more rows of one product, with no copies."""
    if not isinstance(node.op, ops.MatMul) or node.rank < 3:
        return None
    a, b = node.inputs
    last_two = (*range(node.rank - 2), node.rank - 1, node.rank - 2)
    is_transposed = b.op == ops.Transpose(last_two)
    repeated = b.inputs[0] if is_transposed else b
    if not isinstance(repeated.op, ops.Reshape) or not isinstance(repeated.inputs[0].op, ops.Broadcast):
        return None
    (stretched,), (heads,) = repeated.inputs, repeated.inputs[0].inputs
    if heads.rank != node.rank + 1 or any(x.quant != b.quant for x in (repeated, stretched, heads)):
        return None
    *batch, groups, count, rows, columns = stretched.shape
    is_repeat = heads.shape == (*batch, groups, 1, rows, columns) and repeated.shape[-2:] == (rows, columns)
    if not is_repeat or not a.shape[:-2] == repeated.shape[:-2] == (*batch, groups * count):
        return None
    b = build.reshape(heads, (*batch, groups, rows, columns))
    a = build.reshape(a, (*batch, groups, count * a.shape[-2], a.shape[-1]))
    return build.reshape(
        Node(node.op, [a, build.transpose(b, last_two) if is_transposed else b], node.quant), node.shape
    )


def unmask_softmaxes(graph: Graph) -> Graph:
    """A plain softmax gives NaN for a row that its mask hides wholly, where attention gives zeros.

    So such rows of the mask are made finite, and their results are zeroed. The layers share that work on the mask.
    """
    masked = {node for node in graph.operations if isinstance(node.op, ops.Softmax) and node.op.masked}
    opened = cache(_opened)
    unzeroed: dict[Node, tuple[Node, Node]] = {}

    def plain(node: Node, op: ops.Softmax) -> Node:
        (x,), softmax = node.inputs, ops.Softmax(op.axis)
        if x.quant:
            return Node(softmax, [x], node.quant)
        scores, mask = _scores_and_mask(x)
        if not scores and isinstance(x.shape[op.axis], int):  # a softmax by parts makes no more passes
            return node
        mask, is_visible = opened(mask, op.axis)
        shares = build.apply(softmax, add(scores, mask) if scores else mask)
        if is_visible.is_constant and (is_visible.data == 1).all():
            return build.quantize(build.cast(shares, node.type.real.dtype), node.quant)
        result = build.quantize(build.cast(mul(shares, is_visible), node.type.real.dtype), node.quant)
        if result.dtype == FLOAT32 and op.axis == node.rank - 1:
            unzeroed[result] = shares, is_visible
        return result

    def rebuild(old: Node, inputs: list[Node]) -> Node:
        node = old.with_inputs(inputs)
        if old in masked and isinstance(node.op, ops.Softmax) and not node.op.log and node.dtype != FLOAT64:
            return plain(node, node.op)
        if isinstance(node.op, ops.MatMul) and inputs[0] in unzeroed:  # the product has shorter rows to zero
            shares, is_visible = unzeroed[inputs[0]]
            return build.quantize(mul(Node(node.op, [shares, inputs[1]]), is_visible), node.quant)
        return node

    return transform(graph, rebuild) if masked else graph


def _scores_and_mask(x: Node) -> tuple[Node | None, Node]:
    """A finite term, if there is one, and the float32 term that holds the infinities."""
    if x.op == ops.Binary("add") and x.dtype == FLOAT32:
        scores, mask = (build.cast(term, FLOAT32) for term in x.inputs)
        if not may_be_infinite(scores):
            return scores, mask
    return None, build.cast(x, FLOAT32)


def _opened(mask: Node, axis: int) -> tuple[Node, Node]:
    """The mask with finite numbers in the rows that are all -inf, and 0 for each such row and 1 for the others.

    It needs no comparison, and no maximum along the row.
    """
    is_shown = build.clamp(add(mul(mask, 0.5), _ABOVE_ANY_HALF), 0, 1)
    is_visible = build.clamp(mul(build.reduce("mean", is_shown, [axis]), _MORE_THAN_ANY_ROW), 0, 1)
    return build.binary("maximum", mask, div(-1, sub(1, is_visible))), is_visible
