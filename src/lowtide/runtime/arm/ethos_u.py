"""Runs an Ethos-U payload on Lowtide's simulator, with the memory that ExecuTorch's backend gives the NPU."""

from __future__ import annotations

import numpy as np

from lowtide.formats import vela
from lowtide.runtime.arm.npu import Region, Simulator
from lowtide.runtime.arm.npu.memory import Span
from lowtide.runtime.delegate import Delegate, Runner

SIMULATED = (
    "results on this machine come from Lowtide's own model of the NPU, which runs the command stream; "
    "it is not Arm's, not cycle-accurate, and not hardware"
)
# Firmware sets the size of this region, and the payload does not state it. Only the part that is used takes memory.
_FAST_SCRATCH_BYTES = 1 << 28


def open_delegate(delegate: Delegate, fast_scratch_bytes: int = _FAST_SCRATCH_BYTES) -> Runner:
    stream = vela.read_stream(memoryview(delegate.data))
    stream.require_suits(delegate.inputs, delegate.outputs)
    simulator, constants = Simulator(stream.commands), Region.constant("constants", stream.weights)
    types, sizes = delegate.outputs, {"scratch memory": stream.scratch_size, "fast scratch memory": fast_scratch_bytes}
    if stream.is_for_linux:
        for name, tensors in (("input memory", stream.inputs), ("output memory", stream.outputs)):
            sizes[name] = max((tensor.end for tensor in tensors), default=0)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        regions = [constants, *(Region.blank(name, size) for name, size in sizes.items())]
        for tensor, array in zip(stream.inputs, arrays, strict=True):
            regions[tensor.region].write(Span.of_bytes(tensor.offset, tensor.nbytes), array.reshape(-1).view(np.uint8))
        simulator.run(regions)
        results = (
            regions[tensor.region].read(Span.of_bytes(tensor.offset, tensor.nbytes)) for tensor in stream.outputs
        )
        return [data.copy().view(type.dtype).reshape(type.sizes) for data, type in zip(results, types, strict=True)]

    return run
