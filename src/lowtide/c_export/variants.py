"""Choosing among an object's variants, each for another processor, when it runs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from lowtide.kernels.machine.capabilities import ARM_CAPABILITIES, EAX, OSXSAVE, X86_CAPABILITIES, CpuidBit
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.builder import FunctionBuilder, byte_array
from lowtide.kernels.ssa.values import SsaValue

# A workspace remembers the choice as this plus the variant's number, since asking the processor can take microseconds.
_CHOSEN = 0x4C6F_7774_6964_0000

# LLVM takes assembly only for its own host, so these two are machine code, for the System V convention.
_CPUID = bytes.fromhex(
    "53 4989d0 89f8 89f1"  # push rbx; r8 = the third argument; eax = the first; ecx = the second
    "0fa2 418900 41895804 41894808 4189500c"  # cpuid; store eax, ebx, ecx and edx at r8
    "5b c3"  # pop rbx; return
)
_XCR0 = bytes.fromhex("31c9 0f01d0 c3")  # ecx = 0; xgetbv; return eax


def _machine_code(code: FunctionBuilder, name: str, content: bytes, *arguments: SsaValue) -> SsaValue:
    types = ", ".join(it.type for it in arguments)
    head = f"x86_64_sysvcc i32 @{name}({types}) naked noinline nounwind prologue {byte_array(content)}"
    code.declarations.add(f"define internal {head} {{ unreachable }}")
    return code.effect("i32", 0, f"call x86_64_sysvcc i32 @{name}({', '.join(map(str, arguments))})")


class _Probe:
    """Asks for each word once. All of its code lies on one path, so that every answer dominates its uses."""

    def __init__(self, code: FunctionBuilder) -> None:
        self.code = code
        self._leaf, self._saved, self._auxiliary = (
            cache(self._read_leaf),
            cache(self._read_saved),
            cache(self._read_auxiliary),
        )

    def _read_leaf(self, leaf: int, subleaf: int) -> list[SsaValue]:
        code, place = self.code, self.code.stack(16)
        _machine_code(code, "cpuid", _CPUID, code.constant(leaf, "i32"), code.constant(subleaf, "i32"), place)
        registers = [code.load(code.address(place, at, 4), "i32") for at in range(4)]
        if leaf == 0:
            return registers
        # A leaf past the last gives another's values.
        return [(self._leaf(0, 0)[EAX] >= leaf).select(register, 0) for register in registers]

    def _bit(self, bit: CpuidBit) -> SsaValue:
        return ((self._leaf(bit.leaf, bit.subleaf)[bit.register] >> bit.bit) & 1).differs(0)

    def _read_saved(self) -> SsaValue:
        saved = [self.code.constant(0, "i32")]
        with self.code.when(self._bit(OSXSAVE), saved):
            saved[0] = _machine_code(self.code, "xcr0", _XCR0)
        return saved[0]

    def _read_auxiliary(self, key: int) -> SsaValue:
        return self.code.intrinsic("getauxval", "i64", 0, [self.code.integer(key)])

    def has(self, feature: str) -> SsaValue:
        if bit := X86_CAPABILITIES.get(feature):
            return self._bit(bit) & (self._saved() & bit.saved).equals(bit.saved)
        key, mask = ARM_CAPABILITIES[feature]
        return (self._auxiliary(key) & mask).differs(0)


def can_be_asked_for(feature: str, triple: str) -> bool:
    return feature in X86_CAPABILITIES or (feature in ARM_CAPABILITIES and "-linux" in triple)


def chooser(processors: Sequence[Processor]) -> tuple[FunctionBuilder, SsaValue]:
    """`int64 choose(int64 *memory)` gives the last processor that this one is like. The first is taken for granted."""
    code = FunctionBuilder("ptr")
    chosen = [code.load(code.parameters[0], "i64") - _CHOSEN]
    with code.when(~chosen[0].below_unsigned(len(processors)), chosen):
        probe, chosen[0] = _Probe(code), code.integer(0)
        for number, processor in enumerate(processors[1:], 1):
            fits = code.constant(1, "i1")
            for feature in sorted(processor.features - processors[0].features):
                fits &= probe.has(feature)
            chosen[0] = fits.select(number, chosen[0])
        code.store(code.parameters[0], chosen[0] + _CHOSEN)
    return code, chosen[0]
