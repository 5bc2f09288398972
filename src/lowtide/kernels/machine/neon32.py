"""32-bit Arm with NEON. Its vector instructions take subnormal numbers for zero."""

from __future__ import annotations

from typing import ClassVar

from lowtide.kernels.machine.instruction_set import InstructionSet
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import SsaValue

_YIELD_HINT = 1


class Neon32(InstructionSet):
    architectures = ("armv7", "armv7a", "armv7l")
    baseline = "generic"
    named: ClassVar = {
        "neon": "generic cortex-a8 cortex-a9",
        "neon vfp4 hwdiv-arm": "cortex-a7 cortex-a15 cortex-a17 cortex-a32 cortex-a35 cortex-a53 cortex-a72",
    }

    name = "NEON, 32-bit"
    lanes = 4
    registers = 16
    row_pointers = 4
    depthwise_outputs = 4

    def model(self, cpu: str) -> MachineModel:
        """Common choices for a Cortex-A7 or an A9. Nothing here is measured."""
        return MachineModel(
            private_cache=128 << 10, shared_cache=512 << 10, nearest_ways=4, arithmetic_rate=0.5, load_rate=0.5
        )

    def maximum(self, a: SsaValue, b: SsaValue) -> SsaValue:
        return a.apply("maximum", b) if a.lanes else super().maximum(a, b)

    def minimum(self, a: SsaValue, b: SsaValue) -> SsaValue:
        return a.apply("minimum", b) if a.lanes else super().minimum(a, b)

    def pause(self, code: FunctionBuilder) -> None:
        code.call("llvm.arm.hint", code.constant(_YIELD_HINT, "i32"))
