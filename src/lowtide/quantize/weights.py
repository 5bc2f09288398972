"""Rounds weights to int8."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowtide.ir import Node
from lowtide.ir.types import FLOAT32, INT8
from lowtide.quantize.covariance import Covariance
from lowtide.quantize.options import Scheme
from lowtide.quantize.roles import groups_of, weights_of

_PANEL = 32  # weights rounded between two matrix products
_CHUNK = 1 << 19  # weights worked on at once, which bounds the memory
_TINY = float(np.finfo(FLOAT32).tiny)


class Rounded(NamedTuple):
    stored: np.ndarray
    scales: np.ndarray  # for each output
    shortfall: np.ndarray  # the mean of what each output has lost, for the bias to make up


def round_weights(
    node: Node,
    gains: np.ndarray | None,
    covariance: Covariance | None,
    scheme: Scheme,
    growths: np.ndarray | None = None,
) -> Rounded:
    """For inputs whose channels have these `gains`. `covariance` is of the inputs without them.

    Each output's step is the finest that holds its weights, times its entry in `growths`.
    """
    weights, groups, limit = weights_of(node).data, groups_of(node), scheme.weight_limit(node)
    real = weights.reshape(groups, len(weights) // groups, weights[0].size)
    gains = np.ones(groups * weights.shape[1], FLOAT32) if gains is None else gains
    gains = np.repeat(gains, real.shape[2] // weights.shape[1]).reshape(groups, 1, -1)
    outputs = max(_CHUNK // real[:, 0].size, 64)
    chunks = [np.s_[:, start : start + outputs] for start in range(0, real.shape[1], outputs)]
    peaks = np.concatenate([np.abs(real[chunk] / gains).max(-1, keepdims=True) for chunk in chunks], 1)
    scales = np.maximum((peaks if scheme.options.per_channel else np.full_like(peaks, peaks.max())) / limit, _TINY)
    scales *= 1 if growths is None else growths.reshape(scales.shape)

    covariance = covariance if covariance and covariance.is_usable else None
    mean = covariance.mean if covariance else np.zeros((groups, real.shape[2]))
    rounder = Compensator(covariance, mean, gains, (-limit, limit)) if covariance else np.rint
    stored, shortfall = np.empty(real.shape, INT8), np.zeros(scales.shape)
    for chunk in chunks:
        steps = real[chunk] / gains / scales[chunk]
        stored[chunk] = rounder(steps)
        shortfall[chunk] = (steps - stored[chunk]) @ (mean[:, None] * gains).astype(FLOAT32).swapaxes(1, 2)
    return Rounded(stored.reshape(weights.shape), scales.ravel(), (shortfall * scales).ravel())


class Compensator:
    """Rounds one input's weights at a time, and lets those still to come make up for the error.

    With `H = L @ L.T` the inputs' second moments, an error `e` in the weights costs `|e @ L|^2`. Entry `k` of `e @ L`
    depends only on the errors from `k` on, so going backwards each rounding can make its own entry nearly zero.
    """

    def __init__(self, covariance: Covariance, mean: np.ndarray, gains: np.ndarray, limits: tuple[int, int]) -> None:
        self.covariance, self.limits = covariance, limits
        moments, columns = covariance.moments(mean), covariance.in_blocks(gains.swapaxes(1, 2))
        moments *= columns
        moments *= columns.swapaxes(-1, -2)
        moments = _damped(moments, covariance)
        # The strongest inputs are rounded first, while the most weights remain to make up for them.
        self.order = np.argsort(_diagonal(moments), kind="stable")[..., None]
        moments = np.take_along_axis(np.take_along_axis(moments, self.order, -2), self.order.swapaxes(-1, -2), -1)
        upper = np.linalg.cholesky(moments).swapaxes(-1, -2)
        self.feedback = np.divide(upper, _diagonal(upper)[..., None].copy(), out=upper)

    def _ordered(self, values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.covariance.in_blocks(values.swapaxes(1, 2)), self.order, -2)

    def __call__(self, steps: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
        """`steps` is groups by outputs by inputs, in units of the scale. `scales` has each one's, if they differ."""
        exact, (low, high) = self._ordered(steps), self.limits
        sizes = None if scales is None else self._ordered(scales)
        if sizes is not None:
            sizes[sizes == 0] = 1  # past the last input
            exact *= sizes
        errors = np.zeros_like(exact)
        for end in range(self.covariance.width, 0, -_PANEL):
            start = max(end - _PANEL, 0)
            wanted = exact[..., start:end, :] + self.feedback[..., start:end, end:] @ errors[..., end:, :]
            for k in reversed(range(start, end)):
                value = self.feedback[..., k : k + 1, k + 1 : end] @ errors[..., k + 1 : end, :]
                value = value[..., 0, :] + wanted[..., k - start, :]
                value = np.minimum(np.maximum(np.rint(value if sizes is None else value / sizes[..., k, :]), low), high)
                errors[..., k, :] = exact[..., k, :] - (value if sizes is None else value * sizes[..., k, :])
        rounded = np.empty_like(exact)
        np.put_along_axis(
            rounded, self.order, np.rint(exact - errors if sizes is None else (exact - errors) / sizes), -2
        )
        groups, outputs, inputs = steps.shape
        return rounded.reshape(groups, -1, outputs)[:, :inputs].swapaxes(1, 2)


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def _damped(moments: np.ndarray, covariance: Covariance) -> np.ndarray:
    """The moments, drawn towards those of unrelated inputs, for which plain rounding is best, when data is scarce."""
    energy = _diagonal(moments).mean(-1)[..., None, None]
    damping = 0.003 + 0.02 * covariance.width / covariance.rows + 0.2 / covariance.samples
    identity = np.eye(covariance.width, dtype=np.float32)
    moments /= np.maximum(energy, _TINY)
    moments += damping * identity
    return moments
