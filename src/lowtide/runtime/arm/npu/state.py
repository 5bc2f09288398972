"""All that an NPU holds during one run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from lowtide.runtime.arm.npu.faults import StreamError, require
from lowtide.runtime.arm.npu.hardware import Npu
from lowtide.runtime.arm.npu.hazards import Hazards
from lowtide.runtime.arm.npu.memory import Region, Span


class State(dict[str, Any]):
    """As a mapping, the registers' fields by the names that `encoding` gives them."""

    def __init__(self, npu: Npu, regions: Sequence[Region], decoded: dict[object, np.ndarray]) -> None:
        self.npu, self.regions = npu, regions
        self.decoded = decoded  # weights, which outlast the run
        self.internal = Region.blank("NPU's own memory", npu.internal_bytes)
        self.chained: dict[int, np.ndarray] = {}  # results that a U85 hands from one operation to the next
        self.hazards = Hazards(npu)
        self.accumulators: np.ndarray | None = None

    def __missing__(self, name: str) -> NoReturn:
        raise StreamError(f"it needs {name}, which no command has set")

    def region(self, name: str) -> Region:
        number = self[f"{name}.region"]
        require(number < len(self.regions), f"{name} is in region {number}, which the runtime does not provide")
        return self.regions[number]

    def read(self, region: Region, span: Span) -> np.ndarray:
        self.hazards.note(region, span)
        return region.read(span)

    def stream(self, name: str, number: int) -> bytes:
        """One of the streams of weights, or of scales."""
        length = self[f"{name}{number}.length"]
        if not length:  # its base need not have been set
            return b""
        return self.read(self.region(name), Span.of_bytes(self[f"{name}{number}.base"], length)).tobytes()

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self["ofm.height"], self["ofm.width"], self["ofm.depth"]
