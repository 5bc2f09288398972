"""Elementwise operators on quantized tensors."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lowtide.ir import Node, Quant, ops
from lowtide.ir.evaluate import real_values
from lowtide.ir.ops.elementwise import STAIRS
from lowtide.ir.types import INT8, INT16, INT32
from lowtide.targets.tosa.fixed_point import look_up, narrow, requantize, widen
from lowtide.targets.tosa.table import missing, quant_of
from lowtide.targets.tosa.tensors import Tensor, elementwise

# Fractional bits of the operands of an addition. An Ethos-U55 does it in one pass with exactly these.
_ADD_BITS = {1: 19, 2: 14}


def _scalar_value(node: Node) -> float | None:
    return float(real_values(node.data, node.type).item()) if node.is_constant and node.data.size == 1 else None


def tabulated(node: Node, *operands: Tensor) -> Tensor:
    """Any function of one tensor, whose other operands are single numbers."""
    scalars = [_scalar_value(source) for source in node.inputs]
    assert isinstance(node.op, ops.Unary | ops.Binary)
    name = node.op.function
    if scalars.count(None) != 1:
        raise missing(node, f"{name} of two tensors")
    x, source = operands[scalars.index(None)], node.inputs[scalars.index(None)]
    before, after = quant_of(source), quant_of(node)
    if before.dtype != after.dtype:
        before, after = (Quant(INT16, (q.scale / 128,)) if q.dtype == INT8 else q for q in (before, after))
    if INT32 in (before.dtype, after.dtype) or (before.dtype == INT16 and name in STAIRS):  # its table interpolates
        raise missing(node, f"{name} in {source.dtype}")

    def function(stored: np.ndarray) -> np.ndarray:
        real = (stored - before.zero_point) * before.scale
        result = node.op.evaluate(*(real if value is None else np.float64(value) for value in scalars))
        return np.nan_to_num(result) / after.scale + after.zero_point

    return requantize(look_up(requantize(x, source.quant, before), function), after, node.quant)


def _common_step(node: Node) -> float:
    bits = _ADD_BITS.get(max(source.dtype.itemsize for source in node.inputs), 0)
    return max(quant_of(source).scale for source in node.inputs) / 2**bits


def _as_int16(x: Tensor, quant: Quant) -> tuple[Tensor, Quant]:
    wide = Quant(INT16, quant.scales)
    return requantize(x, quant, wide), wide


def comparable(node: Node, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    left, right = map(quant_of, node.inputs)
    step = None if left.scale == right.scale else _common_step(node)
    return widen(a, left, step), widen(b, right, step)


def _terms(a: Tensor, left: Quant, b: Tensor, right: Quant, step: float) -> tuple[Tensor, Tensor]:
    """In multiples of `step`. An Ethos-U adds operands of one width in one pass, and others in five."""
    if {left.dtype, right.dtype} == {INT8, INT16}:
        (a, left), (b, right) = _as_int16(a, left), _as_int16(b, right)
    return widen(a, left, step), widen(b, right, step)


def _factors(a: Tensor, left: Quant, b: Tensor, right: Quant) -> tuple[Tensor, Tensor]:
    """Without their zero points. An Ethos-U multiplies 16-bit ones in one pass, and 32-bit ones slowly."""
    if INT16 not in (left.dtype, right.dtype) or INT32 in (left.dtype, right.dtype):
        return widen(a, left), widen(b, right)
    return _as_int16(a, left)[0], _as_int16(b, right)[0]


def binary(node: Node, op: ops.Binary, a: Tensor, b: Tensor) -> Tensor:
    left, right, result = *map(quant_of, node.inputs), quant_of(node)
    factors = [_scalar_value(source) for source in node.inputs]
    if op.function == "mul":
        for x, quant, factor in ((a, left, factors[1]), (b, right, factors[0])):
            if factor and factor > 0:
                return requantize(x, quant, result, factor)
    if factors.count(None) == 1 and left.dtype == right.dtype == result.dtype == INT8:
        return tabulated(node, a, b)
    match op.function:
        case "mul":
            return narrow(elementwise("MUL", *_factors(a, left, b, right)), left.scale * right.scale, result)
        case "add" | "sub":
            step = _common_step(node)
            return narrow(elementwise(op.function.upper(), *_terms(a, left, b, right, step)), step, result)
        case "maximum" | "minimum":
            # The order of stored values is that of the real ones, so the zero point can stay in them.
            stored = replace(result, zero_point=0)
            a, b = (widen(requantize(x, quant, result), stored) for x, quant in ((a, left), (b, right)))
            return narrow(elementwise(op.function.upper(), a, b), stored.scale, stored)
    return tabulated(node, a, b)
