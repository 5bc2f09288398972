"""Room for values that calibration did not show, as much as is worth its coarser step.

One input in fifty can take a layer to several times its usual range, and saturating then costs more than all rounding.
How far the peaks of different calls lie apart says how likely that is, and the sensitivity what it would cost.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lowtide.ir import Node, ops
from lowtide.quantize.calibrate import Statistics
from lowtide.quantize.formats import Formats
from lowtide.quantize.ranges import HUGE, Bounds, Range, possible_range, saturates
from lowtide.quantize.roles import function_of, is_layer
from lowtide.quantize.sensitivity import Sensitivity

_PEAKS = 3  # the highest of a channel, whose mean distance from the next one is the unit of its tail
_DISTANCES = np.array([0.5, 1.5, 3.0, 5.0, 8.0, 16.0])[:, None]  # past the highest peak, in such units
_CHANCES = np.array([0.6, 0.24, 0.11, 0.035, 0.013, 0.002])[:, None]  # of each, for a call that gets past that peak
_RAREST = 50  # calls of which one is taken to do so. Fewer say too little about the tail to pay more for it
_PATCH = 2  # cells that saturate with a peak and err as it does, in effect. A larger image has no more of them
_FEW_CALLS = 5  # with fewer, only what a layer has made gets room
_CANDIDATES = np.append(0, np.geomspace(2.0**-8, 1, 25))  # shares of the farthest excess that a range may take in


class Stretch(NamedTuple):
    span: Range
    growth: float  # of the noise, by the coarser step and by the saturation that is still to be expected


def rare_bounds(statistics: Statistics) -> dict[Node, Bounds]:
    """For each of `_DISTANCES`, how far each channel gets."""
    rare: dict[Node, Bounds] = {}
    axes = statistics.channels.axes
    for node, extremes in statistics.extremes.items():
        filled = np.isfinite(extremes.lows).all(1) & np.isfinite(extremes.highs).all(1)
        if filled.sum() < (2 if node in statistics.learned else _FEW_CALLS):
            continue
        lows, highs = extremes.lows[filled], extremes.highs[filled]
        own = Bounds(-_beyond(-lows), _beyond(highs))
        if is_layer(node) and extremes.values == statistics.samples and filled.all():
            # With one value a sample, a unit that stayed far below its threshold may be for something that is rare.
            own.highs[-1] = np.maximum(own.highs[-1], 2 * highs.max(0) - lows.min(0))
        if not (is_layer(node) or function_of(node) in ("add", "sub")):  # another sign may well be impossible
            own = own.within(Range(-HUGE * bool(lows.min() < 0), HUGE * bool(highs.max() > 0)))
        if saturates(node) and (source := node.inputs[0]) in rare and axes.get(source) == axes.get(node):
            # What stayed below the function's threshold shows no tail after it.
            reached = [node.op.evaluate(ends) for ends in rare[source]]
            own = own.covering(Bounds(np.minimum(*reached), np.maximum(*reached)))
        rare[node] = own.within(possible_range(node))
    return rare


def _beyond(peaks: np.ndarray) -> np.ndarray:
    ranked = np.sort(peaks, 0)[-_PEAKS - 1 :]
    distances = np.minimum(_DISTANCES, len(peaks) ** 2 / 4).astype(peaks.dtype)  # few peaks do not reach far
    return np.asarray(ranked[-1] + distances * (ranked[1:].mean(0) - ranked[0]))


class Headroom:
    def __init__(self, statistics: Statistics, sensitivity: Sensitivity, sizes: Mapping[Node, int]) -> None:
        with np.errstate(all="ignore"):
            self.rare = rare_bounds(statistics)
        self.response, self.sizes, self.calls = sensitivity.response, sizes, statistics.calls

    def stretch(self, formats: Formats, head: Node, span: Range, gains: np.ndarray | float, spare: float) -> Stretch:
        """The range of a group that leaves the least noise, from rounding and saturation together.

        It is then widened for up to `spare` more noise, since a rare input can matter where no typical one does.
        """
        is_given = formats.scheme.options.integer_io and not head.inputs  # its scale is the user's concern too
        if head not in self.rare or head in formats.rounded_by_readers or is_given:
            return Stretch(span, 1.0)
        rare = self.rare[head].within(formats.relevant[head]).scaled(gains)
        response = self.response[head]
        for node in formats.groups[head]:
            if isinstance(node.op, ops.Clamp):  # it acts on the values with their gains, and hides a response
                rare = rare.within(Range(node.op.low, node.op.high))
                response = self.response[node] if self.response[node].shape == response.shape else response
        response = response / np.square(gains)
        cells = max(self.sizes[head] / len(response), _PATCH)
        weights = _CHANCES * response * (_PATCH / cells) / max(self.calls, _RAREST)
        (lows, below), (highs, above) = (
            _saturation(-rare.lows, -span.low, weights),
            _saturation(rare.highs, span.high, weights),
        )
        dtype = formats.dtypes[head]
        is_symmetric = formats.scheme.is_symmetric(dtype)
        widths = 2 * np.maximum.outer(lows, highs) if is_symmetric else np.add.outer(lows, highs)
        rounding = response.sum() * (widths / 2 ** (8 * dtype.itemsize)) ** 2 / 12
        saturation = np.add.outer(below, above)
        noise = rounding + saturation
        if not np.isfinite(noise).all():
            return Stretch(span, 1.0)
        affordable = rounding <= rounding.flat[noise.argmin()] + spare
        low, high = np.unravel_index(np.where(affordable, saturation, np.inf).argmin(), noise.shape)
        growth = noise[low, high] / rounding[0, 0] if rounding[0, 0] else 1.0
        return Stretch(Range(-float(lows[low]), float(highs[high])), float(growth))


def _saturation(peaks: np.ndarray, limit: float, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Limits from `limit` up, and the noise to expect from saturating at each."""
    outside = peaks > limit
    excess = peaks[outside].astype(np.float64) - limit
    raised = _CANDIDATES * excess.max(initial=0)
    return limit + raised, np.square(np.maximum(excess - raised[:, None], 0)) @ weights[outside]
