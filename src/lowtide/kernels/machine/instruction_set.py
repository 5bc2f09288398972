"""What an instruction set tells the generator. Nothing outside its own module asks which one it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from lowtide.ir.types import INT16, DType
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import SsaValue


class InstructionSet:
    """An architecture with some of its features. The methods are right on any target of LLVM's; override for speed."""

    architectures: ClassVar[tuple[str, ...]]  # the first parts of its triples
    baseline: ClassVar[str]  # LLVM's name for a processor without extensions
    # The processors that can be named, by the features that they share. The first is the default.
    named: ClassVar[dict[str, str]]
    abi_features: ClassVar[tuple[str, ...]] = ()
    optimization_level: ClassVar[int] = 2  # of LLVM's code generator
    # The features of a unit with registers of its own, which a process may use only once it has asked the system.
    matrix_unit: ClassVar[frozenset[str]] = frozenset()

    name: str
    lanes: int  # float32 values in a vector register
    registers: int  # for vectors
    row_pointers = 9  # general registers left for the rows of a tile
    converts_halves = False
    repeated_lanes: Sequence[int] = ()  # how many neighbouring lanes a load can repeat across a vector, if not one
    table_entries = 0  # how many floats one instruction can choose among
    depthwise_outputs = 16  # the most that one tile of a depthwise convolution sums at once

    def __init__(self, features: frozenset[str]) -> None:
        self.features = features

    @staticmethod
    def host_features(triple: str) -> frozenset[str]:
        """Those of this machine that are safe to use."""
        return frozenset()

    def model(self, cpu: str) -> MachineModel:
        return MachineModel()

    def hints(self, cpu: str) -> Sequence[str]:
        """LLVM's features that only steer its choice of instructions."""
        return ()

    @cached_property
    def float_microkernel(self) -> Microkernel:
        return Microkernel(self.lanes, self.registers, self.row_pointers)

    @cached_property
    def integer_microkernel(self) -> Microkernel:
        return replace(self.float_microkernel, left=INT16, right=INT16)

    def packed_microkernel(self, bits: int) -> Microkernel:
        """For 32 terms at a time, of activations from -127 to 127 and weights of `bits`. Floats, if those are quicker.

        If it takes an unsigned operand, that is the weights.
        """
        return self.integer_microkernel if self.integer_microkernel.depth > 1 else self.float_microkernel

    def other_microkernels(self, cpu: str) -> list[Microkernel]:
        """Those that beat the two above on some products. A layer takes the cheapest that suits its operands."""
        return []

    def to_bfloat16(self, x: SsaValue) -> SsaValue | None:
        """The bits of the nearest bfloat16 values, if one instruction gives them. It may flush subnormals to zero."""
        return None

    def to_bytes(self, values: Sequence[SsaValue], dtype: DType) -> SsaValue | None:
        """Up to four vectors of floats, rounded half to even and saturated, as the first bytes of a register.

        None if that is no quicker than narrowing each alone. No value is NaN.
        """
        return None

    def look_up(self, table: Sequence[float], index: SsaValue) -> SsaValue:
        """In each lane, the entry that the low bits of its index name. The table has `table_entries`."""
        raise NotImplementedError

    def masks(self, itemsize: int, *, stores: bool) -> bool:
        """Whether it loads, or else stores, part of a vector in one quick instruction."""
        return False

    def maximum(self, a: SsaValue, b: SsaValue) -> SsaValue:
        """Of floats. NaN wins, here and in the next three. `b` is not tested, so it suits a running result."""
        return a.equals(a).select((a > b).select(a, b), a)

    def minimum(self, a: SsaValue, b: SsaValue) -> SsaValue:
        return a.equals(a).select((a < b).select(a, b), a)

    def at_least(self, x: SsaValue, low: float) -> SsaValue:
        return (x < low).select(low, x)

    def at_most(self, x: SsaValue, high: float) -> SsaValue:
        return (x > high).select(high, x)

    def pause(self, code: FunctionBuilder) -> None:
        """Tell the core that it is spinning."""
