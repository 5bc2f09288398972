"""Choosing the microkernel of a convolution or a linear layer, and with it the format that its input is read in."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from lowtide.ir import Graph, Node, Sliding, ops
from lowtide.ir.dims import usual
from lowtide.ir.memory import ceil_div
from lowtide.ir.types import BFLOAT16, FLOAT32, INT8, INT16
from lowtide.kernels.machine.microkernel import LongSums, Microkernel
from lowtide.kernels.plan.balancing import product_cycles
from lowtide.kernels.plan.slim import slim_microkernels, spreads
from lowtide.kernels.plan.tiles import ProductShape, choose_tile
from lowtide.kernels.plan.unfolding import must_unfold, shares_lines, unfold_cycles
from lowtide.kernels.plan.winograd.choice import can_transform, winograd_cycles
from lowtide.kernels.plan.winograd.planes import plane_windows
from lowtide.kernels.processor import Processor

_MAX_INTEGER_TERMS = 1 << 16  # as many products of bytes as an int32 can sum
_MOVES = ops.Reshape | ops.Transpose | ops.Concat | ops.Slice
# Their kernels end in a formula, which stores in its view's format.
_STORE_ANY_FORMAT = (
    _MOVES | ops.Elementwise | ops.Conv | ops.Linear | ops.MatMul | ops.Pool | ops.Reduce | ops.Normalize
)


class _Layer(NamedTuple):
    """`sizes` are the output's on the `windows`' axes. The channels and columns are those of one group.

    A dynamic layer has its usual sizes.
    """

    images: int
    sizes: tuple[int, ...]
    windows: tuple[Sliding, ...]
    groups: int
    channels: int
    columns: int

    @property
    def rows(self) -> int:
        return self.images * math.prod(self.sizes)

    @property
    def terms(self) -> int:
        return self.channels * math.prod(window.size for window in self.windows)

    @property
    def run(self) -> int:
        """How many terms are consecutive."""
        joins_taps = self.windows and self.groups == 1 and self.windows[-1].dilation == 1
        return self.channels * (self.windows[-1].size if joins_taps else 1)

    @property
    def is_even(self) -> bool:
        is_one_line = self.rows == math.prod(self.sizes[-1:])
        return is_one_line or all(window.is_identity for window in self.windows)


def _merge_factor(groups: int, columns: int, lanes: int) -> int:
    """How many narrow groups to join so that they fill a vector."""
    return max(factor for factor in range(1, max(lanes // columns, 1) + 1) if groups % factor == 0)


def _layer(node: Node, lanes: int) -> _Layer:
    outputs, channels, *_ = node.inputs[1].type.sizes
    shape = list(map(usual, node.shape))
    if not isinstance(node.op, ops.Conv):
        return _Layer(math.prod(shape[:-1]), (), (), 1, channels, outputs)
    groups, (images, _, *sizes) = node.op.groups, shape
    factor = _merge_factor(groups, outputs // groups, lanes)
    return _Layer(
        images, tuple(sizes), node.op.windows, groups // factor, channels * factor, outputs // groups * factor
    )


def _has_int8_weights(node: Node) -> bool:
    weight = node.inputs[1]
    quant = weight.quant if weight.is_constant else None
    return bool(quant and quant.dtype == INT8 and quant.zero_point == 0 and quant.axis in (None, 0))


def multiplies_bytes(node: Node) -> bool:
    x, weight = node.inputs[:2]
    return (
        bool(x.quant)
        and x.dtype.itemsize == 1
        and _has_int8_weights(node)
        and weight.data[0].size <= _MAX_INTEGER_TERMS
    )


def _candidates(node: Node, processor: Processor) -> Iterator[Microkernel]:
    """Those that take the node's operands."""
    x, weight = node.inputs[:2]
    floats, *others = processor.microkernels
    if not weight.is_constant:
        yield floats
        return
    if multiplies_bytes(node):
        left = processor.isa.integer_microkernel.left
        yield from (it for it in others if it.left == left and not isinstance(it, LongSums))
        return
    yield floats
    if x.quant and _has_int8_weights(node) and x.dtype == INT16 and x.quant.zero_point == 0:
        words = (it for it in others if it.left == INT16 and it.depth > 1)
        yield from itertools.islice((it for it in words if weight.data[0].size <= it.most_wide_terms), 1)
    elif weight.dtype == BFLOAT16 and not (x.quant or node.quant):
        yield from (it for it in others if it.right == BFLOAT16)


