"""Arithmetic on complex tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lowtide.frontend.aten import arithmetic, products
from lowtide.frontend.aten.arithmetic import add, binary, magnitude_of, sub
from lowtide.frontend.aten.complex_table import Complex, imports_complex, parts_of
from lowtide.frontend.aten.creation import filled
from lowtide.frontend.aten.table import Declined
from lowtide.ir import Node, TensorType, build, ops

_LARGEST_MULTIPLIED_POWER = 16

imports_complex("view_as_real", "view_as_real_copy")(lambda z: z.pairs)
imports_complex("view_as_complex", "view_as_complex_copy")(Complex)
imports_complex("complex")(Complex.of)
imports_complex("real")(lambda z: z.parts[0])
imports_complex("imag")(lambda z: z.parts[1])


def _filled(value: int, *_: Any, result: TensorType, gives_complex: bool, **__: Any) -> Node | Complex:
    real = filled(value, result=result)
    return Complex.of(real, filled(0, result=result)) if gives_complex else real


imports_complex("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty")(partial(_filled, 0))
imports_complex("ones", "ones_like", "new_ones")(partial(_filled, 1))


@imports_complex("conj", "_conj", "conj_physical", "_conj_physical")
def conj(z: Complex) -> Complex:
    real, imag = z.parts
    return Complex.of(real, imag.inputs[0] if imag.op == ops.Unary("neg") else build.unary("neg", imag))


@imports_complex("polar")
def polar(length: Node, angle: Node) -> Complex:
    return Complex.of(*(arithmetic.mul(length, build.unary(function, angle)) for function in ("cos", "sin")))


@imports_complex("abs", "absolute")
def magnitude(z: Complex) -> Node:
    return arithmetic.hypot(*z.parts)


@imports_complex("angle")
def angle(z: Complex) -> Node:
    return binary("atan2", *z.parts[::-1])


@imports_complex("sgn")
def direction(z: Complex) -> Complex:
    length = magnitude(z)
    return div(z, build.where(binary("eq", length, 0), 1, length))


def _bilinear(product: Callable[[Any, Any], Node], a: Any, b: Any) -> Complex:
    """Either operand may be real."""
    if not isinstance(b, Complex | complex):
        return Complex.of(*(product(part, b) for part in parts_of(a)))
    if not isinstance(a, Complex | complex):
        return Complex.of(*(product(a, part) for part in parts_of(b)))
    (p, q), (r, s) = parts_of(a), parts_of(b)
    return Complex.of(sub(product(p, r), product(q, s)), add(product(p, s), product(q, r)))


mul = imports_complex("mul", "multiply")(partial(_bilinear, arithmetic.mul))
imports_complex("matmul", "mm", "bmm", "mv", "dot")(partial(_bilinear, products.matmul))


@imports_complex("linear")
def linear(x: Complex, weight: Complex, bias: Complex | None = None) -> Complex:
    y = _bilinear(products.linear, x, weight)
    return Complex.of(*map(add, y.parts, bias.parts)) if bias else y


@imports_complex("einsum")
def einsum(equation: str, operands: Sequence[Any], **_: Any) -> Complex:
    if len(operands) != 2:
        raise Declined
    return _bilinear(lambda a, b: products.einsum(equation, [a, b]), *operands)


@imports_complex("div", "divide", "true_divide")
def div(a: Any, b: Any, rounding_mode: None = None) -> Complex:
    if isinstance(b, complex):
        return mul(a, 1 / b)
    if not isinstance(b, Complex):
        return Complex.of(*(binary("div", part, b) for part in parts_of(a)))
    scale = magnitude_of(*b.parts)  # so that the squares neither overflow nor vanish
    b = div(b, scale)
    return div(mul(a, conj(b)), arithmetic.mul(add(*map(arithmetic.square, b.parts)), scale))


imports_complex("reciprocal")(partial(div, 1))


@imports_complex("exp")
def exp(z: Complex) -> Complex:
    return polar(build.unary("exp", z.parts[0]), z.parts[1])


@imports_complex("log")
def log(z: Complex) -> Complex:
    return Complex.of(build.unary("log", magnitude(z)), angle(z))


@imports_complex("pow")
def power(z: Any, exponent: Any) -> Complex:
    if not isinstance(z, Complex) or not isinstance(exponent, int | float):
        raise Declined
    if exponent not in range(1, _LARGEST_MULTIPLIED_POWER + 1):
        return polar(arithmetic.power(magnitude(z), exponent), arithmetic.mul(angle(z), exponent))
    if exponent == 1:
        return z
    half = power(z, exponent // 2)
    return mul(mul(half, half), z) if exponent % 2 else mul(half, half)


imports_complex("square")(partial(power, exponent=2))
imports_complex("sqrt")(partial(power, exponent=0.5))


def _either(join: str, test: Callable[..., Node], *operands: Any) -> Node:
    return binary(join, *map(test, *map(parts_of, operands)))


imports_complex("eq")(partial(_either, "and", partial(binary, "eq")))
imports_complex("ne")(partial(_either, "or", partial(binary, "ne")))
imports_complex("isnan")(partial(_either, "or", arithmetic.isnan))
imports_complex("isinf")(partial(_either, "or", arithmetic.isinf))
imports_complex("isfinite")(partial(_either, "and", arithmetic.isfinite))
