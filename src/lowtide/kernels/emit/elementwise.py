"""The elementwise functions, on vectors. Approximations are within a few float32 roundings."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from lowtide.kernels.emit import trigonometry
from lowtide.kernels.emit.formats import ROUNDER
from lowtide.kernels.emit.series import WIDE_ROUNDER, polynomial
from lowtide.kernels.emit.vectors import builder_of
from lowtide.kernels.ssa.values import SsaValue

_LN2_HIGH = 0.693359375  # few enough bits that multiples of it are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG_TERMS = {"float": 5, "double": 6}
_WIDE_EXP_TERMS = 9
_SQUARE_IS_ALONE = 2.0**14  # from here on, adding 1 to a square changes nothing
# Abramowitz and Stegun, formula 7.1.26: erfc within 1.5e-7.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# Fitted for the least greatest error: 2**x within 9e-8 of itself from -1/2 to 1/2, and a polynomial in x**2 whose
# product with x is log2(1 / Phi(x) - 1), so nearly that GELU is within 7e-8.
_EXP2_TERMS = (1, 0.69314697748, 0.24022241924, 0.05550733868, 0.00967152357, 0.00132647176)
_GELU_TERMS = (
    -2.302208002,
    -0.104837507,
    9.508689e-05,
    1.594985696e-04,
    -1.146400213e-05,
    3.856246560e-07,
    -5.220748580e-09,
)
# Each instruction of these waits for the one before.
LONG_CHAINS = frozenset(["sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "mish", "exp"])


def clamp(x: SsaValue, low: float, high: float) -> SsaValue:
    """NaN stays NaN."""
    isa = builder_of(x).processor.isa
    x = isa.at_least(x, low) if low > -math.inf else x
    return isa.at_most(x, high) if high < math.inf else x


def _split_exponential(x: SsaValue) -> tuple[SsaValue, SsaValue, SsaValue]:
    """`n`, `r` and `q` with `exp(x) = 2**n * (1 + r * q)`. `n` is in the low bits of an int32."""
    shifted = x.fma(1 / math.log(2), ROUNDER)
    whole = shifted - ROUNDER
    rest = whole.fma(-_LN2_LOW, whole.fma(-_LN2_HIGH, x))
    return shifted.bitcast("i32"), rest, polynomial(rest, [1 / math.factorial(power) for power in range(1, 7)])


def _power_of_two(exponent: SsaValue) -> SsaValue:
    return ((exponent << 23) + 0x3F800000).bitcast("float")


def exp_saturating(x: SsaValue) -> SsaValue:
    """`exp`, but zero where the result would be subnormal and infinite from 88.4 on."""
    exponent, rest, series = _split_exponential(clamp(x, -88, 89))
    return rest.fma(series, 1) * _power_of_two(exponent)


def exp(x: SsaValue) -> SsaValue:
    exponent, rest, series = _split_exponential(clamp(x, -105, 89))
    half = exponent >> 1
    return rest.fma(series, 1) * _power_of_two(half) * _power_of_two(exponent - half)


def _exp_of_double(x: SsaValue) -> SsaValue:
    """As a float32."""
    x = clamp(x, -105, 89)
    shifted = x.fma(1 / math.log(2), WIDE_ROUNDER)
    rest = (shifted - WIDE_ROUNDER).fma(-math.log(2), x)
    series = polynomial(rest, [1 / math.factorial(power) for power in range(_WIDE_EXP_TERMS)])
    return (series * ((shifted.bitcast("i64") + 1023) << 52).bitcast("double")).convert("fptrunc", "float")


def _expm1_bounded(x: SsaValue) -> SsaValue:
    exponent, rest, series = _split_exponential(clamp(x, -30, 30))
    scale = _power_of_two(exponent)
    return (rest * series).fma(scale, scale - 1)


def log(x: SsaValue, element: str = "float") -> SsaValue:
    """Of a float32, computed as `element`."""
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**23, x).bitcast("i32")
    exponent = (bits - 0x3F3504F3) >> 23  # leaves a mantissa from sqrt(1/2) to sqrt(2)
    mantissa = (bits - (exponent << 23)).bitcast("float").convert("fpext", element)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * polynomial(ratio * ratio, [2 / (2 * term + 1) for term in range(_LOG_TERMS[element])])
    result = subnormal.select(exponent - 23, exponent).convert("sitofp", element).fma(math.log(2), series)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x)).convert("fpext", element)
    return ((x > 0) & (x < math.inf)).select(result, special)


def _log1p(x: SsaValue) -> SsaValue:
    # Dividing by what was really added to one cancels that sum's rounding.
    total = x + 1
    return (total.equals(1) | x.equals(math.inf)).select(x, log(total) * (x / (total - 1)))


def _one_plus_exp2(x: SsaValue) -> SsaValue:
    x = clamp(x, -127, 128)
    shifted = x + ROUNDER
    return polynomial(x - (shifted - ROUNDER), _EXP2_TERMS).fma(_power_of_two(shifted.bitcast("i32")), 1)


def _one_plus_decay(x: SsaValue) -> SsaValue:
    """`1 + exp(-x)`. Reducing `x` itself keeps it accurate however large it is."""
    x = clamp(x, -89, 88)
    shifted = x.fma(-1 / math.log(2), ROUNDER)
    whole = shifted - ROUNDER
    rest = whole.fma(_LN2_LOW, whole.fma(_LN2_HIGH, x))
    terms = [term / (-math.log(2)) ** power for power, term in enumerate(_EXP2_TERMS)]
    return polynomial(rest, terms).fma(_power_of_two(shifted.bitcast("i32")), 1)


def _tanh(x: SsaValue) -> SsaValue:
    grown = _expm1_bounded(x + x)
    return grown / (grown + 2)


def _log1p_or_doubled(x: SsaValue, excess: SsaValue) -> SsaValue:
    """`log1p(excess)`, where that tends to `log(2 * x)`, and `excess` would overflow."""
    is_large = x > _SQUARE_IS_ALONE
    return _log1p(is_large.select(x - 1, excess)) + is_large.select(math.log(2), x.like(0))


def _asinh(x: SsaValue) -> SsaValue:
    return _log1p_or_doubled(abs(x), abs(x) + x * x / (x.fma(x, 1).apply("sqrt") + 1)).apply("copysign", x)


def _acosh(x: SsaValue) -> SsaValue:
    return _log1p_or_doubled(x, (x - 1) + (x - 1).apply("sqrt") * (x + 1).apply("sqrt"))


def _atanh(x: SsaValue) -> SsaValue:
    return (_log1p(2 * abs(x) / (1 - abs(x))) * 0.5).apply("copysign", x) + (abs(x) > 1).select(math.nan, x.like(-0.0))


def _erfc_of_magnitude(x: SsaValue) -> SsaValue:
    t = 1 / abs(x).fma(_ERFC_SCALE, 1)
    return t * polynomial(t, _ERFC_TERMS) * exp_saturating(-x * x)


def _erf(x: SsaValue) -> SsaValue:
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    return (abs(x) < 0.5).select(x * polynomial(x * x, terms), (1 - _erfc_of_magnitude(x)).apply("copysign", x))


def _gelu(x: SsaValue) -> SsaValue:
    return x / _one_plus_exp2(x * polynomial(x * x, _GELU_TERMS))


def _gelu_tanh(x: SsaValue) -> SsaValue:
    scale = -2 * math.sqrt(2 / math.pi) / math.log(2)
    return x / _one_plus_exp2(x * (x * x).fma(scale * 0.044715, scale))


def _mish(x: SsaValue) -> SsaValue:
    grown = exp_saturating(clamp(x, -math.inf, 20))
    product = grown * (grown + 2)
    return x * (product / (product + 2))


def _hardsigmoid(x: SsaValue) -> SsaValue:
    return clamp(x.fma(1 / 6, 0.5), 0, 1)


def power_of_constant(x: SsaValue, exponent: float) -> SsaValue:
    if exponent in (0.5, -0.5):
        return x.apply("sqrt") if exponent > 0 else 1 / x.apply("sqrt")
    if not (float(exponent).is_integer() and 0 < abs(exponent) <= 16):
        return _power(x, x.like(exponent))
    result = x
    for bit in f"{int(abs(exponent)):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result if exponent > 0 else 1 / result


def _power(x: SsaValue, y: SsaValue) -> SsaValue:
    # `exp` magnifies the product's rounding error: in float32, 7 ** 2 would not be 49.
    magnitude = abs(x).equals(1).select(1, _exp_of_double(y.convert("fpext", "double") * log(abs(x), "double")))
    is_whole = y.apply("trunc").equals(y)
    is_odd = is_whole & (y * 0.5).apply("trunc").differs(y * 0.5)
    result = is_odd.select(magnitude.apply("copysign", x), magnitude)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, result)
    return y.equals(0).select(1, result)


def _truncated_division(a: SsaValue, b: SsaValue) -> tuple[SsaValue, SsaValue]:
    """The quotient rounded toward zero, and its remainder."""
    if a.is_float:
        return (a / b).apply("trunc"), a % b
    # The processor traps on a zero divisor, and on the most negative integer over -1.
    traps = b.equals(0) | b.equals(-1)
    safe = traps.select(1, b)
    return traps.select(a * b, a / safe), a % safe


def _floored_division(a: SsaValue, b: SsaValue) -> tuple[SsaValue, SsaValue]:
    quotient, rest = _truncated_division(a, b)
    overshot = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    quotient = (a - rest) / b if a.is_float else quotient
    quotient = overshot.select(quotient - 1, quotient)
    if a.is_float:
        # It is whole but for rounding errors. As in PyTorch, a tie goes down and a zero has the sign of `a / b`.
        below = quotient.apply("floor")
        nearest = (quotient - below > 0.5).select(below + 1, below)
        quotient = b.equals(0).select(a / b, nearest.apply("copysign", a / b))
    return quotient, overshot.select(rest + b, rest)


def _is_shift(count: SsaValue) -> SsaValue:
    """Any other count moves every bit out."""
    return count.below_unsigned(int(count.element[1:]))


def _ordered(compare: Callable[[SsaValue, SsaValue], SsaValue]) -> Callable[[SsaValue, SsaValue], SsaValue]:
    # As a signed integer, a true bit is below a false one.
    return lambda a, b: compare(b, a) if a.element == "i1" else compare(a, b)


UNARY: dict[str, Callable[[SsaValue], SsaValue]] = {
    "sigmoid": lambda x: 1 / _one_plus_decay(x),
    "tanh": _tanh,
    "silu": lambda x: x / _one_plus_decay(x),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "softplus": lambda x: clamp(x, 0, math.inf) + _log1p(exp(-abs(x))),
    "mish": _mish,
    "exp": exp,
    "expm1": lambda x: (x > 29).select(exp(x), _expm1_bounded(x)),
    "log": log,
    "log1p": _log1p,
    "sqrt": lambda x: x.apply("sqrt"),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "erf": _erf,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "floor": lambda x: x.apply("floor"),
    "ceil": lambda x: x.apply("ceil"),
    "round": lambda x: x.apply("rint"),
    "trunc": lambda x: x.apply("trunc"),
    "abs": abs,
    "neg": operator.neg,
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x.like(0))),
    "not": operator.invert,
}
PARAMETRIC_UNARY: dict[str, Callable[[SsaValue, float], SsaValue]] = {
    "leaky_relu": lambda x, alpha: (x > 0).select(x, x * alpha),
    "elu": lambda x, alpha: (x > 0).select(x, _expm1_bounded(x) * alpha),
}
BINARY: dict[str, Callable[[SsaValue, SsaValue], SsaValue]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": _power,
    "atan2": trigonometry.atan2,
    "prelu": lambda x, slope: (x > 0).select(x, x * slope),
    "maximum": lambda a, b: builder_of(a).maximum(a, b),
    "minimum": lambda a, b: builder_of(a).minimum(a, b),
    "floor_div": lambda a, b: _floored_division(a, b)[0],
    "remainder": lambda a, b: _floored_division(a, b)[1],
    "trunc_div": lambda a, b: _truncated_division(a, b)[0],
    "fmod": lambda a, b: _truncated_division(a, b)[1],
    "eq": SsaValue.equals,
    "ne": SsaValue.differs,
    "lt": _ordered(operator.lt),
    "le": _ordered(operator.le),
    "gt": _ordered(operator.gt),
    "ge": _ordered(operator.ge),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "left_shift": lambda a, b: _is_shift(b).select(a << b, 0),
    "right_shift": lambda a, b: _is_shift(b).select(a >> b, (a < 0).select(-1, a.like(0))),
}
