"""x86-64: SSE, AVX2 and AVX-512, with their dot products and AMX."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from lowtide.ir.types import BFLOAT16, INT8, INT16, UINT8, DType
from lowtide.kernels.machine.amx import ROW_BYTES, TileMicrokernel, request_tiles
from lowtide.kernels.machine.instruction_set import InstructionSet
from lowtide.kernels.machine.microkernel import LongSums, Microkernel
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.machine.pairs import PairedMicrokernel
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import SsaValue

AVX512 = "avx512f avx512bw avx512dq avx512vl"
AMX = "amx-tile amx-int8 amx-bf16"
# The x86 features that kernels gain from, each after those that LLVM would switch on along with it.
_PREREQUISITES = {
    "bmi": "",
    "bmi2": "",
    "gfni": "",
    "sse3 ssse3": "",
    "sse4.1": "ssse3",
    "sse4.2": "sse4.1",
    "avx": "sse4.2",
    "f16c": "avx",
    "fma": "avx",
    "avx2": "avx",
    "avxvnni": "avx2",
    AVX512: "avx2 fma f16c",
    "avx512vnni": AVX512,
    "avx512vbmi": AVX512,
    "avx512vbmi2": AVX512,
    "avx512bf16": AVX512,
    AMX: "avx512vnni avx512bf16",
}
_V3 = "avx2 fma f16c bmi bmi2"
_V4 = f"{_V3} {AVX512}"
_ICE_LAKE = f"{_V4} avx512vnni avx512vbmi avx512vbmi2 gfni"
_CURRENT_ROUNDING = 4
_BEYOND_BYTES = 256
_PAIR_INSTRUCTIONS = 4 / 3  # a multiplication and an addition on three ports, where multiply-adds have two


def x86_features(reported: Set[str]) -> frozenset[str]:
    """Those that are safe to use. A hypervisor may hide one feature, and leave others that imply it."""
    usable: set[str] = set()
    for names, prerequisites in _PREREQUISITES.items():
        if reported >= set(names.split()) and usable.issuperset(prerequisites.split()):
            usable.update(names.split())
    return frozenset(usable)


def _dot_of_bytes(total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
    operands = [it.bitcast("i8", total.lanes * 4) for it in (left, right)]
    return total.code.intrinsic(f"llvm.x86.avx512.vpdpbusd.{total.lanes * 32}", "i32", total.lanes, [total, *operands])


def _pair_sums(a: SsaValue, b: SsaValue) -> SsaValue:
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[a.lanes]
    return a.code.intrinsic(f"llvm.x86.{name}", "i32", a.lanes, [it.bitcast("i16", a.lanes * 2) for it in (a, b)])


def _dot_of_pairs(total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
    """Not `vpmaddubsw`, which saturates."""
    return total + _pair_sums(left, right)


class _ShortSums(Microkernel):
    """For unsigned weights of 4 bits. Each half of a lane has its own sum, which 16 products cannot overflow."""

    def start(self, code: FunctionBuilder, initial: list[SsaValue], rows: int) -> list[SsaValue]:
        return [code.constant(0, "i16", self.lanes * 2)] * (len(initial) * rows) + initial * rows

    def multiply_add(self, total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
        name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[self.lanes]
        operands = [it.bitcast("i8", self.lanes * 4) for it in (left, right)]
        return total + total.code.intrinsic(f"llvm.x86.{name}", "i16", total.lanes, operands)

    def finish(self, code: FunctionBuilder, state: list[SsaValue], rows: int, vectors: int) -> list[SsaValue]:
        ones, count = code.constant(0x10001, "i32", self.lanes), rows * vectors
        halves = (total.bitcast("i32", self.lanes) for total in state[:count])
        return [initial + _pair_sums(it, ones) for it, initial in zip(halves, state[count:], strict=True)]


def _dot_of_words(total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
    operands = [it.bitcast("i16", total.lanes * 2) for it in (left, right)]
    return total.code.intrinsic(f"llvm.x86.avx512.vpdpwssd.{total.lanes * 32}", "i32", total.lanes, [total, *operands])


def _dot_of_bfloat16(total: SsaValue, left: SsaValue, right: SsaValue) -> SsaValue:
    operands = [it.bitcast("bfloat", total.lanes * 2) for it in (left, right)]
    return total.code.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", "float", total.lanes, [total, *operands])


def _nearest_integers(x: SsaValue) -> SsaValue:
    code = x.code
    if x.lanes == 8:
        return code.intrinsic("llvm.x86.avx.cvt.ps2dq.256", "i32", x.lanes, [x])
    options = [code.constant(0, "i32", x.lanes), code.constant(-1, "i16"), code.constant(_CURRENT_ROUNDING, "i32")]
    return code.intrinsic("llvm.x86.avx512.mask.cvtps2dq.512", "i32", x.lanes, [x, *options])


class X86(InstructionSet):
    architectures = ("x86_64",)
    baseline = "x86-64"
    optimization_level = 1  # quicker to compile, and these cores reorder instructions themselves
    named: ClassVar = {
        _V3: "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3",
        f"{_V3} avxvnni": "alderlake raptorlake meteorlake arrowlake gracemont sierraforest",
        _V4: "x86-64-v4 skylake-avx512",
        f"{_V4} avx512vnni": "cascadelake cooperlake",
        _ICE_LAKE: "icelake-client icelake-server tigerlake rocketlake",
        # Not AMX, which a program may use only once it has asked the system.
        f"{_ICE_LAKE} avx512bf16": "sapphirerapids emeraldrapids graniterapids znver4 znver5",
        "sse4.2": "x86-64-v2 goldmont tremont",
    }
    matrix_unit = frozenset(AMX.split())

    def __init__(self, features: frozenset[str]) -> None:
        super().__init__(features)
        self._has_avx512 = features.issuperset(AVX512.split())
        self._has_vnni = ("avx512vnni" if self._has_avx512 else "avxvnni") in features
        self.converts_halves = "f16c" in features
        self.repeated_lanes = (2, 4) if "avx2" in features else ()
        if self._has_avx512:
            self.name, self.lanes, self.registers = "AVX-512", 16, 32
            self.table_entries = 2 * self.lanes
        elif "avx2" in features:
            self.name, self.lanes, self.registers = "AVX2", 8, 16
        else:
            self.name, self.lanes, self.registers = "SSE", 4, 16

    @staticmethod
    def host_features(triple: str) -> frozenset[str]:
        import llvmlite.binding as llvm

        features = x86_features({name for name, present in llvm.get_host_cpu_features().items() if present})
        return features if "amx-tile" in features and request_tiles(triple) else features - X86.matrix_unit

    def model(self, cpu: str) -> MachineModel:
        # With narrower vectors, a tile of four rows wants its weights no faster than they come.
        model = MachineModel(private_cache=1 << 20) if self._has_avx512 else MachineModel(short_tile_rows=4)
        if cpu != "znver5":
            return model
        # Alone, a Zen 5 core reads 10 bytes of memory a cycle. Others take their share of that.
        return replace(model, prefetched_rate=6, pairs_products=True, skipping_bytes=(36 << 10) * self._has_avx512)

    @cached_property
    def float_microkernel(self) -> Microkernel:
        """Without a fused multiply-add, each product needs a register until it is added."""
        instructions = 1 if "fma" in self.features else _PAIR_INSTRUCTIONS
        return Microkernel(self.lanes, self.registers, self.row_pointers, instructions=instructions)

    @cached_property
    def integer_microkernel(self) -> Microkernel:
        floats = self.float_microkernel
        if self._has_vnni:
            return replace(floats, left=UINT8, right=INT8, depth=4, instruction=_dot_of_bytes)
        return self._of_words(Microkernel)

    def packed_microkernel(self, bits: int) -> Microkernel:
        if self._has_vnni:
            return self.integer_microkernel
        if bits == 4 and "ssse3" in self.features:
            return _ShortSums(self.lanes, self.registers, self.row_pointers, UINT8, INT8, 4, None, _PAIR_INSTRUCTIONS)
        return self._of_words(Microkernel)

    def _of_words(self, kind: type[Microkernel]) -> Microkernel:
        dot, instructions = (_dot_of_words, 1) if self._has_vnni else (_dot_of_pairs, _PAIR_INSTRUCTIONS)
        return kind(self.lanes, self.registers, self.row_pointers, INT16, INT16, 2, dot, instructions)

    def other_microkernels(self, cpu: str) -> list[Microkernel]:
        found = [self._of_words(Microkernel), self._of_words(LongSums)]
        # Intel's cores take longer over this dot product than over two multiply-adds.
        if "avx512bf16" in self.features and cpu.startswith("znver"):
            floats = self.float_microkernel
            found.append(replace(floats, left=BFLOAT16, right=BFLOAT16, depth=2, instruction=_dot_of_bfloat16))
        # With AVX2's few registers, a tile would wait for its loads instead.
        if self._has_avx512 and self.model(cpu).pairs_products:
            found.append(PairedMicrokernel(self.lanes, self.registers, self.row_pointers))
        if "amx-tile" in self.features:
            for left, right, dot in ((UINT8, INT8, _dot_of_bytes), (BFLOAT16, BFLOAT16, _dot_of_bfloat16)):
                depth = ROW_BYTES // left.itemsize
                found.append(TileMicrokernel(self.lanes, self.registers, self.row_pointers, left, right, depth, dot))
        return found

    def to_bfloat16(self, x: SsaValue) -> SsaValue | None:
        if "avx512bf16" not in self.features or x.lanes != self.lanes:
            return None
        return x.code.intrinsic("llvm.x86.avx512bf16.cvtneps2bf16.512", "bfloat", x.lanes, [x]).bitcast("i16")

    def to_bytes(self, values: Sequence[SsaValue], dtype: DType) -> SsaValue | None:
        if len(values) == 1 or "avx2" not in self.features:
            return None
        code, lanes = values[0].code, self.lanes
        family, suffix = ("avx512", ".512") if self._has_avx512 else ("avx2", "")

        def packed(name: str, element: str, a: SsaValue, b: SsaValue) -> SsaValue:
            return code.intrinsic(f"llvm.x86.{family}.{name}{suffix}", element, 2 * a.lanes, [a, b])

        # A float beyond an int32 would become the most negative one.
        whole = [_nearest_integers(self.at_most(value, _BEYOND_BYTES)) for value in values]
        words = [
            packed("packssdw", "i16", whole[at], whole[min(at + 1, len(whole) - 1)]) for at in range(0, len(whole), 2)
        ]
        quarters = packed("packuswb" if dtype == UINT8 else "packsswb", "i8", words[0], words[-1]).bitcast("i32", lanes)
        # Packing keeps within blocks of 16 bytes, each of which now has four bytes of every vector.
        blocks = lanes // 4
        return quarters.shuffle(None, [at % blocks * 4 + at // blocks for at in range(lanes)]).bitcast("i8", 4 * lanes)

    def look_up(self, table: Sequence[float], index: SsaValue) -> SsaValue:
        code = index.code
        assert isinstance(code, FunctionBuilder)
        first, second = (code.vector(half, "float") for half in (table[: self.lanes], table[self.lanes :]))
        return code.intrinsic("llvm.x86.avx512.vpermi2var.ps.512", "float", self.lanes, [first, index, second])

    def masks(self, itemsize: int, *, stores: bool) -> bool:
        # AVX2's masked store takes Zen 3 twelve cycles.
        return self._has_avx512 or ("avx2" in self.features and itemsize >= 4 and not stores)

    def pause(self, code: FunctionBuilder) -> None:
        code.call("llvm.x86.sse2.pause")
