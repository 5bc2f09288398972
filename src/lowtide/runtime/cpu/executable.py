"""An image, loaded and callable from any number of threads."""

from __future__ import annotations

import copy
import ctypes
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from numpy import empty, ndarray  # as attributes of their module, they take a call a tenth longer

from lowtide.errors import InputError
from lowtide.ir.types import DTYPES
from lowtide.kernels.abi import MEASURE, RUN_TASK, Fault, Job, Measure, Region, StepSummary
from lowtide.kernels.link import LoadedFunction
from lowtide.runtime.cpu.image import Image
from lowtide.runtime.cpu.memory import out_of_memory
from lowtide.runtime.cpu.threads import thread_pool
from lowtide.runtime.cpu.workspace import Room, Workspace

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_FAULTS: dict[int, str] = {
    Fault.INDEX_OUT_OF_RANGE: "an index is out of range: each must be at least 0 and below the length of its axis",
    Fault.DIVISION_BY_ZERO: "integer division by zero: each integer divisor of `//`, `%` or `div` must be nonzero",
}
# Pages cost nothing until they are touched, so a dynamic program's workspace is made to last.
_GROWTH = 4
_LEAST_ROOM = Room(arena=256 << 20, thread=32 << 20)
_MEASURE_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


class Executable:
    """It takes one set of shapes. That of a dynamic image takes none, and gives those that do with `at`."""

    def __init__(self, image: Image) -> None:
        header = image.header
        self.image, self.is_dynamic = image, header.measured_words > 0
        self._code = LoadedFunction(image.objects, RUN_TASK, *[MEASURE] * self.is_dynamic)
        self.call, self._pool = thread_pool()
        self.inputs, self.outputs = (
            [(tuple(shape), DTYPES[dtype]) for shape, dtype in tensors] for tensors in (header.inputs, header.outputs)
        )
        self.room = self._most_room = Room(header.arena_bytes, header.thread_bytes)
        self._measured: np.ndarray | None = None
        self._state_pairs = header.state_pairs
        self._idle = [] if self.is_dynamic else [self.workspace()]

    def at(self, shapes: Shapes) -> Executable:
        """It shares the code, the weights and the working memory."""
        header, sized = self.image.header, copy.copy(self)
        problem, words = header.problems[0], np.empty(header.measured_words, np.int64)
        if list(map(len, shapes)) == [len(shape) for shape, _ in self.inputs]:
            lengths = np.array([length for shape in shapes for length in shape], np.int64)
            _MEASURE_TYPE(self._code.others[MEASURE])(
                self.image.table.ctypes.data, lengths.ctypes.data, words.ctypes.data
            )
            problem = header.problems[-words[Measure.SHORTFALL]] if words[Measure.SHORTFALL] else ""
        if problem:
            raise InputError(f"the model cannot take inputs of shapes {list(map(list, shapes))}: {problem}")
        sizes = map(int, self._after_steps(words))
        sized.inputs = [(shape, dtype) for shape, (_, dtype) in zip(shapes, self.inputs, strict=True)]
        sized.outputs = [(tuple(itertools.islice(sizes, len(shape))), dtype) for shape, dtype in self.outputs]
        sized.room, sized._measured = Room(int(words[Measure.ARENA_BYTES]), int(words[Measure.THREAD_BYTES])), words
        return sized

    def _after_steps(self, measured: np.ndarray) -> np.ndarray:
        return measured[Measure.outputs(len(self.image.header.steps)) :]

    @property
    def steps(self) -> list[StepSummary]:
        steps = self.image.header.steps
        if self._measured is None:
            return steps
        words = map(int, self._after_steps(self._measured)[sum(len(shape) for shape, _ in self.outputs) :])
        return [
            replace(step, flops=next(words), bytes=next(words), shape=[next(words) for _ in step.shape])
            for step in steps
        ]

    def workspace(self, used: Workspace | None = None) -> Workspace:
        """A new one, unless a `used` one is large enough."""
        workspace = used
        if not (workspace and workspace.room.holds(self.room)):
            sizes = zip(self.room, _LEAST_ROOM, self._most_room, strict=True)
            room = Room(*(max(min(max(needed * _GROWTH, least), most), needed) for needed, least, most in sizes))
            try:
                workspace = Workspace(self.image, self._code.address, self._pool, room)
            except MemoryError:  # a small device may have no room to spare
                workspace = Workspace(self.image, self._code.address, self._pool, self.room)
        if self._measured is not None:
            workspace.measured = self._measured
            workspace.words[Job.BASES + Region.STEPS] = self._measured[Measure.STEPS :].ctypes.data
        return workspace

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Every line here counts: a small kernel takes less time than this function."""
        if len(inputs) != len(self.inputs):
            raise InputError(f"expected {len(self.inputs)} arrays, and got {len(inputs)}")
        index = 0
        for shape, dtype in self.inputs:
            x = inputs[index]
            if not (type(x) is ndarray and x.shape == shape and x.dtype == dtype and x.flags.c_contiguous):
                raise InputError(f"input {index} must be a C-contiguous array of {dtype.name}{list(shape)}")
            index += 1  # noqa: SIM113
        if self._state_pairs and not all(x.flags.writeable for x in inputs[-self._state_pairs :]):
            raise InputError("the arrays of state must be writable")
        outputs = []
        try:
            for shape, dtype in self.outputs:
                outputs.append(empty(shape, dtype))
        except MemoryError as error:
            raise out_of_memory(f"an output of {dtype.name}{list(shape)}") from error
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self.workspace()
        if workspace.measured is not self._measured:
            workspace = self.workspace(workspace)
        status = self.call(workspace.address, (*inputs, *outputs))
        self._idle.append(workspace)
        if status:
            raise InputError(_FAULTS[status])
        return [*outputs, *inputs[-self._state_pairs :]] if self._state_pairs else outputs

    def step_seconds(self, inputs: Sequence[np.ndarray], repeats: int) -> np.ndarray:
        """The median time of each step."""
        outputs, workspace = self.run(*inputs)[: len(self.outputs)], self.workspace()
        times = np.zeros((repeats, len(self.image.header.steps) + 1, 2), np.int64)
        for row in times:
            workspace.words[Job.TIMES] = row.ctypes.data
            self.call(workspace.address, (*inputs, *outputs))
        return np.median(np.diff(times @ np.array([10**9, 1])), axis=0) / 1e9
