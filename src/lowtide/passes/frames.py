"""A camera's uint8 frame, for targets that can convert one but have no other operator for it."""

from __future__ import annotations

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.rewrite import rewrite
from lowtide.ir.types import UINT8

_FEW_CHANNELS = 4


def reads_pixels(node: Node) -> bool:
    """Whether it converts plain uint8 numbers to real ones, which may be quantized."""
    if not isinstance(node.op, ops.Cast) or not node.type.real.is_float:
        return False
    return node.inputs[0].dtype == UINT8 and not node.inputs[0].quant


def convert_pixels_first(graph: Graph, *, quantizes: bool) -> Graph:
    """Whatever permutes, crops or pads a frame then works on the converted values.

    A target that `quantizes` pixels does so in one step, where another makes floats of them first.
    """
    return rewrite(rewrite(graph, [_quantize_at_once]) if quantizes else graph, [_convert_before_moving])


def _quantize_at_once(node: Node) -> Node | None:
    if not (isinstance(node.op, ops.Cast) and node.quant and reads_pixels(real := node.inputs[0])) or real.quant:
        return None
    return Node(node.op, real.inputs, node.quant, real.origin)


def _convert_before_moving(node: Node) -> Node | None:
    if not reads_pixels(node):
        return None
    (moved,) = node.inputs
    if not isinstance(moved.op, ops.Transpose | ops.Reshape | ops.Slice | ops.Pad | ops.Take):
        return None
    if isinstance(moved.op, ops.Take) and not moved.inputs[1].is_constant:  # a table is better converted row by row
        return None
    return Node(moved.op, [node.with_inputs(moved.inputs[:1]), *moved.inputs[1:]], origin=moved.origin)


def shift_whole_rows(node: Node) -> Node | None:
    """Add a number for each colour along whole rows. Vector units would otherwise work on three values at a time."""
    if node.op != ops.Binary("add") or node.rank != 4 or not node.type.is_static:
        return None
    (x, shift), (batch, height, width, channels) = node.inputs, node.type.sizes
    is_per_colour = shift.is_constant and shift.shape == (1, 1, 1, channels) and 1 < channels <= _FEW_CHANNELS
    if not (is_per_colour and reads_pixels(x)) or width == 1 or x.shape != node.shape:
        return None
    row = build.reshape(build.broadcast(shift, (1, 1, width, channels)), (1, 1, 1, width * channels))
    rows = build.reshape(x, (batch, 1, height, width * channels))
    return build.reshape(build.binary("add", rows, row, node.quant), node.shape)
