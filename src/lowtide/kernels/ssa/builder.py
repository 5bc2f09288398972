"""One LLVM function, written as text in SSA form so that it needs no optimisation passes."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar, cast

import xxhash

from lowtide.ir.dims import Dim, Symbolic, upper_bound
from lowtide.kernels.ssa.values import Index, Offset, SsaValue, type_name

# Rare enough that even the innermost loops behind the branch do not compete for registers.
_RARELY = f', !prof !{{!"branch_weights", i32 1, i32 {1 << 30}}}'
_OPAQUE = "llvm.expect.i64"  # it gives its first operand and becomes no instruction, but loop analysis stops at it
_SHORT_LOOP = 40  # instructions
_MANY_SUMS = 5
_MOST_INVERTED = 1 << 24  # a divisor whose reciprocal, in 63 bits, is exact for any index of memory

Result = TypeVar("Result", bound=SsaValue | None)


def _literal(number: float, element: str) -> str:
    if element not in ("float", "double"):
        return str(int(number))
    if element == "float":
        number = ctypes.c_float(number).value
    return "0x" + struct.pack(">d", number).hex()


def name_of(body: str, kind: str = "kernel") -> str:
    """Functions of a kind with the same text have the same name, and so exist once."""
    return f"{kind}{xxhash.xxh3_128_hexdigest(body.encode())}"


class FunctionBuilder:
    """Appends instructions. Repeating a pure one gives the earlier value, if that one dominates."""

    def __init__(self, *parameters: str) -> None:
        self.parameters = [SsaValue(self, element, 0, f"%p{index}") for index, element in enumerate(parameters)]
        self.declarations: set[str] = set()
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._known: dict[str, SsaValue] = {}
        self._at_entry: dict[str, SsaValue] = {}
        self._constants: dict[tuple[float, str, int], SsaValue] = {}
        self._block = "start"
        self._count = self._loops = 0

    def body(self, result: SsaValue | None = None) -> str:
        """The text that follows the function's name."""
        leave = "ret void" if result is None else f"ret {result}"
        lines = ["entry:", *self._entry, "br label %start", "start:", *self._lines, leave]
        return f"({', '.join(map(str, self.parameters))}) #0 {{\n" + "\n".join(lines) + "\n}\n"

    def _name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def statement(self, text: str) -> None:
        self._lines.append(text)

    def effect(self, element: str, lanes: int, text: str) -> SsaValue:
        value = SsaValue(self, element, lanes, "%" + self._name())
        self._lines.append(f"{value.name} = {text}")
        return value

    def pure(self, element: str, lanes: int, text: str) -> SsaValue:
        if text not in self._known:
            self._known[text] = self.effect(element, lanes, text)
        return self._known[text]

    def at_entry(self, element: str, text: str) -> SsaValue:
        value = SsaValue(self, element, 0, "%" + self._name())
        self._entry.append(f"{value.name} = {text}")
        return value

    def invariant(self, element: str, text: str) -> SsaValue:
        """A pure instruction on constants and other such values. It runs once, before all else."""
        if text not in self._at_entry:
            self._at_entry[text] = self.at_entry(element, text)
        return self._at_entry[text]

    def symbol(self, name: str) -> SsaValue:
        return SsaValue(self, "ptr", 0, f"@{name}")

    def stack(self, size: int) -> SsaValue:
        return self.at_entry("ptr", f"alloca [{size} x i8], align 64")

    def _call_text(self, name: str, result: str, arguments: Sequence[SsaValue]) -> str:
        self.declarations.add(f"declare {result} @{name}({', '.join([it.type for it in arguments])})")
        return f"call {result} @{name}({', '.join([f'{it.type} {it.name}' for it in arguments])})"

    def intrinsic(self, name: str, element: str, lanes: int, arguments: Sequence[SsaValue]) -> SsaValue:
        return self.pure(element, lanes, self._call_text(name, type_name(element, lanes), arguments))

    def call(self, name: str, *arguments: SsaValue, result: str = "void") -> None:
        """Call an external function for its effect."""
        self.statement(self._call_text(name, result, arguments))

    def call_inner(self, body: str, declarations: set[str], arguments: Iterable[object], result: Result) -> Result:
        """Call a generated function, which returns `result`. Its definition goes along with this one's declarations."""
        head = f"{'void' if result is None else result.type} @{name_of(body, 'inner')}"
        self.declarations |= {*declarations, module_text({head: body}, ())}
        call = f"call {head}({', '.join(map(str, arguments))})"
        if result is None:
            self.statement(call)
            return result
        return cast("Result", self.effect(result.element, result.lanes, call))

    def returned(self, name: str, element: str, *arguments: SsaValue) -> SsaValue:
        """Call an external function for its effect and its result."""
        return self.effect(element, 0, self._call_text(name, element, arguments))

    def constant(self, number: float, element: str, lanes: int = 0) -> SsaValue:
        key = number, element, lanes
        if not number or key not in self._constants:  # as keys, the two zeros are equal
            literal = _literal(number, element)
            self._constants[key] = SsaValue(self, element, lanes, f"splat ({element} {literal})" if lanes else literal)
        return self._constants[key]

    def vector(self, numbers: Sequence[float], element: str) -> SsaValue:
        items = ", ".join(f"{element} {_literal(number, element)}" for number in numbers)
        return SsaValue(self, element, len(numbers), f"<{items}>")

    def integer(self, index: Index) -> SsaValue:
        if isinstance(index, Symbolic):
            return self.size(index)
        return index.value if isinstance(index, Offset) else self.constant(index, "i64")

    def size(self, dim: Symbolic) -> SsaValue:
        """The dimension's value in this call, as an `invariant`."""
        raise NotImplementedError("only a kernel is given sizes")

    def quotient(self, dividend: SsaValue, divisor: Dim) -> SsaValue:
        """Of numbers that are not negative. A dynamic divisor is inverted once, since dividing is slow."""
        if isinstance(divisor, int):
            return self.pure("i64", 0, f"udiv {dividend}, {divisor}")
        is_zero = self.invariant("i1", f"icmp eq {self.size(divisor)}, 0")
        nonzero = self.invariant("i64", f"select {is_zero}, i64 1, {self.size(divisor)}")
        if upper_bound(divisor) > _MOST_INVERTED:
            return self.pure("i64", 0, f"udiv {dividend}, {nonzero.name}")
        below = self.invariant("i64", f"udiv i64 {(1 << 63) - 1}, {nonzero.name}")
        reciprocal = self.invariant("i64", f"add {below}, 1")
        wide = (dividend + dividend).convert("zext", "i128") * reciprocal.convert("zext", "i128")
        return (wide >> 64).convert("trunc", "i64")

    def smaller(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return Offset(self.integer(a).apply("smin", self.integer(b)))

    def larger(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        return Offset(self.integer(a).apply("smax", self.integer(b)))

    def address(self, pointer: SsaValue, index: Index, itemsize: Dim = 1) -> SsaValue:
        """`itemsize` is the distance between items, which is negative where they run backwards."""
        if isinstance(itemsize, Symbolic):
            index, itemsize = index * itemsize, 1
        if isinstance(index, Symbolic):
            index = Offset(self.size(index))
        if itemsize < 0:
            index, itemsize = index * -1, -itemsize
        if isinstance(index, Offset):
            pointer = self.pure("ptr", 0, f"getelementptr [{itemsize} x i8], {pointer}, {index.base}")
            index = index.constant
        return self.pure("ptr", 0, f"getelementptr i8, {pointer}, i64 {index * itemsize}") if index else pointer

    def read(self, pointer: SsaValue, element: str, lanes: int = 0) -> SsaValue:
        """Load from memory that does not change while the function runs."""
        return self.pure(element, lanes, f"load {type_name(element, lanes)}, {pointer}, align 1")

    def load(self, pointer: SsaValue, element: str, lanes: int = 0) -> SsaValue:
        return self.effect(element, lanes, f"load {type_name(element, lanes)}, {pointer}, align 1")

    def store(self, pointer: SsaValue, value: SsaValue) -> None:
        self.statement(f"store {value}, {pointer}, align 1")

    def pointer_at(self, array: SsaValue, index: Index) -> SsaValue:
        """The place of an entry in an array of pointers, which are as wide as the processor has them."""
        return self.pure("ptr", 0, f"getelementptr ptr, {array}, {self.integer(index)}")

    def word(self, table: SsaValue, index: Index) -> Offset:
        """An entry of a table of 64-bit integers."""
        return Offset(self.read(self.address(table, index, 8), "i64"))

    def _enter(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outer = len(self._known)
        yield
        while len(self._known) > outer:
            self._known.popitem()

    @contextmanager
    def when(self, condition: SsaValue, state: list[SsaValue] | None = None, *, rarely: bool = False) -> Iterator[None]:
        """Run the body if `condition` holds. The body may replace entries of `state`."""
        state = state or []
        before, origin, inside, after = list(state), self._block, self._name(), self._name()
        self.statement(f"br {condition}, label %{inside}, label %{after}{_RARELY if rarely else ''}")
        self._enter(inside)
        with self._scope():
            yield
        last = self._block
        self.statement(f"br label %{after}")
        self._enter(after)
        state[:] = [
            self.effect(old.element, old.lanes, f"phi {old.type} [{old.name}, %{origin}], [{new.name}, %{last}]")
            for old, new in zip(before, state, strict=True)
        ]

    def when_below(self, index: Index, limit: Index, *, certain: bool) -> AbstractContextManager[None]:
        return nullcontext() if certain else self.when(self.integer(index) < self.integer(limit))

    @contextmanager
    def repeat(self, state: list[SsaValue]) -> Iterator[list[SsaValue]]:
        """Run the body, which may replace entries of `state`, again while the condition that it appends holds."""
        initial, origin, head, after = list(state), self._block, self._name(), self._name()
        self._loops += 1
        self.statement(f"br label %{head}")
        self._enter(head)
        first_line = len(self._lines)
        state[:] = phis = [self.effect(value.element, value.lanes, "") for value in initial]
        again: list[SsaValue] = []
        with self._scope():
            yield again
        for line, (phi, old, new) in enumerate(zip(phis, initial, state, strict=True), first_line):
            self._lines[line] += f"phi {phi.type} [{old.name}, %{origin}], [{new.name}, %{self._block}]"
        self.statement(f"br {again[0]}, label %{head}, label %{after}")
        self._enter(after)

    def loop(
        self, start: Index, stop: Index, step: int = 1, state: list[SsaValue] | None = None, *, entered: bool = False
    ) -> Iterator[Index]:
        """A loop whose Python body runs once. `entered` promises that `start < stop`."""
        state = state or []
        if isinstance(start, int) and isinstance(stop, int):
            if stop - start <= step:
                yield from range(start, stop, step)
                return
        elif not entered:
            with self.when(self.integer(start) < self.integer(stop), state):
                yield from self.loop(start, stop, step, state, entered=True)
            return
        limit = self.integer(stop)
        carried = [self.integer(start), *state]
        with self.repeat(carried) as again:
            counter, *state[:] = carried
            first_line, loops, index = len(self._lines), self._loops, self.effect("i64", 0, f"add {counter}, 0")
            yield Offset(index)
            is_short, sums = len(self._lines) - first_line <= _SHORT_LOOP, sum(value.lanes > 0 for value in state)
            if self._loops > loops or not (is_short or sums >= _MANY_SUMS):
                # LLVM would spend half its time on other ways to count addresses, which gain only in tight loops.
                self._lines[first_line] = (
                    f"{index.name} = {self._call_text(_OPAQUE, 'i64', [counter, self.integer(0)])}"
                )
            following = self.pure("i64", 0, f"add nsw {counter}, {step}")
            carried[:] = [following, *state]
            again.append(following < limit)
        state[:] = carried[1:]

    def tiles(
        self, size: Dim, tile: int, span: tuple[Index, Index] | None = None, state: list[SsaValue] | None = None
    ) -> Iterator[tuple[Index, int]]:
        """The start and length of each tile of an axis: a loop of whole ones, then the remainder.

        `span` limits it to a part of the axis that starts on a tile and ends on one or at the end. The remainder of
        a dynamic axis is a loop over single cells.
        """
        start, stop = span or (0, size)
        if isinstance(size, Symbolic):
            rest = yield from self.whole_tiles(size, tile, (start, stop), state)
            yield from ((index, 1) for index in (self.loop(rest, stop, 1, state) if tile > 1 else ()))
            return
        whole = size - size % tile
        if whole:
            for index in self.loop(start, stop if whole == size else self.smaller(stop, whole), tile, state):
                yield index, tile
        if whole < size and isinstance(stop, Offset) and whole:
            with self.when(stop.value > whole, state):
                yield whole, size - whole
        elif whole < size:
            yield whole, size - whole

    def whole_tiles(
        self, size: Dim, tile: int, span: tuple[Index, Index], state: list[SsaValue] | None
    ) -> Generator[tuple[Index, int], None, Index]:
        """A loop over those that fit in a span. It returns where they end."""
        start, stop = span
        if upper_bound(size) < tile:
            return start
        end = Offset(self.integer(stop)) - (Offset(self.integer(stop)) - start) % tile
        yield from ((index, tile) for index in self.loop(start, end, tile, state))
        return end


def module_text(functions: Mapping[str, str], declarations: Iterable[str], *exported: str) -> str:
    """`functions` maps each one's result type and name, such as `void @f`, to the text that follows."""
    linkage = {True: "", False: "internal "}
    definitions = [f"define {linkage[head.split('@')[-1] in exported]}{head}{body}" for head, body in functions.items()]
    return "\n".join([*sorted(declarations), *definitions])


def across_modules(declaration: str, *, is_first: bool) -> str:
    """For modules that are linked together: only the first that calls an inner function defines it."""
    definition = declaration.removeprefix("define internal ")
    if definition == declaration:
        return declaration
    return f"define hidden {definition}" if is_first else f"declare hidden {definition.partition(' #0 {')[0]}"


def byte_array(content: bytes | memoryview) -> str:
    """A constant, with its type."""
    escaped = "\\" + content.hex("\\") if len(content) else ""
    return f'[{len(content)} x i8] c"{escaped}"'
