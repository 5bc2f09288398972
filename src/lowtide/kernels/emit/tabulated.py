"""Activations from fitted polynomials: one for each short interval, if an instruction picks among coefficients."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from lowtide.ir import ops
from lowtide.kernels.emit.formats import ROUNDER
from lowtide.kernels.emit.series import polynomial
from lowtide.kernels.emit.vectors import builder_of
from lowtide.kernels.ssa.values import SsaValue

COARSE_ERROR = 4e-4


class _Curve(NamedTuple):
    """A function of a magnitude, which is taken to be zero from `reach` on."""

    function: Callable[[np.ndarray], np.ndarray]
    reach: float
    degree: int


def _below_relu(function: str, reach: float) -> _Curve:
    """How far the function lies below a ReLU, which is the same at `x` and at `-x`."""
    return _Curve(lambda x: -ops.Unary(function).evaluate(-x), reach, 2)


_COARSE = {name: _below_relu(name, reach) for name, reach in (("silu", 11), ("gelu", 4), ("gelu_tanh", 4))}
_NORMAL_TAIL = _Curve(lambda x: ops.Unary("gelu").evaluate(-x) / -x, 6.2, 4)


@cache
def _pieces(curve: _Curve, entries: int, *, is_local: bool) -> np.ndarray:
    """By falling power, then by interval. A local polynomial takes the distance from its interval's middle."""
    width, pieces = curve.reach / (entries - 1), np.zeros((curve.degree + 1, entries))
    for entry in range(entries - 1):
        interval = np.array([max(entry - 0.5, 0), entry + 0.5]) * width
        piece = Chebyshev.interpolate(curve.function, curve.degree, interval).convert(kind=Polynomial)
        pieces[::-1, entry] = (piece(Polynomial([entry * width, 1])) if is_local else piece).coef
    return pieces


def _on_magnitude(curve: _Curve, x: SsaValue, *, is_local: bool) -> SsaValue:
    isa = builder_of(x).processor.isa
    size, width = isa.at_most(abs(x), curve.reach), curve.reach / (isa.table_entries - 1)
    interval = size.fma(1 / width, ROUNDER)
    argument = (interval - ROUNDER).fma(-width, size) if is_local else size
    rows = _pieces(curve, isa.table_entries, is_local=is_local).tolist()
    result, *lower = (isa.look_up(row, interval.bitcast("i32")) for row in rows)
    for coefficient in lower:
        result = result.fma(argument, coefficient)
    return result


@cache
def _whole_polynomial(curve: _Curve) -> list[float]:
    """Of the least degree that keeps within `COARSE_ERROR`."""
    samples = np.linspace(0, 2 * curve.reach, 1000)
    fits = (Chebyshev.interpolate(curve.function, degree, [0, curve.reach]) for degree in itertools.count(2))
    exact, held = curve.function(samples), np.minimum(samples, curve.reach)
    fit = next(it for it in fits if np.abs(it(held) - exact).max() < COARSE_ERROR)
    return list(fit.convert(kind=Polynomial).coef)


def _coarse_shortfall(curve: _Curve, x: SsaValue) -> SsaValue:
    isa = builder_of(x).processor.isa
    if isa.table_entries:
        return _on_magnitude(curve, x, is_local=False)
    return polynomial(isa.at_most(abs(x), curve.reach), _whole_polynomial(curve))


def tabulated(function: str, x: SsaValue, *, is_coarse: bool) -> SsaValue | None:
    """None if this is no faster. With `is_coarse`, `x` is finite and the result may be off by `COARSE_ERROR`."""
    isa = builder_of(x).processor.isa
    if is_coarse and function in _COARSE:
        return isa.at_least(x, 0) - _coarse_shortfall(_COARSE[function], x)
    if function == "gelu" and isa.table_entries:
        tail = _on_magnitude(_NORMAL_TAIL, x, is_local=True)
        return x * (x < 0).select(tail, 1 - tail)
    return None
