"""A part of a kernel in a function of its own, which LLVM compiles once for all the kernels that have it."""

from __future__ import annotations

from collections.abc import Callable

from lowtide.ir.dims import Symbolic
from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.place.views import View
from lowtide.kernels.ssa.builder import Result
from lowtide.kernels.ssa.values import Index, Offset, SsaValue


class Subroutine(Kernel):
    """It reads views and sizes as its caller does. Any other value of the caller's must pass through `take`."""

    def __init__(self, caller: Kernel) -> None:
        super().__init__(caller.stage, caller.processor)
        self.caller, self.parameters = caller, []
        self.arguments: dict[str, SsaValue] = {}

    def take(self, value: SsaValue) -> SsaValue:
        if str(value) not in self.arguments:
            self.arguments[str(value)] = SsaValue(self, value.element, value.lanes, f"%p{len(self.parameters)}")
            self.parameters.append(self.arguments[str(value)])
        return self.arguments[str(value)]

    def take_index(self, index: Index) -> Index:
        return Offset(self.take(index.value)) if isinstance(index, Offset) else index

    def size(self, dim: Symbolic) -> SsaValue:
        return self.take(self.caller.size(dim))

    def pointer(self, view: View, offset: Index = 0) -> SsaValue:
        return self.address(self.take(self.caller.pointer(view)), offset, view.dtype.itemsize)


def call_apart(caller: Kernel, emit: Callable[[Subroutine], Result]) -> Result:
    """What `emit` writes into a subroutine runs at this place in the caller. It may give back one value."""
    result = emit(inner := Subroutine(caller))
    return caller.call_inner(inner.body(result), inner.declarations, inner.arguments, result)
