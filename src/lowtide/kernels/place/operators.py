"""Operators that have a kernel of their own in some of their forms. Each op here exists only on the way to kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lowtide.ir import Graph, Node, TensorType, build, ops
from lowtide.ir.dims import lower_bound, upper_bound
from lowtide.ir.ops.updates import Combination
from lowtide.ir.rewrite import rewrite
from lowtide.ir.types import BOOL, FLOAT32, INT32, INT64

_MOST_RADIX = 8  # points that one butterfly combines, all in registers
# Complex points of one transform. Fewer are quicker as a product, and more would not fit on the stack.
_LEAST_POINTS, _MOST_POINTS = 24, 2048
_POINTS_UNIT = 4  # a multiple of this keeps any vector more than half full
_MOST_SUMMED = 1024  # rows that may be added one by one. A reduction keeps more precision over more


@dataclass(frozen=True)
class Butterflies(ops.Op):
    """A Fourier transform that is short, and whose length has only small factors."""

    name = "butterflies"

    transform: ops.Fourier

    @property
    def points(self) -> int:
        """A real signal is transformed as half as many complex points."""
        return self.transform.length // (1 if self.transform.kind == "complex" else 2)

    def infer(self, x: TensorType) -> TensorType:
        return self.transform.infer(x)


@dataclass(frozen=True)
class PutRows(ops.Op):
    """A `Put` into a matrix, whose updates are rows of a table: `x[places[i]]` takes in `table[rows[i]] * gains[i]`.

    The inputs are `x`, `table`, `rows`, `places` and optionally the column of `gains`.
    """

    name = "put_rows"

    combine: Combination
    wraps: bool = False

    def infer(self, x: TensorType, *_: TensorType) -> TensorType:
        return x


@dataclass(frozen=True)
class TruePositions(ops.Op):
    """The positions of a vector's true cells, and then zeros."""

    name = "true_positions"

    def infer(self, mask: TensorType) -> TensorType:
        return TensorType(mask.shape, INT64)


def choose_operator_kernels(graph: Graph) -> Graph:
    if not any(isinstance(node.op, ops.Fourier | ops.Take | ops.Put) for node in graph.operations):
        return graph
    return rewrite(graph, [_butterflies, _put_of_rows, _sum_of_rows, _true_positions])


def radices(points: int) -> list[int]:
    """Factors of `points`, each as large as it may be. They leave out any prime that is too large."""
    radix = max(factor for factor in range(1, _MOST_RADIX + 1) if points % factor == 0)
    return [radix, *radices(points // radix)] if radix > 1 else []


def _is_plain(*nodes: Node) -> bool:
    return all(node.dtype == FLOAT32 and 0 not in node.shape for node in nodes)


def _butterflies(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Fourier) or not _is_plain(node, *node.inputs) or node.op.length % 2:
        return None
    points = (op := Butterflies(node.op)).points
    suits = _LEAST_POINTS <= points <= _MOST_POINTS and points % _POINTS_UNIT == 0
    return Node(op, node.inputs) if suits and math.prod(radices(points)) == points else None


def _looked_up(terms: Node) -> list[Node] | None:
    """The table and the row numbers of a matrix of looked-up rows, and the column that scales them if there is one."""
    gains = []
    if terms.op == ops.Binary("mul") and terms.rank == 2:
        terms, *gains = sorted(terms.inputs, key=lambda it: it.op != ops.Take(0))
        if gains[0].shape != (terms.shape[0], 1):
            return None
    if terms.op != ops.Take(0) or terms.rank != 2 or not _is_plain(terms, terms.inputs[0], *gains):
        return None
    return [*terms.inputs, *gains] if lower_bound(terms.inputs[0].shape[0]) > 0 else None


def _put_of_rows(node: Node) -> Node | None:
    """As in an embedding bag or a graph network. Any other base may be state, which a `Put` updates in place."""
    if not isinstance(op := node.op, ops.Put) or op.axes != (0,) or not _is_plain(node):
        return None
    x, updates, places = node.inputs
    is_fresh = x.is_constant or isinstance(x.op, ops.Broadcast)
    if not (is_fresh and places.rank == 1 and _is_plain(x, updates) and (found := _looked_up(updates))):
        return None
    return Node(PutRows(op.combine, op.wraps), [x, *found[:2], places, *found[2:]])


def _sum_of_rows(node: Node) -> Node | None:
    """Bags of one size."""
    if node.op != ops.Reduce("sum", (1,)) or node.rank != 3 or not _is_plain(node):
        return None
    (bags,) = node.inputs
    count, size, width = bags.shape
    if not (isinstance(bags.op, ops.Reshape) and _is_plain(bags, *bags.inputs) and upper_bound(size) <= _MOST_SUMMED):
        return None
    if bags.inputs[0].shape[1:] != (width,) or not (found := _looked_up(bags.inputs[0])):
        return None
    places = build.reshape(build.broadcast(build.positions(count, 0, 2), (count, size)), found[1].shape)
    zeros = build.broadcast(build.constant(0, FLOAT32), (count, width))
    return build.reshape(Node(PutRows("add"), [zeros, *found[:2], places, *found[2:]]), node.shape)


def _is_zero(x: Node) -> bool:
    return _is_zero(x.inputs[0]) if isinstance(x.op, ops.Broadcast) else x.is_constant and not x.data.any()


def _counts_from_zero(x: Node) -> bool:
    return np.array_equal(x.data, np.arange(x.data.size)) if x.is_constant else x.op == ops.Iota(0, x.shape[0])


def _true_positions(node: Node) -> Node | None:
    """As the front end spells them: each goes to the slot of its rank, and the rest to a first slot."""
    if not isinstance(op := node.op, ops.Slice) or op.steps != (1,) or lower_bound(op.starts[0]) < 1:
        return None
    if (put := node.inputs[0]).op != ops.Put((0,)) or put.dtype != INT64:
        return None
    base, positions, slots = put.inputs
    if not (isinstance(slots.op, ops.Where) and _is_zero(base) and _counts_from_zero(positions)):
        return None
    mask, ranks, others = slots.inputs
    if ranks.op != ops.Cumulate("add", 0) or not _is_zero(others) or base.shape != (slots.shape[0] + 1,):
        return None
    (ones,) = ranks.inputs
    if ones.op != ops.Cast(INT32) or ones.inputs[0] is not mask or mask.type != TensorType(slots.shape, BOOL):
        return None
    return build.slice_axis(Node(TruePositions(), [mask]), 0, op.starts[0] - 1, op.sizes[0])
