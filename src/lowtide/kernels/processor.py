"""What kernels need to know about a processor."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from lowtide.ir.types import INT8, INT16, UINT8, DType


@dataclass(frozen=True)
class Dot:
    """An instruction that adds `depth` products of activations and weights into each 32-bit lane."""

    name: str
    activation: DType
    weight: DType
    depth: int
    instructions: int = 1


VNNI = Dot("vpdpbusd", UINT8, INT8, 4)
# Not vpmaddubsw, which saturates.
PAIRS = Dot("vpmaddwd", INT16, INT16, 2, instructions=2)
SDOT = Dot("sdot", INT8, INT8, 4)
WIDENING = Dot("widening", INT16, INT16, 1)


@dataclass(frozen=True)
class Processor:
    """An LLVM target. Everything that shapes a kernel follows from its features."""

    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def key(self) -> str:
        return " ".join([self.triple, self.cpu, *sorted(self.features)])

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_avx512(self) -> bool:
        return {"avx512f", "avx512bw", "avx512vl", "avx512dq"} <= self.features

    @property
    def lanes(self) -> int:
        """How many float32 values a vector register holds."""
        return 16 if self.has_avx512 else 8 if "avx2" in self.features else 4

    @property
    def registers(self) -> int:
        return 32 if self.has_avx512 or self.is_arm else 16

    @property
    def pointer_registers(self) -> int:
        """How many rows of a tile can each have a pointer of their own."""
        return 20 if self.is_arm else 9

    @property
    def dot(self) -> Dot:
        if self.is_arm:
            return SDOT if "dotprod" in self.features else WIDENING
        if ("avx512vnni" if self.has_avx512 else "avxvnni") in self.features:
            return VNNI
        return PAIRS if "avx2" in self.features else WIDENING

    @property
    def private_cache(self) -> int:
        """Bytes of cache that a core of this class can count on having to itself."""
        return 1 << 20 if self.has_avx512 else 1 << 19

    def masks(self, itemsize: int) -> bool:
        """Whether it loads and stores part of a vector in one instruction."""
        return self.has_avx512 or ("avx2" in self.features and itemsize >= 4)

    def without(self, *prefixes: str) -> Processor:
        kept = frozenset(feature for feature in self.features if not feature.startswith(prefixes))
        return Processor(self.triple, "generic" if self.is_arm else "x86-64", kept)

    def __str__(self) -> str:
        vectors = "NEON" if self.is_arm else {16: "AVX-512", 8: "AVX2", 4: "SSE"}[self.lanes]
        return f"{self.cpu} ({vectors})"


@cache
def host_processor() -> Processor:
    import llvmlite.binding as llvm

    features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def avx2_processor() -> Processor:
    """This x86-64 machine, held to AVX2."""
    return host_processor().without("avx512", "avx10", "evex", "avxvnni", "amx")
