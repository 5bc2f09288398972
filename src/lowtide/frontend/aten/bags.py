"""Embeddings that are summed in bags."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lowtide.frontend.aten.arithmetic import binary, sub
from lowtide.frontend.aten.indexing import take
from lowtide.frontend.aten.operands import tensor, with_axis, without_axes
from lowtide.frontend.aten.sequences import cumulate
from lowtide.frontend.aten.table import imports
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.dims import Dim
from lowtide.ir.types import INT32

_SUM, _MEAN, _MAX = range(3)


def _combined(terms: Node, offsets: Node, bags: Dim, *, adds: bool) -> Node:
    """The sum or the maximum of each bag's rows."""
    count, width = terms.shape
    if isinstance(count, int) and isinstance(bags, int) and offsets.is_constant and 0 < bags <= count:
        edges = [*offsets.data.tolist(), count][: bags + 1]
        if edges == (np.arange(bags + 1) * count / bags).tolist():  # the rows of a matrix of indices
            rows = build.reshape(terms, (bags, count // bags, width))
            return without_axes(build.reduce("sum" if adds else "max", rows, [1]), [1])
    # What lies past a last offset goes to one more bag.
    marks = build.broadcast(build.constant(0, INT32), [count + 1])
    marks = build.apply(ops.Put((0,), "add"), marks, build.broadcast(build.constant(1, INT32), offsets.shape), offsets)
    places = sub(cumulate("add", build.slice_axis(marks, 0, 0, count), 0), 1)
    start = build.broadcast(build.scalar(0 if adds else -math.inf, terms), (bags + 1, width))
    return build.slice_axis(build.apply(ops.Put((0,), "add" if adds else "maximum"), start, terms, places), 0, 0, bags)


@imports("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Node,
    indices: Node,
    offsets: Node,
    _: bool = False,
    mode: int = _SUM,
    __: bool = False,
    weights: Node | None = None,
    ___: bool = False,
    padding: int | None = None,
    *,
    result: list[TensorType],
) -> list[Any]:
    """The other results serve only the backward pass."""
    rows, bags = take(table, 0, indices), result[0].shape[0]
    rows = binary("mul", rows, with_axis(weights, 1)) if weights else rows
    if padding is not None and padding >= 0:
        is_kept = with_axis(binary("ne", indices, padding), 1)
        rows = build.where(is_kept, rows, -math.inf if mode == _MAX else 0)
        counts = _combined(build.cast(is_kept, rows.dtype), offsets, bags, adds=True)
    else:
        edges = build.concat([offsets, with_axis(tensor(indices.shape[0], offsets.dtype), 0)], 0)
        counts = with_axis(build.cast(sub(*(build.slice_axis(edges, 0, at, bags) for at in (1, 0))), rows.dtype), 1)
    total = _combined(rows, offsets, bags, adds=mode != _MAX)
    if mode == _MEAN:
        total = binary("div", total, build.clamp(counts, 1))
    elif mode == _MAX:
        total = build.where(binary("gt", counts, 0), total, 0)
    return [total, *(build.broadcast(build.constant(0, type.dtype), type.shape) for type in result[1:])]
