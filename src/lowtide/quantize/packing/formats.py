"""Which weights are packed, and in what format."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from lowtide.ir import Graph, Node, ops, topological
from lowtide.ir.blocks import ACTIVATION_BLOCK, ROTATION
from lowtide.ir.types import BFLOAT16, FLOAT32, FLOAT64, INT8, UINT8, DType
from lowtide.quantize.options import Scheme
from lowtide.quantize.roles import PRODUCTS, function_of

BITS = {"w8": 8, "w4": 4}  # of each precision

_SHORTEST_ROW = 16  # a shorter one holds coordinates or the like, and its scales would outweigh what it saves
_LEAST_VOCABULARY = 4096
# The most of a model's weights that may have 8 bits in `w4`, in each kind of layer that suffers most.
_VOCABULARY_SHARE = 3 / 4
_SMALL_SHARE = 1 / 16
_SPECTRAL_PRODUCTS = 2
_OF_MAGNITUDES = ("log", "log1p", "add", "mul", "div", "abs", "sqrt", "pow", "maximum")
_KEEP_MAGNITUDES = ops.Movement | ops.Cast | ops.Clamp | ops.Reduce


@dataclass(frozen=True)
class BlockFormat:
    """Scales of an integer dtype count a unit of their row. `rounding` is the block of the activations."""

    bits: int
    block: int
    scale_dtype: DType
    rounding: int
    is_rotated: bool = False

    @property
    def limits(self) -> tuple[int, int]:
        """Of the steps. Instructions for bytes may not take -128."""
        return (-127, 127) if self.bits == 8 else (-8, 7)


def packable_weights(node: Node) -> Node | None:
    """The float matrix of a linear layer or of an embedding."""
    if not (isinstance(node.op, ops.Linear) or node.op == ops.Take(0)):
        return None
    weights = node.inputs[isinstance(node.op, ops.Linear)]
    is_matrix = weights.is_constant and weights.rank == 2 and weights.type.is_float and weights.dtype != FLOAT64
    return weights if is_matrix and weights.data.size and weights.data.shape[1] >= _SHORTEST_ROW else None


def needing_floats(graph: Graph) -> set[Node]:
    """Operations whose constants are not learned weights, and whose small values matter as much as their large ones.

    They are the filters and the transform of a spectrogram, which lead to a logarithm, and what indexes a table that
    is no embedding, such as a mask or the rotations for each position.
    """
    found = {node for node in graph.operations if node.op == ops.Take(0) and ".index" in node.origin.operator}
    allowed: dict[Node, int] = {}  # how many more products may lie behind each tensor
    for node in reversed(graph.operations):
        is_product = isinstance(node.op, PRODUCTS)
        left = _SPECTRAL_PRODUCTS if function_of(node) in ("log", "log1p") else allowed.get(node, 0)
        if left and (is_product or function_of(node) in _OF_MAGNITUDES or isinstance(node.op, _KEEP_MAGNITUDES)):
            found |= {node} if is_product else set()
            allowed |= {source: max(allowed.get(source, 0), left - is_product) for source in node.inputs}
    return found


def choose_formats(graph: Graph, readers: Mapping[Node, Sequence[Node]], scheme: Scheme) -> dict[Node, BlockFormat]:
    """`readers` has the layers and the lookups of each matrix."""
    wide = _sensitive(graph, readers) if BITS[scheme.precision] == 4 else set()
    return {
        weights: _format(
            weights.data.shape[1], scheme, is_sensitive=weights in wide, is_layer=any(map(_is_layer, nodes))
        )
        for weights, nodes in readers.items()
    }


def _is_layer(reader: Node) -> bool:
    return isinstance(reader.op, ops.Linear)


def _format(depth: int, scheme: Scheme, *, is_sensitive: bool, is_layer: bool) -> BlockFormat:
    bits, block = BITS[scheme.precision], min(ACTIVATION_BLOCK, depth)
    # At 8 bits, the outliers among the activations would cause most of the error. At 4, rotating adds error.
    is_rotated = is_layer and depth % ROTATION == 0
    if scheme.constraints.plain_blocks:
        if bits == 4 and not is_sensitive and depth % ACTIVATION_BLOCK == 0:
            return BlockFormat(4, block, BFLOAT16, depth)
        return BlockFormat(8, depth, FLOAT32, depth, is_rotated)
    if is_sensitive:  # beside the 4-bit layers, its error is small without blocks
        return BlockFormat(8, depth, FLOAT32, block)
    if bits == 4:  # a signed scale gives a block's largest weight the step of -8, which has no opposite
        return BlockFormat(4, block, INT8, block)
    return BlockFormat(8, block, UINT8, block, is_rotated)


def _sensitive(graph: Graph, readers: Mapping[Node, Sequence[Node]]) -> set[Node]:
    """A language model's output layer, whose errors nothing averages, attention's values, and tables of positions."""
    layers = {node: weights for weights, nodes in readers.items() for node in filter(_is_layer, nodes)}
    hidden = set(topological(node.inputs[0] for node in layers))
    last = {weights for node, weights in layers.items() if node not in hidden}
    vocabularies = {weights for weights in last if len(weights.data) >= _LEAST_VOCABULARY}
    values = {weights for node, weights in layers.items() if _is_attended_to(graph, node)}
    tables = {weights for weights in readers.keys() - layers.values() if len(weights.data) < _LEAST_VOCABULARY}

    def size(matrices: Collection[Node]) -> int:
        return sum(weights.data.size for weights in matrices)

    kinds = [(vocabularies, _VOCABULARY_SHARE), (values, _SMALL_SHARE), (tables, _SMALL_SHARE)]
    return {weights for kind, share in kinds if size(kind) <= share * size(readers) for weights in kind}


def _is_attended_to(graph: Graph, layer: Node) -> bool:
    """Whether its results are only moved or cached on their way to being the right operand of a product."""
    waiting, seen = [layer], {layer}
    while waiting:
        node = waiting.pop()
        for user in graph.users.get(node, ()):
            if isinstance(user.op, ops.MatMul) and user.inputs[1] is node:
                return True
            if isinstance(user.op, ops.Movement | ops.Put | ops.Cast) and user not in seen:
                seen.add(user)
                waiting.append(user)
    return False
