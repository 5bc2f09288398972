"""What a backend's runner is given, and where each runner lives."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lowtide.ir.types import TensorType

Runner: TypeAlias = Callable[..., list[np.ndarray]]
"""Takes C-contiguous arrays of exactly the input types, and returns new arrays. Many threads may call it at once."""

CPU_BACKEND = "LowtideCpuBackend"
OPENVINO_BACKEND = "OpenvinoBackend"
STOCK_BACKENDS = {"XnnpackBackend"}


@dataclass(frozen=True)
class Backend:
    """How Lowtide runs the delegate calls of one kind."""

    module: str
    """It has a function `open_delegate(delegate: Delegate) -> Runner`."""

    checks_inputs: bool = False
    """Whether its runners raise `InputError` for whatever they cannot take, so that arguments may go straight in."""

    caches: bool = False
    """Whether it keeps what it makes of a payload under `Delegate.key`, and so seldom needs the payload itself."""


BACKENDS = {
    CPU_BACKEND: Backend("lowtide.runtime.cpu.model", checks_inputs=True, caches=True),
    OPENVINO_BACKEND: Backend("lowtide.runtime.openvino"),
    "TOSABackend": Backend("lowtide.runtime.arm.tosa"),
    "EthosUBackend": Backend("lowtide.runtime.arm.ethos_u"),
    "VgfBackend": Backend("lowtide.runtime.arm.vgf"),
}


@dataclass(frozen=True)
class Delegate:
    """One delegate call of a program. Quantized tensors appear as their stored integers."""

    backend: str
    source: memoryview | bytes | Callable[[], memoryview]  # the payload, or what reads it
    specs: Mapping[str, bytes]
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    threads: int | None = None
    key: str | None = None  # equal keys mean equal payloads
    dynamic_outputs: tuple[bool, ...] = ()  # for each output, whether its type gives only upper bounds

    @property
    def data(self) -> memoryview | bytes:
        return self.source() if callable(self.source) else self.source

    def open(self) -> Runner:
        return importlib.import_module(BACKENDS[self.backend].module).open_delegate(self)
