"""The form that each TOSA operator is given for Vela: a quick one, and then one that it compiles rightly."""

from __future__ import annotations

import numpy as np

from lowtide.ir.types import INT8, INT16
from lowtide.targets.ethos_u import workarounds
from lowtide.targets.ethos_u.fences import with_inputs
from lowtide.targets.ethos_u.transposes import quick_transpose, shorten_middle_axis
from lowtide.targets.tosa.tensors import MAX_AXIS, Tensor, reduce, reshape, scalar, transpose

_FEWEST = 8  # rows, and cells in each, that repay a transpose


def for_u55(tensor: Tensor) -> Tensor:
    return workarounds.for_u55(shorten_middle_axis(_rows_as_channels(_single_factor(tensor))))


def for_u85(tensor: Tensor) -> Tensor:
    return workarounds.for_u85(quick_transpose(_rows_as_channels(_single_factor(tensor))))


def _single_factor(tensor: Tensor) -> Tensor:
    """The NPU holds one number in a register, and would read a vector of ones from memory."""
    if tensor.operator != "MUL" or tensor.inputs[0].shape != tensor.shape:
        return tensor
    x, factor = tensor.inputs[:2]
    ones = factor.inputs[0] if factor.operator == "RESCALE" else factor
    if ones.data is None or ones.size == 1 or not np.all(ones.data == 1) or factor.attributes.get("per_channel"):
        return tensor
    one = scalar(1, ones)
    return with_inputs(tensor, x, one if factor is ones else with_inputs(factor, one, shape=one.shape))


def _rows_as_channels(tensor: Tensor) -> Tensor:
    """For maxima over the last axis, as in a softmax. The NPU pools across positions, so Vela would use one channel."""
    if tensor.operator != "REDUCE_MAX" or tensor.dtype not in (INT8, INT16):
        return tensor
    (x,), rows = tensor.inputs, tensor.size
    cells = x.shape[-1]
    if tensor.attributes["axis"] != x.rank - 1 or min(rows, cells) < _FEWEST or max(rows, cells) > MAX_AXIS:
        return tensor
    columns = reshape(transpose(reshape(x, (rows, cells)), (1, 0)), (1, cells, rows))
    return reshape(reduce("REDUCE_MAX", columns, [1]), tensor.shape)
