"""One round of repairs, chosen by the noise that each is estimated to remove for its cost."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from lowtide.errors import MIN_SNR
from lowtide.ir import Node, ops
from lowtide.ir.types import FLOAT32, INT16, DType
from lowtide.quantize.accuracy import decibels, noise_at
from lowtide.quantize.costs import Costs
from lowtide.quantize.formats import Formats
from lowtide.quantize.masks import after_masks
from lowtide.quantize.noise import Source
from lowtide.quantize.roles import is_tap
from lowtide.quantize.trial import Equalization, FormatTrial, Laboratory

NEEDED = 21.0  # decibels that are bought at any cost in time
WANTED = 27.0  # and those that are bought while they are cheap
OWED = 29.0  # in place of those, where a float unit would give them for nothing
BUDGET = 0.08  # the share of the running time that those may cost in all
RUINED = 3.0  # decibels; below this, the error no longer says what caused it

_PRICE = 0.015  # the share of the running time that one wanted decibel may cost
_LEAST_GAIN = 0.1  # decibels, for a repair that is only wanted
_ONE_ROUND = noise_at(6)  # small sources cannot be seen beside large ones, so a round only goes so far
_AIM = 0.85  # of the allowed noise, so that a round rarely ends just short
_NEGLIGIBLE = 2e-3  # of the noise, unless most sources are that small
_MAIN_CAUSE = 1 / 3  # of the noise
_BESIDE_UNMENDABLE = 1.3  # where the need cannot be met, repairs stop at this many times what they cannot mend
_LEFT_IN_16_BITS = 2.0**-12


@dataclass(frozen=True)
class _Repair:
    """Its effect and cost are functions, since earlier repairs change them."""

    effect: Callable[[], dict[Source, float]]  # the noise that these sources would be left with
    cost: Callable[[], float]
    apply: Callable[[], None]
    needs_host: bool
    is_owed: bool = False  # so that it is made while accuracy is wanted, outside the budget


def aim(formats: Formats, spent: float) -> float:
    """The decibels up to which cheap repairs are still to be had."""
    if any(map(formats.is_owed, formats.groups)):
        return formats.scheme.worth_having(OWED)
    return formats.scheme.worth_having(WANTED) if spent < BUDGET else -math.inf


class Round:
    """The repairs that follow one trial. `spent` is a share of the running time, and stays within `limit`."""

    def __init__(
        self,
        laboratory: Laboratory,
        trial: FormatTrial,
        noise: dict[Source, float],
        needed: float,
        spent: float,
        limit: float,
    ) -> None:
        self.laboratory, self.trial, self.spent, self.count = laboratory, trial, spent, 0
        self.formats, self.paid_for = trial.formats.copy(), set(trial.paid_for)
        self.before, self.noise = noise, dict(noise)
        self.costs = Costs(self.formats, laboratory.sizes)
        self._after_masks = after_masks(self.formats.graph)
        self._cost_as_before = cache(self.costs.widening)  # of a group that many taps copy
        self.groups = {source.site.node: source for source in noise if not source.site.is_weights}
        measured, estimated = trial.judgement.noises(), sum(noise.values())
        # What a unit of measured noise is in estimated noise. A ruined result can be far worse than it measures.
        unit = estimated / measured.sum()
        unit = unit if trial.judgement.snr > RUINED else min(unit, 1.0)

        def allowed(snr: float) -> float:
            is_met = measured.max() <= noise_at(snr)
            return math.inf if is_met else float(np.minimum(measured, noise_at(snr) * _AIM).sum()) * unit

        self.needed = allowed(needed)
        self.wanted = max(allowed(max(needed, aim(trial.formats, spent))), min(measured.sum(), 1) * unit * _ONE_ROUND)
        self.main_cause = min(noise_at(MIN_SNR) * unit / 2, estimated * _MAIN_CAUSE)
        repairs = [*map(self._equalizing, trial.offers), *filter(None, map(self._widening, noise))]
        on_device = [it for it in repairs if not it.needs_host]
        remaining = dict(noise)
        for it in on_device:
            remaining |= {source: min(left, remaining[source]) for source, left in it.effect().items()}
        self._choose(on_device, max(self.needed, sum(remaining.values()) * _BESIDE_UNMENDABLE), limit)
        if not self.count and limit == math.inf:  # the host is the last resort
            self._choose([it for it in repairs if it.needs_host], self.needed, limit)
        self.formats.drop_useless()
        self.formats.match_operands()

    def attempt(self) -> FormatTrial:
        return self.laboratory.attempt(self.formats, frozenset(self.paid_for), self.trial)

    def _choose(self, repairs: list[_Repair], needed: float, limit: float) -> None:
        queue = [(-self._merit(it), number) for number, it in enumerate(repairs)]
        heapq.heapify(queue)
        left = sum(self.noise.values())
        while queue and left > self.wanted:
            _, number = heapq.heappop(queue)
            chosen = repairs[number]
            if queue and (-self._merit(chosen), number) > queue[0]:
                heapq.heappush(queue, (-self._merit(chosen), number))
                continue
            share = 0.0 if chosen.is_owed else chosen.cost() / self.costs.total
            if self.spent + share <= limit and self._is_worthwhile(
                chosen, share, left, chosen.is_owed or left > needed
            ):
                self.noise |= chosen.effect()
                chosen.apply()
                left, self.spent, self.count = sum(self.noise.values()), self.spent + share, self.count + 1

    def _is_worthwhile(self, repair: _Repair, share: float, left: float, is_needed: bool) -> bool:
        saved = self._saved(repair)
        if saved <= left * min(_NEGLIGIBLE, 1 / (2 * len(self.noise))):
            return False
        if repair.needs_host:  # only for the main cause, never to gain a little here and there
            return is_needed and saved > self.main_cause
        gain = decibels(max(left - saved, 0) / left)
        is_cheap = share <= _PRICE * gain and gain > _LEAST_GAIN
        return is_needed or (self.spent + share <= BUDGET and is_cheap)

    def _saved(self, repair: _Repair) -> float:
        return sum(self.noise[source] - noise for source, noise in repair.effect().items())

    def _merit(self, repair: _Repair) -> float:
        return self._saved(repair) / (repair.cost() + 1 + repair.needs_host * self.costs.total)

    def _equalizing(self, offer: Equalization) -> _Repair:
        def effect() -> dict[Source, float]:
            unchanged = (source for source in offer.noise if self.noise[source] == self.before[source])
            return {it: self.before[it] * offer.noise[it] / (self.trial.noise[it] or 1) for it in unchanged}

        component = offer.component
        return _Repair(effect, lambda: component.cost, partial(self.paid_for.update, offer.gains), component.needs_host)

    def _widening(self, source: Source) -> _Repair | None:
        if source.site.is_weights:
            return self._widening_weights(source)
        formats, own = self.formats, source.site.node
        if not (dtype := formats.wider(own)):
            return None
        needs_host = dtype == FLOAT32 and formats.scheme.constraints.integer_only
        touched = [*formats.groups[own], *formats.readers(own)]
        is_pooled = own not in self._after_masks and any(map(_is_pooling, touched))
        if needs_host and is_pooled and self.trial.judgement.snr >= MIN_SNR:
            return None  # without a mask, pooling leaves the accelerator only if the result would be unusable

        def heads() -> list[Node]:
            """A tap is no finer than the tensor that it copies."""
            copied = [formats.heads.get(own.inputs[0])] if is_tap(own) else []
            return [head for head in (own, *copied) if head and formats.wider(head) == dtype]

        def cost() -> float:
            return sum((self.costs.widening if it is own else self._cost_as_before)(it, dtype) for it in heads())

        def apply() -> None:
            for head in heads():
                formats.widen(head, dtype)

        return _Repair(
            lambda: {self.groups[head]: self._left(self.groups[head], dtype) for head in heads()},
            cost,
            apply,
            needs_host,
            formats.is_owed(own),
        )

    def _left(self, source: Source, dtype: DType) -> float:
        return self.noise[source] * _LEFT_IN_16_BITS if dtype == INT16 else 0.0

    def _widening_weights(self, source: Source) -> _Repair:
        formats, node = self.formats, source.site.node
        is_needed, cost = self.trial.judgement.snr < NEEDED, partial(self.costs.widening_weights, node)
        if node in self.trial.conversion.by_rows and not formats.may_widen_weights(node, is_needed):
            return _Repair(
                lambda: {source: self.trial.noise[source]}, cost, partial(formats.float_products.add, node), False
            )
        return _Repair(
            lambda: {source: 0.0} if formats.may_widen_weights(node, is_needed) else {},
            cost,
            partial(formats.widen_weights, node),
            formats.scheme.constraints.integer_only,
        )


def _is_pooling(node: Node) -> bool:
    return isinstance(node.op, ops.Pool | ops.Reduce)
