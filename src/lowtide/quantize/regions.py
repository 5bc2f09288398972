"""Decides which operations may compute in integers, before anything is measured."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from lowtide.errors import LowtideError
from lowtide.ir import Graph, Node, ops
from lowtide.ir.ops.elementwise import STAIRS
from lowtide.ir.types import FLOAT32, INT8
from lowtide.quantize.exact import find_exact
from lowtide.quantize.options import Constraints, Scheme
from lowtide.quantize.roles import PRODUCTS, function_of, is_embedding, is_layer, is_tap, real_operands, variables

# Functions that are steep, unbounded or discontinuous, so that evenly spaced steps suit them badly.
_DELICATE_FUNCTIONS = {
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "pow", "sin", "cos", "sign"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2", "div"),
    *STAIRS,
}


@dataclass(frozen=True)
class Regions:
    graph: Graph  # with its taps
    integer: set[Node]  # operations that read quantized operands, until one of their tensors is widened
    by_rows: set[Node]  # linear layers among those that round each row of a float operand as it comes
    embeddings: set[Node]  # lookups whose tables may have 8 bits
    precise: set[Node]  # tensors that never have 8 bits
    delicate: set[Node]  # tensors that have no fixed scale where there is a float unit, but do on this target


def find_regions(graph: Graph, scheme: Scheme) -> Regions:
    in_float = nodes_within(graph, scheme.options.keep_float) | find_exact(graph).in_float
    integer, by_rows = _integer_nodes(graph, in_float, scheme)
    embeddings = {node for node in graph.operations if is_embedding(node)} - in_float
    if scheme.dtype != INT8:  # an integer lookup then has a 16-bit table, unless a layer holds it in 8 bits already
        embeddings -= {node for node in integer if not any(map(is_layer, graph.users[node.inputs[0]]))}

    new: dict[Node, Node] = {}
    taps: dict[Node, Node] = {}
    stored = integer | set(graph.inputs if scheme.options.integer_io else ())  # such inputs arrive as integers
    tapping = {node: _tapping_readers(graph, node, stored) for node in graph.nodes}
    for node in graph.nodes:
        for source in node.inputs:
            if node in tapping[source] and source not in taps:
                taps[source] = Node(ops.Cast(FLOAT32), [new[source]], origin=node.origin)
        new[node] = node.with_inputs([taps[x] if node in tapping[x] else new[x] for x in node.inputs])
    tapped = Graph(graph.inputs, tuple(new[node] for node in graph.outputs))
    requantizing = {tap for source, tap in taps.items() if not _is_float_anyway(graph, source, stored)}
    return Regions(
        tapped,
        {new[node] for node in integer} | requantizing,
        {new[node] for node in by_rows},
        {new[node] for node in embeddings},
        find_exact(tapped).precise,
        _delicate_tensors(tapped, scheme) if scheme.constraints.integer_only else set(),
    )


def _delicate_tensors(graph: Graph, scheme: Scheme) -> set[Node]:
    integer, by_rows = _integer_nodes(graph, set(), replace(scheme, constraints=Constraints(rounds_rows=True)))
    scaled = {tensor for node in integer - by_rows for tensor in (node, *variables(node))}
    return {node for node in graph.operations if node not in scaled}


def nodes_within(graph: Graph, modules: Iterable[str]) -> set[Node]:
    found: set[Node] = set()
    for path in modules:
        inside = {node for node in graph.operations if f"{node.origin.module}.".startswith(f"{path}.")}
        if not inside:
            raise LowtideError(f"the model has no layer {path!r} to keep in float: `lowtide verify` lists the layers")
        found |= inside
    return found


def _integer_nodes(graph: Graph, in_float: set[Node], scheme: Scheme) -> tuple[set[Node], set[Node]]:
    """On a target with a float unit, only a product leaves a float region: cheaper operations gain nothing by it."""
    magnified = _magnified(graph)
    constraints = scheme.constraints
    rounds_rows = constraints.rounds_rows and scheme.dtype == INT8 and not scheme.options.integer_io
    integer: set[Node] = set()
    by_rows: set[Node] = set()
    at_hand = set(graph.inputs)  # costs nothing more to have as integers
    for node in graph.operations:
        if is_tap(node) and node.inputs[0] in at_hand:
            at_hand.add(node)
        if node in in_float or not real_operands(node) or isinstance(node.op, ops.Cast | ops.Unquantized):
            continue
        follows_integers = bool(variables(node)) and at_hand.issuperset(variables(node))
        worthwhile = isinstance(node.op, PRODUCTS) or (follows_integers and node not in magnified)
        if constraints.integer_only or (worthwhile and not _is_delicate(node)):
            integer.add(node)
            is_by_rows = rounds_rows and not follows_integers and _suits_rows(graph, node.inputs[0])
            (by_rows if is_by_rows else at_hand).add(node)
    return integer, by_rows


def _suits_rows(graph: Graph, node: Node) -> bool:
    products = (user for user in graph.users[node] if isinstance(user.op, ops.Conv | ops.Linear))
    return not node.is_constant and all(isinstance(it.op, ops.Linear) and is_layer(it) for it in products)


def _is_delicate(node: Node) -> bool:
    """Whether a target with a float unit should not quantize the node, which would lose much and gain nothing."""
    match node.op:
        case ops.Unary(function) | ops.Binary(function):
            return function in _DELICATE_FUNCTIONS
        case ops.Softmax() | ops.Normalize() | ops.Reduce("prod") | ops.MatMul():
            return True
    return False


def _magnified(graph: Graph) -> set[Node]:
    """The nodes that lead only to a root, a logarithm or a normalization, which magnify small values' rounding."""
    magnified: set[Node] = set()

    def magnifies(user: Node) -> bool:
        is_steep = function_of(user) in ("sqrt", "rsqrt", "pow", "log")
        return is_steep or isinstance(user.op, ops.Normalize) or user in magnified

    for node in reversed(graph.operations):
        if graph.users[node] and all(map(magnifies, graph.users[node])) and not isinstance(node.op, PRODUCTS):
            magnified.add(node)
    return magnified


def _is_float_anyway(graph: Graph, node: Node, integer: set[Node]) -> bool:
    """Whether the tensor is made in float and something wants it so."""
    return node not in integer and (node in graph.outputs or not integer.issuperset(graph.users[node]))


def _tapping_readers(graph: Graph, node: Node, integer: set[Node]) -> set[Node]:
    """Integer readers of a float tensor get their own copy. So do layers, for which alone a wider one is costly."""
    if node.dtype != FLOAT32 or node.is_constant:
        return set()
    readers = {user for user in graph.users[node] if user in integer and node in real_operands(user)}
    if _is_float_anyway(graph, node, integer):
        return readers
    products = {user for user in readers if is_layer(user) or isinstance(user.op, ops.MatMul)}
    is_part = any(isinstance(user.op, ops.MatMul) for user in products)  # as a rule, cut from a larger tensor
    return products if is_part or len(products) < len(graph.users[node]) or node in graph.outputs else set()
