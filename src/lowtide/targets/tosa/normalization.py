"""Softmax and normalization of quantized tensors, with 16-bit tables and 32-bit sums inside."""

from __future__ import annotations

import math

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.types import INT16, INT32, Quant
from lowtide.targets.tosa.fixed_point import look_up, narrow, rescale, widen
from lowtide.targets.tosa.table import emits, is_quantized, missing, quant_of
from lowtide.targets.tosa.tensors import Inexpressible, Tensor, constant, elementwise, reduce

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
    spare = max(15 - 8 * x.dtype.itemsize, 0)  # bits that an 8-bit difference from the mean gains
    dropped = max(math.ceil(math.log2(cells)) + 8 * x.dtype.itemsize - 30, 0)
    total = reduce("REDUCE_SUM", widen(x, quant, quant.scale * 2**dropped), op.axes)
    step = quant.scale / 2**spare
    centred = elementwise("SUB", widen(x, quant, step), rescale(total, 2 ** (spare + dropped) / cells, INT32))
    # What is squared fits 16 bits. A variance is then at most a quarter of the squared range, which is 2 ** 28.
    squared, squared_step = (centred, step) if spare else (_shifted_right(centred, 1), 2 * step)
    squares, share = elementwise("MUL", squared, squared), max(math.ceil(math.log2(cells)) - 1, 1)
    unit = squared_step**2 * 2**share / cells
    if (epsilon := op.epsilon / unit) >= 2**29:
        raise Inexpressible("a norm's input is too small beside its epsilon for 32 bits", "scale the input up")
    variance = elementwise("ADD", reduce("REDUCE_SUM", _shifted_right(squares, share), op.axes), max(round(epsilon), 1))
    lift = None
    if not spare:
        variance, lift = _finer_variance(variance, squares, share, epsilon, op.axes)
    # variance = mantissa * 2 ** (15 - 2 * halvings), with the mantissa between a quarter and _ONE.
    halvings = _spare_pairs(variance)
    mantissa = _mantissa(variance, elementwise("ADD", halvings, halvings))
    halvings = elementwise("ADD", halvings, lift) if lift else halvings
    inverse_root = look_up(mantissa, lambda stored: _ONE / 2 / np.sqrt(np.maximum(stored / _ONE, 0.25)))
    scaled = _shifted_right(elementwise("MUL", centred, _wide(inverse_root)), elementwise("SUB", 15, halvings))
    return narrow(scaled, 2.0**-14 * step / math.sqrt(unit), quant_of(node))


def _spare_pairs(x: Tensor) -> Tensor:
    """How often a positive number can be multiplied by 4 and stay below 2 ** 30."""
    return _shifted_right(elementwise("SUB", elementwise("CLZ", x), 3), 1)


def _finer_variance(
    rough: Tensor, squares: Tensor, share: int, epsilon: float, axes: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Beside another row's outliers, a row's squares may vanish in the shift. Its rough sum shows how few bits must go.

    Gives the variance times `4 ** lift`, and `lift`.
    """
    most = min(share, 29 - math.frexp(epsilon)[1]) // 2
    bound = elementwise("ADD", rough, squares.size // rough.size)
    lift = elementwise("MINIMUM", elementwise("MAXIMUM", _spare_pairs(bound), 0), most)
    bits = elementwise("ADD", lift, lift)
    total = reduce("REDUCE_SUM", _shifted_right(squares, elementwise("SUB", share, bits)), axes)
    least = max(round(epsilon * 4**most), 4 ** max(most - 1, 0))  # so that no shift comes out negative
    floor = _shifted_right(constant(np.full(bits.shape, least), INT32), elementwise("SUB", 2 * most, bits))
    return elementwise("ADD", total, elementwise("MAXIMUM", floor, 1)), lift
