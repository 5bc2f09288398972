"""Arithmetic round those of XNNPACK's kernels that are wrong at the ends of their range, or that lose a NaN.

XNNPACK cannot compare or select, but its clamp keeps a NaN. The graph is laid out, and no rule sees the pieces.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lowtide.ir import Graph, Node, Sliding, build, ops
from lowtide.ir.build import add, clamp, div, mul, unary
from lowtide.ir.rewrite import transform
from lowtide.ir.types import FLOAT16, FLOAT32
from lowtide.passes.budget import can_afford
from lowtide.passes.masks import is_below_peak
from lowtide.passes.pooling.geometry import sliding_windows

_PRODUCTS_PER_CELL = 1500  # with this many for each cell that is watched, watching costs 2%
_SIGMOID_IS_FLAT = 128.0
_LARGE = 2.0**100  # the roots and the logarithm fail from 2 ** 126


def _nans_of(x: Node) -> Node:
    """NaN where `x` has one, and zero elsewhere. It is in float32, since the float16 clamp loses NaN."""
    return clamp(build.cast(x, FLOAT32), 0, 0)


def _factors(x: Node) -> tuple[Node, Node]:
    """Two numbers whose product is `x`. The second is 1 unless `x` is large."""
    return clamp(x, high=_LARGE), clamp(mul(x, 1 / _LARGE), low=1)


def _sqrt(x: Node) -> Node:
    """The square root kernel gives NaN for infinity, and the reciprocal one for zero."""
    part, excess = _factors(x)
    return div(unary("sqrt", part), unary("rsqrt", excess))


def _rsqrt(x: Node) -> Node:
    part, excess = _factors(x)
    return div(unary("rsqrt", excess), unary("sqrt", part))


def _log(x: Node) -> Node:
    """Without AVX-512, the kernel takes a NaN's bits for a number."""
    part, excess = _factors(x)
    return add(add(unary("log", part), unary("log", excess)), _nans_of(x))


def _exp(x: Node) -> Node:
    """The kernel overflows from 88.4, and gives zero for NaN."""
    root = unary("exp", mul(x, 0.5))
    return add(mul(root, root), _nans_of(x))


_GUARDED: dict[str, Callable[[Node], Node]] = {
    "sigmoid": lambda x: unary("sigmoid", clamp(x, -_SIGMOID_IS_FLAT, _SIGMOID_IS_FLAT)),
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "exp": _exp,
    "log": _log,
}


def guard_kernels(graph: Graph) -> Graph:
    costly = set(filter(_is_costly_to_watch, graph.operations))
    watched = costly if can_afford(graph, (node.inputs[0] for node in costly), _PRODUCTS_PER_CELL) else set()
    guarded = {node for node in graph.operations if node not in costly and _needs_guard(node, graph)}

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        new = node.with_inputs(inputs)
        return _with_nans(new) if node in watched else _guarded(new) if node in guarded else new

    return transform(graph, rebuild) if watched or guarded else graph


def _is_costly_to_watch(node: Node) -> bool:
    """Whether all that the node can lose is a NaN, and networks spend much of their time there."""
    if isinstance(node.op, ops.Clamp):
        return node.dtype == FLOAT16
    is_in_softmax = node.op == ops.Unary("exp") and is_below_peak(node.inputs[0])
    return node.type.is_float and (is_in_softmax or isinstance(node.op, ops.Pool))


def _with_nans(node: Node) -> Node:
    nans = _pooled_nans(node) if isinstance(node.op, ops.Pool) else _nans_of(node.inputs[0])
    return add(node, build.cast(nans, node.dtype))


def _needs_guard(node: Node, graph: Graph) -> bool:
    x = node.inputs[0]
    match node.op:
        # A convolution applies the clamp for free, unless others read it too, as in a SiLU. A clamp for each of those
        # would cost EfficientNet 6%, and matter only to results past 1e26.
        case ops.Unary("sigmoid") if isinstance(x.op, ops.Conv) and len(graph.users[x]) > 1:
            return False
        case ops.Unary(function) | ops.Binary(function):
            return node.type.is_float and function in (*_GUARDED, "maximum", "minimum")
    return False


def _guarded(node: Node) -> Node:
    if isinstance(node.op, ops.Unary):
        return build.cast(_GUARDED[node.op.function](build.cast(node.inputs[0], FLOAT32)), node.dtype)
    for x in node.inputs:  # a maximum or a minimum keeps the NaN of one operand only
        node = node if x.is_constant else add(node, build.cast(_nans_of(x), x.dtype))
    return node


def _pooled_nans(pool: Node) -> Node:
    """NaN for each window that holds one, and zero for the others."""
    assert isinstance(pool.op, ops.Pool)
    nans, windows = _nans_of(pool.inputs[0]), sliding_windows(pool)
    if all(window.dilation == 1 for window in windows.values()):
        return unary("sqrt", Node(replace(pool.op, kind="average"), [nans]))  # on x86 an average gives -inf for NaN
    down, across = (windows.get(axis, Sliding(1)) for axis in (1, 2))
    if not isinstance(channels := pool.shape[3], int):  # a convolution needs their number
        return build.scalar(0, nans)
    ones = build.constant(np.ones((channels, down.size, across.size, 1)), FLOAT32)
    return Node(ops.Conv((down, across), channels, channels_last=True), [nans, ones])
