"""Computing only the cells that a slice keeps, such as those of a class token or of the last token."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace
from functools import cache
from typing import NamedTuple, TypeAlias

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.dims import Dim, product, upper_bound
from lowtide.ir.graph import originating
from lowtide.passes.simplify.layers import IsShared

_LINEAR = ops.Linear | ops.PackedLinear
_MOST_KEPT = 1 / 2  # of a tensor. Moving a slice that keeps more may cost more in copies than it saves


class _Cut(NamedTuple):
    axis: int
    start: Dim
    size: Dim
    step: int


_Cuts: TypeAlias = frozenset[_Cut]
_WHOLE: _Cuts = frozenset()


def _cuts_of(node: Node) -> _Cuts:
    op, lengths = node.op, node.inputs[0].shape
    assert isinstance(op, ops.Slice)
    cuts = map(_Cut, range(node.rank), op.starts, op.sizes, op.steps)
    return frozenset(cut for cut in cuts if cut != (cut.axis, 0, lengths[cut.axis], 1))


def _sliced(x: Node, cuts: _Cuts) -> Node:
    for axis, start, size, step in sorted(cuts, key=lambda cut: cut.axis):
        x = build.slice_axis(x, axis, start, size, step)
    return x


def _before_reshape(node: Node, cuts: _Cuts) -> list[_Cuts] | None:
    """An axis that is neither split nor joined has as many cells before it as it had."""
    before = node.inputs[0].shape
    places = {(product(before[:axis]), length): axis for axis, length in enumerate(before)}
    keys = {cut: (product(node.shape[: cut.axis]), node.shape[cut.axis]) for cut in cuts}
    if not places.keys() >= set(keys.values()):
        return None
    return [frozenset(cut._replace(axis=places[key]) for cut, key in keys.items())]


def _input_cuts(node: Node, cuts: _Cuts) -> list[_Cuts] | None:
    """What the node needs of each input to give only these cells. None if it mixes them with others."""
    axes, last = {cut.axis for cut in cuts}, node.rank - 1

    def alike(source: Node, but: Container[int] = ()) -> _Cuts:
        return frozenset(it for it in cuts if it.axis not in but and source.shape[it.axis] == node.shape[it.axis])

    match node.op:
        case ops.Elementwise():
            return list(map(alike, node.inputs))
        case ops.Normalize(axes=mixed) | ops.Reduce(axes=mixed) if axes.isdisjoint(mixed):
            return [cuts]
        case ops.Softmax(axis) if axis not in axes:
            return [cuts]
        case ops.Linear() | ops.PackedLinear() if last not in axes:
            return [cuts, *[_WHOLE] * (len(node.inputs) - 1)]
        case ops.MatMul() if last not in axes:
            return [alike(node.inputs[0]), alike(node.inputs[1], but=[last - 1])]
        case ops.Transpose(order):
            return [frozenset(cut._replace(axis=order[cut.axis]) for cut in cuts)]
        case ops.Reshape():
            return _before_reshape(node, cuts)
    return None


def slice_first(is_shared: IsShared, node: Node) -> Node | None:
    """Ahead of one linear layer, as a language model's head. Calibration then need not compute every token's scores."""
    (layer,) = node.inputs
    if not isinstance(layer.op, _LINEAR) or is_shared(layer) or layer.inputs[0].quant:
        return None
    needs = _input_cuts(layer, _cuts_of(node))
    return Node(layer.op, list(map(_sliced, layer.inputs, needs)), origin=layer.origin) if needs else None


def _needed(graph: Graph, can_move: Callable[[Node], bool]) -> tuple[dict[Node, _Cuts], dict[Node, list[_Cuts]]]:
    """The cells that all of a node's readers want, and what a slice or a node that can be cut needs of its inputs."""
    wanted: dict[Node, _Cuts] = dict.fromkeys(graph.outputs, _WHOLE)
    needs: dict[Node, list[_Cuts]] = {}
    for node in reversed(graph.operations):
        if isinstance(node.op, ops.Slice):
            if 0 < upper_bound(node.type.size) <= _MOST_KEPT * upper_bound(node.inputs[0].type.size) and can_move(node):
                needs[node] = [_cuts_of(node)]
        elif wanted[node] and (found := _input_cuts(node, wanted[node])):
            needs[node] = found
        for source, cuts in zip(node.inputs, needs.get(node) or [_WHOLE] * len(node.inputs), strict=True):
            wanted[source] = cuts if wanted.get(source, cuts) == cuts else _WHOLE
    return wanted, needs


def move_slices_early(graph: Graph, can_move: Callable[[Node], bool]) -> Graph:
    """Each slice moves ahead of the products that only it reads, and of all that lies between."""
    if not any(isinstance(node.op, ops.Slice) for node in graph.operations):
        return graph
    wanted, needs = _needed(graph, can_move)
    whole: dict[Node, Node] = {}
    parts: dict[Node, Node] = {}
    sliced = cache(_sliced)
    for node in graph.nodes:
        follows_part = any(source in parts for source in node.inputs)
        if node not in needs or not (follows_part or isinstance(node.op, _LINEAR | ops.MatMul)):
            whole[node] = node.with_inputs([whole[source] for source in node.inputs])
            continue
        with originating(node.origin):
            pairs = zip(node.inputs, needs[node], strict=True)
            inputs = [parts.get(source) or sliced(whole[source], cuts) for source, cuts in pairs]
            if isinstance(node.op, ops.Slice):
                whole[node] = build.quantize(inputs[0], node.quant)
                continue
            sizes = {cut.axis: cut.size for cut in wanted[node]}
            shape = tuple(sizes.get(axis, length) for axis, length in enumerate(node.shape))
            parts[node] = Node(ops.Reshape(shape) if isinstance(node.op, ops.Reshape) else node.op, inputs, node.quant)
    return replace(graph, outputs=tuple(whole[node] for node in graph.outputs)) if parts else graph
