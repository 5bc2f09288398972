"""The figures of a layer that the page can sort and colour by, each with what it is and where it comes from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from lowtide.report.schema import Data
from lowtide.report.timing import Schedule, Timing


@dataclass(frozen=True)
class Measure:
    key: str  # in a layer
    title: str
    unit: Literal["seconds", "count", "bytes", "decibels", "share", "name"]
    about: str
    combined: Literal["sum", "least", "most"] = "sum"  # over several layers
    is_column: bool = True  # otherwise only a chosen layer shows it


def _known(measures: list[Measure], layers: list[Data]) -> list[Measure]:
    return [measure for measure in measures if any(layer[measure.key] is not None for layer in layers)]


def _largest_sizes(data: Data) -> str:
    lengths = (size for it in data["inputs"] for size in it["type"].partition("[")[2].partition("]")[0].split(", "))
    return (
        "" if all(size.isdecimal() for size in lengths if size) else " It is for the largest inputs that are allowed."
    )


def share_provenance(data: Data) -> str:
    if data["accuracy"] and data["accuracy"]["traced"]:
        return "traced back from the measured error by the quantizer"
    return "predicted by the quantizer from gradients on the calibration data"


def layer_measures(data: Data, layers: list[Data], time: Timing) -> list[Measure]:
    sizes = _largest_sizes(data)
    unit: Literal["seconds", "count"] = "seconds" if time.key == "seconds" else "count"
    fused = " A layer without a figure is fused into another, or needs no work."
    timed = [] if time.key == "multiply_adds" else [Measure(time.key, time.title, unit, time.provenance + fused)]
    sampled = "Measured on a sample of its values, in the first one or two of the calls that accuracy is judged on."
    measures = [
        Measure("place", "Runs on", "name", "The delegate call that computes the layer, or the host."),
        Measure("precision", "Precision", "name", "The type of a product's operands, or of any other layer's result."),
        *timed,
        Measure("multiply_adds", "Multiply-adds", "count", f"Counted from the shapes.{sizes}", is_column=not timed),
        Measure("weight_bytes", "Weights", "bytes", "Its constants, before any compression. Shared ones count once."),
        Measure("result_bytes", "Result", "bytes", f"The size of its result, if that is stored.{sizes}", "most"),
        Measure(
            "snr_db",
            "Signal to noise",
            "decibels",
            f"Of its result against float, with the error of all earlier layers. {sampled}",
            "least",
        ),
        Measure("drop_db", "Drop", "decibels", "How far that is below its noisiest input.", "most", is_column=False),
        Measure(
            "error_share",
            "Share of error",
            "share",
            f"How much of the outputs' error comes from rounding in this layer, as {share_provenance(data)}.",
        ),
        Measure("weights_error_share", "From weights", "share", "The part due to its weights.", is_column=False),
        Measure(
            "clipped",
            "Clipped",
            "share",
            f"The true values that lie outside its integer range. {sampled}",
            "most",
            is_column=False,
        ),
    ]
    return _known(measures, layers)


def memory_measures(data: Data, layers: list[Data], schedule: Schedule | None) -> list[Measure]:
    if schedule:
        sizes = f", for {schedule.inputs}" if schedule.inputs else ""
        about = f"The working memory in use in Lowtide's plan for one thread{sizes}, without inputs, outputs and state."
        planned = Measure("planned_bytes", "As planned", "bytes", about)
    else:
        planned = Measure("planned_bytes", "SRAM, by Vela", "bytes", "The SRAM that Vela plans to have in use.")
    about = "The tensors that are still needed if each one is stored, with inputs, outputs and state."
    unfused = Measure("live_bytes", "If nothing were fused", "bytes", about + _largest_sizes(data))
    return _known([planned, unfused], layers)
