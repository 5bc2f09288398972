"""AArch64 with NEON, and its dot and matrix products where there are any."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from lowtide.ir.memory import ceil_div
from lowtide.ir.types import BFLOAT16, INT8, INT16, UINT8, DType
from lowtide.kernels.machine.capabilities import ARM_CAPABILITIES
from lowtide.kernels.machine.instruction_set import InstructionSet
from lowtide.kernels.machine.microkernel import Instruction, Microkernel, Sums
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import SsaValue

_YIELD_HINT = 1
_VECTOR_BYTES = 16
_SPLITTING = 3  # instructions that part 16 low bytes from their high ones
# Instruction schedulers for Arm start the next step's loads early, which takes registers.
_EARLY_LOADS = 4


def _pipelines(arithmetic: float, loads: float, latency: float = 4) -> MachineModel:
    """From the 128-bit multiply-adds and loads that a core starts in a cycle. Its caches keep pace with its loads."""
    server = MachineModel()
    return MachineModel(
        arithmetic_rate=arithmetic,
        load_rate=loads,
        multiply_add_latency=latency,
        transform_cycles=server.transform_cycles * server.arithmetic_rate / arithmetic,
        private_rate=min(loads * _VECTOR_BYTES, server.private_rate),
        shared_rate=min(loads * _VECTOR_BYTES, server.shared_rate),
    )


def _core(pipelines: MachineModel, nearest: int, ways: int, private: int, shared: int) -> MachineModel:
    """With caches of these sizes, in KiB."""
    return replace(
        pipelines,
        nearest_cache=nearest << 10,
        nearest_ways=ways,
        private_cache=private << 10,
        shared_cache=shared << 10,
    )


# The rates of the Neoverse cores, the A510 and the A57 are those of LLVM's scheduling models, and the other cores take
# their nearest relative's. The A53 and the A55 move 64 bits a cycle in each pipeline.
_LITTLE, _ONE_PIPE = _pipelines(1, 0.5), _pipelines(1, 1, latency=10)
_N1, _N2, _V1 = _pipelines(2, 2), _pipelines(2, 3), _pipelines(4, 3)
# A chip's maker chooses the sizes of the caches, and these are common choices. Where a cluster shares its second level,
# a core counts on a quarter. Nothing here is measured on Arm.
_MODELS = {
    "cortex-a35 cortex-a53": _core(_LITTLE, 32, 4, 128, 512),
    "cortex-a55": _core(_LITTLE, 32, 4, 128, 1024),
    "cortex-a510 cortex-a520": _core(_N1, 32, 4, 128, 1024),
    "cortex-a57": _core(_ONE_PIPE, 32, 2, 512, 2048),
    "cortex-a72": _core(_ONE_PIPE, 32, 2, 256, 1024),
    "cortex-a73": _core(_ONE_PIPE, 64, 16, 256, 1024),
    "cortex-a75": _core(_ONE_PIPE, 64, 16, 256, 2048),
    "cortex-a76 cortex-a77": _core(_N1, 64, 4, 256, 2048),
    "cortex-a78 cortex-a710 cortex-a715 cortex-a720 cortex-a725": _core(_N2, 64, 4, 256, 2048),
    "cortex-x1 cortex-x2 cortex-x3 cortex-x4 cortex-x925": _core(_V1, 64, 4, 512, 4096),
    "neoverse-n1": _core(_N1, 64, 4, 1024, 20 << 10),
    "neoverse-n2 neoverse-n3": _core(_N2, 64, 4, 1024, 20 << 10),
    "neoverse-v1 neoverse-v2 neoverse-v3": _core(_V1, 64, 4, 1024, 20 << 10),
    "apple-m1 apple-m2 apple-m3 apple-m4": _core(_V1, 128, 8, 3 << 10, 12 << 10),
}


def arm_features(triple: str) -> frozenset[str]:
    """This machine's. LLVM does not report the products; Linux does, if every core has them."""
    if "linux" in triple:
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
        return frozenset(["neon", *(name for name, (key, bit) in ARM_CAPABILITIES.items() if getauxval(key) & bit)])
    has_dot = "darwin" in triple or "macos" in triple  # every Mac with an Arm processor
    return frozenset(["neon", "dotprod"] if has_dot else ["neon"])


