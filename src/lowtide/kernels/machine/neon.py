"""AArch64 with NEON, and its dot and matrix products where there are any."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from lowtide.ir.types import BFLOAT16, INT8, INT16, UINT8, DType
from lowtide.kernels.machine.arm_cores import arm_model
from lowtide.kernels.machine.capabilities import ARM_CAPABILITIES
from lowtide.kernels.machine.instruction_set import InstructionSet
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.machine.neon_products import (
    DOT_OF_BFLOAT16,
    DOT_OF_BYTES,
    MATRIX_OF_BFLOAT16,
    MATRIX_OF_BYTES,
    ByHalves,
    ByLane,
    ByPairs,
    long_dot_of_bytes,
)
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import SsaValue

_YIELD_HINT = 1


def arm_features(triple: str) -> frozenset[str]:
    """This machine's. LLVM does not report the products; Linux does, if every core has them."""
    if "linux" in triple:
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
        return frozenset(["neon", *(name for name, (key, bit) in ARM_CAPABILITIES.items() if getauxval(key) & bit)])
    has_dot = "darwin" in triple or "macos" in triple  # every Mac with an Arm processor
    return frozenset(["neon", "dotprod"] if has_dot else ["neon"])


class Neon(InstructionSet):
    architectures = ("aarch64", "arm64")
    baseline = "generic"
    named: ClassVar = {
        "neon": "generic cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73",
        "neon dotprod": "cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-x1 neoverse-n1 "
        "apple-m1 apple-m2 apple-m3",
        "neon dotprod i8mm bf16": "cortex-a510 cortex-a520 cortex-a710 cortex-a715 cortex-a720 cortex-x2 cortex-x3 "
        "neoverse-n2 neoverse-v1 neoverse-v2",
    }
    # Android, Apple and Windows keep x18 for themselves, and an object for Linux may be linked into an Android program.
    abi_features = ("reserve-x18",)

    name = "NEON"
    lanes = 4
    registers = 32
    row_pointers = 20
    converts_halves = True
    depthwise_outputs = 8

    host_features = staticmethod(arm_features)

    def model(self, cpu: str) -> MachineModel:
        return arm_model(cpu)

    def hints(self, cpu: str) -> Sequence[str]:
        """A core that runs in order can do arithmetic between two loads, and waits through a load of two vectors."""
        return ["slow-paired-128"] if self.model(cpu).load_rate < 1 else []

    @cached_property
    def float_microkernel(self) -> Microkernel:
        return ByLane(self.lanes, self.registers, self.row_pointers)

    @cached_property
    def integer_microkernel(self) -> Microkernel:
        if "dotprod" in self.features:
            return replace(self.float_microkernel, left=INT8, right=INT8, depth=4, instruction=DOT_OF_BYTES)
        return super().integer_microkernel

    def packed_microkernel(self, bits: int) -> Microkernel:
        if "dotprod" in self.features:
            return self.integer_microkernel
        return Microkernel(self.lanes, self.registers, self.row_pointers, INT8, INT8, 4, long_dot_of_bytes, 4)

    def other_microkernels(self, cpu: str) -> list[Microkernel]:
        found: list[Microkernel] = []
        if "dotprod" in self.features:
            found.append(ByHalves(self.lanes, self.registers, self.row_pointers, INT16, INT8, 4, DOT_OF_BYTES))
        # Apple's cores gain nothing from the rest, and a virtual machine on one reports no processor.
        if cpu == self.baseline or cpu.startswith("apple"):
            return found
        pairs = ByPairs(self.lanes, self.registers, self.row_pointers)
        if self.features >= {"dotprod", "i8mm"}:
            found.append(replace(pairs, left=INT8, right=INT8, depth=8, instruction=MATRIX_OF_BYTES))
        if "bf16" in self.features:
            for kind, depth, dot in ((self.float_microkernel, 2, DOT_OF_BFLOAT16), (pairs, 4, MATRIX_OF_BFLOAT16)):
                found.append(replace(kind, left=BFLOAT16, right=BFLOAT16, depth=depth, instruction=dot))
        return found

    def to_bfloat16(self, x: SsaValue) -> SsaValue | None:
        return x.convert("fptrunc", "bfloat").bitcast("i16") if "bf16" in self.features else None

    def to_bytes(self, values: Sequence[SsaValue], dtype: DType) -> SsaValue | None:
        code = values[0].code

        def narrowed(name: str, element: str, parts: Sequence[SsaValue]) -> SsaValue:
            """One or two registers in one."""
            lanes = parts[0].lanes
            halves = [
                code.intrinsic(f"llvm.aarch64.neon.{name}.v{lanes}{element}", element, lanes, [it]) for it in parts
            ]
            picks = [at if at < lanes * len(parts) else None for at in range(2 * lanes)]
            return halves[0].shuffle(halves[-1], picks)

        whole = [code.intrinsic("llvm.aarch64.neon.fcvtns.v4i32.v4f32", "i32", self.lanes, [it]) for it in values]
        words = [narrowed("sqxtn", "i16", whole[at : at + 2]) for at in range(0, len(whole), 2)]
        return narrowed("sqxtun" if dtype == UINT8 else "sqxtn", "i8", words)

    def maximum(self, a: SsaValue, b: SsaValue) -> SsaValue:
        return a.apply("maximum", b)

    def minimum(self, a: SsaValue, b: SsaValue) -> SsaValue:
        return a.apply("minimum", b)

    def at_least(self, x: SsaValue, low: float) -> SsaValue:
        return x.apply("maximum", low)

    def at_most(self, x: SsaValue, high: float) -> SsaValue:
        return x.apply("minimum", high)

    def pause(self, code: FunctionBuilder) -> None:
        code.call("llvm.aarch64.hint", code.constant(_YIELD_HINT, "i32"))
