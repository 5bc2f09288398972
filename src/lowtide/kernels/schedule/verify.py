"""Proving a static schedule right, from what its stages declare. `Binding` makes one of a dynamic schedule.

It plays every call on a shadow of memory, in which each byte remembers what it holds. That takes time in proportion to
the tensors, so tests run it and loading does not.

Tasks of one step may write the same byte only as the same cell of the same stage, which neighbouring bands do where
they overlap. Both then store the same value.
"""

from __future__ import annotations

import numpy as np

from lowtide.kernels.abi import Region
from lowtide.kernels.deferred import known
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.stage import Access, Span, WorkAxis
from lowtide.kernels.schedule.scratch import Schedule
from lowtide.kernels.schedule.steps import StageCall

_NOTHING = -1
_POSITION_BITS = 40


class ScheduleError(AssertionError):
    """A fault of the generator's, never of the graph's."""


def _require(condition: bool | np.bool_, problem: str) -> None:
    if not condition:
        raise ScheduleError(problem)


def _span_done(axis: WorkAxis, span: Span) -> tuple[int, int]:
    """What a kernel computes when it is given this span."""
    first, end, size = map(known, (*span, axis.size))
    _require(0 <= first < end <= size, f"has {axis.name} {span}, of {axis.size}")
    if axis.is_whole:
        return 0, size
    if axis.is_exact:
        return first, end
    if axis.steps_back:
        _require(end >= axis.granule, f"steps back out of bounds from {axis.name} {span}")
        return min(first, end - axis.granule), end
    is_whole = first % axis.granule == 0 and (end % axis.granule == 0 or end == axis.size)
    _require(is_whole, f"cuts a granule of {axis.granule} with {axis.name} {span}")
    return first, end


def written_cells(call: StageCall) -> np.ndarray:
    """A mask over the stage's output."""
    shape = call.stage.output.sizes
    indices, mask = np.indices(shape, sparse=True), np.ones(shape, bool)
    for work in call.stage.work:
        first, end = _span_done(work, call.spans[work.name])
        flat = np.zeros((), np.int64)
        for axis in work.axes:
            flat = flat * shape[axis] + indices[axis]
        index = flat // known(work.unit) % known(work.size)
        mask &= (first <= index) & (index < end)
    return mask


def read_cells(access: Access, written: np.ndarray) -> np.ndarray:
    """A mask over the operand, from one over the output."""
    shape, reaches = access.view.sizes, sorted(access.reaches, key=lambda reach: reach.axis)
    followed = [reach.output_axis for reach in reaches]
    mask = np.moveaxis(written, followed, range(len(reaches))).any(tuple(range(len(reaches), written.ndim)))
    for at, reach in enumerate(reaches):
        outputs = np.moveaxis(mask, at, 0)
        cells = np.zeros((shape[reach.axis], *outputs.shape[1:]), bool)
        for output in np.flatnonzero(outputs.reshape(len(outputs), -1).any(1)).tolist():
            cells[slice(*map(known, reach.cells((output, output + 1), len(cells))))] |= outputs[output]
        mask = np.moveaxis(cells, 0, at)
    whole = [axis for axis in range(len(shape)) if all(reach.axis != axis for reach in reaches)]
    return np.broadcast_to(np.expand_dims(mask, whole), shape)


def _positions(view: View, cells: np.ndarray) -> np.ndarray:
    """The bytes of these cells, in the view's buffer."""
    elements = np.argwhere(cells) @ np.array(view.strides, np.int64) + known(view.offset)
    positions = (elements[:, None] * view.dtype.itemsize + np.arange(view.dtype.itemsize)).ravel()
    _require(((positions >= 0) & (positions < known(view.buffer.size))).all(), "goes out of a buffer's bounds")
    return positions


class _Shadow:
    """For each byte: which byte of which buffer it holds, who wrote it, and the last step to touch it."""

    def __init__(self, size: int) -> None:
        self.content = np.full(size, _NOTHING, np.int64)
        self.stage, self.task, self.step = np.full((3, size), _NOTHING, np.int32)


