"""The phases in order: from a method's graph to the text of its entry, its kernels and its constants."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lowtide.ir import Graph
from lowtide.ir.dims import static
from lowtide.ir.memory import align
from lowtide.kernels.abi import Region
from lowtide.kernels.place.views import Buffer, View
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import WORD, Code
from lowtide.micro.emit.cellwise import emit_copy, emit_map, emit_put, emit_take
from lowtide.micro.emit.depthwise import emit_depthwise
from lowtide.micro.emit.direct import emit_direct_filter, emit_matmul
from lowtide.micro.emit.kernel import Functions, Kernel
from lowtide.micro.emit.lines import emit_cumulate, emit_normalize, emit_softmax
from lowtide.micro.emit.npu import emit_npu
from lowtide.micro.emit.pools import emit_pool
from lowtide.micro.emit.positions import emit_extreme, emit_pool_indices, emit_sort
from lowtide.micro.emit.products import emit_product
from lowtide.micro.machine.dsp import Dsp
from lowtide.micro.plan import stages
from lowtide.micro.plan.placer import plan_stages
from lowtide.micro.schedule import Schedule, Step, arena_alignment, schedule_stages

NPU_SECTION = ".rodata.ethosu"  # so that a linker script can put it where the NPU reads
_OVERREAD = 32  # bytes past a constant that a kernel may load and not use
_STAGE_BITS = 8  # of a call in a chain's table, below its row
_Pointers = Callable[[View | Region], SsaValue]
_EMITTERS: dict[type, Callable[[Kernel, Any], None]] = {
    stages.Map: emit_map,
    stages.Copy: emit_copy,
    stages.Take: emit_take,
    stages.Put: emit_put,
    stages.Depthwise: emit_depthwise,
    stages.Product: emit_product,
    stages.DirectFilter: emit_direct_filter,
    stages.MatMul: emit_matmul,
    stages.Pool: emit_pool,
    stages.Normalize: emit_normalize,
    stages.Softmax: emit_softmax,
    stages.Cumulate: emit_cumulate,
    stages.Extreme: emit_extreme,
    stages.Sort: emit_sort,
    stages.PoolIndices: emit_pool_indices,
    stages.Npu: emit_npu,
}


class Flash:
    """Constants under one symbol. Equal ones are stored once."""

    def __init__(self, symbol: str, alignment: int, section: str | None = None) -> None:
        self.symbol, self.alignment, self.section = symbol, alignment, section
        self._offsets: dict[bytes, int] = {}
        self._size = 0

    def add(self, code: Code, values: np.ndarray) -> SsaValue:
        """Gives their address."""
        content = values.tobytes()
        if content not in self._offsets:
            self._offsets[content], self._size = self._size, self._size + align(len(content), self.alignment)
        return code.at(code.symbol(self.symbol), self._offsets[content])

    @property
    def is_used(self) -> bool:
        return bool(self._offsets)

    def contents(self) -> bytes:
        padded = [content.ljust(align(len(content), self.alignment), b"\0") for content in self._offsets]
        return b"".join(padded) + bytes(_OVERREAD) if padded else b""


@dataclass(frozen=True)
class Entry:
    """`code` takes the inputs, the outputs and the workspace."""

    code: Code
    workspace_bytes: int
    schedule: Schedule


class Generator:
    """The workspace has the status, then what the caller reserves, such as state, and then the arena."""

    def __init__(self, isa: Dsp, reserved: int = WORD, workspace_limit: int | None = None) -> None:
        self.isa, self.reserved, self.workspace_limit = isa, reserved, workspace_limit
        self.functions, self.flash = Functions(), Flash("weights", WORD)
        self.npu_flash = Flash("npu_weights", stages.CACHE_LINE, NPU_SECTION)

    def entry(self, graph: Graph, state_offsets: Sequence[int] = ()) -> Entry:
        """The graph's last inputs are state, at these places in the workspace."""
        planned = plan_stages(graph, self.isa)
        reserved = align(self.reserved, arena_alignment(planned))
        schedule = schedule_stages(planned, self.workspace_limit, reserved)
        code = Code("ptr", "ptr", "ptr")
        inputs, outputs, workspace = code.parameters
        code.put(workspace, code.number(0), WORD)

        def listed(array: SsaValue, count: int) -> list[SsaValue]:
            return [code.get(code.pointer_at(array, index), "ptr", align=WORD) for index in range(count)]

        arguments = listed(inputs, len(graph.inputs) - len(state_offsets))
        arguments += [code.at(workspace, offset) for offset in state_offsets]
        arguments += listed(outputs, len(graph.results))

        def start(buffer: Buffer) -> SsaValue:
            if buffer.fill:
                flash = self.npu_flash if buffer.region == stages.NPU_REGION else self.flash
                return flash.add(code, buffer.content())
            if buffer.region == Region.ARENA:
                return code.at(workspace, reserved + schedule.offsets[buffer])
            return arguments[buffer.region - Region.ARGUMENTS]

        def pointer(scratch: int, place: View | Region) -> SsaValue:
            if isinstance(place, Region):
                return workspace if place == Region.STATUS else code.at(workspace, reserved + scratch)
            return code.at(start(place.buffer), static(place.offset) * place.dtype.itemsize)

        pointers = (partial(pointer, scratch) for scratch in schedule.scratch)
        self._body(code, zip(schedule.steps, pointers, strict=True))
        return Entry(code, reserved + schedule.size, schedule)

    def _body(self, code: Code, steps: Iterator[tuple[Step, _Pointers]]) -> SsaValue | None:
        """Takes steps up to the mark that ends a body. If that is a loop's, it gives whether to go round again."""
        for step, pointer in steps:
            if not isinstance(mark := step.stages[0].plan, stages.Mark):
                self._step(code, step, pointer)
            elif mark is stages.Mark.END:
                break
            elif mark is stages.Mark.REPEAT:
                with code.repeat([]) as again:
                    goes_on = self._body(code, steps)
                    assert goes_on is not None
                    again.append(goes_on)
            else:
                flag = code.fetch(pointer(step.stages[0].target), "i8").differs(0)
                if mark is stages.Mark.AGAIN:  # after a fault, the loop might never end
                    return flag & code.fetch(pointer(Region.STATUS), "i32", align=WORD).equals(0)
                with code.when(flag if mark is stages.Mark.IF else ~flag):
                    self._body(code, steps)
        return None

    def _step(self, code: Code, step: Step, pointer: _Pointers) -> None:
        def call(stage: stages.Stage, first: SsaValue | int, rows: int) -> None:
            kernel = Kernel(stage, self.isa, step.rings, self.functions)
            _EMITTERS[type(stage.plan)](kernel, stage.plan)
            values = [code.number(first), code.number(rows), *map(pointer, kernel.arguments)]
            code.statement(f"call void @{self.functions.add(stage.name, kernel)}({', '.join(map(str, values))})")

        if not step.calls:
            call(step.stages[0], 0, step.stages[0].rows)
            return
        table = self.flash.add(code, np.array([row << _STAGE_BITS | number for number, row in step.calls], np.int32))
        for (place,) in code.walk(len(step.calls), [table], [WORD]):
            word = code.get(place, "i32", align=WORD)
            for number, stage in enumerate(step.stages):
                with code.when((word & ((1 << _STAGE_BITS) - 1)).equals(number)):
                    call(stage, word >> _STAGE_BITS, 1)
