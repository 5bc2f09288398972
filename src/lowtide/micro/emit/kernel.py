"""The function of one stage. It takes a range of rows, then a pointer for each view that it asks for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from lowtide.kernels.abi import Region
from lowtide.kernels.emit.vectors import VectorBuilder
from lowtide.kernels.machine.instruction_set import InstructionSet
from lowtide.kernels.place.views import Buffer, View, merge_axes
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import Code
from lowtide.micro.machine.dsp import Dsp
from lowtide.micro.plan.stages import BATCH, ROW, Stage, byte_strides


class _Scalars(InstructionSet):
    name, lanes, registers = "scalar", 1, 32


class _Portable(Processor):
    """Lets the server generator's float functions be written, with one lane and no special instruction."""

    @cached_property
    def isa(self) -> InstructionSet:
        return _Scalars(frozenset())


class Functions:
    """Those of one object. Two with the same text are one."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.declarations: set[str] = set()

    def add(self, kind: str, code: Code) -> str:
        self.declarations |= code.declarations
        return self.names.setdefault(code.body(), f"{kind}.{len(self.names)}")


class Kernel(Code, VectorBuilder):
    def __init__(self, stage: Stage, isa: Dsp, rings: Mapping[Buffer, tuple[int, int]], functions: Functions) -> None:
        super().__init__(_Portable("", "", frozenset()), 1, "i32", "i32")
        self.stage, self.isa, self.rings, self.functions = stage, isa, rings, functions
        self.arguments: list[View | Region] = []

    def pointer(self, place: View | Region) -> SsaValue:
        """To a view's first element, to the status, or to the step's scratch as `Region.THREAD`."""
        if place not in self.arguments:
            self.arguments.append(place)
            self.parameters.append(SsaValue(self, "ptr", 0, f"%p{len(self.parameters)}"))
        return self.parameters[2 + self.arguments.index(place)]

    def rows(self) -> Iterator[tuple[SsaValue | int, SsaValue]]:
        """A loop over each batch and each of the call's rows."""
        first, count = self.parameters[:2]
        batches = self.stage.target.sizes[BATCH]
        for (batch,) in self.walk(batches, [self.number(0)], [1]):
            is_single = self.stage.rows == 1
            for (row,) in self.walk(1 if is_single else count, [self.number(0) if is_single else first], [1]):
                yield batch if batches > 1 else 0, row

    def row(self, view: View, batch: SsaValue | int, row: SsaValue) -> SsaValue:
        if view.buffer in self.rings:
            row = self.pure("i32", 0, f"urem {row}, {self.rings[view.buffer][0]}")
        strides = byte_strides(view)
        pointer = self.at(self.pointer(view), batch * strides[BATCH] if strides[BATCH] else 0)
        return self.at(pointer, row * strides[ROW]) if strides[ROW] and view.shape[ROW] != 1 else pointer

    def nest(
        self,
        views: Sequence[View],
        pointers: Sequence[SsaValue],
        axes: Sequence[int],
        state: list[SsaValue] | None = None,
    ) -> Iterator[tuple[list[SsaValue], int, list[int]]]:
        """Loops over these axes, but for the innermost: it gives that one's length and strides."""
        runs = [
            (views[0].extent(run), [byte_strides(view)[run[-1]] for view in views]) for run in merge_axes(axes, views)
        ]
        *outer, (length, strides) = runs or [(1, [0] * len(views))]
        assert isinstance(length, int)

        def loops(depth: int, current: Sequence[SsaValue]) -> Iterator[list[SsaValue]]:
            if depth == len(outer):
                yield list(current)
                return
            count, steps = outer[depth]
            assert isinstance(count, int)
            for inner in self.walk(count, current, steps, state):
                yield from loops(depth + 1, inner)

        for current in loops(0, pointers):
            yield current, length, strides

    def cells(self, views: Sequence[View], rank: int) -> Iterator[list[SsaValue]]:
        """Loops over each cell of the first `rank` axes."""
        for current, length, strides in self.nest(views, [self.pointer(view) for view in views], range(rank)):
            yield from self.walk(length, current, strides)
