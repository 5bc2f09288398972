"""Values that rounding would not blur but falsify: indices, coordinates, class ids, compared values and phases."""

from __future__ import annotations

from typing import NamedTuple

from lowtide.ir import Graph, Node, ops
from lowtide.ir.ops.elementwise import COMPARISONS, STAIRS
from lowtide.ir.types import FLOAT32, INT32, INT64
from lowtide.quantize.roles import function_of, is_tap, real_operands, variables

PERIODIC = ("sin", "cos")


class Exactness(NamedTuple):
    in_float: set[Node]  # operations that compute in float on every target
    precise: set[Node]  # tensors that never have 8 bits


def decides(node: Node) -> bool:
    """Whether the result has no slope in its float operands, so that only their own accuracy can be measured."""
    is_opaque = isinstance(node.op, ops.Unquantized) or function_of(node) in (*STAIRS, "sign")
    return is_opaque or node.dtype != FLOAT32


def find_exact(graph: Graph) -> Exactness:
    samples = _becoming_samples(graph)
    in_float, precise = _from_whole_numbers(graph, samples), set()
    needed: set[Node] = set()  # tensors that an exact operation needs exactly
    for node in reversed(graph.operations):
        passes_on = isinstance(node.op, ops.Elementwise | ops.Movement)
        if (_makes_whole_numbers(node) and node not in samples) or (passes_on and node in needed):
            in_float.add(node)
            needed.update(variables(node))
            precise.update(variables(node))
        elif function_of(node) in (*COMPARISONS, *PERIODIC) or (node in precise and (passes_on or node.op.selects)):
            precise.update(variables(node))
    for node in graph.operations:  # such as the fraction that is left of a coordinate
        operands = variables(node)
        if function_of(node) == "sub" and len(operands) == 2 and all(x in needed or x in in_float for x in operands):
            in_float.add(node)
    return Exactness(in_float, precise | _sums_of_exponentials(graph))


def _sums_of_exponentials(graph: Graph) -> set[Node]:
    """Weighted or not, and their inverses. One row's may be hundreds of times another's."""
    powers: set[Node] = set()
    sums: set[Node] = set()
    for node in graph.operations:
        is_sum = isinstance(node.op, ops.MatMul) or (isinstance(node.op, ops.Reduce) and node.op.kind == "sum")
        if function_of(node) == "exp" or (is_tap(node) and node.inputs[0] in powers):
            powers.add(node)
        elif (is_sum and node.inputs[0] in powers) or (function_of(node) == "div" and node.inputs[1] in sums):
            sums.add(node)
    return sums


def _becoming_samples(graph: Graph) -> set[Node]:
    """Rounding that only leads to narrow integers, such as an image's."""
    found: set[Node] = set()
    for node in reversed(graph.operations):
        users = graph.users[node]
        is_narrow = isinstance(node.op, ops.Cast) and node.dtype.kind in "iu" and node.dtype.itemsize <= 2
        passes_on = function_of(node) == "round" or isinstance(node.op, ops.Clamp | ops.Movement)
        if is_narrow or (passes_on and users and found.issuperset(users)):
            found.add(node)
    return found


def _makes_whole_numbers(node: Node) -> bool:
    if not variables(node):
        return False
    if function_of(node) in ("eq", "ne"):  # zero is exact in every format
        return any(source.is_constant and source.data.any() for source in node.inputs)
    return function_of(node) in STAIRS or (isinstance(node.op, ops.Cast) and node.dtype in (INT32, INT64))


def _from_whole_numbers(graph: Graph, samples: set[Node]) -> set[Node]:
    """Arithmetic on indices and counts alone, and whatever moves its results about. Narrower integers are samples."""
    found: set[Node] = set()
    for node in graph.operations:
        is_index = isinstance(node.op, ops.Cast) and node.inputs[0].dtype in (INT32, INT64)
        if is_index or (function_of(node) in STAIRS and node not in samples):
            found.add(node)
        elif isinstance(node.op, ops.Movement | ops.Where):
            if any(source in found for source in real_operands(node)):
                found.add(node)
        elif isinstance(node.op, ops.Elementwise) and variables(node) and found.issuperset(variables(node)):
            found.add(node)
    return found
