"""Special functions, as elementwise arithmetic.

Each is split into what is singular or oscillates, which has a closed form, and a smooth rest. The rest becomes a
Chebyshev series while the model is imported, fitted to PyTorch's own function in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from numpy.polynomial import Chebyshev
from torch import special

from lowtide.frontend.aten.arithmetic import add, binary, cosh, div, mul, power, sinh, square, sub
from lowtide.frontend.aten.operands import Value, floating, promote, with_axis, without_axes
from lowtide.frontend.aten.table import imports
from lowtide.ir import Node, build
from lowtide.ir.build import clamp, unary, where

Exact: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

_MOST_TERMS = 24
_NEGLIGIBLE = 2e-8  # of a series' largest coefficient
_ZETA_TERMS = 9
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)


def _fitted(exact: Exact, x: Node, low: float, high: float) -> Node:
    """By Clenshaw's recurrence. `x` is held to the interval."""
    series = Chebyshev.interpolate(lambda points: exact(torch.from_numpy(points)).numpy(), _MOST_TERMS, (low, high))
    first, *rest = series.trim(_NEGLIGIBLE * np.abs(series.coef).max()).coef.tolist()
    twice = mul(sub(clamp(x, low, high), (low + high) / 2), 4 / (high - low))
    latest = earlier = build.scalar(0, twice)
    for coefficient in reversed(rest):
        latest, earlier = sub(add(mul(twice, latest), coefficient), earlier), latest
    return sub(add(mul(mul(twice, 0.5), latest), first), earlier)


def _beyond(exact: Exact, x: Node, start: float) -> Node:
    """Of a function that settles as `x` grows."""
    return _fitted(lambda inverse: exact(1 / inverse), div(1, x), 0, 1 / start)


def _below(x: Node, limit: float, value: Node | float, otherwise: Node | float) -> Node:
    return where(binary("lt", x, limit), value, otherwise)


def _at(x: Node, point: float, value: Node | float, otherwise: Node) -> Node:
    return where(binary("eq", x, point), value, otherwise)


def _half_turns(x: Node) -> Node:
    """Pi times the distance from the nearest integer."""
    return mul(sub(x, unary("round", x)), math.pi)


@imports("lgamma", "special_gammaln")
def lgamma(x: Node) -> Node:
    def stirling(x: torch.Tensor) -> torch.Tensor:
        return x.lgamma() - (x - 0.5) * (x.log() - 1)

    x = floating(x)
    size = unary("abs", x)
    logarithm = unary("log", size)
    # Dividing out the zeros at 1 and 2 keeps the digits near them.
    rest = _fitted(lambda x: (x + 1).lgamma() / (x * (x - 1)), size, 0, 1)
    tiny = sub(mul(mul(size, sub(size, 1)), rest), logarithm)
    small = mul(mul(sub(size, 1), sub(size, 2)), _fitted(lambda x: x.lgamma() / ((x - 1) * (x - 2)), size, 1, 4))
    large = add(mul(sub(size, 0.5), sub(logarithm, 1)), _beyond(stirling, size, 4))
    positive = _below(size, 1, tiny, _below(size, 4, small, large))
    reflected = sub(
        sub(math.log(math.pi), unary("log", unary("abs", unary("sin", _half_turns(x))))), add(positive, logarithm)
    )
    return _below(x, 0, _at(size, math.inf, math.inf, reflected), positive)


@imports("digamma", "special_digamma", "special_psi")
def digamma(x: Node) -> Node:
    x = floating(x)
    y, angle = _below(x, 0, sub(1, x), x), _half_turns(x)
    small = sub(_fitted(lambda x: (x + 1).digamma(), y, 0, 3), div(1, y))
    positive = _below(y, 3, small, add(unary("log", y), _beyond(lambda x: x.digamma() - x.log(), y, 3)))
    reflected = sub(positive, mul(div(unary("cos", angle), unary("sin", angle)), math.pi))
    return _below(x, 0, _at(angle, 0, math.nan, reflected), positive)


