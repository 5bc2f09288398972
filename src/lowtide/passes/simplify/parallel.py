"""Merging convolutions of one tensor whose results are added, as in RepVGG, MobileOne and FastViT."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowtide.ir import Graph, Node, Sliding, ops
from lowtide.ir.dims import static
from lowtide.ir.rewrite import Rewriter
from lowtide.ir.types import FLOAT32
from lowtide.passes.simplify import conditioning
from lowtide.passes.simplify.layers import IsShared, affine_of, fold_affine_after, has_float_constants, rebuilt

_SIGNS = {ops.Binary("add"): 1, ops.Binary("sub"): -1}


class _Term(NamedTuple):
    """An operand of a sum, as the weight and the bias of some convolution."""

    weight: np.ndarray
    bias: np.ndarray


def _can_merge(is_shared: IsShared, node: Node) -> bool:
    """Only in float32. A shortcut's large tap would leave the other taps too few bits in anything less."""
    if not (isinstance(node.op, ops.Conv) and has_float_constants(node) and node.inputs[1].dtype == FLOAT32):
        return False
    x, weight = node.inputs[:2]
    is_plain = not (node.op.channels_last or x.quant or is_shared(node) or is_shared(weight))
    return is_plain and not conditioning.cancels_exactly(weight.data)


def _taps_within(inner: Sliding, outer: Sliding) -> slice | None:
    """Those of the outer window that meet the same cells as the inner one's."""
    taps = range(-outer.pad[0], outer.span - outer.pad[0], outer.dilation)
    own = range(-inner.pad[0], inner.span - inner.pad[0], inner.dilation)
    if inner.stride != outer.stride or not all(cell in taps for cell in own):
        return None
    return slice(taps.index(own[0]), taps.index(own[-1]) + 1, max(inner.dilation // outer.dilation, 1))


def _spread(main: Node, term: _Term, windows: tuple[Sliding, ...]) -> _Term | None:
    """With zeros for the other taps of the main convolution. That one has no new taps, so a NaN reaches no further."""
    assert isinstance(main.op, ops.Conv)
    taps = list(map(_taps_within, windows, main.op.windows))
    if None in taps:
        return None
    weight = np.zeros(main.inputs[1].type.sizes, FLOAT32)
    weight[:, :, *taps] = term.weight
    return term._replace(weight=weight)


def _own_term(conv: Node) -> _Term:
    _, weight, *bias = conv.inputs
    return _Term(weight.data, bias[0].data if bias else np.zeros(len(weight.data), FLOAT32))


def _shortcut_term(main: Node, node: Node) -> _Term | None:
    """For the convolution's input itself, or its batch norm."""
    x, weight = main.inputs[:2]
    channels, depth = len(weight.data), static(weight.shape[1])
    scales, shifts = np.ones(channels, FLOAT32), np.zeros(channels, FLOAT32)
    if node is not x and (affine := affine_of(node, 1)) and not affine.scales:
        node, shifts = affine.source, affine.values
    if node is not x and (affine := affine_of(node, 1)) and affine.scales:
        node, scales = affine.source, affine.values
    if node is not x or conditioning.is_raw(x) or np.abs(shifts).max() > conditioning.LARGEST_OFFSET:
        return None
    diagonal = np.zeros((channels, depth), FLOAT32)
    diagonal[np.arange(channels), np.arange(channels) % depth] = scales
    points = (1,) * (main.rank - 2)
    return _spread(main, _Term(diagonal.reshape(channels, depth, *points), shifts), tuple(map(Sliding, points)))


def _other_term(is_shared: IsShared, main: Node, node: Node) -> _Term | None:
    if not (isinstance(node.op, ops.Conv) and node.inputs[0] is main.inputs[0]):
        return _shortcut_term(main, node)
    if _can_merge(is_shared, node) and node.inputs[1].shape[1] == main.inputs[1].shape[1]:
        return _spread(main, _own_term(node), node.op.windows)
    return None


@np.errstate(all="ignore")
def _merged(is_shared: IsShared, node: Node) -> Node | None:
    if node.op not in _SIGNS or node.quant or any(source.type != node.type for source in node.inputs):
        return None
    signed = list(zip(node.inputs, (1, _SIGNS[node.op]), strict=True))
    for (main, own_sign), (other, sign) in (signed, signed[::-1]):
        if _can_merge(is_shared, main) and (term := _other_term(is_shared, main, other)):
            weight, bias = (own_sign * own + sign * added for own, added in zip(_own_term(main), term, strict=True))
            return rebuilt(main, main.inputs[0], weight, bias)
    return None


def merge_parallel_convolutions(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    is_shared = rewriter.is_shared

    def rule(node: Node) -> Node | None:
        if isinstance(node.op, ops.Binary) and any(_can_merge(is_shared, source) for source in node.inputs):
            return _merged(is_shared, node) or fold_affine_after(is_shared, node)
        return None

    return rewriter.run([rule]) if any(map(rule, graph.operations)) else graph
