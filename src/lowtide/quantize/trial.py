"""One way to quantize the graph, built and measured."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lowtide.ir import Graph, Node, build
from lowtide.ir.dims import bind
from lowtide.ir.evaluate import real_values
from lowtide.ir.sizes import sizes_of
from lowtide.quantize.accuracy import Judgement, noise_at
from lowtide.quantize.blame import blame
from lowtide.quantize.bounds import expected_bounds
from lowtide.quantize.calibrate import SampleCall, Simulation, Statistics
from lowtide.quantize.channels import Channels
from lowtide.quantize.convert import Conversion
from lowtide.quantize.costs import Costs
from lowtide.quantize.drift import measure_drift
from lowtide.quantize.equalize import equalize
from lowtide.quantize.formats import Formats
from lowtide.quantize.headroom import Headroom
from lowtide.quantize.layers import Parameters, Rounder
from lowtide.quantize.noise import Gains, NoiseModel, Source
from lowtide.quantize.options import Scheme
from lowtide.quantize.parts import label
from lowtide.quantize.progress import progress
from lowtide.quantize.ranges import Range
from lowtide.quantize.regions import Regions
from lowtide.quantize.roles import is_layer, real_operands
from lowtide.quantize.scales import choose_scales, quant_for, span_of
from lowtide.quantize.sensitivity import measure_sensitivity
from lowtide.quantize.ties import Component, Ties

_ENOUGH_FOR_MEANS = 12  # calls
_CLEAN = 35.0  # decibels that need no correction of biases
_UNHEARD = noise_at(60)
_INSURANCE = 0.08  # of the noise, which all ranges share equally to get more headroom than they are known to need
_SETBACK = 0.05  # of the noise
_WORTHWHILE = 0.8  # gains that leave more of their tensors' noise than this are not worth their risk


@dataclass(frozen=True, eq=False)
class Equalization:
    component: Component
    gains: Gains
    noise: dict[Source, float]  # with these gains


@dataclass(frozen=True)
class FormatTrial:
    formats: Formats
    paid_for: frozenset[Node]  # tensors whose component gets its gains although they cost time
    conversion: Conversion
    judgement: Judgement
    noise: dict[Source, float]  # as predicted
    offers: list[Equalization]  # those that cost time, and are not made


class Laboratory:
    """What calibration has found, and the means to try a choice of formats on it."""

    def __init__(
        self,
        regions: Regions,
        calls: Iterable[list[np.ndarray]],
        simulate: Callable[[Graph], Simulation],
        scheme: Scheme,
    ) -> None:
        graph = regions.graph
        self.scheme, self.simulate, self.channels = scheme, simulate, Channels(graph)
        self.statistics = Statistics(regions, self.channels, simulate(graph), scheme.options.rounding == "compensated")
        self.statistics.gather(calls)
        self.bounds = expected_bounds(self.statistics)
        self.plain = Formats(regions, self.bounds, scheme)
        sizes = sizes_of(graph, self.statistics.kept[0].inputs)
        self.sizes = {node: bind(node.type.size, sizes) for node in graph.nodes}
        self._labels = label(graph, graph.outputs, self.channels)
        self._rounder = Rounder(self.statistics.covariances)

    @property
    def judged_calls(self) -> list[SampleCall]:
        return self.statistics.held_out or self.statistics.kept

    @cached_property
    def noise_model(self) -> NoiseModel:
        formats, scheme = self.plain, self.scheme
        operations = [node for node in formats.graph.operations if formats.is_integer(node) and not node.op.selects]
        errors = {}
        for constant in (x for node in operations for x in real_operands(node) if x.is_constant and x.data.size > 1):
            rounded = build.quantize(constant, quant_for(Range.of(constant.data), scheme.dtype, scheme))
            errors[constant] = real_values(rounded.data, rounded.type) - constant.data
        sensitivity = measure_sensitivity(
            self.statistics, {*formats.dtypes, *formats.int8_weights}, formats.rounded_by_readers, errors
        )
        return NoiseModel(self.channels, self.bounds, sensitivity)

    @cached_property
    def headroom(self) -> Headroom:
        return Headroom(self.statistics, self.noise_model.sensitivity, self.sizes)

    def attempt(
        self, formats: Formats, paid_for: frozenset[Node] = frozenset(), before: FormatTrial | None = None
    ) -> FormatTrial:
        options = self.scheme.options
        noise = {it: it.noise(None) for it in self.noise_model.sources(formats)} if options.repair else {}
        gains: Gains = {}
        offers = []
        for found in self._equalizations(formats, noise) if options.repair and options.per_channel else ():
            if before and found.component.cost and _relies_on(before, found, noise):
                paid_for = paid_for.union(found.gains)
            if found.component.cost and paid_for.isdisjoint(found.gains):
                offers.append(found)
            else:
                gains |= found.gains
                noise |= found.noise
        spans, growths = self._spans(formats, gains, noise)
        for predicted in (noise, *(offer.noise for offer in offers)):
            predicted |= {source: value * growths.get(source, 1) for source, value in predicted.items()}
        rounded = self._rounder.round(formats, gains)

        def weight_step(layer: Node) -> float:
            return float((rounded[layer].scales * gains.get(layer, 1)).max()) if is_layer(layer) else 0.0

        quants = choose_scales(formats, spans, weight_step)
        conversion = Conversion(self.channels, Parameters(formats, gains, rounded, quants, {}))
        trial = FormatTrial(formats, paid_for, conversion, self.judged(conversion), noise, offers)
        if not options.repair or len(self.statistics.kept) < _ENOUGH_FOR_MEANS or trial.judgement.snr > _CLEAN:
            return trial
        # This harms a network whose means are set by values that a ReLU then discards, so it is measured too.
        shifts = measure_drift(conversion, self.simulate(conversion.graph), self.statistics.kept)
        conversion = Conversion(self.channels, Parameters(formats, gains, rounded, quants, shifts))
        corrected = replace(trial, conversion=conversion, judgement=self.judged(conversion))
        return min(trial, corrected, key=lambda it: it.judgement.noises().sum())

    def _spans(
        self, formats: Formats, gains: Gains, noise: dict[Source, float]
    ) -> tuple[dict[Node, Range], dict[Source, float]]:
        """The range of each group, and how many times its noise exceeds what was predicted without headroom."""
        sources = {source.site.node: source for source in noise if not source.site.is_weights}
        spans, growths, spare = {}, {}, _INSURANCE * sum(noise.values()) / max(len(sources), 1)
        for head in filter(formats.dtypes.__contains__, formats.groups):
            source = sources.get(head)
            has_room = head in self.statistics.learned and not (source and noise[source] > _UNHEARD)
            spans[head] = span_of(formats, head, self.bounds, gains, has_room)
            if source:
                own = gains.get(head, 1.0)
                spans[head], growths[source] = self.headroom.stretch(formats, head, spans[head], own, spare)
        return spans, growths

    def judged(self, conversion: Conversion) -> Judgement:
        simulation, judgement = self.simulate(conversion.graph), Judgement(conversion.formats.graph, self._labels)
        for call in progress(self.judged_calls, "measuring accuracy"):
            judgement.add(call.inputs, simulation.run(call.inputs), call.outputs)
        return judgement

    def explained(self, trial: FormatTrial) -> dict[Source, float]:
        """The noise of each source: as predicted, or as traced back from the measured error where that is more."""
        graph, calls = trial.conversion.graph, self.judged_calls
        shares = blame(graph, self.simulate(graph), trial.conversion.roundings(), calls, trial.judgement)
        predicted = trial.noise or {it: it.noise(None) for it in self.noise_model.sources(trial.formats)}
        total = max(sum(shares.values()), trial.judgement.noises().sum())  # rectified noise is counted twice
        scale = trial.judgement.noises().sum() / total if total else 0.0
        return {it: max(noise, shares.get(it.site, 0) * scale) for it, noise in predicted.items()}

    def _equalizations(self, formats: Formats, noise: dict[Source, float]) -> list[Equalization]:
        components = list(Ties(formats, self.channels, self.bounds, Costs(formats, self.sizes)).components())
        homes = {node: component for component in components for node in component.variables}
        sources: dict[Component, list[Source]] = {component: [] for component in components}
        for source in noise:
            if source.tensors and all(node in homes for node in source.tensors):
                sources[homes[source.tensors[0]]].append(source)
        found = []
        for component, own in sources.items():
            gains = equalize(component, own)
            after = {it: it.noise(np.concatenate([gains[node] for node in it.tensors])) for it in own}
            if sum(after.values()) < _WORTHWHILE * sum(noise[source] for source in own):
                found.append(Equalization(component, gains, after))
        return found


def _relies_on(before: FormatTrial, found: Equalization, noise: dict[Source, float]) -> bool:
    """Whether the earlier trial had these gains, and a widening that puts a price on them would do harm."""
    saved = sum(noise[source] - left for source, left in found.noise.items())
    had_them = not before.conversion.gains.keys().isdisjoint(found.gains)
    return had_them and not found.component.needs_host and saved > _SETBACK * sum(before.noise.values())
