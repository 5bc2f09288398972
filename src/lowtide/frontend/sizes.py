"""PyTorch's symbolic sizes as the IR's dimensions."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from fractions import Fraction
from functools import reduce
from typing import Any

import torch

from lowtide.errors import UnsupportedError
from lowtide.frontend.tensors import numpy_dtype
from lowtide.ir import Node, TensorType, build, dims, ops
from lowtide.ir.dims import Dim
from lowtide.ir.types import FLOAT32

_INTEGER_FUNCTIONS = {
    "Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod, "Max": dims.larger, "Min": dims.smaller,
}  # fmt: skip
_FLOAT_FUNCTIONS = {
    "Add": "add", "Mul": "mul", "IntTrueDiv": "div", "FloatTrueDiv": "div", "FloatPow": "pow", "Pow": "pow",
    "Max": "maximum", "Min": "minimum",
}  # fmt: skip


def as_tensor(dim: Dim) -> Node:
    """A dimension as an int64 tensor without axes."""
    return build.reshape(build.apply(ops.Iota(dim, 1)), ())


class Sizes:
    """The symbols of one exported program."""

    def __init__(self, ranges: Mapping[Any, Any]) -> None:
        self._ranges = ranges
        self._known: dict[Any, Dim] = {}

    def declare(self, label: str, tensor: torch.Tensor) -> None:
        """Name the symbols that first appear in the shape of this input."""
        for axis, size in enumerate(tensor.shape):
            for symbol in () if isinstance(size, int) else size.node.expr.free_symbols - self._known.keys():
                bounds = self._ranges.get(symbol) or size.node.shape_env.var_to_range[symbol]
                if not bounds.upper.is_Integer or bounds.upper > 2**31:
                    raise UnsupportedError(
                        f"axis {axis} of input {label!r} is dynamic without an upper bound. Give it one in "
                        'dynamic_shapes, such as torch.export.Dim("size", min=1, max=64)'
                    )
                low, high = max(int(bounds.lower), 1), int(bounds.upper)
                self._known[symbol] = dims.Symbol(f"{label}_dim{axis}", low, high) if low < high else high

    def type(self, tensor: torch.Tensor) -> TensorType:
        shape = tuple(size if isinstance(size, int) else self.dim(size.node.expr) for size in tensor.shape)
        return TensorType(shape, numpy_dtype(tensor.dtype))

    def dim(self, expression: Any) -> Dim:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._known:
            self._known[expression] = self._integer(expression)
        return self._known[expression]

    def _integer(self, expression: Any) -> Dim:
        if expression.is_Symbol:
            raise UnsupportedError("a size depends on the values in a tensor, which only the input's shape may decide")
        name, arguments = type(expression).__name__, expression.args
        if name in _INTEGER_FUNCTIONS and all(argument.is_integer for argument in arguments):
            return reduce(_INTEGER_FUNCTIONS[name], map(self.dim, arguments))
        if name in ("Pow", "PowByNatural") and arguments[1].is_Integer and arguments[1] > 0:
            return dims.product([self.dim(arguments[0])] * int(arguments[1]))
        if name in ("FloorToInt", "TruncToInt", "floor", "CeilToInt", "ceiling"):
            numerator, denominator = self._ratio(arguments[0])
            return -(-numerator // denominator) if name.lower().startswith("ceil") else numerator // denominator
        if name in ("Add", "Mul"):
            return operator.floordiv(*self._ratio(expression))
        raise UnsupportedError(f"the dynamic size {expression} is not supported")

    def _ratio(self, expression: Any) -> tuple[Dim, Dim]:
        """A real expression as a numerator and a denominator."""
        name = type(expression).__name__
        if expression.is_Number:
            fraction = Fraction(float(expression)).limit_denominator(1 << 20)
            return fraction.numerator, fraction.denominator
        if name == "ToFloat":
            return self._ratio(expression.args[0])
        if name not in ("Add", "Mul", "IntTrueDiv", "FloatTrueDiv"):
            return self.dim(expression), 1
        (top, bottom), *rest = map(self._ratio, expression.args)
        for above, below in rest:
            if name == "Add":
                top, bottom = top * below + above * bottom, bottom * below
            else:
                top, bottom = (top * above, bottom * below) if name == "Mul" else (top * below, bottom * above)
        return top, bottom

    def number(self, expression: Any) -> Node:
        """A real expression as a float32 tensor without axes."""
        name = type(expression).__name__
        if expression.is_Number:
            return build.constant(float(expression), FLOAT32)
        if name == "ToFloat":
            return self.number(expression.args[0])
        if name == "OpaqueUnaryFn_sqrt":
            return build.unary("sqrt", self.number(expression.args[0]))
        if name in _FLOAT_FUNCTIONS:
            return reduce(lambda a, b: build.binary(_FLOAT_FUNCTIONS[name], a, b), map(self.number, expression.args))
        return build.cast(as_tensor(self.dim(expression)), FLOAT32)
