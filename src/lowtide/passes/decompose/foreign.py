"""Operators that the stock runtime has one kernel for, through the IR's own, for a target without that runtime."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowtide.ir import Node, build, ops
from lowtide.ir.dims import Dim
from lowtide.ir.search import search
from lowtide.ir.types import BOOL, FLOAT32, INT32, INT64, UINT8


def _handed_out(axis: int, mask: Node, source: Node) -> Node:
    """The slices of `source` along `axis`, one for each true cell of a vector. Too few is an index out of range."""
    slots = build.where(mask, build.apply(ops.Cumulate("add", 0), build.cast(mask, INT32)), 0)
    return build.apply(ops.Take(axis), build.pad(source, {axis: (1, 0)}), slots)


def _masked_scatter(node: Node, x: Node, mask: Node, source: Node) -> Node:
    x, mask = (build.reshape(build.broadcast(it, node.shape), [node.type.size]) for it in (x, mask))
    values = _handed_out(0, mask, build.reshape(source, [source.type.size]))
    return build.reshape(build.where(mask, values, x), node.shape)


def _index_put(node: Node, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool) -> Node | None:
    """By one mask."""
    *skipped, mask = indices
    if any(skipped) or not mask or mask.dtype not in (BOOL, UINT8) or (accumulate and x.dtype == BOOL):
        return None
    axis = len(skipped)
    x = build.reshape(x, (*x.shape[:axis], mask.type.size, *x.shape[axis + mask.rank :]))
    mask = build.reshape(build.cast(mask, BOOL), [mask.type.size])
    values = build.with_rank(build.reshape(values, values.shape[-x.rank :]), x.rank)
    if values.shape[axis] != 1:
        values = _handed_out(axis, mask, values)
    mask = build.reshape(mask, ops.replaced((1,) * x.rank, axis, mask.type.size))
    return build.reshape(build.where(mask, build.binary("add", x, values) if accumulate else values, x), node.shape)


def _repeat_interleave(node: Node, repeats: Node, _: Dim) -> Node:
    ends = build.apply(ops.Cumulate("add", 0), build.cast(build.reshape(repeats, [repeats.type.size]), INT64))
    return search(ends, build.positions(node.shape[0]), right=True)


def _distances(a: Node, b: Node, power: float) -> Node:
    """Along the last axis."""
    gaps = build.unary("abs", build.binary("sub", build.cast(a, FLOAT32), build.cast(b, FLOAT32)))
    axes = [gaps.rank - 1]
    if power == 0:
        return build.reduce("sum", build.binary("minimum", build.unary("ceil", gaps), 1), axes)
    if math.isinf(power):
        return build.reduce("max", build.pad(gaps, {gaps.rank - 1: (0, int(gaps.shape[-1] == 0))}), axes)
    return build.binary("pow", build.reduce("sum", build.binary("pow", gaps, power), axes), 1 / power)


def _cdist(node: Node, a: Node, b: Node, power: float, _: Any) -> Node:
    a, b = build.reshape(a, (*a.shape[:-1], 1, a.shape[-1])), build.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return build.reshape(_distances(a, b, power), node.shape)


def _pdist(node: Node, x: Node, power: float) -> Node | None:
    if not isinstance(x.shape[0], int):
        return None
    a, b = (build.apply(ops.Take(0), x, build.constant(rows, INT32)) for rows in np.triu_indices(x.shape[0], 1))
    return build.reshape(_distances(a, b, power), node.shape)


_EXPANSIONS: dict[str, Callable[..., Node | None]] = {
    "aten._cdist_forward.default": _cdist,
    "aten._pdist_forward.default": _pdist,
    "aten.index_put.default": _index_put,
    "aten.masked_scatter.default": _masked_scatter,
    "aten.repeat_interleave.Tensor": _repeat_interleave,
}


def expand_foreign(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Foreign) or node.op.operator not in _EXPANSIONS:
        return None
    result = _EXPANSIONS[node.op.operator](node, *node.op.arguments_with(node.inputs))
    return result and build.as_type_of(node, result)
