"""Slices of more axes than the NPU has."""

from __future__ import annotations

import math

from lowtide.ir import Node, build, ops
from lowtide.ir.dims import static
from lowtide.passes.decompose.ranks import around
from lowtide.targets.ethos_u.workarounds import NPU_RANK
from lowtide.targets.tosa.tensors import MAX_AXIS

_AXES_OF_A_COMMAND = 3


def merge_sliced_axes(node: Node) -> Node | None:
    """Vela takes a command for each place along the leading axes, as for each token of a query, a key and a value."""
    if not isinstance(node.op, ops.Slice) or node.rank <= NPU_RANK or set(node.op.steps) != {1}:
        return None
    (x,) = node.inputs
    cut = [axis for axis in range(x.rank) if node.shape[axis] != x.shape[axis]]
    if len(cut) != 1 or math.prod(node.type.sizes[:-_AXES_OF_A_COMMAND]) == 1:
        return None
    outer, length, inner = map(static, around(x.shape, cut[0]))
    if max(outer, length * inner) > MAX_AXIS:
        return None
    start, size = (static(it[cut[0]]) * inner for it in (node.op.starts, node.op.sizes))
    return build.reshape(build.slice_axis(build.reshape(x, (outer, length * inner)), 1, start, size), node.shape)
