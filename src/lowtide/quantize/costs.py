"""A rough cost of running each operation, in passes over one 8-bit element. It only has to rank repairs."""

from __future__ import annotations

import math

from lowtide.ir import Node, ops
from lowtide.ir.types import FLOAT32, DType
from lowtide.quantize.formats import Formats
from lowtide.quantize.roles import PRODUCTS, is_depthwise, is_layer, weights_of

_PRODUCTS_PER_PASS = 32
_DEPTHWISE_PRODUCTS_PER_PASS = 4
_DENSE_FLOAT_PENALTY, _OTHER_FLOAT_PENALTY = 2.0, 0.7  # what floats add, as a share of the cost in 8 bits
_CALL = 20_000  # what any call costs, beside which a tiny model has time to spare
FLOAT_PASS = 2  # over a float tensor, such as to scale or convert it


class Costs:
    def __init__(self, formats: Formats, sizes: dict[Node, int]) -> None:
        self.formats, self.sizes = formats, sizes
        self.fuses = formats.scheme.constraints.fuses
        computing = (node for node in formats.graph.operations if not isinstance(node.op, ops.Reshape | ops.Cast))
        self.total = _CALL + sum(map(self._running, computing))

    def widening(self, head: Node, dtype: DType) -> float:
        formats = self.formats
        nodes = [*formats.groups[head], *formats.readers(head)]
        # A layer's products depend on what it reads. Only a target with one format for each operation says otherwise.
        if is_layer(head) and (self.fuses or dtype != FLOAT32):
            nodes.remove(head)
        if self.fuses:  # where a depthwise layer computes in float anyway
            nodes = [node for node in nodes if is_layer(node) and not is_depthwise(node)]
        nodes = list(filter(formats.is_integer, nodes))
        if dtype != FLOAT32:
            return sum(map(self._running, nodes)) + self.sizes[head]
        penalties = (self._rows_penalty(it) if formats.can_round_rows(it) else self._float_penalty(it) for it in nodes)
        return sum(penalties) + self.sizes[head] * (0.5 if self.fuses else 1)

    def widening_weights(self, node: Node) -> float:
        is_free = self.fuses and is_depthwise(node)
        has_integer_products = self.formats.is_integer(node) or self.formats.can_round_rows(node)
        slower = self._float_penalty(node) if has_integer_products and not is_free else 0
        return slower + weights_of(node).data.size * (not is_free) + 1

    def _rows_penalty(self, node: Node) -> float:
        return self.sizes[node.inputs[0]] + self.sizes[node] / 2

    def _float_penalty(self, node: Node) -> float:
        is_dense = isinstance(node.op, PRODUCTS) and not is_depthwise(node)
        return self._running(node) * (_DENSE_FLOAT_PENALTY if is_dense else _OTHER_FLOAT_PENALTY)

    def _running(self, node: Node) -> float:
        size = self.sizes[node]
        if isinstance(node.op, PRODUCTS):
            weight = node.inputs[1].type.max_sizes
            depth = weight[-2] if isinstance(node.op, ops.MatMul) else math.prod(weight[1:])
            return size * (1 + depth / (_DEPTHWISE_PRODUCTS_PER_PASS if is_depthwise(node) else _PRODUCTS_PER_PASS))
        if isinstance(node.op, ops.Reshape | ops.Clamp) or (self.fuses and isinstance(node.op, ops.Elementwise)):
            return 0
        return max([size, *(self.sizes[source] for source in node.inputs if not source.is_constant)])
