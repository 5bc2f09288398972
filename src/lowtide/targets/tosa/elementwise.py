"""Elementwise operators on floats, plain integers and booleans."""

from __future__ import annotations

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.types import BOOL, FLOAT32, FLOATS, INT8, INT16, INT32, DType
from lowtide.passes.bounds import integer_bounds
from lowtide.passes.frames import reads_pixels
from lowtide.targets.tosa import quantized
from lowtide.targets.tosa.fixed_point import requantize, rescale
from lowtide.targets.tosa.table import emits, is_quantized, missing, quant_of
from lowtide.targets.tosa.tensors import Inexpressible, Tensor, apply, cast, constant, elementwise, scalar

_FLOAT_UNARY = ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "rsqrt", "sigmoid", "sin", "tanh")
_ARITHMETIC = ("add", "sub", "mul", "maximum", "minimum")


def _computable(x: Tensor) -> Tensor:
    """TOSA's integer arithmetic is in 32 bits."""
    return x if x.dtype in FLOATS else cast(x, INT32)


@emits(ops.Unary)
def unary(node: Node, op: ops.Unary, x: Tensor) -> Tensor:
    if is_quantized(node):
        return quantized.tabulated(node, x)
    if op.function == "not":
        return elementwise("LOGICAL_NOT" if x.dtype == BOOL else "BITWISE_NOT", x)
    if op.function == "neg":
        wide = _computable(x)  # a narrow integer would saturate
        return cast(apply("NEGATE", wide, constant(0, wide.dtype), constant(0, wide.dtype)), x.dtype)
    if op.function in _FLOAT_UNARY:
        return cast(elementwise(op.function.upper(), _computable(x)), x.dtype)
    if op.function == "sign" and x.dtype not in FLOATS:
        return cast(elementwise("MINIMUM", elementwise("MAXIMUM", _computable(x), -1), 1), x.dtype)
    raise missing(node, op.function)


def compare(function: str, a: Tensor, b: Tensor) -> Tensor:
    if function == "ne":
        return elementwise("LOGICAL_NOT", elementwise("EQUAL", a, b))
    operator = {"eq": "EQUAL", "gt": "GREATER", "lt": "GREATER", "ge": "GREATER_EQUAL", "le": "GREATER_EQUAL"}[function]
    return elementwise(operator, *((b, a) if function in ("lt", "le") else (a, b)))


@emits(ops.Binary)
def binary(node: Node, op: ops.Binary, a: Tensor, b: Tensor) -> Tensor:
    if node.dtype == BOOL and op.function not in ("and", "or", "xor"):
        operands = quantized.comparable(node, a, b) if is_quantized(node) else (_computable(a), _computable(b))
        return compare(op.function, *operands)
    if is_quantized(node):
        return quantized.binary(node, op, a, b)
    if op.function in ("and", "or", "xor"):
        return elementwise(f"{'LOGICAL' if a.dtype == BOOL else 'BITWISE'}_{op.function.upper()}", a, b)
    if op.function in _ARITHMETIC:
        return cast(elementwise(op.function.upper(), _computable(a), _computable(b)), a.dtype)
    if op.function == "div":
        inverse = elementwise("RECIPROCAL", cast(b, FLOAT32))  # in 16 bits it could overflow, or lose digits
        is_reciprocal = a.data is not None and a.data.size == 1 and a.data.item() == 1
        return cast(inverse if is_reciprocal else elementwise("MUL", cast(a, FLOAT32), inverse), b.dtype)
    if op.function in ("trunc_div", "floor_div", "fmod", "remainder") and a.dtype not in FLOATS:
        low, high = integer_bounds(node.inputs[1])
        if low <= 0 <= high and (b.data is None or not b.data.all()):
            raise Inexpressible("TOSA's integer division by zero gives no error", "clamp the divisor to at least 1")
        return cast(_integer_division(op.function, _computable(a), _computable(b)), a.dtype)
    raise missing(node, op.function)


def _integer_division(function: str, a: Tensor, b: Tensor) -> Tensor:
    quotient = elementwise("INTDIV", a, b)
    rest = elementwise("SUB", a, elementwise("MUL", quotient, b))
    if function in ("trunc_div", "fmod"):
        return rest if function == "fmod" else quotient
    is_negative = elementwise("GREATER", 0, elementwise("BITWISE_XOR", a, b))
    step_down = cast(elementwise("LOGICAL_AND", compare("ne", rest, scalar(0, rest)), is_negative), INT32)
    if function == "floor_div":
        return elementwise("SUB", quotient, step_down)
    return elementwise("ADD", rest, elementwise("MUL", step_down, b))


@emits(ops.Clamp)
def clamp(node: Node, op: ops.Clamp, x: Tensor) -> Tensor:
    bounds = np.array([op.low, op.high])
    x = requantize(x, node.inputs[0].quant, node.quant)
    with np.errstate(over="ignore"):
        stored = node.quant.quantize(bounds) if node.quant else bounds.astype(x.dtype)
    low, high = (list(bound.tobytes()) for bound in stored)
    return apply("CLAMP", x, min_val=low, max_val=high)


@emits(ops.Where)
def where(node: Node, op: ops.Where, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    a, b = (requantize(x, source.quant, node.quant) for x, source in zip((a, b), node.inputs[1:], strict=True))
    return elementwise("SELECT", condition, a, b)


@emits(ops.Cast)
def convert(node: Node, op: ops.Cast, x: Tensor) -> Tensor:
    (source,) = node.inputs
    if reads_pixels(node):
        if node.quant:
            return rescale(x, 1 / node.quant.scale, node.dtype, 0, node.quant.zero_point)
        x = rescale(x, 1.0, INT16)
    if source.quant and node.quant:
        return requantize(x, quant_of(source), quant_of(node))
    if source.quant:
        steps = elementwise("SUB", cast(x, FLOAT32), quant_of(source).zero_point)
        x = elementwise("MUL", steps, source.quant.scale)
    if node.quant:
        steps = elementwise("MUL", _converted(x, FLOAT32), 1 / quant_of(node).scale)
        return cast(elementwise("ADD", steps, node.quant.zero_point), node.dtype)
    return _converted(x, op.dtype)


def _converted(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype not in FLOATS:
        return cast(cast(x, INT8) if x.dtype == BOOL and dtype in FLOATS else x, dtype)
    if dtype in FLOATS:
        return x if x.dtype == dtype else cast(cast(x, FLOAT32), dtype)
    if dtype == BOOL:
        return elementwise("LOGICAL_NOT", elementwise("EQUAL", x, 0))
    # TOSA rounds to the nearest integer, and PyTorch towards zero.
    whole = elementwise("SELECT", elementwise("GREATER", x, 0), elementwise("FLOOR", x), elementwise("CEIL", x))
    return cast(whole, dtype)