class _Player:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        stages = [stage for step in schedule.steps for stage in step.stages]
        self.stages = {stage: number for number, stage in enumerate(stages)}
        touched = dict.fromkeys(buffer for stage in stages for buffer in stage.traffic)
        self.buffers = {buffer: number for number, buffer in enumerate(touched)}
        written = (stage.output.buffer for stage in stages)
        self.outputs = {buffer: _Shadow(known(buffer.size)) for buffer in written if buffer.region >= Region.ARGUMENTS}
        for buffer, shadow in self.outputs.items():
            if buffer.is_state:
                shadow.content[:] = np.arange(len(shadow.content)) + (self.buffers[buffer] << _POSITION_BITS)
        self.arena, self.local = _Shadow(known(schedule.arena.size)), _Shadow(known(schedule.local.size))
        self.step = self.task = self.first_task = 0

    def _locate(self, call: StageCall, view: View, cells: np.ndarray) -> tuple[_Shadow | None, np.ndarray, np.ndarray]:
        """The memory, if anything writes it, the places in it, and what they should hold."""
        buffer, positions = view.buffer, _positions(view, cells)
        shadow, places = self.outputs.get(buffer), positions
        if buffer in call.shifts:
            places = positions + known(call.shifts[buffer])
            room = known(self.schedule.steps[self.step].local[buffer])
            _require(((places >= 0) & (places < room)).all(), "goes out of the bounds of its task's buffer")
            shadow, places = self.local, places + known(self.schedule.local.offsets[buffer])
        elif buffer.region == Region.ARENA:
            _require(buffer in self.schedule.arena.offsets, "uses a buffer that has no place")
            shadow, places = self.arena, positions + known(self.schedule.arena.offsets[buffer])
        if shadow:
            _require(((places >= 0) & (places < len(shadow.content))).all(), "goes out of its region's bounds")
        return shadow, places, positions + (self.buffers[buffer] << _POSITION_BITS)

    def _read(self, call: StageCall, view: View, cells: np.ndarray) -> None:
        shadow, places, content = self._locate(call, view, cells)
        if shadow is None:
            return
        _require((shadow.content[places] == content).all(), "reads what is not written yet, or is overwritten")
        writers = shadow.task[places]
        is_finished = (writers < self.first_task) & (shadow is not self.local)
        _require((is_finished | (writers == self.task)).all(), "reads what only another task has written")
        shadow.step[places] = self.step

    def _write(self, call: StageCall, cells: np.ndarray) -> None:
        shadow, places, content = self._locate(call, call.stage.output, cells)
        if shadow is None:
            raise ScheduleError("writes to a constant")
        stage, is_same = self.stages[call.stage], shadow.content[places] == content
        if all(access.view != call.stage.output for access in call.stage.reads):  # otherwise it updates in place
            is_same &= (shadow.stage[places] == stage) | (not call.stage.output.buffer.is_state)
            _require((shadow.stage[places[is_same]] == stage).all(), "writes what another stage has written")
        if shadow is not self.local:
            _require((shadow.step[places[~is_same]] < self.step).all(), "overwrites what its own step uses")
        shadow.content[places], shadow.stage[places] = content, stage
        shadow.task[places], shadow.step[places] = self.task, self.step

    def _call(self, call: StageCall) -> None:
        try:
            written = written_cells(call)
            for access in call.stage.reads:
                self._read(call, access.view, read_cells(access, written))
            self._write(call, written)
        except ScheduleError as error:
            task = self.task - self.first_task
            raise ScheduleError(f"in task {task} of step {self.step}, {call.stage.name} {error}") from None

    def play(self) -> None:
        for number, step in enumerate(self.schedule.steps):
            self.step, self.first_task = number, self.task
            for task in step.tasks:
                for call in task:
                    self._call(call)
                self.task += 1
        for shadow in self.outputs.values():
            _require((shadow.content != _NOTHING).all(), "part of an output is never written")


def verify_schedule(schedule: Schedule) -> None:
    """Raise `ScheduleError` unless accesses are in bounds, reads follow writes, and a step's tasks are independent."""
    _Player(schedule).play()
