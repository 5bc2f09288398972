"""The measured accuracy of a graph with packed weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowtide.ir import Graph, ops
from lowtide.quantize.accuracy import EXACT, Judgement, decibels
from lowtide.quantize.calibrate import SampleCall, Simulation
from lowtide.quantize.options import Scheme
from lowtide.quantize.packing.formats import BITS
from lowtide.quantize.verdict import Accuracy, Widened


def judge(
    exact: Graph,
    packed: Graph,
    simulate: Callable[[Graph], Simulation],
    calls: Sequence[SampleCall],
    names: Sequence[str],
    scheme: Scheme,
) -> Accuracy:
    judgement, simulation = Judgement(exact), simulate(packed)
    for call in calls:
        judgement.add(call.inputs, simulation.run(call.inputs), call.outputs)
    snr, floor = [decibels(part.noise) for part in judgement.worst_parts()], scheme.options.min_snr
    worst, name = min(zip(snr, names, strict=True), default=(EXACT, ""))
    wider = [it for it in packed.operations if isinstance(it.op, ops.Packed) and it.op.bits > BITS[scheme.precision]]
    return Accuracy(
        snr=snr,
        samples=sum(call.samples for call in calls),
        is_held_out=False,
        widened=list(dict.fromkeys(Widened(node.origin, "weights", "int8") for node in wider)),
        gains={},
        problem="" if floor is None or worst >= floor else _problem(scheme, name, worst),
    )


def _problem(scheme: Scheme, output: str, worst: float) -> str:
    remedies = [
        *(["use the w8 precision"] * (scheme.precision == "w4")),
        "calibrate on typical data, and enough of it, preprocessed as for inference",
        "leave layers in float with Quantization(keep_float=[...]) or --keep-float",
        "accept the result with a lower Quantization(min_snr=...) or --min-snr",
    ]
    return "\n  ".join(
        [
            f"the model would be unusable in {scheme.precision}: output {output} has a signal to noise of "
            f"{worst:.1f} dB against float, and at least {scheme.options.min_snr:g} dB is required\nTo mend it:",
            *remedies,
        ]
    )
