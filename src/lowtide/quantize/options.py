"""What the user chooses about quantization, and what a target requires of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np

from lowtide.errors import MIN_SNR, LowtideError
from lowtide.ir import Node, ops
from lowtide.ir.rewrite import Rule
from lowtide.ir.types import INT8, INT16, DType
from lowtide.quantize.roles import is_depthwise, is_layer

ACTIVATION_DTYPES = {"int8": INT8, "a16w8": INT16}
_FOR_WEIGHTS = 6.0  # decibels above enough, which leave three quarters of the allowed noise to coarser weights
LARGEST_WEIGHT = 127  # in steps, on either side of zero


@dataclass(frozen=True)
class Quantization:
    """Options for `int8` and `a16w8`. `w8` and `w4` follow `rounding`, `keep_float` and `min_snr`."""

    per_channel: bool = True  # a weight scale for each output channel, or one for the whole tensor
    symmetric: bool = False  # activations have zero point 0; 16-bit ones always do
    rounding: Literal["compensated", "nearest"] = "compensated"
    integer_io: bool = False  # the program takes and returns the quantized integers
    channels_last_io: bool = False  # inputs and outputs of rank 4 and 5 have their channels last
    keep_float: Sequence[str] = ()  # paths of modules that are left in float, with all that is in them
    min_snr: float | None = MIN_SNR  # the least signal to noise of any output, in decibels; None accepts anything
    repair: bool = True  # equalize channels and widen tensors where that is measured to help
    enough_snr: float | None = None  # decibels; what can be had above this is given up for speed

    def __post_init__(self) -> None:
        paths = [self.keep_float] if isinstance(self.keep_float, str) else self.keep_float
        object.__setattr__(self, "keep_float", tuple(paths))
        if self.rounding not in ("compensated", "nearest"):
            raise LowtideError(f"unknown rounding {self.rounding!r}: choose 'compensated' or 'nearest'")
        if self.min_snr is not None and (not isinstance(self.min_snr, Real) or math.isnan(self.min_snr)):
            raise LowtideError(f"min_snr is {self.min_snr!r}: give a number of decibels, or None to accept anything")
        if self.enough_snr is not None and (not isinstance(self.enough_snr, Real) or math.isnan(self.enough_snr)):
            raise LowtideError(f"enough_snr is {self.enough_snr!r}: give a number of decibels")

    def up_to_enough(self, snr: float, spare: float = 0.0) -> float:
        """An aim in decibels, or the less that the user is content with and `spare` more."""
        return snr if self.enough_snr is None else min(snr, self.enough_snr + spare)

    def boundary_order(self, rank: int) -> ops.Order:
        """The transpose from an input or output of the model to that of the program."""
        return ops.channels_last_order(rank) if self.channels_last_io and rank in (4, 5) else tuple(range(rank))


@dataclass(frozen=True)
class Constraints:
    """What a target requires of a quantized graph."""

    integer_only: bool = False  # there is no float unit, but there are 16-bit tensors: quantize all that can be
    fuses: bool = False  # a layer can give floats, and elementwise work after it costs no pass over memory
    rounds_rows: bool = False  # a linear layer can quantize floats as they come, and then gives floats
    needs_8_bits: Callable[[Node], bool] = lambda node: False  # in its operands
    rules: tuple[Rule, ...] = ()  # run before calibration, so that the tensors that they add are measured
    plain_blocks: bool = False  # packed weights have one positive scale a row, or with 4 bits a bfloat16 one a block
    arriving_bits: Callable[[float], float] | None = None  # of a compressed weight, while so many products use one
    weight_limit: int = LARGEST_WEIGHT  # of layers other than depthwise ones


@dataclass(frozen=True)
class Scheme:
    precision: str = "int8"
    options: Quantization = Quantization()
    constraints: Constraints = Constraints()

    @property
    def dtype(self) -> DType:
        """How activations are stored, unless they are widened."""
        return ACTIVATION_DTYPES[self.precision]

    def weight_limit(self, node: Node) -> int:
        return self.constraints.weight_limit if is_layer(node) and not is_depthwise(node) else LARGEST_WEIGHT

    def worth_having(self, snr: float) -> float:
        """An aim for cheap repairs. Where layers wait for weights, coarser ones win back more time than those cost."""
        arriving_bits = self.constraints.arriving_bits
        may_wait = arriving_bits is not None and arriving_bits(1) < np.iinfo(INT8).bits
        return self.options.up_to_enough(snr, _FOR_WEIGHTS * may_wait)

    def is_symmetric(self, dtype: DType) -> bool:
        return self.options.symmetric or dtype == INT16
