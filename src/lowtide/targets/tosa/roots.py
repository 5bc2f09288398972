"""Lp pools, norms and deviations in int8: the powers between the input and the root get 16 bits.

A root is steepest at zero, so there it would magnify one step of an 8-bit sum of squares into a dozen.
"""

from __future__ import annotations

from lowtide.ir import Graph, Node, Quant, ops
from lowtide.ir.rewrite import transform
from lowtide.ir.types import INT8, INT16


def widen_sums_of_powers(graph: Graph) -> Graph:
    wide = {node for root in graph.operations if _is_root(root) for node in _powers_under(root, graph)}

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if node in wide and node.quant and node.dtype == INT8:
            return Node(node.op, inputs, _in_16_bits(node.quant))
        return node.with_inputs(inputs)

    return transform(graph, rebuild) if wide else graph


def _in_16_bits(quant: Quant) -> Quant:
    return Quant(INT16, (max(abs(limit - quant.zero_point) for limit in quant.limits) * quant.scale / 32767,))


def _variables(node: Node) -> list[Node]:
    return [x for x in node.inputs if not (x.is_constant and x.data.size == 1)]


def _is_root(node: Node) -> bool:
    return node.op in (ops.Unary("sqrt"), ops.Unary("rsqrt"), ops.Binary("pow")) and len(_variables(node)) == 1


def _powers_under(root: Node, graph: Graph) -> list[Node]:
    """The chain back to a power, if only the root needs it and all of it can run in 16 bits."""
    chain, (node,) = [], _variables(root)
    while node.quant and len(graph.users[node]) == 1 and node not in graph.outputs:
        chain.append(node)
        variables = _variables(node)
        if len(set(variables)) != 1 or not isinstance(node.op, ops.Pool | ops.Reduce | ops.Reshape | ops.Elementwise):
            break
        if node.op == ops.Binary("pow") or (node.op == ops.Binary("mul") and len(variables) == 2):
            return chain
        node = variables[0]
    return []
