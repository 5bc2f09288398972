"""Turning the layers that read quantized weights into packed ones."""

from __future__ import annotations

from collections.abc import Hashable

from lowtide.frontend.packed.blocks import Blocks
from lowtide.frontend.packed.notes import Note, Weights, behind, note_behind, unnoted
from lowtide.ir import Graph, Node, build, ops, topological
from lowtide.ir.blocks import ACTIVATION_BLOCK, BlockMatrix
from lowtide.ir.contents import Contents
from lowtide.ir.control import throughout
from lowtide.ir.dims import Shape, product
from lowtide.ir.packed import PackedWeights
from lowtide.ir.rewrite import transform
from lowtide.ir.types import FLOAT32

_BYTES, _NIBBLES = (-128, 127), (-8, 7)
_MUL, _SUB = ops.Binary("mul"), ops.Binary("sub")


def pack_layers(graph: Graph) -> Graph:
    """What is left of the notes becomes the arithmetic that PyTorch would do."""
    return throughout(graph, _with_packed_layers)


def _with_packed_layers(graph: Graph) -> Graph:
    is_static = any(node.quant for node in graph.operations)  # then its weights are for the layers on integers
    if not any(isinstance(node.op, Note | Weights) or (node.quant and not is_static) for node in graph.nodes):
        return graph
    packer = _Packer(is_static=is_static)
    new: dict[Node, Node] = {}

    def packed(node: Node, inputs: list[Node]) -> Node:
        new[node] = packer.replacement(node, new) or node.with_inputs(inputs)
        return new[node]

    return transform(transform(graph, packed), _without_notes)


def _without_notes(node: Node, inputs: list[Node]) -> Node:
    match node.op:
        case Note():
            return inputs[0]
        case Weights(values, type):
            return values if isinstance(values, Node) else build.constant(values.real(), type.dtype)
    return node if tuple(inputs) == node.inputs else build.apply(node.op, *inputs, quant=node.quant)


def _untransposed(x: Node) -> Node | None:
    """The matrix that `x` is the transpose of, if it has any number of leading axes of size 1."""
    source = behind(x)
    is_transposed = source.op == ops.Transpose((1, 0)) and source.shape == x.shape[-2:] and _keeps_values(x, source)
    return source.inputs[0] if is_transposed and product(x.shape[:-2]) == 1 else None


def _keeps_values(x: Node, source: Node) -> bool:
    return x is source or ((x.type.is_float or x.dtype == x.inputs[0].dtype) and _keeps_values(x.inputs[0], source))


def _dynamic_product(node: Node) -> tuple[Node, Node] | None:
    """The rows and the int8 matrix whose product the node is, as torchao's `Int8Tensor` spells it.

    That is `(steps @ matrix.T) * scale`, less a term for any zero point, and with the steps made unsigned for a time on
    some processors.
    """

    def reads(x: Node, source: Node) -> bool:
        return source in topological([x], known=[rows])

    scaled = behind(node.inputs[0]) if node.op == _SUB else node
    if scaled.op != _MUL or not (chosen := note_behind(scaled.inputs[1], "chosen")):
        return None
    sums, rows = behind(scaled.inputs[0]), chosen.inputs[1]
    if not (products := note_behind(sums.inputs[0] if sums.op == _SUB else sums, "product")):
        return None
    left, matrix = behind(products.inputs[1]), products.inputs[2].inputs[0]
    is_unsigned = left.op == ops.Binary("add")
    steps = note_behind(left.inputs[0] if is_unsigned else left, "steps")
    if not steps or steps.inputs[1] is not rows or is_unsigned != (sums.op == _SUB):
        return None
    is_symmetric = not any(it.op == _SUB for it in topological([steps], known=[rows]))
    is_complete = is_symmetric if node is scaled else not is_symmetric and reads(node.inputs[1], matrix)
    return (rows, matrix) if is_complete else None


