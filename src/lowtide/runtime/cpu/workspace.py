"""The memory of one call at a time."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import numpy as np

from lowtide.ir.memory import align
from lowtide.kernels.abi import APART, Job, Region, counter_row_bytes
from lowtide.runtime.cpu import objects
from lowtide.runtime.cpu.image import Image
from lowtide.runtime.cpu.memory import allocate

_PAGE = 4096


class Room(NamedTuple):
    """Bytes of working memory: the arena's, and each thread's own."""

    arena: int
    thread: int

    def holds(self, other: Room) -> bool:
        return self.arena >= other.arena and self.thread >= other.thread


class Workspace:
    def __init__(self, image: Image, run_task: int, pool: int, room: Room) -> None:
        header = image.header
        arguments = len(header.inputs) + len(header.outputs)
        counter_row = counter_row_bytes(len(header.steps))
        thread_bytes = align(room.thread, _PAGE)
        counters = align(8 * (Job.BASES + Region.ARGUMENTS + arguments), APART)
        threads = align(counters + counter_row * (header.threads + 1), _PAGE)
        arena = threads + thread_bytes * header.threads
        self.room, self.memory = room, allocate(arena + room.arena)
        self.measured: np.ndarray | None = None  # of the dynamic sizes that it is set up for
        start = self.memory.ctypes.data
        self.address = ctypes.c_void_p(start)
        self.words = self.memory[:counters].view(np.int64)
        values = {
            Job.RUN_TASK: run_task,
            Job.POOL: pool,
            Job.THREADS: header.threads,
            Job.THREAD_BYTES: thread_bytes,
            Job.COUNTERS: start + counters,
            Job.COUNTER_ROW: counter_row // 8,
            Job.ARGUMENTS: arguments,
            Job.TUPLE_ITEMS: objects.TUPLE_ITEMS,
            Job.ARRAY_DATA: objects.ARRAY_DATA,
            Job.BASES + Region.THREAD: start + threads,
            Job.BASES + Region.ARENA: start + arena,
            Job.BASES + Region.WEIGHTS: image.weights.ctypes.data,
            Job.BASES + Region.TABLES: image.table.ctypes.data,
            Job.BASES + Region.STEPS: image.table.ctypes.data + header.table_start,
            Job.BASES + Region.STATUS: start + 8 * Job.STATUS,
        }
        self.words[list(values)] = list(values.values())
