"""From a graph that is laid out to a TOSA file."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowtide.ir import Graph, Node, ops
from lowtide.targets.tosa import elementwise, movement, normalization, pooling, products, reductions  # noqa: F401
from lowtide.targets.tosa.serialize import serialize
from lowtide.targets.tosa.table import EMITTERS, shape_of
from lowtide.targets.tosa.tensors import MAX_RANK, Inexpressible, Tensor, apply, constant, substitute


def leaf(node: Node) -> Tensor:
    """A node as a constant, or else as an input."""
    return constant(node.data.reshape(shape_of(node))) if node.is_constant else Tensor(shape_of(node), node.dtype)


def emit_node(node: Node, inputs: Sequence[Tensor]) -> Tensor:
    if (rank := max(x.rank for x in (node, *node.inputs))) > MAX_RANK and not isinstance(node.op, ops.Reshape):
        raise Inexpressible(f"a tensor has at most {MAX_RANK} axes, and this one has {rank}", "merge axes")
    result = EMITTERS[type(node.op)](node, node.op, *inputs)
    assert (result.shape, result.dtype) == (shape_of(node), node.dtype), f"{node} became {result.dtype}{result.shape}"
    return result


def emit_graph(graph: Graph, tune: Callable[[Tensor], Tensor]) -> bytearray:
    made: dict[Node, Tensor] = {}
    for node in graph.nodes:
        is_leaf = isinstance(node.op, ops.Input | ops.Constant)
        made[node] = leaf(node) if is_leaf else emit_node(node, [made[source] for source in node.inputs])
    outputs: list[Tensor] = []
    for result in (made[node] for node in graph.outputs):
        outputs.append(result if result.inputs and result not in outputs else apply("IDENTITY", result))
    places: dict[Tensor, int] = {}
    for place, node in enumerate(graph.nodes):
        _attribute(made[node], place, places)
    for node, output in zip(graph.outputs, outputs, strict=True):
        _attribute(output, places[made[node]], places)
    tuned = substitute(outputs, tune)
    for old, new in tuned.items():
        _attribute(new, places[old], places)
    return serialize([made[node] for node in graph.inputs], [tuned[output] for output in outputs], places)


def _attribute(result: Tensor, place: int, places: dict[Tensor, int]) -> None:
    """Give the node at `place` in the graph all that leads to `result` and belongs to no node yet."""
    waiting = [result]
    while waiting:
        if (tensor := waiting.pop()) not in places:
            places[tensor] = place
            waiting += tensor.inputs
