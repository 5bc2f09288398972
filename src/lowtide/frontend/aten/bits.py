"""Operators on how a number is represented, and on divisors. No target reads a float's bits, so they use arithmetic."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from lowtide.frontend.aten.arithmetic import add, binary, div, isfinite, isnan, mul, sub
from lowtide.frontend.aten.indexing import take
from lowtide.frontend.aten.operands import Value, flattened, floating, promote, tensor
from lowtide.frontend.aten.table import Declined, imports
from lowtide.ir import Node, build
from lowtide.ir.build import unary, where
from lowtide.ir.search import search
from lowtide.ir.types import FLOAT32, FLOAT64

_POWERS = range(-149, 128)  # of two, that float32 holds
_EUCLID_STEPS_PER_BIT = 1.45  # at worst, for neighbouring Fibonacci numbers


@imports("signbit")
def signbit(x: Node) -> Node:
    """A NaN counts as positive."""
    x = floating(x)
    return binary("or", binary("lt", x, 0), binary("lt", div(1, x), 0))


@imports("copysign")
def copysign(x: Value, sign: Value) -> Node:
    x, sign = promote(x, sign, to_float=True)
    return where(signbit(sign), unary("neg", unary("abs", x)), unary("abs", x))


@imports("angle")
def angle(x: Node) -> Node:
    x = floating(x)
    return where(isnan(x), x, where(binary("lt", x, 0), build.scalar(math.pi, x), 0))


def _binade(size: Node, *, right: bool) -> tuple[Node, Node]:
    """The greatest power of two below a magnitude, or with `right` not above it, and its exponent."""
    powers = build.constant(np.exp2(np.array(_POWERS, FLOAT64)), FLOAT32)
    place = binary("maximum", sub(build.reshape(search(powers, flattened(size), right=right), size.shape), 1), 0)
    return take(powers, 0, place), add(place, _POWERS[0])


def _in_float32(x: Node) -> Node:
    if x.dtype == FLOAT64:
        raise Declined
    return tensor(x, FLOAT32)


@imports("frexp", stepwise=True)
def frexp(x: Node) -> list[Node]:
    x = _in_float32(x)
    power, exponent = _binade(unary("abs", x), right=True)
    return [mul(div(x, power), 0.5), where(binary("and", isfinite(x), binary("ne", x, 0)), add(exponent, 1), 0)]


@imports("nextafter", stepwise=True)
def nextafter(x: Node, toward: Node) -> Node:
    x, toward = promote(x, toward)
    limits = ml_dtypes.finfo(x.type.real.dtype)  # type: ignore[no-untyped-call]
    x, toward = _in_float32(x), _in_float32(toward)
    size, direction = unary("abs", x), where(binary("gt", toward, x), build.scalar(1, x), -1)
    power = where(binary("lt", mul(x, direction), 0), _binade(size, right=False)[0], _binade(size, right=True)[0])
    step = build.clamp(mul(power, float(limits.eps)), float(limits.smallest_subnormal))
    moved = where(isfinite(x), add(x, mul(step, direction)), build.clamp(x, float(limits.min), float(limits.max)))
    return where(isnan(toward), toward, where(binary("eq", x, toward), toward, moved))


@imports("gcd")
def gcd(a: Node, b: Node) -> Node:
    a, b = (unary("abs", it) for it in promote(a, b))
    for _ in range(math.ceil(8 * a.dtype.itemsize * _EUCLID_STEPS_PER_BIT) + 1):
        is_done = binary("eq", b, 0)
        a, b = where(is_done, a, b), binary("fmod", a, where(is_done, 1, b))
    return a


@imports("lcm")
def lcm(a: Node, b: Node) -> Node:
    divisor = gcd(a, b)
    return unary("abs", mul(binary("trunc_div", a, where(binary("eq", divisor, 0), 1, divisor)), b))
