"""Buys accuracy in rounds. Estimates rank the repairs, and measurement says how many are needed."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from lowtide.quantize.accuracy import decibels
from lowtide.quantize.rounds import BUDGET, NEEDED, RUINED, Round, aim
from lowtide.quantize.trial import FormatTrial, Laboratory

_ROUNDS = 12
_LEAST_PROGRESS = 0.2  # decibels
_TRIMS = 3
_SPARE = 0.5  # decibels beyond the need that are not worth trimming
_FORESEEN = 9.0  # decibels; a prediction below this explains a ruined result


def repair(laboratory: Laboratory) -> FormatTrial:
    options = laboratory.scheme.options
    needed = options.up_to_enough(NEEDED)
    needed = needed if options.min_snr is None else max(needed, options.min_snr)
    best = trial = laboratory.attempt(laboratory.plain)
    spent = 0.0
    for _ in range(_ROUNDS if options.repair else 0):
        snr = trial.judgement.snr
        if snr >= max(needed, aim(trial.formats, spent)):
            break
        is_foreseen = snr <= RUINED and trial is best and decibels(sum(trial.noise.values())) < _FORESEEN
        choose = partial(Round, laboratory, trial, trial.noise if is_foreseen else laboratory.explained(trial), needed)
        chosen = choose(spent, math.inf)
        if not chosen.count:
            break
        trial = chosen.attempt()
        if snr < needed <= trial.judgement.snr:
            chosen, trial = _trimmed(partial(choose, spent), chosen, trial, spent, needed)
        spent = chosen.spent
        if _total(trial) > _total(best) + _LEAST_PROGRESS or trial.judgement.snr >= needed > best.judgement.snr:
            best = trial
        elif best.judgement.snr >= needed:
            break
    return best


def _total(trial: FormatTrial) -> float:
    return decibels(trial.judgement.noises().sum())


def _trimmed(
    choose: Callable[[float], Round], chosen: Round, trial: FormatTrial, least: float, needed: float
) -> tuple[Round, FormatTrial]:
    """Bisects the spending of a round that may have bought more than was needed."""
    for _ in range(_TRIMS):
        if chosen.spent <= BUDGET or chosen.spent - least < BUDGET / 2 or trial.judgement.snr < needed + _SPARE:
            break
        limit = (least + chosen.spent) / 2
        fewer = choose(limit)
        if fewer.count and (attempt := fewer.attempt()).judgement.snr >= needed:
            chosen, trial = fewer, attempt
        else:
            least = limit
    return chosen, trial
