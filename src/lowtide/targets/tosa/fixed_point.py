"""Integer arithmetic that stands for real numbers: rescaling and lookup tables."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from lowtide.ir.types import FLOAT32, INT8, INT16, INT32, UINT8, DType, Quant
from lowtide.targets.tosa.tensors import INT48, Inexpressible, Tensor, apply, constant, elementwise

_MAX_SHIFT = 62
_TABLE_STEP = 128  # a 16-bit table has an entry for every 128th input, and interpolates between them
_ZOOMS = (1, 16, _TABLE_STEP)
_TABLE_TOLERANCE = 8


def accumulator(dtype: DType) -> DType:
    """What products of this dtype are summed in."""
    return {INT8: INT32, INT16: INT48}.get(dtype, FLOAT32)


def rescale(x: Tensor, factor: float | np.ndarray, dtype: DType, zero_in: int = 0, zero_out: int = 0) -> Tensor:
    """`(x - zero_in) * factor + zero_out`, rounded and saturated. Several factors go along the last axis."""
    if any(zero and held != INT8 for zero, held in ((zero_in, x.dtype), (zero_out, dtype))):
        raise Inexpressible("only an int8 tensor has a zero point", "quantize 16-bit tensors symmetrically")
    factors = np.atleast_1d(np.asarray(factor, np.float64))
    bits = 15 if x.dtype == INT48 else 31
    shifts = np.minimum(bits - np.frexp(factors)[1], _MAX_SHIFT)
    if shifts.min() < 2:
        raise Inexpressible(f"a rescale cannot multiply by {factors.max():.3g}", "calibrate on data with a wider range")
    multipliers = np.minimum(np.rint(np.ldexp(factors, shifts)), 2**bits - 1)
    operands = (constant(multipliers, INT16 if bits == 15 else INT32), constant(shifts, INT8))
    return apply(
        "RESCALE",
        x,
        *operands,
        constant(zero_in, INT8 if x.dtype == UINT8 else x.dtype),
        constant(zero_out, dtype),
        dtype=dtype,
        scale32=bits == 31,
        rounding_mode="SINGLE_ROUND",
        per_channel=len(factors) > 1,
        input_unsigned=x.dtype == UINT8,
        output_unsigned=False,
    )


def widen(x: Tensor, quant: Quant, step: float | None = None) -> Tensor:
    """As int32 multiples of `step`, by default the tensor's own, with no zero point."""
    factor = quant.scale / step if step else 1.0
    return x if x.dtype == INT32 and factor == 1 else rescale(x, factor, INT32, quant.zero_point)


def narrow(x: Tensor, step: float | np.ndarray, quant: Quant) -> Tensor:
    """Multiples of `step`, in the quantization `quant`."""
    factor = step / quant.scale
    is_there = x.dtype == quant.dtype and np.all(factor == 1) and not quant.zero_point
    return x if is_there else rescale(x, factor, quant.dtype, 0, quant.zero_point)


def requantize(x: Tensor, old: Quant | None, new: Quant | None, factor: float = 1.0) -> Tensor:
    """`x * factor` in another quantization."""
    if old == new and factor == 1:
        return x
    if not (old and new):
        raise Inexpressible("an operator's tensors are all quantized or all float", "quantize the whole layer")
    if x.data is not None:
        return constant(new.quantize(old.dequantize(x.data) * factor))
    return rescale(x, factor * old.scale / new.scale, new.dtype, old.zero_point, new.zero_point)


def look_up(x: Tensor, function: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    """`function` of each stored value, rounded to the dtype of `x`, which is int8 or int16."""
    info = np.iinfo(x.dtype)
    stored = np.arange(info.min, info.max + 2, dtype=np.float64)
    with np.errstate(all="ignore"):
        wanted = np.clip(np.nan_to_num(function(stored)), info.min, info.max)
    if x.dtype == INT8:
        return apply("TABLE", x, constant(np.rint(wanted[:-1]), INT8))
    wanted = _unbiased(wanted).clip(info.min, info.max)
    # Roots and logarithms bend too sharply near zero for one table. Each further one adds what is still missing there.
    parts = []
    for zoom in _ZOOMS:
        near = np.flatnonzero(np.abs(stored) <= -info.min // zoom)
        if zoom == 1 or np.abs(wanted[near]).max() > _TABLE_TOLERANCE:
            knots = near[:: _TABLE_STEP // zoom]
            entries = _with_legal_slopes(np.rint(wanted[knots]))
            wanted = np.clip(wanted - np.interp(stored, stored[knots], entries), info.min, info.max)
            table = apply("TABLE", x if zoom == 1 else rescale(x, zoom, INT16), constant(entries, INT16), dtype=INT32)
            parts.append(rescale(table, 1 / _TABLE_STEP, INT16))
    if len(parts) == 1:
        return parts[0]
    return rescale(
        functools.reduce(functools.partial(elementwise, "ADD"), (rescale(p, 1.0, INT32) for p in parts)), 1.0, INT16
    )


def _unbiased(wanted: np.ndarray) -> np.ndarray:
    """A table's straight lines all lie on one side of a bend, and a layer would sum that error over its inputs.

    Where one table is enough, this moves its entries by the mean gap on either side of them.
    """
    places, entries = np.arange(len(wanted)), wanted[::_TABLE_STEP]
    gaps = wanted - np.interp(places, places[::_TABLE_STEP], entries)
    if np.abs(gaps).max() > _TABLE_TOLERANCE - 1:
        return wanted
    means = np.pad(gaps[:-1].reshape(-1, _TABLE_STEP).mean(1), 1)
    moved = wanted.copy()
    moved[::_TABLE_STEP] += (means[:-1] + means[1:]) / 2
    return moved


def _with_legal_slopes(entries: np.ndarray) -> np.ndarray:
    """The difference between two entries must fit 16 bits too."""
    limit = np.iinfo(INT16).max
    for index in np.flatnonzero(np.abs(np.diff(entries)) > limit):
        entries[index : index + 2] = np.clip(entries[index : index + 2], -(limit // 2), limit // 2)
    return entries
