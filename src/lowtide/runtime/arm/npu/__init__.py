"""Lowtide's model of the Ethos-U55, U65 and U85: what each command does to memory, without timing.

It is a second path to a program's numbers, so it shares no arithmetic with the compiler. Where Vela's sources leave the
NPU's behaviour open, it raises a `StreamError`.
"""

from lowtide.runtime.arm.npu.faults import MissingWaitError, StreamError
from lowtide.runtime.arm.npu.memory import Region
from lowtide.runtime.arm.npu.simulator import Simulator

__all__ = ["MissingWaitError", "Region", "Simulator", "StreamError"]
