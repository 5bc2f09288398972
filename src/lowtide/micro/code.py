"""A function for a 32-bit core. Its loops step pointers, since the loads of Thumb can do that for nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import SsaValue, type_name

WORD = 4  # bytes, and the most alignment that any instruction needs


class Code(FunctionBuilder):
    """With `pins_pointers`, LLVM cannot turn a loop's pointers into bases and an index, which take more registers."""

    pins_pointers = False
    _epoch = 0

    def number(self, value: SsaValue | int) -> SsaValue:
        return value if isinstance(value, SsaValue) else self.constant(value, "i32")

    def at(self, pointer: SsaValue, offset: SsaValue | int) -> SsaValue:
        """So many bytes further."""
        if isinstance(offset, int) and not offset:
            return pointer
        return self.pure("ptr", 0, f"getelementptr i8, {pointer}, {self.number(offset)}")

    def moved(self, pointers: Sequence[SsaValue], steps: Sequence[int], count: SsaValue | int) -> list[SsaValue]:
        return [self.at(pointer, count * step if step else 0) for pointer, step in zip(pointers, steps, strict=True)]

    def get(self, pointer: SsaValue, element: str, lanes: int = 0, align: int = 1) -> SsaValue:
        """Load, or give what the same load gave since the last `forget`."""
        return self.pure(element, lanes, f"load {type_name(element, lanes)}, {pointer}, align {align} ; {self._epoch}")

    def forget(self) -> None:
        self._epoch += 1

    def fetch(self, pointer: SsaValue, element: str, lanes: int = 0, align: int = 1) -> SsaValue:
        """Load anew."""
        return self.effect(element, lanes, f"load {type_name(element, lanes)}, {pointer}, align {align}")

    def put(self, pointer: SsaValue, value: SsaValue, align: int = 1) -> None:
        self.statement(f"store {value}, {pointer}, align {align}")

    def pinned(self, values: Sequence[SsaValue]) -> list[SsaValue]:
        """The same values, computed by this point. No load moves across it, and it costs no instruction.

        Left alone, LLVM starts the loads of a long body early and runs out of registers.
        """
        kinds = ["w" if value.lanes else "r" for value in values]
        return [
            self.effect(value.element, value.lanes, f'call {value.type} asm sideeffect "", "={kind},0"({value})')
            for value, kind in zip(values, kinds, strict=True)
        ]

    def walk(
        self,
        count: SsaValue | int,
        pointers: Sequence[SsaValue],
        steps: Sequence[int],
        state: list[SsaValue] | None = None,
    ) -> Iterator[list[SsaValue]]:
        """A loop of `count` turns, whose Python body runs once. Pointers, or integers, move by `steps` in each."""
        state = state if state is not None else []
        if isinstance(count, SsaValue):
            with self.when(count > 0, state):
                yield from self._walk(count, pointers, steps, state)
        elif count > 1:
            yield from self._walk(self.number(count), pointers, steps, state)
        elif count == 1:
            yield list(pointers)

    def _walk(
        self, count: SsaValue, pointers: Sequence[SsaValue], steps: Sequence[int], state: list[SsaValue]
    ) -> Iterator[list[SsaValue]]:
        moving = [index for index, step in enumerate(steps) if step]
        carried = [count, *(pointers[index] for index in moving), *state]
        with self.repeat(carried) as again:
            current = dict(enumerate(pointers)) | dict(zip(moving, carried[1:], strict=False))
            state[:] = carried[1 + len(moving) :]
            yield list(current.values())
            left = carried[0] - 1
            carried[:] = [left, *(self._stepped(current[index], steps[index]) for index in moving), *state]
            if self.pins_pointers:
                carried[: 1 + len(moving)] = self.pinned(carried[: 1 + len(moving)])
            again.append(carried[0].differs(0))
        state[:] = carried[1 + len(moving) :]

    def _stepped(self, value: SsaValue, step: int) -> SsaValue:
        return self.at(value, step) if value.element == "ptr" else value + step

    def cut(
        self,
        size: int,
        tile: int,
        pointers: Sequence[SsaValue],
        steps: Sequence[int],
        state: list[SsaValue] | None = None,
    ) -> Iterator[tuple[list[SsaValue], int]]:
        """A loop over whole tiles, then the remainder, each with its length. `steps` are for one cell."""
        whole, rest = divmod(size, tile)
        for current in self.walk(whole, pointers, [step * tile for step in steps], state):
            yield current, tile
        if rest:
            yield [self._stepped(it, step * whole * tile) for it, step in zip(pointers, steps, strict=True)], rest

    def vectors(
        self, size: int, lanes: int, pointers: Sequence[SsaValue], steps: Sequence[int], state: list[SsaValue]
    ) -> Iterator[tuple[list[SsaValue], int]]:
        """`cut`, but the remainder is a loop over single cells, so that no vector has unused lanes."""
        for current, count in self.cut(size, lanes, pointers, steps, state):
            if count == lanes:
                yield current, count
            else:
                yield from ((cell, 1) for cell in self.walk(count, current, steps, state))

    def unrolled(
        self, size: int, times: int, pointers: Sequence[SsaValue], steps: Sequence[int]
    ) -> Iterator[list[SsaValue]]:
        """`walk`, with the body written out so many times in each turn."""
        for current, count in self.cut(size, times, pointers, steps):
            for index in range(count):
                yield self.moved(current, steps, index)
