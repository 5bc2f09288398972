"""Rounds weights to int8."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowtide.errors import CalibrationError
from lowtide.ir import Node, Quant, build
from lowtide.ir.types import INT8
from lowtide.quantize.covariance import Covariance
from lowtide.quantize.options import Scheme

_PANEL = 32  # weights rounded between two matrix products
_CHUNK = 1 << 20  # weights worked on at once, which bounds the memory


class Use(NamedTuple):
    """A layer that reads the weights, and the quantization on each side of it."""

    layer: Node
    source: Quant
    result: Quant


def quantize_weights(weight: Node, uses: Sequence[Use], covariance: Covariance | None, scheme: Scheme) -> Node:
    matrix = weight.data.reshape(len(weight.data), -1)
    scales = _scales(matrix, uses, scheme)
    is_informed = covariance and covariance.rows and np.isfinite(covariance.sums).all()
    rounder = _Compensator(covariance, scheme.constraints.weight_limit) if covariance and is_informed else np.rint
    groups = covariance.groups if covariance else 1
    real = matrix.reshape(groups, len(matrix) // groups, -1)
    divisors = np.broadcast_to(scales, len(matrix)).reshape(groups, -1, 1)
    stored = np.empty(real.shape, INT8)
    outputs = max(_CHUNK // max(real[:, 0].size, 1), 64)
    for start in range(0, real.shape[1], outputs):
        chunk = np.s_[:, start : start + outputs]
        stored[chunk] = rounder(real[chunk] / divisors[chunk])
    quant = Quant(INT8, tuple(scales.tolist()), axis=0 if scheme.options.per_channel else None)
    return build.constant(stored.reshape(weight.data.shape), quant=quant)


def _scales(matrix: np.ndarray, uses: Sequence[Use], scheme: Scheme) -> np.ndarray:
    """Large enough for the weights, for the bias to fit the accumulator, and for a fixed-point multiplier."""
    scales = np.maximum(matrix.max(1, initial=0), -matrix.min(1, initial=0)) / scheme.constraints.weight_limit
    for layer, source, result in uses:
        scales = np.maximum(scales, result.scale / source.scale * 2.0**-30)
        for bias in layer.inputs[2:]:
            if bias.is_constant:
                accumulator = 2.0**30 if source.dtype == INT8 else 2.0**38
                scales = np.maximum(scales, np.abs(bias.data) / (source.scale * accumulator))
        if not np.isfinite(scales).all():
            raise CalibrationError(f"the weights of {layer.origin} hold NaN or infinity, which have no integer form")
    return scales if scheme.options.per_channel else scales.max(keepdims=True)


class _Compensator:
    """Rounds one input's weights at a time, and lets those still to come make up for the error.

    With `H = L @ L.T` the inputs' second moments, an error `e` in the weights costs `|e @ L|^2`. Entry `k` of `e @ L`
    depends only on the errors from `k` on, so going backwards each rounding can make its own entry nearly zero.
    """

    def __init__(self, covariance: Covariance, limit: int) -> None:
        self.covariance, self.limit = covariance, limit
        moments = _damped(covariance)
        # The strongest inputs are rounded first, while the most weights remain to make up for them.
        self.order = np.argsort(_diagonal(moments), kind="stable")[..., None]
        moments = np.take_along_axis(np.take_along_axis(moments, self.order, -2), self.order.swapaxes(-1, -2), -1)
        upper = np.linalg.cholesky(moments).swapaxes(-1, -2)
        self.feedback = upper / _diagonal(upper)[..., None]

    def __call__(self, steps: np.ndarray) -> np.ndarray:
        """`steps` is groups by outputs by inputs, in units of the scale."""
        exact = np.take_along_axis(self.covariance.in_blocks(steps.swapaxes(1, 2)), self.order, -2)
        errors = np.zeros_like(exact)
        for end in range(self.covariance.width, 0, -_PANEL):
            start = max(end - _PANEL, 0)
            wanted = exact[..., start:end, :] + self.feedback[..., start:end, end:] @ errors[..., end:, :]
            for k in reversed(range(start, end)):
                value = self.feedback[..., k : k + 1, k + 1 : end] @ errors[..., k + 1 : end, :]
                value = np.rint(value[..., 0, :] + wanted[..., k - start, :])
                errors[..., k, :] = exact[..., k, :] - np.minimum(np.maximum(value, -self.limit), self.limit)
        rounded = np.empty_like(exact)
        np.put_along_axis(rounded, self.order, np.rint(exact - errors), -2)
        groups, outputs, inputs = steps.shape
        return rounded.reshape(groups, -1, outputs)[:, :inputs].swapaxes(1, 2)


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def _damped(covariance: Covariance) -> np.ndarray:
    """The moments, drawn towards those of unrelated inputs, for which plain rounding is best, when data is scarce."""
    energy = _diagonal(covariance.sums).mean(-1)[..., None, None]
    damping = 0.003 + 0.02 * covariance.width / covariance.rows + 0.2 / covariance.samples
    identity = np.eye(covariance.width, dtype=np.float32)
    return covariance.sums / np.maximum(energy, np.finfo(np.float32).tiny) + damping * identity
