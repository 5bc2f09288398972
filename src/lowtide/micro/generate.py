"""The phases in order: from a method's graph to the text of its entry, its kernels and its constants."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowtide.ir import Graph
from lowtide.ir.dims import static
from lowtide.ir.memory import align
from lowtide.kernels.abi import Region
from lowtide.kernels.place.views import Buffer, View
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import WORD, Code
from lowtide.micro.emit.cellwise import emit_copy, emit_extreme, emit_map, emit_matmul, emit_pool, emit_take
from lowtide.micro.emit.depthwise import emit_depthwise
from lowtide.micro.emit.float_filters import emit_float_filter
from lowtide.micro.emit.kernel import Functions, Kernel
from lowtide.micro.emit.products import emit_product
from lowtide.micro.machine.dsp import Dsp
from lowtide.micro.plan import stages
from lowtide.micro.plan.placer import plan_stages
from lowtide.micro.schedule import Schedule, Step, schedule_stages

WEIGHTS = "weights"  # the symbol of all constants
_OVERREAD = 32  # bytes past a constant that a kernel may load and not use
_STAGE_BITS = 8  # of a call in a chain's table, below its row
_EMITTERS: dict[type, Callable[[Kernel, Any], None]] = {
    stages.Map: emit_map,
    stages.Copy: emit_copy,
    stages.Depthwise: emit_depthwise,
    stages.Product: emit_product,
    stages.FloatFilter: emit_float_filter,
    stages.Pool: emit_pool,
    stages.MatMul: emit_matmul,
    stages.Take: emit_take,
    stages.Extreme: emit_extreme,
}


class Flash:
    """The constants of one object. Equal ones are stored once."""

    def __init__(self) -> None:
        self._offsets: dict[bytes, int] = {}
        self._size = 0

    def add(self, values: np.ndarray) -> int:
        content = values.tobytes()
        if content not in self._offsets:
            self._offsets[content], self._size = self._size, self._size + align(len(content), WORD)
        return self._offsets[content]

    def contents(self) -> bytes:
        return b"".join(content.ljust(align(len(content), WORD), b"\0") for content in self._offsets) + bytes(_OVERREAD)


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
        self.functions, self.flash = Functions(), Flash()

    def entry(self, graph: Graph, state_offsets: Sequence[int] = ()) -> Entry:
        """The graph's last inputs are state, at these places in the workspace."""
        schedule = schedule_stages(plan_stages(graph, self.isa), self.workspace_limit, self.reserved)
        code = Code("ptr", "ptr", "ptr")
        inputs, outputs, workspace = code.parameters
        code.put(workspace, code.number(0), WORD)

        def listed(array: SsaValue, count: int) -> list[SsaValue]:
            return [code.get(code.at(array, WORD * index), "ptr", align=WORD) for index in range(count)]

        arguments = listed(inputs, len(graph.inputs) - len(state_offsets))
        arguments += [code.at(workspace, offset) for offset in state_offsets]
        arguments += listed(outputs, len(graph.results))

        def start(buffer: Buffer) -> SsaValue:
            if buffer.fill:
                return code.at(code.symbol(WEIGHTS), self.flash.add(buffer.content()))
            if buffer.region == Region.ARENA:
                return code.at(workspace, self.reserved + schedule.offsets[buffer])
            return arguments[buffer.region - Region.ARGUMENTS]

        for step, scratch in zip(schedule.steps, schedule.scratch, strict=True):
            regions = {Region.STATUS: workspace, Region.THREAD: code.at(workspace, self.reserved + scratch)}
            self._step(code, step, start, regions)
        return Entry(code, self.reserved + schedule.size, schedule)

    def _step(
        self, code: Code, step: Step, start: Callable[[Buffer], SsaValue], regions: Mapping[Region, SsaValue]
    ) -> None:
        def pointer(place: View | Region) -> SsaValue:
            if isinstance(place, Region):
                return regions[place]
            return code.at(start(place.buffer), static(place.offset) * place.dtype.itemsize)

        def call(stage: stages.Stage, first: SsaValue | int, rows: int) -> None:
            kernel = Kernel(stage, self.isa, step.rings, self.functions)
            _EMITTERS[type(stage.plan)](kernel, stage.plan)
            values = [code.number(first), code.number(rows), *map(pointer, kernel.arguments)]
            code.statement(f"call void @{self.functions.add(stage.name, kernel)}({', '.join(map(str, values))})")

        if not step.calls:
            call(step.stages[0], 0, step.stages[0].rows)
            return
        table = self.flash.add(np.array([row << _STAGE_BITS | number for number, row in step.calls], np.int32))
        for (place,) in code.walk(len(step.calls), [code.at(code.symbol(WEIGHTS), table)], [WORD]):
            word = code.get(place, "i32", align=WORD)
            for number, stage in enumerate(step.stages):
                with code.when((word & ((1 << _STAGE_BITS) - 1)).equals(number)):
                    call(stage, word >> _STAGE_BITS, 1)
