"""Running consecutive stages on a band of rows at a time, so that what passes between them stays in cache.

Kernels know nothing of this: a band is a list of calls, on a buffer of the thread's own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lowtide.kernels.abi import Region
from lowtide.kernels.processor import Processor
from lowtide.kernels.stage import MEMORY_RATE, SHARED_CACHE_RATE, Banding, Extent, Rows, Span, Stage
from lowtide.kernels.steps import BARRIER_CYCLES, Call, Step, cut, plain_cycles, plain_step
from lowtide.kernels.views import Buffer

_LONGEST_CHAIN = 8
_BAND_COUNTS = (1, 2, 3, 4, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 48, 56, 64, 96, 128, 192, 256, 512)
_CALL_CYCLES = 100
_MAX_TASKS = 8192


def _geometry(rows: Rows) -> tuple[int, ...]:
    view, axis = rows
    return view.shape[0], view.strides[0] * (view.shape[0] > 1), view.shape[axis], view.strides[axis]


def _row_bytes(rows: Rows) -> int:
    return rows.view.strides[rows.axis] * rows.view.dtype.itemsize


def _stays_in_rows(rows: Rows) -> bool:
    """Whether each row of the view lies between its own start in the buffer and the next row's."""
    view, axis = rows
    reach = [(view.shape[other] - 1) * view.strides[other] for other in range(1, view.rank) if other != axis]
    return min(reach, default=0) >= 0 and view.offset + sum(reach) < view.strides[axis]


def _is_written_by_bands(writer: Stage, readers: Sequence[Stage]) -> bool:
    """Whether every reader takes the writer's rows as rows."""
    if not writer.banding or writer.output.buffer.region != Region.ARENA or not readers:
        return False
    written = writer.banding.output
    for reader in readers:
        reads = [it for it in reader.banding.reads if it.view.buffer is written.view.buffer] if reader.banding else []
        if (
            not reads
            or reader.output.buffer is writer.output.buffer
            or reader.output.shape[0] != writer.output.shape[0]
        ):
            return False
        if not all(_geometry(rows) == _geometry(written) and _stays_in_rows(rows) for rows in [written, *reads]):
            return False
    return True


