"""Between stored elements and the form that registers compute in: float32, int32, int64 or one bit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowtide.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOATS, INT64, UINT8, DType, Quant
from lowtide.kernels.emit.halves import from_half, to_half
from lowtide.kernels.emit.vectors import builder_of
from lowtide.kernels.ssa.values import SsaValue

# Adding this to a float32 below 2**22 leaves the rounded integer in the low bits.
ROUNDER = 1.5 * 2**23


def stored_element(dtype: DType) -> str:
    return "float" if dtype == FLOAT32 else f"i{dtype.itemsize * 8}"


def working_element(dtype: DType) -> str:
    return "float" if dtype in FLOATS else "i1" if dtype == BOOL else "i64" if dtype == INT64 else "i32"


def widen(stored: SsaValue, dtype: DType) -> SsaValue:
    if dtype == FLOAT16:
        return from_half(stored)
    if dtype == BFLOAT16:
        return (stored.convert("zext", "i32") << 16).bitcast("float")
    if dtype == BOOL:
        return stored.differs(0)
    return stored.convert("zext" if dtype == UINT8 else "sext", working_element(dtype))


def narrow(value: SsaValue, dtype: DType) -> SsaValue:
    if dtype == FLOAT16:
        return to_half(value)
    if dtype == BFLOAT16:
        bits = value.bitcast("i32")
        to_nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return value.is_nan().select(0x7FC0, to_nearest_even).convert("trunc", "i16")
    return value.convert("zext" if dtype == BOOL else "trunc", stored_element(dtype))


def narrow_operand(value: SsaValue, dtype: DType) -> SsaValue:
    """As `narrow`, for a product to read. Those in bfloat16 take subnormals for zero, so this may too."""
    halves = builder_of(value).processor.isa.to_bfloat16(value) if dtype == BFLOAT16 else None
    return narrow(value, dtype) if halves is None else halves


def steps(stored: SsaValue, quant: Quant) -> SsaValue:
    """A quantized value in units of its scale."""
    whole = widen(stored, quant.dtype)
    return (whole - quant.zero_point if quant.zero_point else whole).convert("sitofp", "float")


def decode(stored: SsaValue, dtype: DType, quant: Quant | None) -> SsaValue:
    return steps(stored, quant) * quant.scale if quant else widen(stored, dtype)


def saturate(value: SsaValue, low: float, high: float) -> SsaValue:
    """Limit a float that is about to become an integer. NaN gives `low`."""
    value = (value > low).select(value, low)
    return (value < high).select(value, high)


def round_to_bytes(values: Sequence[SsaValue], dtype: DType, low: float, high: float) -> SsaValue | None:
    """`round_into` for up to four vectors, side by side in one register. None if the processor has no such way."""
    isa = builder_of(values[0]).processor.isa
    stored = isa.to_bytes(values, dtype) if dtype.itemsize == 1 and values[0].lanes == isa.lanes else None
    if stored is None:
        return None
    sign, limits = "u" if dtype == UINT8 else "s", np.iinfo(dtype)
    stored = stored.apply(f"{sign}max", low) if low > limits.min else stored
    return stored.apply(f"{sign}min", high) if high < limits.max else stored


def round_into(value: SsaValue, dtype: DType, low: float, high: float) -> SsaValue:
    """Round half to even and saturate. The value is not NaN."""
    if (stored := round_to_bytes([value], dtype, low, high)) is not None:
        return stored.shuffle(None, list(range(value.lanes)))
    if dtype.itemsize > 2:
        return cast(saturate(value, low, min(high, 2**31 - 128)).apply("rint"), dtype)
    return narrow((saturate(value, low, high) + ROUNDER).bitcast("i32"), dtype)


def in_steps(value: SsaValue, quant: Quant, *, is_finite: bool = False) -> SsaValue:
    """What is stored for a value, before rounding. NaN becomes the zero point."""
    return (value if is_finite else value.is_nan().select(0, value)).fma(1 / quant.scale, quant.zero_point)


def encode(value: SsaValue, dtype: DType, quant: Quant | None) -> SsaValue:
    if quant is None:
        return narrow(value, dtype)
    return round_into(in_steps(value, quant), dtype, *quant.limits)


def shifted(stored: SsaValue, source: Quant, target: Quant) -> SsaValue:
    """Requantize between equal scales, in integers. It saturates where the target's range is not wide enough."""
    shift = target.zero_point - source.zero_point
    (lowest, highest), (low, high) = source.limits, target.limits
    whole = widen(stored, source.dtype)
    # Limiting comes first, so that the sum cannot overflow.
    whole = whole.apply("smax", low - shift) if lowest + shift < low else whole
    whole = whole.apply("smin", high - shift) if highest + shift > high else whole
    return narrow(whole + shift, target.dtype)


def rounded(value: SsaValue, dtype: DType, quant: Quant | None, *, is_finite: bool = False) -> SsaValue:
    """What storing and loading the value would leave."""
    if quant and dtype.itemsize <= 2:
        low, high = ((limit - quant.zero_point) * quant.scale for limit in quant.limits)
        isa, value = builder_of(value).processor.isa, value if is_finite else value.is_nan().select(0, value)
        return (isa.at_most(isa.at_least(value, low), high).fma(1 / quant.scale, ROUNDER) - ROUNDER) * quant.scale
    return value if dtype == BOOL else decode(encode(value, dtype, quant), dtype, quant)


def cast(value: SsaValue, dtype: DType) -> SsaValue:
    """From any working form to that of `dtype`."""
    target = working_element(dtype)
    if value.element == target:
        return value
    if target == "i1":
        return value.differs(0)
    if value.element == "i1":
        return value.convert("uitofp" if target == "float" else "zext", target)
    if value.is_float:
        return value.code.pure(target, value.lanes, f"freeze {value.convert('fptosi', target)}")
    return value.convert("sitofp" if target == "float" else "sext" if target == "i64" else "trunc", target)
