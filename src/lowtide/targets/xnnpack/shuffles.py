"""A pixel shuffle between convolutions, as one transpose where it would be three."""

from __future__ import annotations

from lowtide.ir import Node, build, ops
from lowtide.ir.dims import exact_quotient


def _follows_convolution(x: Node) -> bool:
    while isinstance(x.op, ops.Elementwise):
        x = next((source for source in x.inputs if source.shape == x.shape), x.inputs[0])
    return isinstance(x.op, ops.Conv)


def shuffle_channels_last(node: Node) -> Node | None:
    """The first and the last transpose then cancel with those of the layers beside it."""
    if not isinstance(node.op, ops.Reshape) or not isinstance(op := node.inputs[0].op, ops.Transpose):
        return None
    (split,) = node.inputs[0].inputs
    if not isinstance(split.op, ops.Reshape) or split.rank < 5 or not node.rank == split.inputs[0].rank == 4:
        return None
    (x,), first = split.inputs, split.rank - 4
    (batch, channels, height, width), (down, across) = x.shape, split.shape[first : first + 2]
    is_shuffle = op.order == (*range(first), first + 2, first, first + 3, first + 1) and split.shape[-2:] == x.shape[2:]
    if not is_shuffle or not _follows_convolution(x) or any(it.quant != x.quant for it in (split, *node.inputs, node)):
        return None
    kept = exact_quotient(channels, down * across)
    if kept is None or node.shape != (batch, kept, height * down, width * across):
        return None
    order = ops.channels_last_order(4)
    cells = build.reshape(build.transpose(x, order), (batch * height, width, kept, down, across))
    image = build.reshape(build.transpose(cells, (0, 3, 1, 4, 2)), ops.reorder(node.shape, order))
    return build.transpose(image, ops.inverse(order))