@dataclass
class _Chain:
    """Stages of which only the last writes to the arena."""

    stages: Sequence[Stage]

    def __post_init__(self) -> None:
        self.bandings: list[Banding] = [stage.banding for stage in self.stages if stage.banding]
        self.heights = [rows.view.shape[rows.axis] for rows in (banding.output for banding in self.bandings)]
        self.images = self.stages[-1].output.shape[0]
        self.weights = sum(
            v.nbytes
            for it in self.stages
            for v in it.operands
            if v.buffer.region == Region.WEIGHTS and not v.buffer.is_cold
        )

    def bands(self, count: int) -> list[Span]:
        return cut(Extent(self.heights[-1], self.bandings[-1].granule), count)

    def rows(self, band: Span) -> list[Span]:
        """The rows that each stage computes for a band of the last one."""
        needed = {self.stages[-1].output.buffer: band}
        result = []
        for stage, banding, height in zip(self.stages[::-1], self.bandings[::-1], self.heights[::-1], strict=True):
            first, end = needed[stage.output.buffer]
            end = min(max(-(-end // banding.granule) * banding.granule, first + banding.minimum), height)
            first = min(first, end - banding.minimum) // banding.granule * banding.granule
            result.append((first, end))
            for rows, read in banding.reads.items():
                low, high = read((first, end))
                known = needed.get(rows.view.buffer, (low, high))
                needed[rows.view.buffer] = min(low, known[0]), max(high, known[1])
        return result[::-1]

    def cycles(self, count: int, threads: int, cache: int) -> float:
        bands = self.bands(count)
        rows = self.rows(max(bands[: len(bands) // 2 + 1][::-1], key=lambda band: band[1] - band[0]))
        task, local = 0.0, 0
        for stage, banding, height, (first, end) in zip(self.stages, self.bandings, self.heights, rows, strict=True):
            task += stage.cycles * (end - first) / height / self.images * banding.padding(end - first) + _CALL_CYCLES
            local += (end - first) * _row_bytes(banding.output)
        # Weights that share the cache with the bands are fetched again for each one, mostly behind arithmetic.
        task += _spill_cycles(local, local, cache) + _spill_cycles(self.weights, local + self.weights, cache) / 2
        turns = -(-len(bands) * self.images // threads)
        return task * turns + self.weights / MEMORY_RATE * (1 - 1 / threads) / 2 + BARRIER_CYCLES * (threads > 1)

    def step(self, count: int) -> Step:
        step = Step(list(self.stages), [], {stage.output.buffer: 0 for stage in self.stages[:-1]})
        bands = [self.rows(band) for band in self.bands(count)]
        for image in range(self.images):
            for rows in bands:
                shifts: dict[Buffer, int] = {}
                for banding, (first, end) in zip(self.bandings[:-1], rows, strict=False):
                    view, size = banding.output.view, _row_bytes(banding.output)
                    shifts[view.buffer] = -image * view.strides[0] * view.dtype.itemsize - first * size
                    step.local[view.buffer] = max(step.local[view.buffer], (end - first) * size)
                parts = zip(self.stages, self.bandings, rows, strict=True)
                step.tasks.append([Call(stage, banding.spans(image, band), shifts) for stage, banding, band in parts])
        return step


def _spill_cycles(size: float, working_set: float, cache: int) -> float:
    """The cost of `size` bytes going out to the shared cache and back, as the working set outgrows the private one."""
    return size / SHARED_CACHE_RATE * min(max(working_set / cache - 0.5, 0) * 2, 1)


def _plain_cycles(stage: Stage, threads: int, cache: int, *, passes_on: bool) -> float:
    working_set = sum(view.nbytes for view in stage.operands if not view.buffer.is_cold) / threads
    spill = _spill_cycles(stage.output.nbytes / threads, working_set, cache) if passes_on else 0
    return plain_cycles(stage, threads) + spill


def schedule(stages: Sequence[Stage], processor: Processor, threads: int) -> list[Step]:
    """The cheapest division of the stages into chains, by the cost model."""
    users: dict[Buffer, list[int]] = defaultdict(list)
    for index, stage in enumerate(stages):
        for view in stage.operands:
            users[view.buffer].append(index)
    cache = processor.private_cache
    best: list[tuple[float, int, int]] = [(0, 0, 0)]  # cycles up to a stage, its chain's length and number of bands
    last_reader: list[int] = []
    for end, stage in enumerate(stages):
        touching = users[stage.output.buffer]
        local = (
            len(touching) <= _LONGEST_CHAIN
            and touching[0] == end
            and _is_written_by_bands(stage, [stages[i] for i in touching[1:]])
        )
        last_reader.append(touching[-1] if local else len(stages))
        options = [(best[end][0] + _plain_cycles(stage, threads, cache, passes_on=local), 1, 0)]
        for start in range(end - 1, max(end - _LONGEST_CHAIN, -1), -1):
            if last_reader[start] > end:
                break
            chain = _Chain(stages[start : end + 1])
            if any(banding.minimum > height for banding, height in zip(chain.bandings, chain.heights, strict=True)):
                break
            handover = _plain_cycles(stage, threads, cache, passes_on=local) - plain_cycles(stage, threads)
            for count in _BAND_COUNTS:
                if count <= chain.heights[-1] and count * chain.images <= _MAX_TASKS:
                    cycles = best[start][0] + chain.cycles(count, threads, cache) + handover
                    options.append((cycles, end + 1 - start, count))
        best.append(min(options))
    steps, end = [], len(stages)
    while end:
        _, length, count = best[end]
        steps.append(_Chain(stages[end - length : end]).step(count) if count else plain_step(stages[end - 1], threads))
        end -= length
    return steps[::-1]
