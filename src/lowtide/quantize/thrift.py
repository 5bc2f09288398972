"""Trades accuracy that the user can spare for time, on a target whose layers wait for their weights.

Such a target reads its weights compressed. Doubling the step of an output's weights saves a bit of each, and makes four
times their noise. So the most bits are saved when every weight causes the same noise, which is called the level here.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir import Node
from lowtide.quantize.accuracy import noise_at
from lowtide.quantize.convert import Conversion
from lowtide.quantize.covariance import weights_key
from lowtide.quantize.layers import Parameters
from lowtide.quantize.noise import Source
from lowtide.quantize.roles import is_depthwise, is_layer
from lowtide.quantize.trial import FormatTrial, Laboratory
from lowtide.quantize.weights import round_weights

_FEWEST_BITS = 2.5  # of a weight; below this the coding saves little more
_LEAST_SAVING = 0.15  # bits of each weight, to be worth rounding again
_FEW_WEIGHTS = 1 << 12  # arrive while the layer before is still running
_MOST_GROWTH = 32.0  # of one step, which leaves the weights from -4 to 4
_EVEN_SHARE = 0.3  # of a layer's noise is spread evenly over its outputs, since a few calls cannot show what each does
_FIRST_GUESS = (
    0.25  # of the spare noise: a weight errs alike at all places that a pool sums, and predictions fall short
)
_TRIALS = 5
_AIM = 0.9  # of the spare noise, so that a trial rarely ends just over
_CLOSE = 0.75  # of the spare noise; a trial that uses this much ends the search
_LONGEST_STRIDE = 8.0  # the most that one trial multiplies the allowance by
_LEVELS = (-100.0, 0.0)  # the logarithms of the lowest level and the highest
_BISECTIONS = 30


@dataclass(frozen=True, eq=False)
class _Weights:
    """One rounded tensor, which several layers may share."""

    sources: list[Source]
    count: int  # of the weights that one call reads
    noises: np.ndarray  # that each output's weights are predicted to cause
    spare_bits: float  # of each weight; with so many fewer, the layers no longer wait

    def growths(self, level: float) -> np.ndarray:
        """Of each output's step."""
        levels = self.noises * len(self.noises) / self.count
        highest = np.exp(np.log(levels).mean()) * 4**self.spare_bits
        growths = np.sqrt(min(level, highest) / levels).clip(1, _MOST_GROWTH)
        return np.asarray(growths if np.log2(growths).mean() >= _LEAST_SAVING else np.ones_like(growths))

    def added_noise(self, level: float) -> float:
        return float(self.noises @ (self.growths(level) ** 2 - 1))


def economize(laboratory: Laboratory, trial: FormatTrial) -> FormatTrial:
    """The trial with the coarsest weights that are measured to leave `enough_snr`."""
    options, arriving_bits = laboratory.scheme.options, laboratory.scheme.constraints.arriving_bits
    if options.enough_snr is None or arriving_bits is None:
        return trial
    lowest = options.enough_snr if options.min_snr is None else max(options.enough_snr, options.min_snr)
    if trial.judgement.snr <= lowest:
        return trial
    waiting, before = list(_waiting(laboratory, trial, arriving_bits)), trial.judgement.noises().max()
    spare, most = noise_at(lowest) - before, _added_noise(waiting, math.inf)
    best, allowance, fits, too_much = trial, spare * _FIRST_GUESS, 0.0, math.inf
    for _ in range(_TRIALS):
        level = _level(waiting, allowance)
        if (added := _added_noise(waiting, level)) <= fits:
            break
        coarser = _coarser(laboratory, trial, waiting, level)
        used = (coarser.judgement.noises().max() - before) / spare
        if coarser.judgement.snr >= lowest:
            best, fits = coarser, added
            if used >= _CLOSE or added == most:
                break
        else:
            too_much = added
        allowance = added * _AIM / max(used, 1 / _LONGEST_STRIDE)
        allowance = allowance if fits < allowance < too_much else (fits + too_much) / 2
    return best


def _waiting(laboratory: Laboratory, trial: FormatTrial, arriving_bits: Callable[[float], float]) -> Iterator[_Weights]:
    rounded, model = trial.conversion.parameters.rounded, laboratory.noise_model
    predicted = trial.noise or {source: source.noise(None) for source in model.sources(trial.formats)}
    readers: dict[int, list[Source]] = defaultdict(list)
    for source in predicted:
        if source.site.is_weights and source.site.node in rounded:
            readers[id(rounded[source.site.node])].append(source)
    for sources in readers.values():
        layers = [source.site.node for source in sources]
        stored, scales, _ = rounded[layers[0]]
        if stored.size < _FEW_WEIGHTS or not all(is_layer(it) and not is_depthwise(it) for it in layers):
            continue
        uses = min(_uses(laboratory, trial, layer) for layer in layers)
        spare_bits = _entropy(stored) - max(arriving_bits(uses), _FEWEST_BITS)
        noise = sum(predicted[source] for source in sources)
        shares = np.square(scales, dtype=float) * sum(model.sensitivity.response[layer] for layer in layers)
        # Where the calls show no effect at all, as in a branch that they never take, nothing is known to be spare.
        if spare_bits >= _LEAST_SAVING and noise and shares.any():
            even = _EVEN_SHARE if laboratory.scheme.options.per_channel else 1
            noises = noise * ((1 - even) * shares / shares.sum() + even / len(shares))
            yield _Weights(sources, stored.size * len(layers), noises, spare_bits)


def _uses(laboratory: Laboratory, trial: FormatTrial, layer: Node) -> float:
    """How many products of 8 bits each weight takes part in. No layer waits on the host."""
    dtype = trial.formats.dtypes.get(layer.inputs[0]) if trial.formats.is_integer(layer) else None
    return laboratory.sizes[layer] / layer.inputs[1].type.sizes[0] * dtype.itemsize if dtype else math.inf


def _entropy(stored: np.ndarray) -> float:
    """In bits for each weight, which is close to what the target's coding takes."""
    counts = np.bincount(stored.reshape(-1).view(np.uint8))
    shares = counts[counts > 0] / stored.size
    return float(-(shares * np.log2(shares)).sum())


def _added_noise(waiting: Sequence[_Weights], level: float) -> float:
    return sum(weights.added_noise(level) for weights in waiting)


def _level(waiting: Sequence[_Weights], allowance: float) -> float:
    """The highest one that is predicted to add no more noise than `allowance`."""
    low, high = _LEVELS
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if _added_noise(waiting, math.exp(middle)) <= allowance else (low, middle)
    return math.exp(low)


def _coarser(laboratory: Laboratory, trial: FormatTrial, waiting: Sequence[_Weights], level: float) -> FormatTrial:
    before, noise = trial.conversion.parameters, dict(trial.noise)
    rounded = dict(before.rounded)
    for weights in (it for it in waiting if it.added_noise(level)):
        layer = weights.sources[0].site.node
        gains, covariance = before.gains.get(layer.inputs[0]), laboratory.statistics.covariances.get(weights_key(layer))
        again = round_weights(layer, gains, covariance, laboratory.scheme, weights.growths(level))
        rounded |= {source.site.node: again for source in weights.sources}
        for source in filter(noise.__contains__, weights.sources):
            noise[source] *= 1 + weights.added_noise(level) / weights.noises.sum()
    parameters = Parameters(before.formats, before.gains, rounded, before.quants, before.shifts)
    conversion = Conversion(laboratory.channels, parameters)
    return replace(trial, conversion=conversion, judgement=laboratory.judged(conversion), noise=noise)
