"""Runs a command stream, one whole operation after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lowtide.runtime.arm.npu.commands import read_commands
from lowtide.runtime.arm.npu.convolution import convolution, depthwise
from lowtide.runtime.arm.npu.dma import transfer
from lowtide.runtime.arm.npu.elementwise import elementwise
from lowtide.runtime.arm.npu.encoding import OPERATION
from lowtide.runtime.arm.npu.faults import StreamError
from lowtide.runtime.arm.npu.memory import Region
from lowtide.runtime.arm.npu.pooling import pool
from lowtide.runtime.arm.npu.resize import resize
from lowtide.runtime.arm.npu.state import State

_UNITS: dict[str, Callable[[State], None]] = {
    "convolution": convolution,
    "depthwise": depthwise,
    "pool": pool,
    "elementwise": elementwise,
    "resize": resize,
}


class Simulator:
    """Takes what the NPU's driver takes: the commands, and then regions of memory. Many threads may run it at once."""

    def __init__(self, commands: bytes | memoryview) -> None:
        try:
            self.npu, self._steps = read_commands(commands)
        except StreamError as error:
            raise StreamError(f"the Ethos-U simulator cannot read the command stream: {error}") from None
        self._decoded: dict[object, np.ndarray] = {}

    def run(self, regions: Sequence[Region]) -> None:
        state = State(self.npu, regions, self._decoded)
        for offset, settings in self._steps:
            state.update(settings)
            try:
                _execute(state)
            except StreamError as error:
                place = f"the {state[OPERATION]} command at {offset:#x}"
                raise type(error)(f"the Ethos-U simulator stopped at {place}: {error}") from None


def _execute(state: State) -> None:
    match operation := state[OPERATION]:
        case "dma_wait" | "kernel_wait":
            state.hazards.wait(operation == "dma_wait", state["pending"])
        case "dma":
            transfer(state)
            state.hazards.end_transfer()
        case _:
            _UNITS[operation](state)
            if state["ofm.storage"] != "chain":
                state.hazards.end_operation()
