"""Deferred arithmetic as data, and the one function that carries it out. As code, it would keep LLVM for seconds.

A tape is 64-bit words: the counts of its operations and of its results, three words for each operation (which one, and
its two operands), then an operand for each result. An operand's low bits are its `Source`, and the rest its number.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from enum import IntEnum

from lowtide.ir.dims import Expression, Symbolic
from lowtide.kernels.deferred import OPERATIONS, TASK, Amount, Deferred, in_order
from lowtide.kernels.place.sizes import CallSizes
from lowtide.kernels.ssa.builder import FunctionBuilder
from lowtide.kernels.ssa.values import Index, Offset, SsaValue

PLAY = "play_tape"
_SOURCE_BITS = 2
_SOURCE_MASK = (1 << _SOURCE_BITS) - 1
_CODES = {operation: code for code, operation in enumerate(OPERATIONS)}


class Source(IntEnum):
    NUMBER = 0  # the number itself
    GIVEN = 1  # a length of one of the call's inputs, or the task's number
    CALL = 2  # an operation of the call's tape
    TASK = 3  # an operation of the task's


def _operand(source: Source, number: int) -> int:
    return number << _SOURCE_BITS | source


class _Tape:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.operations: dict[tuple[int, int, int], int] = {}

    def apply(self, operation: str, left: int, right: int) -> int:
        number = self.operations.setdefault((_CODES[operation], left, right), len(self.operations))
        return _operand(self.source, number)

    def words(self, results: Sequence[int]) -> list[int]:
        return [len(self.operations), len(results), *(word for it in self.operations for word in it), *results]


class Recorder:
    """Writes the tape of each step's tasks, and then the call's, which takes over all that no task's number enters."""

    def __init__(self, sizes: CallSizes) -> None:
        self._call, self._task = _Tape(Source.CALL), _Tape(Source.TASK)
        # Operands by `id`: those of the task's tape, then those of the call's, which last from step to step.
        self._recorded: ChainMap[int, int] = ChainMap({}, {})
        self._alive: list[Amount] = []  # so that no `id` is used again
        self._sizes: dict[Symbolic, int] = {
            length: self._call.apply("+", _operand(Source.GIVEN, at), 0) for at, length in enumerate(sizes.lengths)
        }
        self._sizes |= {symbol: self._record(value) for symbol, value in sizes.symbols.items()}

    def _known(self, amount: Amount) -> int:
        if isinstance(amount, Deferred):
            return self._recorded[id(amount)]
        if not isinstance(amount, Symbolic):
            return _operand(Source.NUMBER, amount)
        if amount not in self._sizes:
            assert isinstance(amount, Expression)
            self._sizes[amount] = self._call.apply(
                amount.operation, self._known(amount.left), self._known(amount.right)
            )
        return self._sizes[amount]

    def _record(self, amount: Amount) -> int:
        self._alive.append(amount)
        of_task, of_call = self._recorded.maps
        for part in in_order(amount, self._recorded):
            left, right = self._known(part.left), self._known(part.right)
            varies = {left & _SOURCE_MASK, right & _SOURCE_MASK} & {Source.GIVEN, Source.TASK}
            tape, recorded = (self._task, of_task) if varies else (self._call, of_call)
            recorded[id(part)] = (
                left if (part.operation, right) == ("+", 0) else tape.apply(part.operation, left, right)
            )
        return self._known(amount)

    def task_tape(self, results: Sequence[Amount]) -> list[int]:
        self._task, self._recorded.maps[0] = _Tape(Source.TASK), {id(TASK): _operand(Source.GIVEN, 0)}
        return self._task.words(list(map(self._record, results)))

    def call_tape(self, results: Sequence[Amount]) -> list[int]:
        return self._call.words(list(map(self._record, results)))


def memory_words(tape: Sequence[int]) -> int:
    """Playing a tape writes its results, and then the value of each operation."""
    return tape[0] + tape[1]


def _floor_division(a: SsaValue, b: SsaValue) -> tuple[SsaValue, SsaValue]:
    """As Python's `divmod`, but that dividing by zero gives zeros."""
    divisor = b.equals(0).select(1, b)
    quotient, remainder = b.equals(0).select(0, a) / divisor, a % divisor
    rounded_up = remainder.differs(0) & ((remainder ^ divisor) < 0)
    return quotient - rounded_up.convert("zext", "i64"), remainder + rounded_up.select(divisor, 0)


def _result(code: FunctionBuilder, operation: SsaValue, a: SsaValue, b: SsaValue) -> SsaValue:
    """Cheap operations are all done, since which one comes next cannot be predicted."""
    result = [a + b]
    for name, value in {"-": a - b, "*": a * b, "min": a.apply("smin", b), "max": a.apply("smax", b)}.items():
        result[0] = operation.equals(_CODES[name]).select(value, result[0])
    with code.when(operation.equals(_CODES["//"]) | operation.equals(_CODES["%"]), result):
        result[0] = operation.equals(_CODES["//"]).select(*_floor_division(a, b))
    with code.when(operation.equals(_CODES["gcd"]), result):
        pair = [a, b]
        with code.repeat(pair) as again:
            is_done = pair[1].equals(0)
            pair[:] = is_done.select(pair[0], pair[1]), _floor_division(*pair)[1]
            again.append(pair[1].differs(0))
        result[0] = pair[0]
    return result[0]


def player() -> FunctionBuilder:
    """`void play_tape(int64 *tape, int64 *given, int64 *call_values, int64 *memory)`."""
    code = FunctionBuilder("ptr", "ptr", "ptr", "ptr")
    tape, given, call_values, memory = code.parameters
    operations, results = code.word(tape, 0), code.word(tape, 1)
    own_values, sources = code.address(memory, results, 8), code.stack(8 * len(Source))
    for source, pointer in zip(Source, (tape, given, call_values, own_values), strict=True):
        code.store(code.address(sources, source, 8), pointer)

    def fetch(position: Index) -> SsaValue:
        operand = code.word(tape, position).value
        source, number = operand & _SOURCE_MASK, operand >> _SOURCE_BITS
        is_number = source.equals(Source.NUMBER)
        values = code.load(code.address(sources, Offset(source), 8), "ptr")
        return is_number.select(number, code.load(code.address(values, Offset(is_number.select(0, number)), 8), "i64"))

    for index in code.loop(0, operations):
        value = _result(code, code.word(tape, index * 3 + 2).value, fetch(index * 3 + 3), fetch(index * 3 + 4))
        code.store(code.address(own_values, index, 8), value)
    for index in code.loop(0, results):
        code.store(code.address(memory, index, 8), fetch(operations * 3 + index + 2))
    return code
