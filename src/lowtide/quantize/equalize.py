"""Chooses the gains that leave the least noise: small channels grow until the weights that read them would suffer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowtide.ir.types import FLOAT32
from lowtide.quantize.noise import NORM, Gains, Source
from lowtide.quantize.ties import UNCHANGED, Component

_ITERATIONS = 12
_LARGEST_GAIN = 2.0**12
_IDLE = 0.01  # of the mean channel's noise; a channel that seemed to matter less may matter on other data


class _Term(NamedTuple):
    """A source of noise, with an entry for each of the component's variables that it depends on."""

    variables: np.ndarray
    reach: np.ndarray
    response: np.ndarray
    sign: int
    weight: float

    def shares(self, logs: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The noise, and each variable's share of the step and of the response."""
        gains = np.exp(self.sign * logs[self.variables])
        powers, responses = (self.reach * gains) ** NORM, self.response / gains**2
        step, response = powers.sum(), responses.sum()
        return self.weight * step ** (2 / NORM) * response, powers / step, responses / response


def equalize(component: Component, sources: Sequence[Source]) -> Gains:
    terms = [_term(component, source) for source in sources if source.plain]
    count = len(component.limits)
    logs = np.zeros(count)
    highest = np.log(np.minimum(component.limits, _LARGEST_GAIN))
    for _ in range(_ITERATIONS if terms else 0):
        up, down = np.full((2, count), np.finfo(float).tiny)
        for term in terms:
            noise, of_step, of_response = term.shares(logs)
            helped, harmed = (of_response, of_step) if term.sign > 0 else (of_step, of_response)
            up[term.variables] += noise * helped
            down[term.variables] += noise * harmed
        # With a single term, this one step reaches the minimum.
        logs = np.clip(logs + (np.log(up) - np.log(down)) / (NORM + 2), -np.log(_LARGEST_GAIN), highest)
        logs[UNCHANGED] = 0
    gains = np.exp(logs).astype(FLOAT32)
    return {node: gains[variables] for node, variables in component.variables.items()}


def _term(component: Component, source: Source) -> _Term:
    listed = np.concatenate([component.variables[node] for node in source.tensors])
    variables, places = np.unique(listed, return_inverse=True)
    reach = np.zeros(len(variables))
    np.maximum.at(reach, places, source.reach)
    reach = np.maximum(reach / (reach.max() or 1), 1 / _LARGEST_GAIN)
    response = np.bincount(places, source.response) / source.response.sum()
    # Judged where every channel fills the range, as it soon will.
    response += _IDLE * np.minimum((response * reach**2).mean() / reach**2, response.max())
    weight = source.plain / ((reach**NORM).sum() ** (2 / NORM) * response.sum())
    return _Term(variables, reach, response, -1 if source.site.is_weights else 1, float(weight))
