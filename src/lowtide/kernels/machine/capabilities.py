"""Where a running program finds out whether its processor has a feature."""

from __future__ import annotations

from typing import NamedTuple

# The key for `getauxval`, and the bit. From Linux's elf.h and arm64 asm/hwcap.h.
_AT_HWCAP, _AT_HWCAP2 = 16, 26
ARM_CAPABILITIES = {"dotprod": (_AT_HWCAP, 1 << 20), "i8mm": (_AT_HWCAP2, 1 << 13), "bf16": (_AT_HWCAP2, 1 << 14)}

EAX, EBX, ECX, EDX = range(4)
_YMM, _ZMM = 0b110, 0b11100110


class CpuidBit(NamedTuple):
    """`saved` has the bits of XCR0 for the registers that the system must preserve too."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    saved: int = 0


# From Intel's manual, under CPUID.
OSXSAVE = CpuidBit(1, 0, ECX, 27)
X86_CAPABILITIES = {
    "sse4.2": CpuidBit(1, 0, ECX, 20),
    "fma": CpuidBit(1, 0, ECX, 12, _YMM),
    "f16c": CpuidBit(1, 0, ECX, 29, _YMM),
    "bmi": CpuidBit(7, 0, EBX, 3),
    "avx2": CpuidBit(7, 0, EBX, 5, _YMM),
    "bmi2": CpuidBit(7, 0, EBX, 8),
    "avx512f": CpuidBit(7, 0, EBX, 16, _ZMM),
    "avx512dq": CpuidBit(7, 0, EBX, 17, _ZMM),
    "avx512bw": CpuidBit(7, 0, EBX, 30, _ZMM),
    "avx512vl": CpuidBit(7, 0, EBX, 31, _ZMM),
    "avx512vbmi": CpuidBit(7, 0, ECX, 1, _ZMM),
    "avx512vbmi2": CpuidBit(7, 0, ECX, 6, _ZMM),
    "gfni": CpuidBit(7, 0, ECX, 8),
    "avx512vnni": CpuidBit(7, 0, ECX, 11, _ZMM),
    "avxvnni": CpuidBit(7, 1, EAX, 4, _YMM),
    "avx512bf16": CpuidBit(7, 1, EAX, 5, _ZMM),
}
