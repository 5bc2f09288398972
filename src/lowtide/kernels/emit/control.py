"""The kernels of branches and loops, which call the kernels of their bodies' stages.

Where threads share a loop, the first to arrive leads it. For each shared stage it posts an order to those that have
arrived by then, and waits for their parts. So it never waits for a thread that is elsewhere.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import cache
from typing import TypeAlias

from lowtide.ir.dims import lower_bound, usual
from lowtide.ir.memory import ceil_div
from lowtide.kernels.emit.atomics import atomic, atomic_load, atomic_store, wait_while
from lowtide.kernels.emit.faults import is_sound
from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.emit.text import KernelText
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.control import Body, GuardedPlan, LoopPlan
from lowtide.kernels.plan.stage import Stage
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.values import Index, Offset, SsaValue

_ENOUGH_GRANULES = 4  # for each thread, from which an axis is cut about evenly
_ENDED = -1  # in place of an order's number


Emitter: TypeAlias = Callable[[Stage, Processor], KernelText]


class _Team(IntEnum):
    """The words of a loop's team. Those that different threads write lie in different cache lines."""

    ARRIVED = 0
    PARTS_DONE = 8  # by the helpers, in all orders so far
    ORDER = 16  # its number, times `_MOST_MEMBERS`, plus how many threads it is for
    STAGE = 17
    STEP = 18


_MOST_MEMBERS = 1 << 16


def _pointer(kernel: Kernel, body: Body, view: View, step: Index) -> SsaValue:
    pointer, argument = kernel.pointer(body.outside(view)), body.argument(view)
    if not argument or not argument.direction:
        return pointer
    whole = argument.view
    cell = step if argument.direction > 0 else Offset(kernel.integer(whole.shape[0])) - 1 - step
    return kernel.address(pointer, cell, whole.strides[0] * whole.dtype.itemsize)


def _call(
    kernel: Kernel, emit: Emitter, body: Body, stage: Stage, spans: Mapping[str, tuple[Index, Index]], step: Index = 0
) -> None:
    """An axis without a span is done whole."""
    text = emit(stage, kernel.processor)
    bounds = [bound for axis in stage.work for bound in spans.get(axis.name, (0, axis.size))]
    words = [kernel.integer(word) for word in (*bounds, *text.sizes)]
    pointers = [_pointer(kernel, body, view, step) for view in text.operands]
    lists = kernel.stack(8 * len(words) + 8), kernel.stack(8 * len(pointers) + 8)
    for memory, values in zip(lists, (words, pointers), strict=True):
        for position, value in enumerate(values):
            kernel.statement(
                f"store {value}, {kernel.pure('ptr', 0, f'getelementptr {value.type}, {memory}, i64 {position}')}"
            )
    with kernel.when_below(0, stage.output.size, certain=lower_bound(stage.output.size) > 0):
        kernel.call_inner(text.body, text.declarations, lists, None)


def _is_set(kernel: Kernel, flag: View) -> SsaValue:
    return kernel.load(kernel.pointer(flag), "i8").differs(0)


def emit_guarded(kernel: Kernel, plan: GuardedPlan, emit: Emitter) -> None:
    (stage,), is_set = plan.body.stages, _is_set(kernel, plan.flag)
    with kernel.when(is_set if plan.wanted else ~is_set):
        _call(kernel, emit, plan.body, stage, {axis.name: kernel.span(axis.name) for axis in stage.work})


class _Loop:
    def __init__(self, kernel: Kernel, plan: LoopPlan, emit: Emitter) -> None:
        self.kernel, self.plan, self.emit = kernel, plan, cache(emit)  # the leader and its helpers call each stage
        bodies = [body for body in (plan.test, plan.step) if body]
        self.shared = {stage: body for body in bodies for stage in body.stages if stage in plan.shared}

    def word(self, word: _Team) -> SsaValue:
        return self.kernel.pointer(self.plan.team, int(word))

    def lead(self) -> None:
        kernel, plan = self.kernel, self.plan
        state = [kernel.integer(0)] * 3  # the step, the orders so far, and the parts that they gave to helpers
        with kernel.repeat(state) as again:
            if plan.test and plan.flag:
                self.run(plan.test, state)
                goes_on = _is_set(kernel, plan.flag) & is_sound(kernel)  # a fault's result might never end the loop
            else:
                goes_on = state[0] < kernel.integer(plan.steps or 0)
            with kernel.when(goes_on, state):
                self.run(plan.step, state)
                state[0] += 1
            again.append(goes_on)
        if self.shared:
            atomic_store(kernel, self.word(_Team.ORDER), kernel.integer(_ENDED))

    def run(self, body: Body, state: list[SsaValue]) -> None:
        for stage in body.stages:
            if stage in self.shared:
                self.share(stage, state)
            else:
                _call(self.kernel, self.emit, body, stage, {}, Offset(state[0]))

    def share(self, stage: Stage, state: list[SsaValue]) -> None:
        kernel = self.kernel
        members = atomic_load(kernel, self.word(_Team.ARRIVED))
        state[1] += 1
        state[2] += members - 1
        kernel.store(self.word(_Team.STAGE), kernel.integer(list(self.shared).index(stage)))
        kernel.store(self.word(_Team.STEP), state[0])
        atomic_store(kernel, self.word(_Team.ORDER), state[1] * _MOST_MEMBERS + members)
        self.do_part(stage, kernel.integer(0), members, state[0])
        wait_while(kernel, kernel.processor.isa, lambda: atomic_load(kernel, self.word(_Team.PARTS_DONE)) < state[2])

    def do_part(self, stage: Stage, member: SsaValue, members: SsaValue, step: SsaValue) -> None:
        kernel, enough = self.kernel, _ENOUGH_GRANULES * usual(self.kernel.stage.work[0].size)
        cuttable = [axis for axis in stage.axes.values() if not axis.is_whole]
        axis = max(cuttable, key=lambda axis: min(ceil_div(usual(axis.size), axis.granule), enough))
        granules = kernel.integer(ceil_div(axis.size, axis.granule))
        start, end = (Offset((granules * at + members - 1) / members) * axis.granule for at in (member, member + 1))
        end = kernel.smaller(end, axis.size)
        with kernel.when_below(start, end, certain=False):
            _call(kernel, self.emit, self.shared[stage], stage, {axis.name: (start, end)}, Offset(step))

    def help(self, member: SsaValue) -> None:
        kernel, seen = self.kernel, [self.kernel.integer(0)]
        with kernel.repeat(seen) as again:
            wait_while(
                kernel, kernel.processor.isa, lambda: atomic_load(kernel, self.word(_Team.ORDER)).equals(seen[0])
            )
            seen[0] = atomic_load(kernel, self.word(_Team.ORDER))
            members = seen[0] % _MOST_MEMBERS
            with kernel.when(member < members):
                wanted, step = (kernel.load(self.word(word), "i64") for word in (_Team.STAGE, _Team.STEP))
                for number, stage in enumerate(self.shared):
                    with kernel.when(wanted.equals(number)):
                        self.do_part(stage, member, members, step)
                atomic(kernel, "add", self.word(_Team.PARTS_DONE), 1)
            again.append(seen[0].differs(_ENDED))


def emit_loop(kernel: Kernel, plan: LoopPlan, emit: Emitter) -> None:
    loop = _Loop(kernel, plan, emit)
    if not plan.shared:
        loop.lead()
        return
    member = atomic(kernel, "add", loop.word(_Team.ARRIVED), 1)
    with kernel.when(member.equals(0)):
        loop.lead()
    with kernel.when(member > 0):
        loop.help(member)
