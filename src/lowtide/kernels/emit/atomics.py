"""64-bit words that threads share, and waiting for one to change."""

from __future__ import annotations

from collections.abc import Callable

from lowtide.kernels.machine.instruction_set import InstructionSet
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import Index, SsaValue

_SPINS_BEFORE_YIELD = 2_000


def atomic_load(code: FunctionBuilder, pointer: SsaValue, element: str = "i64") -> SsaValue:
    return code.effect(element, 0, f"load atomic {element}, {pointer} seq_cst, align 8")


def atomic_store(code: FunctionBuilder, pointer: SsaValue, value: SsaValue) -> None:
    code.statement(f"store atomic {value}, {pointer} seq_cst, align 8")


def atomic(code: FunctionBuilder, operation: str, pointer: SsaValue, value: Index) -> SsaValue:
    """It gives the earlier value."""
    return code.effect("i64", 0, f"atomicrmw {operation} {pointer}, {code.integer(value)} seq_cst")


def wait_while(code: FunctionBuilder, isa: InstructionSet, condition: Callable[[], SsaValue]) -> None:
    """Spin, and give way once that has gone on for long: the thread awaited may want this core."""
    with code.when(condition()):
        spins = [code.integer(0)]
        with code.repeat(spins) as again:
            isa.pause(code)
            with code.when(spins[0] > _SPINS_BEFORE_YIELD):
                code.call("sched_yield", result="i32")
            spins[0] += 1
            again.append(condition())
