"""Operators that compute each element from the elements at the same position."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lowtide.errors import InputError
from lowtide.ir.ops.base import Op, Order
from lowtide.ir.types import BOOL, INTEGERS, DType, TensorType

Array = np.ndarray


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


def _truncated_quotient(a: Array, b: Array) -> Array:
    return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


FLOAT_UNARY: dict[str, Callable[[Array], Array]] = {
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "silu": lambda x: x * _sigmoid(x),
    "hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "softplus": _softplus,
    "mish": lambda x: x * np.tanh(_softplus(x)),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "trunc": np.trunc,
}
PARAMETRIC_UNARY: dict[str, Callable[[Array, float], Array]] = {
    "leaky_relu": lambda x, alpha: np.where(x > 0, x, x * alpha),
    "elu": lambda x, alpha: np.where(x > 0, x, np.expm1(x) * alpha),
}
UNARY: dict[str, Callable[[Array], Array]] = FLOAT_UNARY | {
    "abs": np.abs,
    "neg": np.negative,
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0),
    "not": np.invert,
}

COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
BITWISE: dict[str, Callable[[Array, Array], Array]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
SHIFTS: dict[str, Callable[[Array, Array], Array]] = {"left_shift": np.left_shift, "right_shift": np.right_shift}
FLOAT_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "div": np.divide,
    "pow": np.power,
    "atan2": np.arctan2,
    "prelu": lambda x, slope: np.where(x > 0, x, x * slope),
}
DIVISIONS: dict[str, Callable[[Array, Array], Array]] = {
    "floor_div": np.floor_divide,
    "trunc_div": _truncated_quotient,
    "remainder": np.mod,
    "fmod": np.fmod,
}
# The functions whose results jump, so that the least error in an operand can make a whole step.
STAIRS = ("floor", "ceil", "round", "trunc", "floor_div", "trunc_div", "remainder", "fmod")
BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    **DIVISIONS,
    **FLOAT_BINARY,
    **COMPARISONS,
    **BITWISE,
    **SHIFTS,
}


@dataclass(frozen=True)
class Elementwise(Op):
    """Operands have one rank, and an axis of size 1 stretches."""

    def permuted(self, order: Order) -> Op:
        return self


@dataclass(frozen=True)
class Unary(Elementwise, name="unary"):
    """A function of `UNARY`, or of `PARAMETRIC_UNARY` with its `alpha`. `not` is bitwise."""

    function: str
    alpha: float = 0.0

    def infer(self, x: TensorType) -> TensorType:
        if self.function in FLOAT_UNARY or self.function in PARAMETRIC_UNARY:
            self.require_float(x)
        else:
            self.require(self.function in UNARY, "unknown function {!r}", self.function)
            suits = not x.is_float if self.function == "not" else x.dtype != BOOL
            self.require(suits, "{} does not take {}", self.function, x)
        return x

    def evaluate(self, x: Array) -> Array:
        if self.function in PARAMETRIC_UNARY:
            return PARAMETRIC_UNARY[self.function](x, self.alpha)
        return UNARY[self.function](x)


@dataclass(frozen=True)
class Clamp(Elementwise, name="clamp"):
    """Limit to `low` and `high`, either of which may be infinite: ReLU and its relatives. NaN stays NaN."""

    low: float = -math.inf
    high: float = math.inf

    def infer(self, x: TensorType) -> TensorType:
        self.require_float(x)
        self.require(self.low <= self.high, "{} is above {}", self.low, self.high)
        return x

    def evaluate(self, x: Array) -> Array:
        return np.clip(x, self.low, self.high)


@dataclass(frozen=True)
class Binary(Elementwise, name="binary"):
    """A function of `BINARY`, on operands of one dtype. Comparisons give booleans. An integer over zero is an error."""

    function: str

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        self.require(self.function in BINARY, "unknown function {!r}", self.function)
        self.require_same_dtype(a, b)
        if self.function in FLOAT_BINARY:
            self.require_float(a)
        elif self.function in SHIFTS:
            self.require(a.dtype in INTEGERS, "{} does not take {}", self.function, a)
        elif self.function not in COMPARISONS:
            suits = not a.is_float if self.function in BITWISE else a.dtype != BOOL
            self.require(suits, "{} does not take {}", self.function, a)
        return TensorType(self.broadcast(a.shape, b.shape), BOOL if self.function in COMPARISONS else a.dtype)

    def evaluate(self, a: Array, b: Array) -> Array:
        if self.function in DIVISIONS and b.dtype.kind in "iu" and a.size and not b.all():
            raise InputError("integer division by zero")
        return BINARY[self.function](a, b)


@dataclass(frozen=True)
class Where(Elementwise, name="where"):
    """The second operand where the first is true, otherwise the third."""

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        self.require(condition.dtype == BOOL, "the condition is {}", condition)
        self.require_same_dtype(a, b)
        return TensorType(self.broadcast(condition.shape, a.shape, b.shape), a.dtype)

    def evaluate(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)


@dataclass(frozen=True)
class Cast(Elementwise, name="cast"):
    """The same values in another dtype; floats truncate to integers.

    A cast to float32 also quantizes (when the node has a quantization) and dequantizes (when its input has one).
    """

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, self.dtype)

    def evaluate(self, x: Array) -> Array:
        return x.astype(self.dtype)
