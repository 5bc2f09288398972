"""Where the time goes, and who says so. On the cpu target that depends on the processor, so a file does not hold it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from lowtide.ir.graph import Origin
from lowtide.report.schema import Data
from lowtide.report.wording import counted


class Schedule(NamedTuple):
    """What the kernel generator plans for one thread of this machine."""

    cycles: Mapping[Origin, int]  # by its cost model
    planned_bytes: Mapping[Origin, int]  # of its working memory that are in use while a layer runs
    inputs: str  # their types, if the program takes other sizes too


class Profile(NamedTuple):
    """What a run on this machine took."""

    seconds: Mapping[Origin, float]
    threads: int
    inputs: str  # their types


class Timing(NamedTuple):
    """The best figure of time that there is. `total` may exceed the sum over the layers."""

    key: Literal["seconds", "cycles", "multiply_adds"]
    title: str
    total: float | None
    provenance: str
    advice: str = ""


def _origin(layer: Data) -> Origin:
    return Origin(layer["operator"], layer["module"], layer["source"], layer["label"])


def _by_layer(layers: list[Data], values: Mapping[Origin, float]) -> list[float | None]:
    """Inserted operations have no origin by which to tell them apart."""
    return [values.get(_origin(layer)) if layer["operator"] else None for layer in layers]


def timed_layers(data: Data, schedule: Schedule | None, profile: Profile | None) -> list[Data]:
    layers = data["layers"]
    columns = {"seconds": _by_layer(layers, profile.seconds if profile else {})}
    if schedule:
        columns["cycles"] = _by_layer(layers, schedule.cycles)
        columns["planned_bytes"] = _by_layer(layers, schedule.planned_bytes)
    return [layer | {key: column[at] for key, column in columns.items()} for at, layer in enumerate(layers)]


def timing(data: Data, schedule: Schedule | None, profile: Profile | None) -> Timing:
    if profile:
        how = (
            f"Measured on the machine that wrote this page, with up to {counted(profile.threads, 'thread')}, for "
            f"{profile.inputs}. Layers that run interleaved share their time by Lowtide's cost model."
        )
        return Timing("seconds", "Measured time", sum(profile.seconds.values()), how)
    if schedule:
        sizes = f", for {schedule.inputs}" if schedule.inputs else ""
        how = f"Estimated by Lowtide's cost model for one core of the machine that wrote this page{sizes}."
        advice = "To measure it, run `lowtide bench --html`."
        return Timing("cycles", "Estimated CPU cycles", sum(schedule.cycles.values()), how, advice)
    if "cycles" in data["estimates"]:
        how = "Estimated by Vela, Arm's compiler. What runs on the host is not counted."
        return Timing("cycles", "Estimated NPU cycles", data["estimates"]["cycles"], how)
    counts = [layer["multiply_adds"] for layer in data["layers"] if layer["multiply_adds"] is not None]
    how = "No time is known for each layer here, so this counts the products of convolutions and matrices."
    return Timing("multiply_adds", "Multiply-adds", sum(counts) if counts else None, how)
