"""Elementwise arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from lowtide.frontend.aten.operands import Value, common_dtype, floating, promote, tensor
from lowtide.frontend.aten.table import imports
from lowtide.ir import Node, TensorType, build
from lowtide.ir.ops.elementwise import FLOAT_BINARY
from lowtide.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, DType

_ON_BOOLEANS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_SCALINGS = ("mul", "div", "floor_div")
# A least-squares fit of erfc(x) * exp(x * x) / t in powers of 1 - t, where t = 2 / (2 + x). It is within 6e-8.
_ERFC_SERIES = (
    0.999999966, -1.25675141, 0.48625309, 0.214652249, -0.118012505, -0.0253760348, -0.146114598, 0.185942595,
    -0.0585063108,
)  # fmt: skip


def binary(function: str, a: Value, b: Value) -> Node:
    dtype = common_dtype(a, b)
    if dtype == BOOL:
        function = _ON_BOOLEANS.get(function, function)
    elif function in _SCALINGS and dtype in (FLOAT16, BFLOAT16) and not (_holds(dtype, a) and _holds(dtype, b)):
        return build.cast(build.binary(function, tensor(a, FLOAT32), tensor(b, FLOAT32)), dtype)
    a, b = promote(a, b, to_float=function in FLOAT_BINARY)
    return build.binary(function, a, b)


mul = partial(binary, "mul")


def _holds(dtype: DType, value: Value) -> bool:
    """Whether a factor survives in 16 bits. PyTorch keeps it in float32."""
    if isinstance(value, Node):
        return value.rank > 0 or value.dtype == dtype
    return isinstance(value, int | float) and float(tensor(value, dtype).data) == value


_BINARY = {
    "mul": ("mul", "multiply"), "maximum": ("maximum", "max.other"), "minimum": ("minimum", "min.other"),
    "floor_div": ("floor_divide",), "remainder": ("remainder",), "fmod": ("fmod",), "atan2": ("atan2", "arctan2"),
    "and": ("bitwise_and", "__and__"), "or": ("bitwise_or", "__or__"), "xor": ("bitwise_xor", "__xor__"),
    "left_shift": ("bitwise_left_shift", "__lshift__"), "right_shift": ("bitwise_right_shift", "__rshift__"),
    "eq": ("eq",), "ne": ("ne", "not_equal"), "lt": ("lt", "less"), "le": ("le", "less_equal"),
    "gt": ("gt", "greater"), "ge": ("ge", "greater_equal"),
}  # fmt: skip
for _function, _names in _BINARY.items():
    imports(*_names)(partial(binary, _function))


def _scaled(x: Value, factor: Value) -> Value:
    if factor == 1:
        return x
    return x * factor if isinstance(x, int | float) and isinstance(factor, int | float) else binary("mul", x, factor)


@imports("add")
def add(a: Value, b: Value, alpha: Value = 1) -> Node:
    return binary("add", a, _scaled(b, alpha))


@imports("sub", "subtract")
def sub(a: Value, b: Value, alpha: Value = 1) -> Node:
    return binary("sub", a, _scaled(b, alpha))


@imports("rsub")
def rsub(a: Value, b: Value, alpha: Value = 1) -> Node:
    return sub(b, a, alpha)


@imports("div", "divide", "true_divide")
def div(a: Value, b: Value, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "trunc" and common_dtype(a, b) in (FLOAT16, BFLOAT16):
        if isinstance(b, Node) and b.type.size != 1:  # only then does PyTorch round the quotient before it truncates
            return build.unary("trunc", div(a, b))
        return build.binary("trunc_div", tensor(a, FLOAT32), tensor(b, FLOAT32))
    return binary(f"{rounding_mode}_div" if rounding_mode else "div", a, b)


@imports("addcmul")
def addcmul(x: Node, a: Node, b: Node, value: float = 1) -> Node:
    return add(x, binary("mul", a, b), value)


@imports("reciprocal")
def reciprocal(x: Node) -> Node:
    return build.binary("div", 1, floating(x))


@imports("square")
def square(x: Node) -> Node:
    return binary("mul", x, x)


def magnitude_of(a: Node, b: Node) -> Node:
    """The larger magnitude, held to where dividing by it is safe."""
    limits = np.finfo(FLOAT32)
    larger = binary("maximum", build.unary("abs", a), build.unary("abs", b))
    return build.clamp(larger, float(limits.tiny), float(limits.max))


@imports("hypot")
def hypot(a: Node, b: Node) -> Node:
    scale = magnitude_of(a, b)
    return binary("mul", build.unary("sqrt", add(square(div(a, scale)), square(div(b, scale)))), scale)


@imports("pow")
def power(base: Value, exponent: Value) -> Node:
    x, y = promote(base, exponent)
    if not isinstance(exponent, int | float):
        return build.binary("pow", x, y) if x.type.is_float else _integer_power(x, y)
    if exponent in (0.5, -0.5):
        return build.unary("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent == 0:
        return build.broadcast(build.scalar(1, x), x.shape)
    if exponent == -1 or (exponent == -2 and x.dtype == FLOAT32):
        return reciprocal(power(x, -exponent))
    if x.type.is_float and exponent not in (1, 2, 3):
        return build.binary("pow", x, y)
    result = x
    for bit in f"{int(exponent):b}"[1:]:
        result = binary("mul", square(result), x) if bit == "1" else square(result)
    return result


def _integer_power(base: Node, exponent: Node) -> Node:
    """By repeated squaring, which wraps round as PyTorch's does. A negative power of any base but 1 and -1 is zero."""
    largest = exponent.data.max(initial=1) if exponent.is_constant else np.iinfo(exponent.dtype).max
    result, factor = build.scalar(1, base), base
    for bit in range(int(largest).bit_length()):
        is_set = build.binary("ne", build.binary("and", exponent, 1 << bit), 0)
        result, factor = build.where(is_set, build.binary("mul", result, factor), result), square(factor)
    is_unit = build.binary("eq", build.unary("abs", base), 1)
    return build.where(build.binary("or", build.binary("ge", exponent, 0), is_unit), result, 0)


