"""What generated code and the runtime agree on. Loading cached code needs this and none of the generators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from lowtide.ir.memory import align

RUN_TASK = "run_task"
MEASURE = "measure"
CALL = "lowtide_call"
BUFFER_ALIGNMENT = 64
APART = 128  # bytes that keep two threads' data off each other's cache lines


class Region(IntEnum):
    """The base pointers of a call. The program's inputs, then its outputs, are numbered from `ARGUMENTS`."""

    THREAD = 0
    ARENA = 1
    WEIGHTS = 2
    TABLES = 3  # the constants that may depend on the shapes, then the table of calls
    STATUS = 4
    STEPS = 5  # their number, and where each one's tasks start: the table of calls, or what `MEASURE` wrote
    ARGUMENTS = 6


class Fault(IntEnum):
    """Why a call's outputs mean nothing. Its status is one of these, or zero."""

    INDEX_OUT_OF_RANGE = 1
    DIVISION_BY_ZERO = 2
    UNUSABLE_SIZES = 3
    NPU_FAILED = 4


class Measure(IntEnum):
    """The 64-bit words that `MEASURE` works out from a call's sizes.

    From `STEPS` come the words of that region, the outputs' shapes, and each step's flops, bytes and shape.
    """

    SHORTFALL = 0  # zero, or which requirement the sizes fail first, counted from the last
    ARENA_BYTES = 1
    THREAD_BYTES = 2
    STEPS = 3

    @staticmethod
    def outputs(steps: int) -> int:
        """Where their shapes start."""
        return Measure.STEPS + steps + 2


class Job(IntEnum):
    """The 64-bit words of one program's state for one call at a time. Base pointers follow, by region."""

    RUN_TASK = 0
    POOL = 2
    THREADS = 3
    THREAD_BYTES = 4
    COUNTERS = 5  # a row of 64-bit counters for each thread, then a row of finished tasks; one column a step
    COUNTER_ROW = 6
    ARGUMENTS = 7
    TUPLE_ITEMS = 8  # where a Python tuple keeps its items, and an array its data pointer
    ARRAY_DATA = 9
    TIMES = 10  # null, or room for a timespec before each step and after the last
    STATUS = 11
    BASES = 16


def counter_row_bytes(steps: int) -> int:
    return align(8 * steps, APART)


class PoolWord(IntEnum):
    """The 64-bit words that all programs share. Those that one thread polls lie apart from the rest."""

    GENERATION = 0
    JOB = 1
    SLEEPERS = 2
    ACTIVE = 16
    BUSY = 32
    STARTED = 33
    NUMBERED = 34
    MUTEX = 48
    CONDITION = 64
    WORDS = 80


@dataclass(frozen=True)
class StepSummary:
    """What a profile says of a step. `bytes` is what it reads and writes outside a task's own buffers."""

    kernels: str
    layer: str
    shape: Sequence[int]
    flops: int
    bytes: int
    is_integer: bool
    stages: Sequence[tuple[Sequence[str], int]]  # the fields of each one's origin, and its estimated cycles
