"""Dynamic shapes. XNNPACK infers shapes on each call, but its nodes' own numbers are fixed.

Its reshape infers one size. Where a result has several dynamic axes, it can still add, drop and move axes of size 1 by
other means. Any other such reshape is a *view*, which the host makes between two delegate calls.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lowtide.formats.xnnpack import MAX_RANK
from lowtide.ir import Graph, Node, TensorType, build, ops
from lowtide.ir.dims import Dim, Shape, Symbolic, lower_bound, product, smaller, upper_bound
from lowtide.ir.rewrite import rewrite
from lowtide.ir.types import FLOAT32
from lowtide.passes.layout import channels_last
from lowtide.targets.base import Refusal

_STATIC = "export that axis with a fixed size"
_VIEW = Refusal("a reshape infers one size, and this result has several dynamic axes", "keep one of them dynamic")


@dataclass(frozen=True)
class Lift(ops.Op):
    """The product with a constant 1 of a higher rank, which gives a tensor leading axes of size 1."""

    name = "lift"

    def infer(self, x: TensorType, one: TensorType) -> TensorType:
        return x.with_shape(one.shape[x.rank :] + x.shape)

    def evaluate(self, x: np.ndarray, one: np.ndarray) -> np.ndarray:
        return np.asarray(x * one)


def can_infer(shape: Shape) -> bool:
    """Whether XNNPACK's own reshape can give this shape."""
    return sum(isinstance(size, Symbolic) for size in shape) <= 1


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _long_sizes(x: Node) -> Shape:
    return ops.reorder(x.shape, long_axes(x.shape))


def check_view(node: Node) -> Refusal | None:
    """The reason why the host makes this reshape. Rules may use one all the same."""
    if not isinstance(node.op, ops.Reshape) or can_infer(node.shape):
        return None
    (x,) = node.inputs
    has_room = x.rank < node.rank <= MAX_RANK or node.rank < x.rank < MAX_RANK
    is_possible = node.type.real.is_float if x.rank == node.rank else has_room and node.dtype == FLOAT32
    return None if is_possible and _long_sizes(x) == _long_sizes(node) else _VIEW


def check_dynamic(node: Node) -> Refusal | None:
    if all(x.type.is_static for x in (node, *node.inputs)):
        return None
    x = node.inputs[0]
    match node.op:
        case ops.Slice(starts, sizes) if not all(map(_is_fixed_span, starts, sizes, x.shape)):
            return Refusal("a slice starts at a fixed cell, and ends at one or with its axis", _STATIC)
        case ops.Pad(pads) if not all(isinstance(pad, int) for pair in pads for pad in pair):
            return Refusal("a pad adds a fixed number of cells", _STATIC)
        case ops.Resize() if not all(isinstance(node.shape[axis], int) for axis in (channels_last(node) or ())[1:]):
            return Refusal("a resize gives an image of a fixed size", _STATIC)
        case ops.Softmax() | ops.MatMul() if any(lower_bound(y.type.size) <= 0 for y in node.inputs):
            return Refusal("a softmax or a matrix product takes no tensor that may be empty", "raise that axis's min")
        case ops.Reduce() if x.quant and not node.type.is_static:
            return Refusal("an int8 mean gets no more room for its sums when its result grows", _STATIC)
        case ops.Reduce() if not can_infer(x.shape) and x.rank > MAX_RANK - 2:
            return Refusal(f"a mean with several dynamic axes has at most {MAX_RANK - 2} axes", _STATIC)
    return None


def _is_fixed_span(start: Dim, size: Dim, length: Dim) -> bool:
    """A slice that would reach past its axis stops at the end."""
    return isinstance(start, int) and (isinstance(size, int) or size == smaller(upper_bound(size), length - start))


def image_of_mean(shape: Shape, axes: tuple[int, ...]) -> Shape:
    """N, H, W and C, of which the mean is over H and W."""
    after = [axis for axis in range(axes[0], len(shape)) if axis not in axes]
    return product(shape[: axes[0]]), 1, product(ops.reorder(shape, axes)), product(ops.reorder(shape, after))


def pooled_axes(rank: int) -> tuple[int, ...]:
    """The axes of XNNPACK's one reduction."""
    return rank - 3, rank - 2


def avoid_inferring(graph: Graph) -> Graph:
    """The last pass: what it leaves can be written without a reshape to several dynamic axes."""
    return rewrite(graph, [_mean_without_merging, _lifted]) if graph.symbols else graph


def _mean_without_merging(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Reduce) or node.op.axes == pooled_axes(node.rank):
        return None
    (x,), axes = node.inputs, list(node.op.axes)
    if can_infer(image_of_mean(x.shape, node.op.axes)) and can_infer(node.shape):
        return None
    if axes[-1] == x.rank - 1 and isinstance(cells := x.shape[-1], int):
        means = Node(ops.Linear(), [x, build.constant(np.full((1, cells), 1 / cells), FLOAT32)])
        return build.reduce("mean", means, axes)
    units = [axis for axis in range(x.rank) if x.shape[axis] == 1 and axis not in axes]
    pair = sorted([*axes, *units][:2])
    others = [axis for axis in range(x.rank) if axis not in pair]
    order = [*others[:-1], *pair, *others[-1:]]
    before, cells_shape, after = (ops.reorder(x.shape, part) for part in (others[:-1], pair, others[-1:]))
    image = build.reshape(build.transpose(x, order), (*before, *(1, *cells_shape)[-2:], *(after or (1,))))
    means = Node(ops.Reduce("mean", pooled_axes(image.rank)), [image])
    means = build.transpose(build.reshape(means, (*before, *(1,) * len(pair), *after)), ops.inverse(order))
    return build.reduce("mean", means, axes)


def _lifted(node: Node) -> Node | None:
    """A transpose moves axes of size 1, and a mean drops two of them."""
    if not isinstance(node.op, ops.Reshape) or can_infer(node.shape):
        return None
    (x,) = node.inputs
    if not (missing := node.rank - x.rank if node.rank > x.rank else (x.rank - node.rank) % 2):
        return None
    return build.reshape(Node(Lift(), [x, build.constant(np.ones((1,) * (x.rank + missing)), FLOAT32)]), node.shape)