def _instruction(name: str, element: str, terms: int) -> Instruction:
    """Each operand is a register of this many `terms`. The weights go first, as only the last may be a lane."""

    def multiply_add(total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
        operands = [it.bitcast(element, terms) for it in (right, left)]
        return total.code.intrinsic(f"llvm.aarch64.neon.{name}", total.element, total.lanes, [total, *operands])

    return multiply_add


_DOT_OF_BYTES = _instruction("sdot.v4i32.v16i8", "i8", 16)
_DOT_OF_BFLOAT16 = _instruction("bfdot.v4f32.v8bf16", "bfloat", 8)
_MATRIX_OF_BYTES = _instruction("smmla.v4i32.v16i8", "i8", 16)
_MATRIX_OF_BFLOAT16 = _instruction("bfmmla", "bfloat", 8)


def _long_dot_of_bytes(total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
    """Without the instruction. Two products fit 16 bits, unless all four factors are -128."""
    code, halves = total.code, (range(8), range(8, 16))
    factors = [[it.bitcast("i8", 16).shuffle(None, [*half]) for it in (left, right)] for half in halves]
    products = [code.intrinsic("llvm.aarch64.neon.smull.v8i16", "i16", 8, pair) for pair in factors]
    pairs = code.intrinsic("llvm.aarch64.neon.addp.v8i16", "i16", 8, products)
    return total + code.intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", "i32", 4, [pairs])


class _ByLane(Microkernel):
    """NEON multiplies by a lane, so each row loads a vector of terms that lasts several steps."""

    prefetches_rows = False

    def fits(self, rows: int, vectors: int, *, evenly_spaced: bool) -> bool:
        sums, rights, lefts = rows * vectors, vectors, rows
        return sums + rights + lefts + _EARLY_LOADS <= self.registers and rows <= self.row_pointers

    def left_loads(self, rows: int) -> float:
        return rows / self.lanes

    def steps_at_once(self, *, consecutive: bool) -> int:
        return self.lanes if consecutive else 1

    def read_left(self, code: FunctionBuilder, row: SsaValue, step: int, steps: int) -> SsaValue:
        if steps == 1:
            return super().read_left(code, row, step, steps)
        return code.read(row, self.term_element, steps).shuffle(None, [step] * self.lanes)


class _ByHalves(_ByLane):
    """For activations of 16 bits. Their low bytes and their high ones each go through the dot product of bytes.

    The totals are those of the low bytes, then those of the high ones.
    """

    left_shift = -128  # which makes a low byte signed
    most_wide_terms = 1 << 15
    has_plain_lanes = False

    def fits(self, rows: int, vectors: int, *, evenly_spaced: bool) -> bool:
        return super().fits(2 * rows, vectors, evenly_spaced=evenly_spaced)

    def step_cycles(self, model: MachineModel, rows: int, vectors: int) -> float:
        splitting = rows * _SPLITTING / self.lanes / model.arithmetic_rate
        return super().step_cycles(model, 2 * rows, vectors) + splitting

    def start(self, code: FunctionBuilder, initial: list[SsaValue], rows: int) -> list[SsaValue]:
        return [*initial * rows, *[initial[0].like(0)] * (rows * len(initial))]

    def accumulate(
        self,
        code: FunctionBuilder,
        totals: list[SsaValue],
        rows: Sequence[SsaValue],
        rights: Sequence[SsaValue],
        step: int,
        steps: int,
    ) -> None:
        dots, terms = replace(self, left=INT8), steps * self.depth
        for number, (half, row) in enumerate(itertools.product((0, 1), rows)):
            halves = code.read(row, "i8", 2 * terms).shuffle(None, list(range(half, 2 * terms, 2)))
            signed = halves if half else halves ^ self.left_shift
            left = signed.bitcast("i32", steps).shuffle(None, [step] * self.lanes)
            for index, right in enumerate(rights, number * len(rights)):
                totals[index] = dots.multiply_add(totals[index], left, right)

    def finish(self, code: FunctionBuilder, state: list[SsaValue], rows: int, vectors: int) -> Sums:
        sums = [total.convert("sitofp", "float") for total in state]
        return [high.fma(256, low) for low, high in zip(sums, sums[rows * vectors :], strict=False)]


class _ByPairs(Microkernel):
    """A matrix instruction multiplies 8 bytes of two columns by 8 bytes of two rows, into a square of four sums.

    Until a tile is finished, the two vectors that two rows have in the same four columns hold two such squares.
    """

    prefetches_rows = False
    heights = range(2, 17, 2)
    has_plain_lanes = False

    def fits(self, rows: int, vectors: int, *, evenly_spaced: bool) -> bool:
        sums, lefts = rows * vectors, rows
        return rows in self.heights and sums + lefts + _EARLY_LOADS <= self.registers

    def step_cycles(self, model: MachineModel, rows: int, vectors: int) -> float:
        joins = rows // 2
        arithmetic = (rows * vectors * self.instructions + joins) / model.arithmetic_rate
        return max(arithmetic, (2 * vectors + joins) / model.load_rate, model.multiply_add_latency) + model.loop_cycles

    def lower_heights(self, rows: int) -> set[int]:
        """A lone row is its own pair."""
        return {2, 1}

    def steps_at_once(self, *, consecutive: bool) -> int:
        return 2 if consecutive else 1

    def start(self, code: FunctionBuilder, initial: list[SsaValue], rows: int) -> list[SsaValue]:
        squares = [vector.shuffle(None, [at, at, at + 1, at + 1]) for at in (0, 2) for vector in initial]
        return squares * ceil_div(rows, 2)

    def multiply_add(self, total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
        if self.instruction:
            return self.instruction(total, left, right)
        return self.add_products(total, left.shuffle(None, [0, 1, 0, 1]), right.shuffle(None, [0, 0, 1, 1]))

    def accumulate(
        self,
        code: FunctionBuilder,
        totals: list[SsaValue],
        rows: Sequence[SsaValue],
        rights: Sequence[SsaValue],
        step: int,
        steps: int,
    ) -> None:
        terms = [code.read(row, self.term_element, steps) for row in (*rows, *rows[: len(rows) % 2])]
        lefts = [
            upper.shuffle(lower, [step, steps + step]) for upper, lower in zip(terms[::2], terms[1::2], strict=True)
        ]
        for vector, right in enumerate(rights):
            for half in (0, 1):
                columns = right.shuffle(None, [2 * half, 2 * half + 1])
                for pair, left in enumerate(lefts):
                    index = (2 * pair + half) * len(rights) + vector
                    totals[index] = self.multiply_add(totals[index], left, columns)

    def finish(self, code: FunctionBuilder, state: list[SsaValue], rows: int, vectors: int) -> Sums:
        def sums(row: int, vector: int) -> SsaValue:
            first = row // 2 * 2 * vectors + vector
            return state[first].shuffle(state[first + vectors], [*range(row % 2, 2 * self.lanes, 2)])

        return [sums(row, vector) for row in range(rows) for vector in range(vectors)]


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
        return next((model for names, model in _MODELS.items() if cpu in names.split()), MachineModel())

    @cached_property
    def float_microkernel(self) -> Microkernel:
        return _ByLane(self.lanes, self.registers, self.row_pointers)

    @cached_property
    def integer_microkernel(self) -> Microkernel:
        if "dotprod" in self.features:
            return replace(self.float_microkernel, left=INT8, right=INT8, depth=4, instruction=_DOT_OF_BYTES)
        return super().integer_microkernel

    def packed_microkernel(self, bits: int) -> Microkernel:
        if "dotprod" in self.features:
            return self.integer_microkernel
        return Microkernel(self.lanes, self.registers, self.row_pointers, INT8, INT8, 4, _long_dot_of_bytes, 4)

    def other_microkernels(self, cpu: str) -> list[Microkernel]:
        found: list[Microkernel] = []
        if "dotprod" in self.features:
            found.append(_ByHalves(self.lanes, self.registers, self.row_pointers, INT16, INT8, 4, _DOT_OF_BYTES))
        # Apple's cores gain nothing from the rest, and a virtual machine on one reports no processor.
        if cpu == self.baseline or cpu.startswith("apple"):
            return found
        pairs = _ByPairs(self.lanes, self.registers, self.row_pointers)
        if self.features >= {"dotprod", "i8mm"}:
            found.append(replace(pairs, left=INT8, right=INT8, depth=8, instruction=_MATRIX_OF_BYTES))
        if "bf16" in self.features:
            for kind, depth, dot in ((self.float_microkernel, 2, _DOT_OF_BFLOAT16), (pairs, 4, _MATRIX_OF_BFLOAT16)):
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
