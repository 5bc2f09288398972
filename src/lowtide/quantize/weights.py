"""Rounds a layer's weights to int8."""

from __future__ import annotations

import numpy as np

from lowtide.errors import CalibrationError
from lowtide.ir import Node, Quant, build
from lowtide.ir.types import INT8
from lowtide.quantize.covariance import Covariance
from lowtide.quantize.options import Scheme

_PANEL = 32  # weights rounded between two matrix products


def quantize_weights(layer: Node, source: Quant, result: Quant, covariance: Covariance | None, scheme: Scheme) -> Node:
    weight = layer.inputs[1].data
    matrix = weight.reshape(len(weight), -1)
    scales = _scales(layer, matrix, source, result, scheme)
    steps = matrix / scales[:, None]
    limit = scheme.constraints.weight_limit
    if covariance and covariance.rows and np.isfinite(covariance.sums).all():
        steps = _compensated(steps, covariance, limit)
    quant = Quant(INT8, tuple(scales.tolist()), axis=0 if scheme.options.per_channel else None)
    return build.constant(np.rint(steps, out=steps).reshape(weight.shape), quant=quant)


def _scales(layer: Node, matrix: np.ndarray, source: Quant, result: Quant, scheme: Scheme) -> np.ndarray:
    """Large enough for the weights, for the bias to fit the accumulator, and for a fixed-point multiplier."""
    scales = np.maximum(matrix.max(1, initial=0), -matrix.min(1, initial=0)) / scheme.constraints.weight_limit
    for bias in layer.inputs[2:]:
        if bias.is_constant:
            accumulator = 2.0**30 if source.dtype == INT8 else 2.0**38
            scales = np.maximum(scales, np.abs(bias.data) / (source.scale * accumulator))
    if not np.isfinite(scales).all():
        raise CalibrationError(f"the weights of {layer.origin} hold NaN or infinity, which have no integer form")
    scales = np.maximum(scales, result.scale / source.scale * 2.0**-30).astype(np.float32)
    return scales if scheme.options.per_channel else scales.max(keepdims=True)


def _compensated(steps: np.ndarray, covariance: Covariance, limit: int) -> np.ndarray:
    """Round one input's weights at a time, and let those still to come make up for the error.

    With `H = L @ L.T` the inputs' second moments, an error `e` in the weights costs `|e @ L|^2`. Entry `k` of `e @ L`
    depends only on the errors from `k` on, so going backwards each rounding can make its own entry nearly zero.
    """
    groups, depth = covariance.groups, covariance.depth
    exact = covariance.in_blocks(steps.reshape(groups, -1, depth).swapaxes(1, 2))
    moments = _damped(covariance)
    # The strongest inputs are rounded first, while the most weights remain to make up for them.
    order = np.argsort(np.einsum("...ii->...i", moments), kind="stable")[..., None]
    moments = np.take_along_axis(np.take_along_axis(moments, order, -2), order.swapaxes(-1, -2), -1)
    exact = np.take_along_axis(exact, order, -2)
    upper = np.linalg.cholesky(moments).swapaxes(-1, -2)
    feedback = upper / np.einsum("...ii->...i", upper)[..., None]

    errors = np.zeros_like(exact)
    for end in range(covariance.width, 0, -_PANEL):
        start = max(end - _PANEL, 0)
        wanted = exact[..., start:end, :] + feedback[..., start:end, end:] @ errors[..., end:, :]
        for k in reversed(range(start, end)):
            value = feedback[..., k : k + 1, k + 1 : end] @ errors[..., k + 1 : end, :]
            value = np.rint(value[..., 0, :] + wanted[..., k - start, :])
            errors[..., k, :] = exact[..., k, :] - np.minimum(np.maximum(value, -limit), limit)

    rounded = np.empty_like(exact)
    np.put_along_axis(rounded, order, exact - errors, -2)
    return rounded.reshape(groups, -1, rounded.shape[-1])[:, :depth].swapaxes(1, 2).reshape(steps.shape)


def _damped(covariance: Covariance) -> np.ndarray:
    """The moments, drawn towards those of unrelated inputs, for which plain rounding is best, when data is scarce."""
    energy = np.einsum("...ii->...i", covariance.sums).mean(-1)[..., None, None]
    damping = 0.003 + 0.02 * covariance.width / covariance.rows + 0.2 / covariance.samples
    identity = np.eye(covariance.width, dtype=np.float32)
    return covariance.sums / np.maximum(energy, np.finfo(np.float32).tiny) + damping * identity
