"""A processor: an instruction set with its features, and a machine model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property

from lowtide.errors import LowtideError
from lowtide.forking import delaying_fork
from lowtide.ir.types import BFLOAT16
from lowtide.kernels.machine.instruction_set import InstructionSet
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.machine.neon import Neon
from lowtide.kernels.machine.neon32 import Neon32
from lowtide.kernels.machine.x86 import X86

INSTRUCTION_SETS: list[type[InstructionSet]] = [X86, Neon, Neon32]


def instruction_set_of(triple: str) -> type[InstructionSet] | None:
    architecture = triple.partition("-")[0]
    return next((kind for kind in INSTRUCTION_SETS if architecture in kind.architectures), None)


@dataclass(frozen=True)
class Processor:
    """An LLVM target.

    Code uses no instruction beyond the architecture's baseline, the features and what those imply. `cpu` only tunes it.
    With `expands`, products go without their dot and matrix instructions, and do the same in plain vectors.
    """

    triple: str
    cpu: str
    features: frozenset[str]
    expands: bool = False

    @property
    def key(self) -> str:
        return " ".join([self.triple, self.cpu, *sorted(self.features), *["expanded"] * self.expands])

    @cached_property
    def isa(self) -> InstructionSet:
        kind = instruction_set_of(self.triple)
        assert kind
        return kind(self.features)

    @cached_property
    def model(self) -> MachineModel:
        return self.isa.model(self.cpu)

    @cached_property
    def microkernels(self) -> list[Microkernel]:
        """The plainest come first, and win a tie."""
        floats, integers = self.isa.float_microkernel, self.isa.integer_microkernel
        found = [floats, replace(floats, right=BFLOAT16), integers, *self.isa.other_microkernels(self.cpu)]
        return list(dict.fromkeys(microkernel.expanded() if self.expands else microkernel for microkernel in found))

    def without(self, *prefixes: str) -> Processor:
        kept = frozenset(feature for feature in self.features if not feature.startswith(prefixes))
        return Processor(self.triple, self.isa.baseline, kept)

    def without_matrix_unit(self) -> Processor:
        return replace(self, features=self.features - self.isa.matrix_unit)

    def __str__(self) -> str:
        return f"{self.cpu} ({self.isa.name})"


@cache
@delaying_fork()
def host_processor() -> Processor:
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    kind = instruction_set_of(triple)
    if kind is None:
        known = " or ".join(it.architectures[0] for it in INSTRUCTION_SETS)
        raise LowtideError(f"the cpu target has no kernels for {triple}: run it on {known}")
    return Processor(triple, llvm.get_host_cpu_name(), kind.host_features(triple))


def avx2_processor() -> Processor:
    """This x86-64 machine, held to AVX2."""
    return host_processor().without("avx512", "avxvnni", "gfni", "amx")
