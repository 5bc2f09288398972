"""The forms in which an Ethos-U transposes quickly."""

from __future__ import annotations

import numpy as np

from lowtide.ir.ops import reorder
from lowtide.ir.types import INT8, INT16
from lowtide.passes.pooling.limits import UNLIMITED
from lowtide.targets.tosa.fixed_point import accumulator, rescale
from lowtide.targets.tosa.tensors import MAX_AXIS, MAX_RANK, Tensor, apply, constant, merged, reshape

_FEW_ROWS = 4
_LONGEST_ROW, _BLOCK = 256, 16  # of the channels that one convolution interleaves
_LONGEST_LAST_AXIS = 128


def shorten_middle_axis(tensor: Tensor) -> Tensor:
    """To rotate three axes, a U55 or U65 takes a command for each place along the middle one.

    That axis moves with a neighbour, so the two can share their cells in any other way.
    """
    if tensor.operator != "TRANSPOSE" or (order := tensor.attributes["perms"]) not in ([1, 2, 0], [2, 0, 1]):
        return tensor
    (x,), alone = tensor.inputs, 0 if order[0] == 1 else 2
    cells = x.size // x.shape[alone]
    middle = next((size for size in range(2, x.shape[1]) if cells % size == 0 and cells // size <= MAX_AXIS), None)
    if not middle:
        return tensor
    shape = (x.shape[0], middle, cells // middle) if alone == 0 else (cells // middle, middle, x.shape[2])
    return reshape(apply("TRANSPOSE", reshape(x, shape), shape=reorder(shape, order), perms=order), tensor.shape)


def quick_transpose(tensor: Tensor) -> Tensor:
    """A U85's own way is slow with a very short or a very long axis."""
    if tensor.operator != "TRANSPOSE":
        return tensor
    (x,) = tensor.inputs
    shape, order = merged(x.shape, tensor.attributes["perms"], UNLIMITED)
    rows, length = shape[-2:]
    if order in ([1, 0], [0, 2, 1]) and rows <= _FEW_ROWS and x.dtype in (INT8, INT16):
        block = length if length <= _LONGEST_ROW else _BLOCK
        if length % block == 0:
            return reshape(_interleaved(x, rows, length, block), tensor.shape)
    last = len(shape) - 1
    if order[-1] == last or length <= _LONGEST_LAST_AXIS or len(shape) == MAX_RANK:
        return tensor
    part = max(size for size in range(1, _LONGEST_LAST_AXIS + 1) if length % size == 0)
    shape = [*shape[:-1], length // part, part]
    order.insert(order.index(last) + 1, last + 1)
    return reshape(apply("TRANSPOSE", reshape(x, shape), shape=reorder(shape, order), perms=order), tensor.shape)


def _interleaved(x: Tensor, rows: int, length: int, block: int) -> Tensor:
    """Interleave each `rows` rows by a convolution whose weights each pick one cell."""
    groups = x.size // (rows * length)
    picks = np.eye(rows * block, dtype=INT8).reshape(-1, block, 1, rows).transpose(0, 3, 2, 1)
    wide = accumulator(x.dtype)
    operands = (constant(picks), constant(np.zeros(rows * block), wide), constant(0, x.dtype), constant(0, INT8))
    total = apply(
        "CONV2D",
        reshape(x, (1, groups * rows, length // block, block)),
        *operands,
        shape=(1, groups, length // block, rows * block),
        dtype=wide,
        pad=[0] * 4,
        stride=[rows if groups > 1 else 1, 1],
        dilation=[1, 1],
        local_bound=False,
        acc_type=wide,
    )
    return rescale(total, 1.0, x.dtype)
