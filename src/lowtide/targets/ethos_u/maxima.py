"""Maxima over the last axis, as in a softmax. The NPU pools across positions, so Vela would use one channel."""

from __future__ import annotations

from lowtide.ir.types import INT8, INT16
from lowtide.targets.tosa.tensors import MAX_AXIS, Tensor, reduce, reshape, transpose

_FEWEST = 8  # rows, and cells in each, that repay a transpose


def rows_as_channels(tensor: Tensor) -> Tensor:
    if tensor.operator != "REDUCE_MAX" or tensor.dtype not in (INT8, INT16):
        return tensor
    (x,), rows = tensor.inputs, tensor.size
    cells = x.shape[-1]
    if tensor.attributes["axis"] != x.rank - 1 or min(rows, cells) < _FEWEST or max(rows, cells) > MAX_AXIS:
        return tensor
    columns = reshape(transpose(reshape(x, (rows, cells)), (1, 0)), (1, cells, rows))
    return reshape(reduce("REDUCE_MAX", columns, [1]), tensor.shape)
