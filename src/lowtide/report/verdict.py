"""What a report comes to: is the result accurate, does it all run on the target, and what memory does it take?"""

from __future__ import annotations

import heapq
from enum import IntEnum
from typing import NamedTuple

from lowtide.errors import MIN_SNR
from lowtide.report.schema import Data
from lowtide.report.wording import byte_size, counted

_GOOD_SNR = 20.0  # decibels: an error of a tenth of the signal
_LEAST_SAMPLES = 5  # with fewer, ranges are guesses that suit only those samples
_MOST_LEADERS = 3
_NEGLIGIBLE = 0.02  # of what the first leader has


class Grade(IntEnum):
    NEUTRAL = 0
    GOOD = 1
    DOUBTFUL = 2
    BAD = 3


class Finding(NamedTuple):
    grade: Grade
    phrase: str  # a few words, for the verdict's one line
    figure: str
    explanation: str
    advice: str = ""


def leaders(layers: list[Data], key: str) -> list[int]:
    """The few layers with the most of something."""
    values = {at: layer[key] for at, layer in enumerate(layers) if layer[key]}
    least = max(values.values(), default=0) * _NEGLIGIBLE
    return [at for at in heapq.nlargest(_MOST_LEADERS, values, values.__getitem__) if values[at] > least]


def _has_few_samples(measured: Data) -> bool:
    return not measured["held_out"] and 0 < measured["samples"] < _LEAST_SAMPLES


def measurement(measured: Data) -> str:
    worst = min(measured["outputs"], key=measured["outputs"].get, default="")
    where = f" at worst, in {worst}," if len(measured["outputs"]) > 1 else ""
    samples = counted(measured["samples"], "held-out sample" if measured["held_out"] else "calibration sample")
    how = f"on {samples}" if measured["samples"] else "estimated on random inputs"
    doubt = "; new inputs can be 20 dB worse" if _has_few_samples(measured) else ""
    return f"{measured['snr_db']:.1f} dB{where} against float, {how}{doubt}"


def accuracy(data: Data) -> Finding:
    if not (measured := data["accuracy"]):
        if data["precision"] == "float":
            why = "The model keeps its own floating-point types, so compiling measured no error."
            return Finding(Grade.NEUTRAL, "not quantized", "Not quantized", why)
        why = f"It is in {data['precision']}, and the file holds no comparison with float."
        advice = "Check it on real inputs with `lowtide verify`."
        return Finding(Grade.DOUBTFUL, "accuracy not measured", "Not measured", why, advice)
    snr = measured["snr_db"]
    error = 10 ** (-max(snr, -MIN_SNR) / 20)
    size = "larger than" if error > 1 else f"{error:.1%} of"
    figure, why = f"{snr:.1f} dB", f"The error is {size} the signal: {measurement(measured)}."
    if not measured["samples"]:
        advice = "Give calibration data to measure it."
        if snr < 0:  # random inputs read several decibels lower than real ones
            return Finding(Grade.BAD, "poor accuracy on random inputs", figure, why, advice)
        return Finding(Grade.DOUBTFUL, "accuracy only estimated", figure, why, advice)
    advice = "Allow repairs and raise `--min-snr`, name these layers in `--keep-float`, or choose a wider precision."
    if snr < MIN_SNR:
        return Finding(Grade.BAD, f"ruined accuracy ({figure})", figure, why, advice)
    if snr < _GOOD_SNR:
        return Finding(Grade.DOUBTFUL, f"poor accuracy ({figure})", figure, why, advice)
    if _has_few_samples(measured):
        advice = "So few samples can make this figure far too high. Calibrate on more."
        return Finding(Grade.DOUBTFUL, "accuracy judged on too few samples", figure, why, advice)
    return Finding(Grade.GOOD, f"good accuracy ({figure})", figure, why)


def calls(data: Data) -> str:
    delegated = sum(partition["operations"] for partition in data["partitions"])
    delegates = f"{counted(delegated, 'operation')} in {counted(len(data['partitions']), 'delegate call')}"
    kernels = counted(sum(data["host_kernels"].values()), "host kernel call")
    return kernels if data["target"] == "portable" else f"{delegates}, {kernels}"


def fallbacks(data: Data) -> Finding:
    if not (count := len(data["fallbacks"])):
        return Finding(Grade.GOOD, "no fallbacks", "None", f"It runs as {calls(data)}.")
    why = f"The host's stock kernels run what the target cannot. That leaves {calls(data)}."
    grade = Grade.DOUBTFUL if data["partitions"] else Grade.BAD
    return Finding(grade, counted(count, "fallback"), f"{count:,}", why)


def memory(data: Data) -> Finding:
    sizes, estimates = {key: byte_size(size) for key, size in data["memory"].items()}, data["estimates"]
    arena = f"The runtime's arena takes {sizes['arena_bytes']}." if data["memory"]["arena_bytes"] else ""
    if estimates.keys() >= {"sram_bytes", "flash_bytes"}:
        sram, flash = byte_size(estimates["sram_bytes"]), byte_size(estimates["flash_bytes"])
        why = f"Vela plans this much SRAM for the NPU, and {flash} of flash for its weights and commands. {arena}"
        return Finding(Grade.NEUTRAL, f"{sram} of SRAM and {flash} of flash", f"{sram} of SRAM", why)
    weights, state = f"{sizes['weight_bytes']} of weights", sum(buffer["bytes"] for buffer in data["state"])
    with_state = f", with {byte_size(state)} of state," if state else ""
    why = f"Activations{with_state} would need {sizes['activation_bytes']} if nothing were fused. {arena}"
    phrase = f"{weights} and up to {sizes['activation_bytes']} of activations{' and state' if state else ''}"
    return Finding(Grade.NEUTRAL, phrase, weights, why)


def _findings(data: Data) -> list[Finding]:
    return [accuracy(data), fallbacks(data), memory(data)]


def grade(data: Data) -> Grade:
    return max(finding.grade for finding in _findings(data))


def sentence(data: Data) -> str:
    return ", ".join(finding.phrase for finding in _findings(data))
