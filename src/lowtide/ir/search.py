"""Binary search, as one lookup for each halving."""

from __future__ import annotations

from lowtide.ir import build, ops
from lowtide.ir.dims import upper_bound
from lowtide.ir.graph import Node
from lowtide.ir.types import INT32


def search(table: Node, values: Node, *, right: bool) -> Node:
    """How many cells of a sorted table's last axis are below each value, or with `right`, not above it. As int32.

    The other axes are alike. It probes the same cells as PyTorch, so the two agree even on NaN and unsorted tables.
    """
    axis = table.rank - 1
    length = table.shape[axis]
    table = build.pad(table, {axis: (0, 1)})  # a search that has ended may probe this cell, and ignores it
    low = build.broadcast(build.constant(0, INT32), values.shape)
    high = build.broadcast(build.cast(build.number(length), INT32), values.shape)
    for _ in range(upper_bound(length).bit_length()):
        middle = build.binary("right_shift", build.binary("add", low, high), 1)
        is_past = build.binary("gt" if right else "ge", build.apply(ops.Gather(axis), table, middle), values)
        following = build.binary("minimum", build.binary("add", middle, 1), high)
        low, high = build.where(is_past, low, following), build.where(is_past, middle, high)
    return low
