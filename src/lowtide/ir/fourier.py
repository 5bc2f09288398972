"""A Fourier transform as matrix products, which every target does well.

A short transform is one product. A longer one is two rounds of shorter ones (Cooley and Tukey), or if its length is
prime, a convolution by transforms of a power of two (Bluestein). A signal here has the axes row, part and point.
"""

from __future__ import annotations

import math

import numpy as np

from lowtide.ir import build, ops
from lowtide.ir.dims import product, static
from lowtide.ir.graph import Node
from lowtide.ir.memory import ceil_div
from lowtide.ir.types import FLOAT32, FLOAT64

# Of one product. Beyond these, its arithmetic costs more than a second round's copies, or than a convolution.
_MOST_TERMS = 128
_MOST_PRIME_TERMS = 512


def fourier_as_products(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Fourier):
        return None
    (x,), length = node.inputs, node.op.length
    x = build.cast(x, FLOAT64 if node.dtype == FLOAT64 else FLOAT32)
    x = build.reshape(x, (product(x.shape[:-2]), *x.shape[-2:]))
    if node.op.kind == "to_real":  # the conjugate, with each frequency also standing for its mirror image
        is_mirrored = 2 * np.arange(length // 2 + 1) % length != 0
        x = build.binary("mul", x, build.constant([1 + is_mirrored, -2 * is_mirrored], x.dtype))
    result = build.reshape(_transform(x, length, *map(static, node.shape[-2:])), node.shape)
    return build.as_type_of(node, result)


def roots_of_unity(powers: np.ndarray, length: int) -> np.ndarray:
    """Those on an axis are exact, so that a real signal's first frequency is real."""
    roots = np.exp(-2j * np.pi * (powers % length) / length)
    return np.where(4 * powers % length == 0, roots.round(), roots)


def _transform(x: Node, length: int, parts: int, count: int) -> Node:
    """The first `parts` of the first `count` frequencies. Points that `x` lacks are zeros."""
    rows, terms = x.shape[0], static(x.shape[1] * x.shape[2])
    first = next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)
    if terms <= (_MOST_TERMS if first > 1 else _MOST_PRIME_TERMS):
        roots = roots_of_unity(np.outer(np.arange(count), np.arange(static(x.shape[2]))), length)
        roots = np.hstack([roots, 1j * roots])[:, :terms]
        matrix = build.constant(np.vstack([roots.real, roots.imag][:parts]), x.dtype)
        return build.reshape(build.apply(ops.Linear(), build.reshape(x, (rows, terms)), matrix), (rows, parts, count))
    result = _in_two_rounds(x, first, length // first, parts, count) if first > 1 else _by_chirps(x, length, count)
    return build.slice_axis(build.slice_axis(result, 1, 0, parts), 2, 0, count)


def _in_two_rounds(x: Node, first: int, second: int, parts: int, count: int) -> Node:
    """Point `i * second + j` goes into frequency `k + first * l` by a transform over `i`, and then one over `j`."""
    rows, given, points = x.shape
    blocks, wanted = ceil_div(static(points), second), ceil_div(count, first)
    x = build.reshape(build.pad(x, {2: (0, blocks * second - points)}), (rows, given, blocks, second))
    x = _transform(build.reshape(build.transpose(x, (0, 3, 1, 2)), (rows * second, given, blocks)), first, 2, first)
    x = build.transpose(build.reshape(x, (rows, second, 2, first)), (0, 3, 2, 1))
    x = _times(x, roots_of_unity(np.outer(np.arange(first), np.arange(second)), first * second)[:, None])
    x = _transform(build.reshape(x, (rows * first, 2, second)), second, parts, wanted)
    x = build.transpose(build.reshape(x, (rows, first, parts, wanted)), (0, 2, 3, 1))
    return build.reshape(x, (rows, parts, wanted * first))


def _by_chirps(x: Node, length: int, count: int) -> Node:
    """Since `2jk = j**2 + k**2 - (k - j)**2`, the transform is a convolution between two products with a chirp."""
    points = static(x.shape[2])
    size = 1 << (points + count - 2).bit_length()
    distances = np.where(np.arange(size) < count, np.arange(size), size - np.arange(size))
    chirp = roots_of_unity(np.arange(size + 1) ** 2, 2 * length)
    spectrum = _transform(_times(x, chirp[:points]), size, 2, size)
    # With its parts exchanged before and after, a transform is the inverse one.
    spectrum = _times(spectrum, np.fft.fft(chirp[distances].conj()) / size, exchanged=True)
    return _times(build.concat(_parts(_transform(spectrum, size, 2, count))[::-1], 1), chirp[:count])


def _parts(x: Node) -> list[Node]:
    return [build.slice_axis(x, x.rank - 2, part, 1) for part in range(static(x.shape[-2]))]


def _times(x: Node, factors: np.ndarray, *, exchanged: bool = False) -> Node:
    def scaled(part: Node, values: np.ndarray) -> Node:
        return build.binary("mul", part, build.constant(values, x.dtype))

    real, *imaginary = _parts(x)
    result = [scaled(real, factors.real), scaled(real, factors.imag)]
    for part in imaginary:
        terms = scaled(part, -factors.imag), scaled(part, factors.real)
        result = [build.binary("add", *pair) for pair in zip(result, terms, strict=True)]
    return build.concat(result[::-1] if exchanged else result, x.rank - 2)