def _zeta_from_positive(s: Node, q: Node) -> Node:
    """Some terms, and the rest by the Euler-Maclaurin formula."""
    rank, minus = max(s.rank, q.rank), unary("neg", s)
    bases = add(with_axis(q, q.rank), build.constant(np.arange(_ZETA_TERMS), q.dtype))
    head = without_axes(build.reduce("sum", power(bases, with_axis(minus, s.rank)), [rank]), [rank])
    end = add(q, _ZETA_TERMS)
    rest, rising = add(div(end, sub(s, 1)), 0.5), div(s, end)
    for order, number in enumerate(_BERNOULLI, 1):
        rest = add(rest, mul(rising, number / math.factorial(2 * order)))
        rising = mul(rising, div(mul(add(s, 2 * order - 1), add(s, 2 * order)), square(end)))
    scale = power(end, sub(1, s))
    return add(head, _at(scale, 0, 0, mul(scale, div(rest, end))))


@imports("special_zeta")
def zeta(s: Value, q: Value) -> Node:
    """The terms below zero mirror others, and exist only for a whole `s`."""
    s, q = promote(s, q, to_float=True)
    floor = unary("floor", q)
    mirrored = sub(_zeta_from_positive(s, sub(add(floor, 1), q)), _zeta_from_positive(s, sub(1, q)))
    value = _zeta_from_positive(s, _below(q, 0, sub(q, floor), q))
    value = add(
        value, where(binary("le", q, 0), where(binary("eq", q, floor), math.inf, mul(power(-1.0, s), mirrored)), 0)
    )
    return _at(s, 1, math.inf, _below(s, 1, math.nan, value))


@imports("polygamma", "special_polygamma")
def polygamma(order: int, x: Node) -> Node:
    return mul(zeta(order + 1.0, floating(x)), (-1.0) ** (order + 1) * math.factorial(order)) if order else digamma(x)


@imports("special_erfcx")
def erfcx(x: Node) -> Node:
    x = floating(x)
    size = unary("abs", x)
    large = div(_beyond(lambda x: special.erfcx(x) * x, size, 2), size)
    scaled = _below(size, 2, _fitted(special.erfcx, size, 0, 2), large)
    return _below(x, 0, sub(mul(unary("exp", square(x)), 2), scaled), scaled)


def _quantile_of_normal(centred: Node, product: Node) -> Node:
    """`centred` is `2p - 1`, and `product` is `4p(1 - p)`, which keeps the digits of the tails."""

    def slope(depth: torch.Tensor) -> torch.Tensor:
        centred = (-(-depth).expm1()).sqrt()
        return -special.ndtri((-depth).exp() / (2 + 2 * centred)) / centred

    depth = unary("neg", unary("log", product))
    root = unary("sqrt", depth)
    tail = mul(root, _fitted(lambda inverse: slope(inverse**-2) * inverse, div(1, root), 1 / 11, 1 / 2))
    return mul(centred, _below(depth, 4, _fitted(slope, depth, 0, 4), tail))


@imports("special_ndtri")
def ndtri(p: Node) -> Node:
    p = floating(p)
    return _quantile_of_normal(sub(mul(p, 2), 1), mul(mul(p, 4), sub(1, p)))


@imports("erfinv", "special_erfinv")
def erfinv(x: Node) -> Node:
    x = floating(x)
    return mul(_quantile_of_normal(x, mul(sub(1, x), add(x, 1))), math.sqrt(0.5))


def _modified_first(order: int, scaled: bool, x: Node) -> Node:
    x, exact = floating(x), (special.i0e, special.i1e)[order]
    size = unary("abs", x)
    small = mul(_fitted(lambda x: exact(x) / x**order, size, 0, 3), power(size, order))
    value = _below(size, 3, small, div(_beyond(lambda x: exact(x) * x.sqrt(), size, 3), unary("sqrt", size)))
    if not scaled:
        half = unary("exp", mul(size, 0.5))  # the whole would overflow before the result does
        value = mul(mul(value, half), half)
    return mul(value, unary("sign", x)) if order else value


def _near_pole(order: int, exact: Exact, regular: Exact, weight: float, x: Node, end: float) -> Node:
    """Of a Bessel function of the second kind, which has `weight * log(x)` times one of the first kind in it."""
    rest = _fitted(lambda x: (exact(x) - weight * x.log() * regular(x)) * x**order, x, 0, end)
    factor = mul(_fitted(lambda x: weight * regular(x) / x**order, x, 0, end), power(x, order))
    value = add(div(rest, power(x, order)), mul(unary("log", x), factor))
    return _at(x, 0, exact(torch.zeros(())).item(), value)


