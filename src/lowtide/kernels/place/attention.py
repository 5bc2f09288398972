"""Finding attention, so that one kernel computes it: its scores never reach memory, and hidden keys cost nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from lowtide.ir import Graph, Node, TensorType, build, ops
from lowtide.ir.dims import lower_bound, upper_bound
from lowtide.ir.rewrite import Rewriter
from lowtide.ir.types import FLOAT32, INT32

BATCHES, HEADS, ROWS, TERMS = range(4)  # the axes of each operand

_HIDING = 1e30  # a mask that puts a key this far below another leaves it no weight, whatever their scores
_LEAST_SKIPPED = 64  # keys, from which it pays to find where those of each query end
_LEAST_KEYS = 32  # with fewer, the scores are small and separate kernels are quicker
_LONGEST_HEAD = 512  # a tile of queries and of their results is on the stack


@dataclass(frozen=True)
class Attention(ops.Op):
    """`softmax(queries @ keys.T * scale + mask) @ values`. It exists only on the way to kernels.

    Keys and values may have one batch for all, and fewer heads, each of which serves a run of the queries' heads.
    After the optional mask may come, as int32, how many of the first keys hold all that each of its rows lets through.
    """

    name = "attention"

    scale: float
    masked: bool  # as for a softmax

    def infer(self, queries: TensorType, keys: TensorType, values: TensorType, *masks: TensorType) -> TensorType:
        return queries.with_shape((*queries.shape[:TERMS], values.shape[TERMS]))


def fuse_attention(graph: Graph) -> Graph:
    if not any(isinstance(node.op, ops.Softmax) for node in graph.operations):
        return graph
    rewriter, masks = Rewriter(graph), cache(_with_ends)  # the layers share one mask
    return rewriter.run([lambda node: _attention(node, rewriter.is_shared, masks)])


def _attention(node: Node, is_shared: Callable[[Node], bool], masks: Callable[[Node], list[Node]]) -> Node | None:
    def is_inner(it: Node) -> bool:
        return it.dtype == FLOAT32 and it.shape[:-1] == node.shape[:-1] and not is_shared(it)

    def unscaled(it: Node) -> tuple[Node, float]:
        is_scaling = it.op in (ops.Binary("mul"), ops.Binary("div")) and is_inner(it)
        if not (
            is_scaling and (factor := it.inputs[1]).is_constant and factor.type == TensorType((1,) * it.rank, FLOAT32)
        ):
            return it, 1.0
        number = factor.data.item()
        return (it.inputs[0], number if it.op == ops.Binary("mul") else 1 / number) if number else (it, 1.0)

    if not isinstance(node.op, ops.MatMul) or node.dtype != FLOAT32 or node.rank > 4:
        return None
    shares, values = node.inputs
    if not (isinstance(softmax := shares.op, ops.Softmax) and softmax.axis == node.rank - 1 and is_inner(shares)):
        return None
    if upper_bound(shares.shape[-1]) < _LEAST_KEYS:
        return None
    scores, mask = shares.inputs[0], None
    if scores.op == ops.Binary("add") and is_inner(scores):
        scores, mask = scores.inputs
    scores, scale = unscaled(scores)
    if softmax.log or not (isinstance(scores.op, ops.MatMul) and is_inner(scores) and scores.shape == shares.shape):
        return None
    (queries, own_scale), keys = unscaled(scores.inputs[0]), scores.inputs[1]
    operands = [queries, build.transpose(keys, (*range(node.rank - 2), node.rank - 1, node.rank - 2)), values]
    if not all(map(_suits, operands)) or (mask and (mask.dtype != FLOAT32 or mask.shape[-1] != scores.shape[-1])):
        return None
    queries, keys, values = (build.with_rank(it, 4) for it in operands)
    if queries.shape[:-1] != build.with_rank(node, 4).shape[:-1]:
        return None
    inputs = [queries, _unrepeated(keys), _unrepeated(values), *(masks(mask) if mask else ())]
    return build.reshape(Node(Attention(scale * own_scale, softmax.masked), inputs), node.shape)


def _suits(operand: Node) -> bool:
    has_heads = isinstance(operand.shape[-1], int) and operand.shape[-1] <= _LONGEST_HEAD
    return operand.dtype == FLOAT32 and has_heads and 0 not in operand.shape


def _unrepeated(x: Node) -> Node:
    """The heads of which `x` repeats each one."""
    if not (isinstance(x.op, ops.Reshape) and isinstance((repeats := x.inputs[0]).op, ops.Broadcast)):
        return x
    heads = repeats.inputs[0]
    if heads.rank != 5 or heads.dtype != FLOAT32 or not all(isinstance(size, int) for size in repeats.shape[1:3]):
        return x
    shape = (x.shape[BATCHES], repeats.shape[HEADS], *x.shape[ROWS:])
    return build.reshape(heads, shape) if heads.shape == (*shape[:ROWS], 1, *shape[ROWS:]) else x


def _with_ends(mask: Node) -> list[Node]:
    mask = build.with_rank(mask, 4)
    if upper_bound(keys := mask.shape[TERMS]) < _LEAST_SKIPPED:
        return [mask]

    def largest(x: Node, floor: float) -> Node:
        return build.reduce("max", build.pad(x, {TERMS: (0, int(lower_bound(keys) == 0))}, floor), [TERMS])

    is_hidden = build.binary("gt", build.binary("sub", largest(mask, -math.inf), mask), _HIDING)
    ends = largest(build.where(is_hidden, 0, build.cast(build.apply(ops.Iota(1, keys)), INT32)), 0)
    return [mask] if ends.is_constant and ends.data.min() == keys else [mask, ends]
