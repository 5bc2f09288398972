"""Softmax and normalization of quantized tensors, with 16-bit tables and 32-bit sums inside."""

from __future__ import annotations

import math

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.types import INT16, INT32, Quant
from lowtide.targets.tosa.fixed_point import look_up, narrow, rescale, widen
from lowtide.targets.tosa.table import emits, is_quantized, missing, quant_of
from lowtide.targets.tosa.tensors import Inexpressible, Tensor, elementwise, reduce

_ONE = 1 << 15  # 1.0 in a 16-bit fraction
_EXP_RANGE = 12.0  # further below its peak than this, a score's exponential is zero in 16 bits
_MAX_CELLS = 1 << 15


def _cells(node: Node, x: Tensor, axes: tuple[int, ...]) -> int:
    if not is_quantized(node):
        raise missing(node)
    if (cells := math.prod(x.shape[axis] for axis in axes)) > _MAX_CELLS and isinstance(node.op, ops.Softmax):
        raise Inexpressible(f"a quantized softmax has at most {_MAX_CELLS} cells, and this one {cells}", "use fewer")
    return cells


def _wide(x: Tensor) -> Tensor:
    return rescale(x, 1.0, INT32)


def _shifted_right(x: Tensor, bits: Tensor | int) -> Tensor:
    return elementwise("ARITHMETIC_RIGHT_SHIFT", x, bits, round=True)


def _mantissa(x: Tensor, shift: Tensor) -> Tensor:
    """The top 15 bits of `x << shift`, as int16."""
    return rescale(elementwise("LOGICAL_LEFT_SHIFT", x, shift), 2.0**-15, INT16)


@emits(ops.Softmax)
def softmax(node: Node, op: ops.Softmax, x: Tensor) -> Tensor:
    _cells(node, x, (op.axis,))
    quant = quant_of(node.inputs[0])
    peak = reduce("REDUCE_MAX", x, [op.axis])
    below = elementwise("SUB", widen(x, quant), widen(peak, quant))
    exponents = rescale(below, min(quant.scale * _ONE / _EXP_RANGE, _ONE / 4), INT16)
    powers = look_up(exponents, lambda stored: np.exp(stored * _EXP_RANGE / _ONE) * _ONE)
    total = reduce("REDUCE_SUM", _wide(powers), [op.axis])
    # total = mantissa * 2 ** (17 - zeros), with the mantissa between a half and _ONE.
    zeros = elementwise("CLZ", total)
    mantissa = _mantissa(total, elementwise("SUB", zeros, 2))
    if op.log:
        return _log_softmax(below, quant.scale, mantissa, zeros, quant_of(node))
    inverse = look_up(mantissa, lambda stored: _ONE**2 / 2 / np.maximum(stored, _ONE / 2))
    shares = elementwise("MUL", _wide(powers), _wide(inverse))
    return narrow(_shifted_right(shares, elementwise("SUB", 18, zeros)), 2.0**-28, quant_of(node))


def _log_softmax(below: Tensor, scale: float, mantissa: Tensor, zeros: Tensor, result: Quant) -> Tensor:
    step = max(scale, 2.0**-12) / 2**8
    fraction = look_up(mantissa, lambda stored: np.log(np.maximum(stored / _ONE, 0.5)) * _ONE)
    whole = elementwise("MUL", elementwise("SUB", 17, zeros), round(math.log(2) / step))
    logarithm = elementwise("ADD", whole, rescale(fraction, 1 / _ONE / step, INT32))
    return narrow(elementwise("SUB", rescale(below, scale / step, INT32), logarithm), step, result)


@emits(ops.Normalize)
def normalize(node: Node, op: ops.Normalize, x: Tensor) -> Tensor:
    cells = _cells(node, x, op.axes)
    quant = quant_of(node.inputs[0])
    gain = 2.0 ** (15 - 8 * x.dtype.itemsize)  # so that any difference from the mean fits 16 bits
    step = quant.scale / gain
    dropped = max(math.ceil(math.log2(cells)) + 8 * x.dtype.itemsize - 30, 0)
    total = reduce("REDUCE_SUM", widen(x, quant, quant.scale * 2**dropped), op.axes)
    centred = elementwise("SUB", widen(x, quant, step), rescale(total, gain * 2**dropped / cells, INT32))
    # A variance is at most a quarter of the squared range, which is 2 ** 28.
    share = max(math.ceil(math.log2(cells)) - 1, 1)
    squares = reduce("REDUCE_SUM", _shifted_right(elementwise("MUL", centred, centred), share), op.axes)
    unit = step**2 * 2**share / cells
    if op.epsilon / unit >= 2**29:
        raise Inexpressible("a norm's input is too small beside its epsilon for 32 bits", "scale the input up")
    variance = elementwise("ADD", squares, max(round(op.epsilon / unit), 1))
    # variance = mantissa * 2 ** (15 - 2 * halvings), with the mantissa between a quarter and _ONE.
    halvings = _shifted_right(elementwise("SUB", elementwise("CLZ", variance), 3), 1)
    mantissa = _mantissa(variance, elementwise("ADD", halvings, halvings))
    inverse_root = look_up(mantissa, lambda stored: _ONE / 2 / np.sqrt(np.maximum(stored / _ONE, 0.25)))
    scaled = _shifted_right(elementwise("MUL", centred, _wide(inverse_root)), elementwise("SUB", 15, halvings))
    return narrow(scaled, 2.0**-14 * step / math.sqrt(unit), quant_of(node))