def _float_unary(function: str, x: Node) -> Node:
    return build.unary(function, floating(x))


def _rounding(function: str, x: Node) -> Node:
    return build.unary(function, x) if x.type.real.is_float else x


for _function in ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "erf", "sin", "cos", "tanh", "sigmoid"):
    imports(_function)(partial(_float_unary, _function))
for _function in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    imports(f"a{_function}", f"arc{_function}")(partial(_float_unary, f"a{_function}"))
for _function in ("floor", "ceil", "trunc"):
    imports(_function)(partial(_rounding, _function))
imports("abs", "absolute")(partial(build.unary, "abs"))
imports("neg", "negative")(partial(build.unary, "neg"))
imports("bitwise_not")(partial(build.unary, "not"))


@imports("sign", "sgn")
def sign(x: Node) -> Node:
    return x if x.dtype == BOOL else build.unary("sign", x)


@imports("round")
def round_(x: Node, decimals: int = 0) -> Node:
    if decimals == 0:
        return _rounding("round", x)
    forth, back = ("mul", "div") if decimals > 0 else ("div", "mul")
    factor = 10.0 ** abs(decimals)
    return build.binary(back, build.unary("round", build.binary(forth, floating(x), factor)), factor)


def _logarithm(base: float, x: Node) -> Node:
    return build.binary("div", build.unary("log", floating(x)), math.log(base))


imports("log2")(partial(_logarithm, 2))
imports("log10")(partial(_logarithm, 10))


@imports("exp2")
def exp2(x: Node) -> Node:
    return build.binary("pow", 2, floating(x))


@imports("tan")
def tan(x: Node) -> Node:
    x = floating(x)
    return build.binary("div", build.unary("sin", x), build.unary("cos", x))


def _exponentials_of_half(function: str, x: Node) -> tuple[Node, Node]:
    """`exp(x)` overflows before `sinh(x)` and `cosh(x)` do, so they are taken from half of the angle."""
    half = binary("mul", floating(x), 0.5)
    return build.unary(function, half), build.unary(function, build.unary("neg", half))


@imports("sinh")
def sinh(x: Node) -> Node:
    rising, falling = _exponentials_of_half("expm1", x)
    return binary("mul", sub(rising, falling), add(binary("mul", add(rising, falling), 0.5), 1))


@imports("cosh")
def cosh(x: Node) -> Node:
    gap = sub(*_exponentials_of_half("exp", x))
    return add(binary("mul", gap, binary("mul", gap, 0.5)), 1)


@imports("erfc")
def erfc(x: Node) -> Node:
    """`1 - erf(x)` would lose the tail, which is what this function is for."""
    x = floating(x)
    t, side = div(2, add(build.unary("abs", x), 2)), sign(x)
    rest = sub(1, t)
    series: Value = _ERFC_SERIES[-1]
    for coefficient in _ERFC_SERIES[-2::-1]:
        series = add(binary("mul", rest, series), coefficient)
    tail = binary("mul", binary("mul", t, series), build.unary("exp", build.unary("neg", square(x))))
    return add(sub(1, side), binary("mul", side, tail))


@imports("clamp", "clip")
def clamp(x: Node, low: Value | None = None, high: Value | None = None) -> Node:
    least, most = -math.inf if low is None else low, math.inf if high is None else high
    if x.type.real.is_float and isinstance(least, int | float) and isinstance(most, int | float) and least <= most:
        return build.clamp(x, least, most)
    x = x if low is None else binary("maximum", x, low)
    return x if high is None else binary("minimum", x, high)


@imports("clamp_min")
def clamp_min(x: Node, low: Value) -> Node:
    return clamp(x, low)


@imports("clamp_max")
def clamp_max(x: Node, high: Value) -> Node:
    return clamp(x, None, high)


def _logical(function: str, a: Node, b: Node) -> Node:
    return build.binary(function, build.cast(a, BOOL), build.cast(b, BOOL))


for _function in ("and", "or", "xor"):
    imports(f"logical_{_function}")(partial(_logical, _function))


@imports("logical_not")
def logical_not(x: Node) -> Node:
    return build.unary("not", build.cast(x, BOOL))


@imports("isnan")
def isnan(x: Node) -> Node:
    return build.binary("ne", x, x)


def _ignoring_nan(function: str, a: Node, b: Node) -> Node:
    a, b = promote(a, b)
    return build.where(isnan(a), b, build.where(isnan(b), a, binary(function, a, b)))


imports("fmax")(partial(_ignoring_nan, "maximum"))
imports("fmin")(partial(_ignoring_nan, "minimum"))


@imports("isinf")
def isinf(x: Node) -> Node:
    return build.binary("eq", build.unary("abs", floating(x)), math.inf)


@imports("isfinite")
def isfinite(x: Node) -> Node:
    return build.binary("lt", build.unary("abs", floating(x)), math.inf)


@imports("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def where(condition: Node, a: Value, b: Value) -> Node:
    a, b = promote(a, b)
    return build.where(build.cast(condition, BOOL), a, b)


@imports("masked_fill")
def masked_fill(x: Node, mask: Node, value: Value) -> Node:
    return build.where(mask, tensor(value, x.type.real.dtype), x)


@imports("to", "_to_copy", "type_as", "prims::convert_element_type")
def to(x: Node, *_: Any, result: TensorType, **__: Any) -> Node:
    return tensor(x, result.dtype)
