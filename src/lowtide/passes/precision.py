"""How much precision a computation needs: float32 for 16-bit floats, and no more than its operand has."""

from __future__ import annotations

from functools import cache

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.rewrite import rewrite
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32

NARROW_FLOATS = (FLOAT16, BFLOAT16)
_LARGEST_BFLOAT16 = (2 - 2**-7) * 2.0**127
_LEAST_TABLE = 1 << 14  # elements. A smaller one saves little, and may hold coordinates or counts


def follows_layer(x: Node, depth: int = 4) -> bool:
    """Whether `x` holds the rounding errors of a layer's sums, beside which one more rounding goes unnoticed."""
    if isinstance(x.op, ops.Conv | ops.Linear | ops.Normalize):
        return True
    sources = x.inputs if isinstance(x.op, ops.Reshape | ops.Transpose) else ()
    if x.op == ops.Binary("add"):  # a residual, or the shift after a scale
        sources = tuple(y for term in x.inputs for y in (term.inputs if term.op == ops.Binary("mul") else (term,)))
    return depth > 0 and any(follows_layer(source, depth - 1) for source in sources)


def in_float32(node: Node) -> Node | None:
    if isinstance(node.op, ops.Cast | ops.Foreign) or not any(x.dtype in NARROW_FLOATS for x in node.inputs):
        return None
    inputs = [build.cast(x, FLOAT32) if x.dtype in NARROW_FLOATS else x for x in node.inputs]
    return build.cast(Node(node.op, inputs), node.dtype)


def weights_in_bfloat16(graph: Graph) -> Graph:
    """Store the weights of products, and the tables of lookups, in two bytes. Each such product may round its input."""
    halved = cache(lambda weight: build.cast(weight, BFLOAT16))  # tied weights stay one tensor

    def halve(node: Node) -> Node | None:
        match node.op, node.inputs:
            case ops.Conv() | ops.Linear(), (x, weight, *bias) if _is_worth_halving(weight):
                return node.with_inputs([x, halved(weight), *bias])
            case ops.Take(0), (table, indices) if _is_worth_halving(table) and table.data.size >= _LEAST_TABLE:
                return build.cast(Node(node.op, [halved(table), indices]), FLOAT32)
        return None

    return rewrite(graph, [halve])


def _is_worth_halving(weight: Node) -> bool:
    """Depthwise filters are too few to matter, and gain no speed. The largest floats would round to infinity."""
    if not (weight.is_constant and weight.dtype == FLOAT32 and weight.rank >= 2 and weight.data.size):
        return False
    is_depthwise = weight.rank > 2 and weight.shape[1] == 1
    return not is_depthwise and max(weight.data.max(), -weight.data.min()) <= _LARGEST_BFLOAT16
