"""Which of a model's inputs and outputs `channels_last_io` transposes."""

from __future__ import annotations

from collections import defaultdict

from lowtide.ir import Graph, Node, ops
from lowtide.quantize.channels import carried_axis
from lowtide.quantize.options import Quantization

_KEEPING_AXES = (
    *(ops.Elementwise, ops.Slice, ops.Concat, ops.Pad, ops.Indexed),
    *(ops.Pool, ops.Resize, ops.Softmax, ops.Normalize),
)
_IMAGE_RANKS = (4, 5)


def boundary_orders(graph: Graph, options: Quantization) -> dict[Node, ops.Order]:
    """For each input and output, the transpose from the model's tensor to the program's."""
    settled = _with_channels_last(graph) if options.channels_last_io else set()
    return {
        node: tuple(range(node.rank)) if node in settled else options.boundary_order(node.rank)
        for node in (*graph.inputs, *graph.outputs)
    }


def _with_channels_last(graph: Graph) -> set[Node]:
    """The tensors that the model itself treats as NHWC or NDHWC."""
    found: list[Node] = []
    alike: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.operations:
        for source in node.inputs:
            if source.is_constant or source.rank != node.rank or node.rank not in _IMAGE_RANKS:
                continue
            to_last = ops.channels_last_order(node.rank)
            if isinstance(node.op, _KEEPING_AXES):
                alike[node].append(source)
                alike[source].append(node)
                if isinstance(node.op, ops.Pool | ops.Resize) and set(node.op.axes) == set(range(1, node.rank - 1)):
                    found.append(node)
            elif _reorders(node, source, to_last):
                found.append(node)
            elif _reorders(node, source, ops.inverse(to_last)):
                found.append(source)
    reached = set(found)
    for node in found:
        found += [other for other in alike[node] if other not in reached]
        reached.update(alike[node])
    return reached


def _reorders(node: Node, source: Node, order: ops.Order) -> bool:
    """With one channel, the transpose has been simplified to a reshape."""
    if isinstance(node.op, ops.Transpose):
        return tuple(node.op.order) == tuple(order)
    return (
        isinstance(node.op, ops.Reshape)
        and tuple(node.shape) == tuple(ops.reorder(source.shape, order))
        and sum(size != 1 for size in node.shape[1:]) > 1
        and all(source.shape[axis] == 1 or carried_axis(node, source, axis) == at for at, axis in enumerate(order))
    )
