"""What the user chooses about quantization, and what a target requires of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from lowtide.errors import LowtideError
from lowtide.ir import Node, ops
from lowtide.ir.rewrite import Rule
from lowtide.ir.types import INT8, INT16, DType

ACTIVATION_DTYPES = {"int8": INT8, "a16w8": INT16}

# Functions that are steep, unbounded or discontinuous, so that evenly spaced steps suit them badly.
_DELICATE_FUNCTIONS = {
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "pow", "sin", "cos", "sign"),
    *("floor", "ceil", "round", "trunc", "div", "floor_div", "trunc_div", "remainder", "fmod"),
}


@dataclass(frozen=True)
class Quantization:
    """Options for the `int8` and `a16w8` precisions."""

    per_channel: bool = True  # a weight scale for each output channel, or one for the whole tensor
    symmetric: bool = False  # activations have zero point 0; 16-bit ones always do
    rounding: Literal["compensated", "nearest"] = "compensated"
    integer_io: bool = False  # the program takes and returns the quantized integers
    channels_last_io: bool = False  # inputs and outputs of rank 4 and 5 have their channels last
    keep_float: Sequence[str] = ()  # paths of modules that are left in float, with all that is in them

    def __post_init__(self) -> None:
        paths = [self.keep_float] if isinstance(self.keep_float, str) else self.keep_float
        object.__setattr__(self, "keep_float", tuple(paths))
        if self.rounding not in ("compensated", "nearest"):
            raise LowtideError(f"unknown rounding {self.rounding!r}: choose 'compensated' or 'nearest'")

    def boundary_order(self, rank: int) -> ops.Order:
        """The transpose from an input or output of the model to that of the program."""
        return ops.channels_last_order(rank) if self.channels_last_io and rank in (4, 5) else tuple(range(rank))


def is_delicate(node: Node) -> bool:
    """Whether the node loses so much in integers that a target with a float unit should not quantize it."""
    match node.op:
        case ops.Unary(function) | ops.Binary(function):
            return function in _DELICATE_FUNCTIONS
        case ops.Softmax() | ops.Normalize() | ops.Reduce("prod"):
            return True
    return False


@dataclass(frozen=True)
class Constraints:
    """What a target requires of a quantized graph."""

    integer_only: bool = False  # there is no float unit: quantize all that can be, whatever `keeps_float` says
    keeps_float: Callable[[Node], bool] = is_delicate
    rules: tuple[Rule, ...] = ()  # run before calibration, so that the tensors that they add are measured
    float_results: bool = False  # a product of integers can give floats, where only floats are read
    weight_limit: int = 127


@dataclass(frozen=True)
class Scheme:
    precision: str = "int8"
    options: Quantization = Quantization()
    constraints: Constraints = Constraints()

    @property
    def dtype(self) -> DType:
        """How activations are stored."""
        return ACTIVATION_DTYPES[self.precision]

    @property
    def symmetric(self) -> bool:
        return self.options.symmetric or self.dtype == INT16
