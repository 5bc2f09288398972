"""Other forms of a laid-out operation that give the same integers, and are quicker for some layers on some NPUs."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from lowtide.ir import Graph, Node, Origin, Quant, build, ops
from lowtide.ir.rewrite import Rule, transform, try_rule
from lowtide.ir.types import INT8, INT16

_SHALLOW = 32  # up to so many input channels, Vela has a U85 work on several cells of a kernel at once
_MOST_PIXELS = 4


def rescale_as_product(node: Node) -> Node | None:
    """Vela gives a lone rescale to the pooling unit. A product with ones goes to the elementwise one."""
    if not node.quant or not all(x.quant and x.rank and x.shape[-1] != 1 and not x.is_constant for x in node.inputs):
        return None
    dtypes = {x.dtype for x in node.inputs}
    if isinstance(node.op, ops.Cast) and {*dtypes, node.dtype} <= {INT8, INT16}:
        return _times_ones(node.inputs[0], node.quant)
    if node.op == ops.Binary("mul") and dtypes == {INT8, INT16}:  # the narrow factor is rescaled on the way
        wide = (_times_ones(x, Quant(INT16, x.quant.scales)) if x.quant and x.dtype == INT8 else x for x in node.inputs)
        return node.with_inputs(list(wide))
    return None


def _times_ones(x: Node, quant: Quant) -> Node:
    """A vector of them, since a product with one number is emitted as a rescale."""
    return build.binary("mul", x, build.constant(np.ones(x.type.sizes[-1]), quant=Quant(x.dtype, (1.0,))), quant)


def pixels_as_channels(node: Node) -> Node | None:
    """A 1x1 kernel has no further cells to work on. With neighbouring pixels as channels, the layer is deep enough."""
    op = node.op
    if not isinstance(op, ops.Conv) or op.groups > 1 or not all(window.is_identity for window in op.windows):
        return None
    x, weight, *bias = node.inputs
    if x.rank != 4 or x.dtype != INT8 or not op.channels_last or not weight.quant:
        return None
    batch, height, width, channels = x.type.sizes
    pixels = _SHALLOW // channels + 1
    pixels = next((count for count in range(pixels, _MOST_PIXELS + 1) if width % count == 0), 1)
    if pixels == 1 or weight.quant.zero_point:
        return None
    blocks = np.kron(np.eye(pixels, dtype=INT8), weight.data[:, 0, 0])
    parameters = [_repeated(weight, blocks[:, None, None], pixels)]
    parameters += [_repeated(source, np.tile(source.data, pixels), pixels) for source in bias]
    folded = build.reshape(x, (batch, height, width // pixels, pixels * channels))
    return build.reshape(Node(op, [folded, *parameters], node.quant), node.shape)


def _repeated(parameter: Node, values: np.ndarray, times: int) -> Node:
    """`values` are for `times` as many outputs as the parameter has."""
    quant = parameter.quant
    if quant and quant.axis is not None:
        quant = replace(quant, scales=quant.scales * times)
    return build.constant(values, quant=quant)


def varied(graph: Graph, rules: Sequence[Rule], layers: Container[Origin]) -> Graph:
    """The graph with the other form of each operation of these layers."""
    unfolded: set[Node] = set()

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        node = node.with_inputs(inputs)
        if isinstance(node.op, ops.Unary | ops.Clamp) and inputs[0] in unfolded:  # so that Vela still fuses it
            other: Node | None = build.reshape(node.with_inputs(inputs[0].inputs), node.shape)
        else:
            other = next(filter(None, (try_rule(rule, node) for rule in rules if node.origin in layers)), None)
        if other and isinstance(other.op, ops.Reshape):
            unfolded.add(other)
        return other or node

    return transform(graph, rebuild)
