"""Functions of floats, through simpler ones.

The tensors in between have no quantization, so a target without floats applies these rules before calibration.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lowtide.ir import Node, build, ops
from lowtide.ir.build import add, clamp, div, mul, sub, unary
from lowtide.ir.types import FLOAT32
from lowtide.passes.long_sums import staged
from lowtide.passes.precision import follows_layer

# A least-squares fit of atanh(erf(x)) / x in powers of x * x, for x up to 4. It gives erf to within 1e-7.
_ERF_SERIES = (1.12837979, 0.102764697, -1.82486233e-4, -6.27447411e-4, 9.03941056e-5, -6.10197885e-6, 1.6590369e-7)

# Up to here, four terms of a Taylor series are as good as float32. Beyond, an error of 1e-7 is small beside the value.
_NEAR_ZERO = 1 / 16
_TAYLOR_SERIES = {  # of f(x) / x
    "expm1": (1, 1 / 2, 1 / 6, 1 / 24),
    "log1p": (1, -1 / 2, 1 / 3, -1 / 4),
    "tanh": (1, 0, -1 / 3, 0, 2 / 15),
    "erf": tuple(2 / math.sqrt(math.pi) * term for term in (1, 0, -1 / 3, 0, 1 / 10)),
}


def _is_float(node: Node) -> bool:
    return node.type.is_float and not any(source.quant for source in node.inputs)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    total = build.scalar(coefficients[-1], x)
    for coefficient in coefficients[-2::-1]:
        total = add(mul(x, total), coefficient) if coefficient else mul(x, total)
    return total


def exact_near_zero(function: str, x: Node, coarse: Callable[[Node], Node] | None = None) -> Node:
    """A function through zero, from a `coarse` form whose error does not shrink with it. It needs no selection."""
    coarse = coarse or partial(unary, function)
    near = clamp(x, -_NEAR_ZERO, _NEAR_ZERO)
    return add(mul(near, _polynomial(near, _TAYLOR_SERIES[function])), sub(coarse(x), coarse(near)))


def _erf(x: Node) -> Node:
    x = clamp(x, -4, 4)
    return unary("tanh", mul(x, _polynomial(mul(x, x), _ERF_SERIES)))


def _mish(x: Node) -> Node:
    """With `s = sigmoid(x)` and `n = s * (2 - s)`, `tanh(softplus(x))` is `n / (2 - n)`, and nothing cancels."""
    share = unary("sigmoid", x)
    numerator = mul(share, sub(2, share))
    return mul(x, div(numerator, sub(2, numerator)))


def _gelu_tanh(x: Node) -> Node:
    slope = math.sqrt(2 / math.pi)
    inner = mul(x, add(mul(mul(x, x), 0.044715 * slope), slope))
    return mul(mul(x, 0.5), add(unary("tanh", inner), 1))


def _round(x: Node) -> Node:
    """Halves go to the even neighbour."""
    below = unary("floor", x)
    fraction = sub(x, below)
    parity = sub(below, mul(unary("floor", mul(below, 0.5)), 2))
    step = build.where(build.binary("eq", fraction, 0.5), parity, _indicator("gt", fraction, 0.5))
    return add(below, step)


def _indicator(comparison: str, x: Node, threshold: float) -> Node:
    return build.where(build.binary(comparison, x, threshold), build.scalar(1, x), 0)


def _leaky(x: Node, slope: Node | float) -> Node:
    return add(clamp(x, low=0), mul(clamp(x, high=0), slope))


_EXPANSIONS: dict[str, Callable[[Node], Node]] = {
    "silu": lambda x: mul(x, unary("sigmoid", x)),
    "hardsigmoid": lambda x: mul(clamp(add(x, 3), 0, 6), 1 / 6),
    "hardswish": lambda x: mul(x, unary("hardsigmoid", x)),
    "gelu": lambda x: mul(mul(x, 0.5), add(unary("erf", mul(x, math.sqrt(0.5))), 1)),
    "gelu_tanh": _gelu_tanh,
    "erf": _erf,
    "softplus": lambda x: add(clamp(x, low=0), unary("log1p", unary("exp", unary("neg", unary("abs", x))))),
    "mish": _mish,
    "expm1": lambda x: exact_near_zero("expm1", x, partial(unary, "exp")),
    "log1p": lambda x: exact_near_zero("log1p", x, lambda y: unary("log", add(y, 1))),
    "sqrt": lambda x: div(1, unary("rsqrt", x)),
    "rsqrt": lambda x: div(1, unary("sqrt", x)),
    "neg": lambda x: mul(x, -1),
    "abs": lambda x: build.binary("maximum", x, unary("neg", x)),
    "sign": lambda x: sub(_indicator("gt", x, 0), _indicator("lt", x, 0)),
    "ceil": lambda x: unary("neg", unary("floor", unary("neg", x))),
    "trunc": lambda x: add(unary("floor", clamp(x, low=0)), unary("ceil", clamp(x, high=0))),
    "round": _round,
}


def expand_activation(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Unary) or not _is_float(node):
        return None
    (x,) = node.inputs
    if node.op.function == "leaky_relu":
        return _leaky(x, node.op.alpha)
    if node.op.function == "elu":
        return add(clamp(x, low=0), mul(unary("expm1", clamp(x, high=0)), node.op.alpha))
    expansion = _EXPANSIONS.get(node.op.function)
    return expansion(x) if expansion else None


def expand_prelu(node: Node) -> Node | None:
    return _leaky(*node.inputs) if node.op == ops.Binary("prelu") and _is_float(node) else None


def expand_power(node: Node) -> Node | None:
    """A constant exponent, by products and roots where it can be, otherwise by a logarithm."""
    if node.op != ops.Binary("pow") or not _is_float(node):
        return None
    base, power = node.inputs
    if base.is_constant and (base.data > 0).all():
        return unary("exp", mul(power, unary("log", base)))
    if not power.is_constant or power.data.size != 1:
        return None
    exponent = float(power.data.item())
    if exponent == 0 or not math.isfinite(exponent):
        return None
    if abs(exponent) == 0.5:
        return unary("sqrt" if exponent > 0 else "rsqrt", base)
    if not exponent.is_integer():
        return unary("exp", mul(unary("log", base), exponent))
    result = base
    for bit in f"{abs(int(exponent)):b}"[1:]:
        result = mul(result, result)
        if bit == "1":
            result = mul(result, base)
    return result if exponent > 0 else div(1, result)


def division_as_reciprocal(node: Node) -> Node | None:
    """Leaves only divisions of the constant 1."""
    if node.op != ops.Binary("div") or not _is_float(node):
        return None
    a, b = node.inputs
    is_reciprocal = a.is_constant and a.data.size == 1 and a.data.item() == 1
    return None if is_reciprocal else mul(a, div(1, b))


def expand_division(node: Node) -> Node | None:
    """The rounding divisions and their remainders, from the rounded quotient: `1.0 // 0.1` is 10, and not 9."""
    match node.op:
        case ops.Binary("floor_div" | "trunc_div" as function) if _is_float(node):
            return unary(function.removesuffix("_div"), div(node.inputs[0], node.inputs[1]))
        case ops.Binary("remainder" | "fmod" as function) if _is_float(node):
            a, b = node.inputs
            return sub(a, mul(build.binary("floor_div" if function == "remainder" else "trunc_div", a, b), b))
    return None


def expand_exact_division(node: Node) -> Node | None:
    """The same where it is exact: PyTorch too truncates a rounded quotient, and a power of two rounds nothing."""
    if not isinstance(node.op, ops.Binary) or not _is_float(node):
        return None
    divisor = node.inputs[1]
    mantissas, exponents = np.frexp(divisor.data.astype(np.float64) if divisor.is_constant else 0)
    only_shifts = ((np.abs(mantissas) == 0.5) & (exponents > 0)).all()  # and so cannot overflow either
    return expand_division(node) if only_shifts or node.op.function == "trunc_div" else None


def softmax_by_parts(node: Node) -> Node | None:
    """Softmax and its logarithm."""
    if not isinstance(node.op, ops.Softmax) or not _is_float(node) or (node.op.log and node.op.masked):
        return None
    (x,) = node.inputs
    peak = build.reduce("max", x, [node.op.axis])
    if node.op.masked:
        peak = clamp(peak, low=float(np.nextafter(np.array(-np.inf, x.dtype), np.array(0, x.dtype))))
    shifted = sub(x, peak)
    powers = unary("exp", shifted)
    total = staged("sum", powers, [node.op.axis])
    if node.op.log:
        return sub(shifted, unary("log", total))
    # The peak alone adds 1, so only a row that is wholly masked sums to less.
    return mul(powers, div(1, clamp(total, low=1) if node.op.masked else total))


def normalize_by_parts(node: Node, trusted_cells: int = 0) -> Node | None:
    """The target's mean of `trusted_cells` or fewer is about as exact as the result of a layer."""
    if not isinstance(node.op, ops.Normalize) or not _is_float(node):
        return None
    (x,) = node.inputs
    if x.dtype.itemsize < FLOAT32.itemsize:  # the squares would overflow
        x = build.cast(x, FLOAT32)
    # A mean is rounded to its own size, which may dwarf the spread. What that leaves is a second, small mean.
    centred = sub(x, staged("mean", x, node.op.axes))
    if math.prod(ops.reorder(x.type.max_sizes, node.op.axes)) > trusted_cells or not follows_layer(x):
        centred = sub(centred, staged("mean", centred, node.op.axes))
    variance = staged("mean", mul(centred, centred), node.op.axes)
    return build.cast(mul(centred, unary("rsqrt", add(variance, node.op.epsilon))), node.dtype)
