"""Building the nodes that read a `BlockMatrix`, and taking them apart."""

from __future__ import annotations

from lowtide.ir import build, ops
from lowtide.ir.blocks import BlockMatrix
from lowtide.ir.graph import Node
from lowtide.ir.types import FLOAT32


class PackedWeights:
    """A matrix as constants, which every node that is built from it shares."""

    def __init__(self, matrix: BlockMatrix) -> None:
        self.matrix = matrix
        has_units, has_offsets = matrix.units is not None, matrix.offsets is not None
        self._fields = matrix.bits, matrix.depth, matrix.block, has_units, has_offsets, matrix.is_rotated
        self._parts = [build.constant(part) for part in matrix.parts]

    def linear(self, x: Node, bias: Node | None = None, rounding: int = 0) -> Node:
        """The layer, in the dtype of `x`."""
        op = ops.PackedLinear(*self._fields, min(rounding, self.matrix.depth))
        biases = [build.cast(bias, FLOAT32)] if bias and bias.is_constant else []
        result = Node(op, [build.cast(x, FLOAT32), *self._parts, *biases])
        if bias and not biases:
            result = build.binary("add", result, build.cast(bias, FLOAT32))
        return build.cast(result, x.type.real.dtype)

    def take(self, indices: Node) -> Node:
        return build.apply(ops.PackedTake(*self._fields), indices, *self._parts)


def matrix_of(node: Node) -> BlockMatrix:
    assert isinstance(node.op, ops.Packed)
    return node.op.matrix(*(part.data for part in node.inputs[1:]))


def bias_of(node: Node) -> Node | None:
    assert isinstance(node.op, ops.PackedLinear)
    return next(iter(node.inputs[1 + node.op.parts :]), None)