class _Packer:
    """Equal matrices get the same constants, so that a tied table is in memory once."""

    def __init__(self, *, is_static: bool) -> None:
        self._is_static = is_static
        self._contents = Contents()
        self._packed: dict[Hashable, PackedWeights] = {}

    def replacement(self, node: Node, new: dict[Node, Node]) -> Node | None:
        """`new` has what each earlier node has become."""
        if found := _dynamic_product(node):
            rows = build.reshape(new[found[0]], (node.shape[0], found[0].shape[-1]))
            return self._linear(node, rows, found[1], rounds=True)
        if node.op == ops.Take(0) and node.type.is_float and not self._is_static:
            weights = self._weights(node.inputs[0])
            return build.cast(weights.take(new[node.inputs[1]]), node.dtype) if weights else None
        if not isinstance(node.op, ops.Linear | ops.MatMul):
            return None
        x, right, *bias = node.inputs
        if not (matrix := right if isinstance(node.op, ops.Linear) else _untransposed(right)):
            return None
        if rounded := note_behind(x, "rounded"):
            rows = build.reshape(new[rounded.inputs[1]], x.shape)
            return self._linear(node, rows, matrix, *(new[it] for it in bias), rounds=True)
        return None if self._is_static else self._linear(node, new[x], matrix, *(new[it] for it in bias), rounds=False)

    def _linear(self, node: Node, x: Node, matrix: Node, bias: Node | None = None, *, rounds: bool) -> Node | None:
        if not (weights := self._weights(matrix)):
            return None
        block, depth = weights.matrix.block, weights.matrix.depth
        rounding = ACTIVATION_BLOCK if block == depth or block % ACTIVATION_BLOCK == 0 else depth
        return build.cast(weights.linear(build.cast(x, FLOAT32), bias, rounding * rounds), node.dtype)

    def _weights(self, x: Node) -> PackedWeights | None:
        if not (matrix := _matrix(x)):
            return None
        key = (matrix.bits, matrix.depth, matrix.block, *((it.dtype, self._contents.key(it)) for it in matrix.parts))
        return self._packed.setdefault(key, PackedWeights(matrix))


def _spelled_out(real: Node, shape: Shape) -> BlockMatrix | None:
    """`(steps - zero_point) * scale`, as `run_decompositions` leaves it, in rows or in rows of blocks."""
    shifted, scale = real.inputs
    steps, *zeros = shifted.inputs if shifted.op == _SUB else (shifted,)
    integers = note_behind(steps, "integers")
    if not integers or integers.shape != shape or steps.shape != real.shape or not _keeps_values(steps, integers):
        return None
    parameters = [unnoted(behind(it)) for it in (scale, *zeros)]
    per_block = (*real.shape[:-1], 1)
    if real.shape[0] != shape[0] or not all(it.shape == per_block for it in (scale, *zeros)):
        return None
    values = (constant := integers.inputs[0]).data
    limits = _NIBBLES if _NIBBLES[0] <= values.min(initial=0) <= values.max(initial=0) <= _NIBBLES[1] else _BYTES
    return Blocks(shape, (1, real.shape[-1])).matrix(constant, parameters[0], parameters[1] if zeros else None, limits)


def _matrix(x: Node) -> BlockMatrix | None:
    source = behind(x)
    if not _keeps_values(x, source) or (source.shape != x.shape and source.op != _MUL):
        return None
    if source.op == _MUL:
        return _spelled_out(source, x.shape)
    if isinstance(source.op, Weights):
        return source.op.values if isinstance(source.op.values, BlockMatrix) else None
    if source.op == Note("integers"):
        return Blocks(x.shape, x.shape).matrix(source.inputs[0], 1.0, None, _BYTES)
    if not (source.is_constant and (quant := source.quant) and quant.axis in (None, 0) and source.data.size):
        return None
    blocks = Blocks(x.shape, x.shape if quant.axis is None else (1, *x.shape[1:]))
    return blocks.matrix(source, build.constant(quant.scales, FLOAT32), quant.zero_point, quant.limits)