def _modified_second(order: int, scaled: bool, x: Node) -> Node:
    x, exact = floating(x), getattr(special, f"scaled_modified_bessel_k{order}")
    small = _near_pole(order, lambda x: exact(x) * (-x).exp(), (special.i0, special.i1)[order], 2 * order - 1, x, 1)
    large = div(_beyond(lambda x: exact(x) * x.sqrt(), x, 1), unary("sqrt", x))
    if scaled:
        return _below(x, 1, mul(small, unary("exp", x)), large)
    return _below(x, 1, small, mul(large, unary("exp", unary("neg", x))))


def _bessel(order: int, second: bool, x: Node) -> Node:
    """Far out, the two kinds are the parts of one wave, whose amplitude settles."""
    first_kind, second_kind = (getattr(special, f"bessel_{kind}{order}") for kind in "jy")

    def amplitude(x: torch.Tensor) -> torch.Tensor:
        return torch.complex(first_kind(x), second_kind(x)) * (-1j * x).exp() * x.sqrt() * (-1j if second else 1)

    x = floating(x)
    size = x if second else unary("abs", x)
    real, imag = _beyond(lambda x: amplitude(x).real, size, 3), _beyond(lambda x: amplitude(x).imag, size, 3)
    wave = div(sub(mul(real, unary("cos", size)), mul(imag, unary("sin", size))), unary("sqrt", size))
    if second:
        return _below(x, 3, _near_pole(order, second_kind, first_kind, 2 / math.pi, x, 3), wave)
    value = _below(size, 3, mul(_fitted(lambda x: first_kind(x) / x**order, size, 0, 3), power(size, order)), wave)
    return mul(value, unary("sign", x)) if order else value


imports("i0")(partial(_modified_first, 0, False))
for _order in (0, 1):
    imports(f"special_i{_order}", f"special_modified_bessel_i{_order}")(partial(_modified_first, _order, False))
    imports(f"special_i{_order}e")(partial(_modified_first, _order, True))
    imports(f"special_modified_bessel_k{_order}")(partial(_modified_second, _order, False))
    imports(f"special_scaled_modified_bessel_k{_order}")(partial(_modified_second, _order, True))
    imports(f"special_bessel_j{_order}")(partial(_bessel, _order, False))
    imports(f"special_bessel_y{_order}")(partial(_bessel, _order, True))


@imports("special_spherical_bessel_j0")
def spherical_bessel(x: Node) -> Node:
    x = floating(x)
    return _at(x, 0, 1, _at(unary("abs", x), math.inf, 0, div(unary("sin", x), x)))


def _wave(odd: bool, x: Node, multiple: Node, base: float) -> Node:
    """`f(multiple * t) / f(base * t)`, where `x` is `cos(t)` and `f` is `sin` or `cos`, hyperbolic past 1."""
    circular, angle = "sin" if odd else "cos", unary("acos", x)
    inside = div(unary(circular, mul(angle, multiple)), unary(circular, mul(angle, base)))
    hyperbolic, angle = sinh if odd else cosh, unary("acosh", x)
    outside = div(hyperbolic(mul(angle, multiple)), hyperbolic(mul(angle, base)))
    return _at(x, 1, div(multiple, base) if odd else 1, _below(x, 1, inside, outside))


# For each kind of polynomial: whether it is made of sines, what is added to its degree, and its kind for negative x.
_CHEBYSHEV = {"t": (False, 0.0, "t"), "u": (True, 1.0, "u"), "v": (False, 0.5, "w"), "w": (True, 0.5, "v")}


def _chebyshev(kind: str, shifted: bool, x: Value, degree: Value) -> Node:
    x, degree = promote(x, degree, to_float=True)
    x, degree = sub(mul(x, 2), 1) if shifted else x, unary("trunc", degree)
    positive, mirrored = (
        _wave(odd, unary("abs", x), add(degree, extra), extra)
        for odd, extra, _ in (_CHEBYSHEV[kind], _CHEBYSHEV[_CHEBYSHEV[kind][2]])
    )
    return _below(degree, 0, 0, _at(degree, 0, 1, _below(x, 0, mul(mirrored, power(-1.0, degree)), positive)))


for _kind in _CHEBYSHEV:
    imports(f"special_chebyshev_polynomial_{_kind}")(partial(_chebyshev, _kind, False))
    imports(f"special_shifted_chebyshev_polynomial_{_kind}")(partial(_chebyshev, _kind, True))
