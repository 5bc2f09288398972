"""What the user is told about a quantized graph's accuracy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lowtide.errors import AccuracyError
from lowtide.ir import Node, Origin
from lowtide.quantize.accuracy import EXACT, decibels
from lowtide.quantize.formats import Site
from lowtide.quantize.layer_errors import LayerError, LayerPairs, layer_origin, sample_layers
from lowtide.quantize.noise import Source
from lowtide.quantize.roles import is_tap
from lowtide.quantize.rounds import NEEDED
from lowtide.quantize.trial import FormatTrial, Laboratory

_NAMED = 3  # layers that an error blames


class Widened(NamedTuple):
    origin: Origin
    tensor: str  # "input", "result" or "weights"
    dtype: str


@dataclass(frozen=True)
class Accuracy:
    snr: list[float]  # of each output's worst part, in decibels
    samples: int  # that it was judged on
    is_held_out: bool  # whether those were kept out of calibration
    widened: list[Widened]
    gains: dict[Node, np.ndarray]  # by which the quantized graph's tensors are larger than these of the float one
    problem: str  # why the result is unusable, and the remedies; empty if it is usable
    layers: Sequence[LayerError] = ()
    shares: Mapping[tuple[Origin, bool], float] = field(default_factory=dict)  # of the noise; True for weights
    is_traced: bool = False  # whether the shares were traced back from the measured error, or only predicted

    def require_usable(self) -> None:
        if self.problem:
            raise AccuracyError(self.problem)


def _tensor(site: Site) -> str:
    if site.is_weights:
        return "weights"
    return "input" if is_tap(site.node) or not site.node.inputs else "result"


def accuracy_of(laboratory: Laboratory, trial: FormatTrial, names: Sequence[str]) -> Accuracy:
    places = {node: place for place, node in enumerate(trial.formats.graph.nodes)}
    changes = sorted(trial.formats.widened.items(), key=lambda change: places[change[0].node])
    snr, floor = [decibels(part.noise) for part in trial.judgement.worst_parts()], laboratory.scheme.options.min_snr
    worst, name = min(zip(snr, names, strict=True), default=(EXACT, ""))
    gains = {node: laboratory.channels.along(node, gains) for node, gains in trial.conversion.gains.items()}
    is_usable = floor is None or worst >= floor
    is_traced = worst < NEEDED or not is_usable  # tracing takes a backward pass for each call
    shares = _shares(laboratory.explained(trial) if is_traced else trial.noise)
    pairs = LayerPairs(trial.formats.graph, trial.conversion.graph, gains)
    return Accuracy(
        snr,
        sum(call.samples for call in laboratory.judged_calls),
        bool(laboratory.statistics.held_out),
        list(dict.fromkeys(Widened(layer_origin(site.node), _tensor(site), dtype.name) for site, dtype in changes)),
        gains,
        "" if is_usable else _problem(laboratory, shares, name, worst),
        sample_layers(pairs, laboratory.simulate, laboratory.judged_calls),
        shares,
        is_traced,
    )


def _shares(noise: Mapping[Source, float]) -> dict[tuple[Origin, bool], float]:
    shares: dict[tuple[Origin, bool], float] = {}
    total = sum(noise.values()) or 1.0
    for source, part in noise.items():
        key = layer_origin(source.site.node), source.site.is_weights
        shares[key] = shares.get(key, 0.0) + float(part / total)
    return shares


def _problem(laboratory: Laboratory, shares: Mapping[tuple[Origin, bool], float], output: str, worst: float) -> str:
    scheme, options = laboratory.scheme, laboratory.scheme.options
    culprits = sorted(shares.items(), key=lambda item: item[1], reverse=True)[:_NAMED]
    remedies = {
        "calibrate on more data, preprocessed as for inference": True,
        "drop integer_io, which keeps the inputs and outputs from being widened": options.integer_io,
        "drop per_channel=False": not options.per_channel,
        "drop repair=False": not options.repair,
        "leave those layers in float with Quantization(keep_float=[...]) or --keep-float": bool(culprits),
        "use the a16w8 precision, where the target has it": scheme.precision == "int8",
        "train the model with quantization, and import it": True,
        "accept the result with a lower Quantization(min_snr=...) or --min-snr": True,
    }
    lines = [
        f"the model would be unusable in {scheme.precision}: output {output} has a signal to "
        f"noise of {worst:.1f} dB against float, and at least {options.min_snr:g} dB is required",
        *(["The noise comes most from:"] * bool(culprits)),
        *(f"  {share:4.0%} {'the weights of ' * is_weights}{origin}" for (origin, is_weights), share in culprits),
        "To mend it:",
        *(f"  {remedy}" for remedy, applies in remedies.items() if applies),
    ]
    return "\n".join(lines)
