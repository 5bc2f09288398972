"""Predicts the share of the outputs' noise that each rounding causes, and how it follows the channels' gains."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lowtide.ir import Node, ops
from lowtide.quantize.channels import Channels, layer_axis
from lowtide.quantize.formats import Formats, Site
from lowtide.quantize.ranges import HUGE, Bounds
from lowtide.quantize.roles import groups_of, is_depthwise, is_layer, is_tap, real_operands, weights_of
from lowtide.quantize.scales import quant_for
from lowtide.quantize.sensitivity import Sensitivity

Gains: TypeAlias = dict[Node, np.ndarray]
"""For some tensors, a factor for each channel. The quantized graph holds the tensor times these."""

NORM = 8  # a p-norm of this order stands for a maximum, and is smooth
_UNIFORM_VARIANCE = 1 / 12  # of a rounding error, in squared steps
_LEFT_BY_COMPENSATION = 0.4
_CHUNK = 1 << 18


@dataclass(frozen=True, eq=False)
class Source:
    """One rounding. Its step follows the largest `reach`, and each channel's error counts by its `response`.

    Both list the channels of all `tensors`. A gain raises an activation, and lowers the weights that read it.
    """

    site: Site
    tensors: list[Node]
    reach: np.ndarray
    response: np.ndarray
    plain: float  # the noise without gains
    fixed: float = 0.0  # more noise that no gain changes, and that widening removes too

    def noise(self, gains: np.ndarray | None) -> float:
        if gains is None or not self.plain:
            return self.plain + self.fixed
        gains = 1 / gains if self.site.is_weights else gains
        order = NORM if self.site.is_weights else np.inf  # each row of weights has its own largest
        step = norm(self.reach * gains, order) / norm(self.reach, order)
        return float(self.plain * step**2 * (self.response / gains**2).sum() / self.response.sum() + self.fixed)


def norm(values: np.ndarray, order: float) -> float:
    peak = values.max() or 1.0
    return float(peak * np.linalg.norm(values / peak, order)) or 1.0


class NoiseModel:
    def __init__(self, channels: Channels, bounds: Mapping[Node, Bounds], sensitivity: Sensitivity) -> None:
        self.channels, self.bounds, self.sensitivity = channels, bounds, sensitivity
        self._of_weights: dict[Node, Source] = {}

    def sources(self, formats: Formats) -> list[Source]:
        found = [self._of_group(formats, head) for head in formats.groups if head in formats.dtypes]
        for node in filter(formats.int8_weights.__contains__, formats.graph.operations):
            if node not in self._of_weights:
                self._of_weights[node] = self._weights_source(formats, node)
            found.append(self._of_weights[node])
        return found

    def _of_group(self, formats: Formats, head: Node) -> Source:
        group = formats.groups[head]
        lows, highs = (np.concatenate(ends) for ends in zip(*(self.bounds[node] for node in group), strict=True))
        response = np.concatenate([self._own_response(formats, node, head) for node in group])
        step = quant_for(Bounds(lows, highs).whole, formats.dtypes[head], formats.scheme).scale
        plain = step**2 * _UNIFORM_VARIANCE * response.sum() * bool(lows.any() or highs.any())
        if head in formats.rounded_by_readers:
            plain = self.sensitivity.rows[head] * _UNIFORM_VARIANCE
        is_narrow = formats.dtypes[head] == formats.scheme.dtype and formats.is_integer(head)
        fixed = sum(self.sensitivity.constants.get(source, 0) for source in real_operands(head)) * is_narrow
        reach = np.maximum(-lows, highs).clip(max=HUGE)  # rows that are rounded as they come may have no bound
        return Source(Site(head, False), group, reach, response, float(plain), fixed)

    def _own_response(self, formats: Formats, node: Node, head: Node) -> np.ndarray:
        """Without what a tap, which counts as a rounding of its own, passes on."""
        response = self.sensitivity.response[node]
        if node is not head:
            return np.zeros_like(response) if node.op.selects or isinstance(node.op, ops.Clamp) else response
        taps = [user for it in formats.groups[head] for user in formats.graph.users[it] if is_tap(user)]
        tapped = sum(self.sensitivity.response[tap].sum() for tap in taps if tap in formats.dtypes)
        return np.asarray(response * max(1 - tapped / (response.sum() or 1), 0.1))

    def _weights_source(self, formats: Formats, node: Node) -> Source:
        scheme, weights = formats.scheme, weights_of(node).data
        matrix = weights.reshape(len(weights), -1)
        peaks = np.maximum(matrix.max(1, initial=0), -matrix.min(1, initial=0)).astype(np.float64)
        peaks = np.nan_to_num(peaks if scheme.options.per_channel else np.full_like(peaks, peaks.max(initial=0)))
        variances = (peaks / scheme.weight_limit(node)) ** 2 * _UNIFORM_VARIANCE
        response, x = self.sensitivity.response[node], node.inputs[0]
        nothing = np.zeros(0)
        if not is_layer(node) or x.is_constant or not weights.size:
            return Source(Site(node, True), [], nothing, nothing, 0.0, float(response.sum() * variances.mean()))
        is_compensated = scheme.options.rounding == "compensated"
        power = self.sensitivity.variance[x] + (0 if is_compensated else self.sensitivity.mean[x] ** 2)
        has_channels = self.channels.axes.get(x) == layer_axis(node)
        groups = groups_of(node)
        power = power if has_channels else np.full(groups * weights.shape[1], power.mean())
        per_group = power.reshape(groups, -1).sum(1) * matrix.shape[1] / weights.shape[1]
        shares = (response * variances).reshape(groups, -1).sum(1)
        plain = float(shares @ per_group) * (_LEFT_BY_COMPENSATION if is_compensated else 1)
        if not has_channels or is_depthwise(node) or not plain:  # a depthwise filter's own scale takes up any gain
            return Source(Site(node, True), [], nothing, nothing, 0.0, plain)
        reach = _column_reach(weights, peaks, groups)
        return Source(Site(node, True), [x], reach, power * np.repeat(shares, weights.shape[1]), plain)


def _column_reach(weights: np.ndarray, peaks: np.ndarray, groups: int) -> np.ndarray:
    """For each input channel, how near its weights come to the largest of their rows, as a p-norm."""
    outputs, depth = weights.shape[:2]
    grouped = weights.reshape(groups, outputs // groups, depth, -1)
    divisors = np.maximum(peaks, np.finfo(np.float32).tiny).astype(np.float32).reshape(groups, -1, 1, 1)
    rows = max(_CHUNK // grouped[:, 0].size, 1)
    total = np.zeros((groups, depth))
    for start in range(0, grouped.shape[1], rows):
        powers = (grouped[:, start : start + rows] / divisors[:, start : start + rows]).astype(np.float64)
        for _ in range(NORM.bit_length() - 1):
            np.square(powers, out=powers)
        total += powers.sum(1).sum(-1)
    return np.asarray(total.ravel() ** (1 / NORM))
