"""Fourier transforms, and spectrograms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

from lowtide.frontend.aten.arithmetic import binary, square
from lowtide.frontend.aten.complex_arithmetic import conj, mul
from lowtide.frontend.aten.complex_table import Complex, imports_complex, parts_of
from lowtide.frontend.aten.movement import pad, select, transpose
from lowtide.frontend.aten.operands import fixed, floating, moved_axis, with_axis
from lowtide.frontend.aten.table import Declined, imports
from lowtide.frontend.aten.windows import overlap_add, resized, windows
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.dims import Dim, smaller
from lowtide.ir.types import FLOAT32

Kind: TypeAlias = Literal["complex", "from_real", "to_real"]
Signal: TypeAlias = Node | Complex

_FORWARD_POWERS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}  # of the length, by which the result is divided


def _each_part(function: Any, x: Signal) -> Any:
    return Complex.of(*map(function, x.parts)) if isinstance(x, Complex) else function(x)


def _conjugate(x: Signal) -> Signal:
    return conj(x) if isinstance(x, Complex) else x


def _along(kind: Kind, x: Signal, axis: int, length: int) -> Signal:
    last, points = len(x.shape) - 1, length // 2 + 1 if kind == "to_real" else length
    if isinstance(x, Complex) and not x.is_joined:
        rows = moved_axis(resized(x.pairs, axis, points), axis, -1)
    else:
        parts = [floating(x)] if kind == "from_real" and isinstance(x, Node) else parts_of(x)
        rows = build.concat([with_axis(moved_axis(resized(it, axis, points), axis, last), last) for it in parts], last)
    result = build.apply(ops.Fourier(kind, length), rows)
    return (
        moved_axis(select(result, last, 0), last, axis) if kind == "to_real" else Complex(moved_axis(result, -1, axis))
    )


def _transform(kind: Kind, inverse: bool, x: Signal, lengths: dict[int, Dim], power: float) -> Any:
    """`lengths` are by axis. The last of them has the `kind`. The opposite direction is the same between conjugates."""
    *others, last = [(axis, fixed(length, "the length of a Fourier transform")) for axis, length in lengths.items()]
    divisor = math.prod(length for _, length in (*others, last)) ** power
    x = _conjugate(x) if inverse else x
    x = x if kind == "to_real" else _along(kind, x, *last)
    for axis, length in others:
        x = _along("complex", x, axis, length)
    x = _along(kind, _conjugate(x), *last) if kind == "to_real" else _conjugate(x) if inverse else x
    return x if divisor == 1 else _each_part(lambda part: binary("div", part, divisor), x)


def _fft(
    kind: Kind, inverse: bool, rank: int | None, x: Signal, sizes: Any = None, dims: Any = None, norm: Any = None,
    *, result: TensorType,
) -> Signal:  # fmt: skip
    sizes, dims = ([it] if rank == 1 and it is not None else it for it in (sizes, dims))
    dims = range(-(rank or len(sizes or x.shape)), 0) if dims is None else dims
    lengths = {dim % result.rank: result.shape[dim] for dim in dims}
    if not lengths:
        return Complex.of(*parts_of(x))
    if kind == "from_real":
        lengths[dims[-1] % result.rank] = sizes[-1] if sizes and sizes[-1] != -1 else x.shape[dims[-1]]
    return _transform(kind, inverse, x, lengths, 1 - _FORWARD_POWERS[norm] if inverse else _FORWARD_POWERS[norm])


_FAMILIES: dict[str, tuple[Kind, bool]] = {
    "fft": ("complex", False), "ifft": ("complex", True), "rfft": ("from_real", False), "ihfft": ("from_real", True),
    "hfft": ("to_real", False), "irfft": ("to_real", True),
}  # fmt: skip
for _name, _family in _FAMILIES.items():
    for _suffix, _rank in (("", 1), ("2", 2), ("n", None)):
        imports(f"fft_{_name}{_suffix}")(imports_complex(f"fft_{_name}{_suffix}")(partial(_fft, *_family, _rank)))


# What PyTorch's own decompositions leave. `norm` is twice the power.
@imports_complex("_fft_c2c")
def _complex_to_complex(x: Complex, dims: Sequence[int], norm: int, forward: bool) -> Signal:
    return _transform("complex", not forward, x, {dim: x.shape[dim] for dim in dims}, norm / 2)


@imports_complex("_fft_r2c")
def _real_to_complex(x: Node, dims: Sequence[int], norm: int, onesided: bool) -> Signal:
    return _transform("from_real" if onesided else "complex", False, x, {dim: x.shape[dim] for dim in dims}, norm / 2)


@imports_complex("_fft_c2r")
def _complex_to_real(x: Complex, dims: Sequence[int], norm: int, length: Dim) -> Signal:
    return _transform("to_real", True, x, {dim: x.shape[dim] for dim in dims} | {dims[-1]: length}, norm / 2)


def _window(window: Signal | None, length: int | None, points: int) -> Any:
    """In the middle of a frame."""
    window = window or build.broadcast(build.constant(1, FLOAT32), [length or points])
    spare = points - window.shape[0]
    return _each_part(lambda part: build.pad(part, {0: (spare // 2, spare - spare // 2)}), window)


def _product(a: Signal, b: Signal) -> Any:
    return binary("mul", a, b) if isinstance(a, Node) and isinstance(b, Node) else mul(a, b)


def _spectrogram(
    x: Signal, points: int, hop: int | None = None, width: int | None = None, window: Signal | None = None,
    normalized: bool = False, onesided: bool | None = None, _: Any = None, align_to_window: bool | None = None,
) -> Node:  # fmt: skip
    if align_to_window:
        raise Declined
    axis, hop = len(x.shape) - 1, fixed(hop or points // 4, "the hop")
    frames = _each_part(lambda part: windows(part, axis, points, hop, (x.shape[axis] - points) // hop + 1), x)
    frames = _product(frames, _window(window, width, points))
    kind: Kind = "from_real" if isinstance(frames, Node) and onesided is not False else "complex"
    spectra: Complex = _each_part(transpose, _transform(kind, False, frames, {axis + 1: points}, normalized / 2))
    return spectra.pairs


@imports("stft")
@imports_complex("stft")
def stft(x: Signal, points: int, *args: Any, **options: Any) -> Node:
    """One overload has `center` and `pad_mode` after the window."""
    if len(args) > 4 and isinstance(args[4], str):
        amounts = [points // 2 * args[3]] * 2
        x, args = _each_part(lambda part: pad(part, amounts, args[4]), x), (*args[:3], *args[5:])
    return _spectrogram(x, points, *args, **options)


@imports_complex("istft")
def istft(
    x: Complex, points: int, hop: int | None = None, width: int | None = None, window: Signal | None = None,
    center: bool = True, normalized: bool = False, _: Any = None, length: Dim | None = None,
    return_complex: bool = False, *, result: TensorType,
) -> Signal:  # fmt: skip
    axis, hop, window = len(x.shape) - 2, fixed(hop or points // 4, "the hop"), _window(window, width, points)
    kind: Kind = "complex" if return_complex else "to_real"
    frames = _transform(kind, True, _each_part(transpose, x), {axis + 1: points}, 0.5 if normalized else 1)
    energy = binary("add", *map(square, parts_of(window)))
    envelope = overlap_add(build.broadcast(energy, (x.shape[-1], points)), 0, hop)
    sums = _each_part(partial(overlap_add, axis=axis, step=hop), _product(frames, window))
    start = points // 2 if center else 0

    def trimmed(part: Node) -> Node:
        kept = smaller(result.shape[axis], part.shape[axis] - start)  # the envelope may be zero beyond
        part = binary("div", build.slice_axis(part, axis, start, kept), build.slice_axis(envelope, 0, start, kept))
        return resized(part, axis, result.shape[axis])

    return _each_part(trimmed, sums)