@cache
def _cycles(layer: _Layer, microkernel: Microkernel, processor: Processor) -> float:
    rows, terms, run, model = layer.rows, layer.terms, layer.run, processor.model
    steps, copying = terms // run * ceil_div(run, microkernel.depth), 0.0
    if unfolds := must_unfold(microkernel, run, is_even=layer.is_even):
        moves_by_lines = layer.images == 1 and len(layer.windows) > 1 and layer.windows[0].stride == 1
        taps = layer.windows[0].size if moves_by_lines else 1
        lines = taps if shares_lines(microkernel, taps, terms) else 1
        steps = lines * ceil_div(terms // lines, microkernel.depth)
        copying = unfold_cycles(rows, terms // lines // run, run * microkernel.left.itemsize, processor)
        copying += model.call_cycles
    if rows < microkernel.heights[0] or (layer.groups > 1 and (unfolds or microkernel.needs_even_rows)):
        return math.inf
    if microkernel.left == BFLOAT16:
        copying += rows * layer.groups * layer.channels / microkernel.lanes / model.arithmetic_rate + model.call_cycles
    width = layer.sizes[-1] if layer.sizes else rows
    shape = ProductShape(rows, layer.columns, steps, width, is_even=layer.is_even or unfolds)
    slim = slim_microkernels(processor, microkernel, layer.columns, run)
    options = [choose_tile(model, it, shape._replace(steps=terms // it.depth)).cycles for it in slim]
    cycles = layer.groups * min([product_cycles(processor, microkernel, shape, terms // run), *options]) + copying
    if can_transform(microkernel) and layer.groups == 1 and 0 < len(layer.windows) <= 3:
        return min(cycles, _winograd_cycles(layer, microkernel, processor))
    return cycles


def _winograd_cycles(layer: _Layer, microkernel: Microkernel, processor: Processor) -> float:
    down, across = windows = plane_windows(layer.windows)
    height, width = layer.sizes[-2:] if len(layer.sizes) > 1 else (*layer.sizes, 1)
    planes = (layer.rows // (height * width), layer.columns, height, width)
    return winograd_cycles(processor, planes, layer.terms // (down.size * across.size), windows, microkernel)


def choose_microkernel(node: Node, processor: Processor) -> Microkernel:
    """The cheapest for a `Conv` or a `Linear`. It may then be used for Winograd's products."""
    candidates = list(_candidates(node, processor))
    if len(candidates) == 1:
        return candidates[0]
    layer = _layer(node, processor.isa.lanes)
    if isinstance(node.op, ops.Conv) and layer.groups < node.op.groups:  # joined groups have gaps between them
        candidates = [it for it in candidates if it.is_integer or it.has_plain_lanes]
    return min(candidates, key=lambda microkernel: _cycles(layer, microkernel, processor))


def merged_groups(node: Node, microkernel: Microkernel, processor: Processor) -> int:
    """How many are left once narrow ones are joined. A slim product fills its vectors with fewer columns."""
    layers = (_layer(node, microkernel.lanes // spread) for spread in (1, *spreads(processor, microkernel)))
    return min(layers, key=lambda layer: _cycles(layer, microkernel, processor)).groups


def read_in_bfloat16(graph: Graph, processor: Processor) -> set[Node]:
    """The float32 tensors that every reader rounds to bfloat16, so that they can be stored so."""
    found: set[Node] = set()

    def rounds(user: Node, node: Node) -> bool:
        if not isinstance(user.op, ops.Conv | ops.Linear):
            return isinstance(user.op, _MOVES) and user in found
        weight = user.inputs[1]
        may_round = weight.dtype == BFLOAT16 and node not in user.inputs[1:] and 0 not in (*user.shape, *weight.shape)
        is_depthwise = isinstance(user.op, ops.Conv) and weight.shape[1] == 1
        return may_round and not is_depthwise and choose_microkernel(user, processor).left == BFLOAT16

    for node in reversed(graph.operations):
        can_narrow = node.dtype == FLOAT32 and isinstance(node.op, _STORE_ANY_FORMAT) and node not in graph.outputs
        if can_narrow and all(rounds(user, node) for user in graph.users[node]):
            found.add(node)
    return found
