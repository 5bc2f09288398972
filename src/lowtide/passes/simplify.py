"""Rewrites that leave less work for every target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from lowtide.ir import Adaptive, Graph, Node, Sliding, Window, build, ops
from lowtide.ir.dims import Dim
from lowtide.ir.rewrite import Rewriter

IsShared = Callable[[Node], bool]


def simplify(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    return rewriter.run([partial(fold_affine_after, rewriter.is_shared), plain_windows])


def fold_affine_after(is_shared: IsShared, node: Node) -> Node | None:
    if not (isinstance(node.op, ops.Binary) and node.op.function in ("mul", "add")):
        return None
    layer, factor = node.inputs
    if not isinstance(layer.op, ops.Conv | ops.Linear) or is_shared(layer) or layer.type != node.type or node.quant:
        return None
    x, weight, *bias = layer.inputs
    axis = layer.op.channel_axis if isinstance(layer.op, ops.Conv) else layer.rank - 1
    if (
        not all(n.is_constant and not n.quant for n in (factor, weight, *bias))
        or factor.shape[axis] != factor.type.size
    ):
        return None
    values = np.broadcast_to(factor.data.reshape(-1), weight.type.sizes[:1])
    if node.op.function == "add":
        return Node(
            layer.op, [x, weight, build.constant(values + bias[0].data if bias else values)], origin=layer.origin
        )
    scaled = [build.constant(n.data * ops.along(values, 0, n.rank)) for n in (weight, *bias)]
    return Node(layer.op, [x, *scaled], origin=layer.origin)


def plain_windows(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Pool):
        return None
    (x,) = node.inputs
    windows = {axis: _plain(w, x.shape[axis]) for axis, w in enumerate(node.op.windows) if w}
    windows = {axis: w for axis, w in windows.items() if not (isinstance(w, Sliding) and w.is_identity)}
    if node.op.divisor is None and all(w in (Adaptive(1), Sliding(x.type.max_sizes[a])) for a, w in windows.items()):
        return build.reduce("max" if node.op.kind == "max" else "mean", x, list(windows), node.quant)
    if not windows:
        return build.binary("div", x, node.op.divisor or 1, node.quant)
    new = build.pool(node.op.kind, x, windows, node.op.divisor, node.quant)
    return None if new.op == node.op else new


def _plain(window: Window, length: Dim) -> Window:
    if not isinstance(length, int):
        return window
    if isinstance(window, Adaptive):
        return window.as_sliding(length) or window
    window = window.trimmed(length)
    return replace(window, stride=1) if window.output_size(length) == 1 and window.overhang(length) >= 0 else window
