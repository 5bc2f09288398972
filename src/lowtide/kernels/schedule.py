"""Dividing the stages into steps, by a model of what arithmetic, weights and moving data between cores cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import NamedTuple

from lowtide.kernels.abi import Region
from lowtide.kernels.chains import Demand, Link, bands, chain_step, link_before, slices
from lowtide.kernels.processor import Processor
from lowtide.kernels.stage import MEMORY_RATE, REMOTE_RATE, SHARED_CACHE_BYTES, SHARED_CACHE_RATE, Stage
from lowtide.kernels.steps import Step, plain_step, shared_out
from lowtide.kernels.views import Buffer

_LONGEST_CHAIN = 10
_BARRIER_CYCLES = 2500
_CALL_CYCLES = 100
_MAX_TASKS = 8192


class Share(Enum):
    """Which part of a step's result each core has in its cache."""

    ROWS = 0
    CHANNELS = 1
    CALLER = 2


class Option(NamedTuple):
    """A way to run the last `length` stages as one step. It reads `own` bytes once, and `common` on every thread."""

    cycles: float
    length: int
    share: Share
    own: float
    common: float
    make: Callable[[], Step]


@dataclass
class _Model:
    threads: int
    cache: int
    weight_rate: float

    def spill(self, size: float, working_set: float) -> float:
        """Data going out to the shared cache and back, as the working set outgrows the private one, and then beyond."""
        shared = min(max(working_set / self.cache - 0.5, 0) * 2, 1)
        uncached = min(working_set * self.threads / SHARED_CACHE_BYTES / 2, 1)
        return size * shared * (1 / SHARED_CACHE_RATE + uncached / MEMORY_RATE)

    def output(self, stage: Stage) -> float:
        """Writing to the arena, whose lines another core may hold."""
        size = stage.output.nbytes / self.threads
        return self.spill(size, 2 * size) + size * (1 - 1 / self.threads) / REMOTE_RATE / 2

    def handover(self, before: Share, option: Option) -> float:
        if self.threads == 1 or before == option.share == Share.CALLER:
            return 0
        readers = 1 if option.share == Share.CALLER else self.threads
        moved = option.common + (0 if before == option.share else option.own / readers)
        return _BARRIER_CYCLES + moved * (1 - 1 / self.threads) / REMOTE_RATE

    def plain(self, stage: Stage) -> Option:
        parts, fraction = shared_out(stage, self.threads)
        main = next((axis for axis in stage.cuts if parts[axis] > 1), None)
        banding = stage.banding
        share = Share.CALLER if main is None else Share.CHANNELS if banding and main == banding.channels else Share.ROWS
        shares_weights = share == Share.CHANNELS or (bool(banding) and main == 0 and stage.flops > 0) or not banding
        weights = stage.weight_bytes * (fraction if shares_weights else 1)
        cycles = max(stage.cycles * fraction, weights / self.weight_rate) + self.output(stage)
        read = sum(
            it.nbytes
            for it in stage.operands
            if it.buffer.region == Region.ARENA and it.buffer is not stage.output.buffer
        )
        common = banding.mixed.nbytes if share == Share.CHANNELS and banding and banding.mixed else 0
        if shares_weights and banding and share == Share.ROWS:  # cut by matrix, which suits neither neighbour
            cycles += (read + stage.output.nbytes) / self.threads * (1 - 1 / self.threads) / REMOTE_RATE
        return Option(cycles, 1, share, max(read - common, 0), common, partial(plain_step, stage, self.threads))

    def chains(self, links: Sequence[Link], band_count: int, slice_count: int) -> Iterator[Option]:
        """An option for each length of the chain."""
        last = links[0].stage
        images, all_bands = last.output.shape[0], bands(last, band_count)
        demand = Demand(last, max(all_bands[len(all_bands) // 2 :: -1], key=lambda band: band[1] - band[0]))
        turns = -(-len(all_bands) * images * slice_count // self.threads)
        cold_turns = min(-(-slice_count // self.threads), turns)
        cold = warm = streamed = local = largest = weights = stores = 0.0
        reads: dict[Buffer, tuple[float, bool]] = {}
        for length, link in enumerate(links, 1):
            stage, banding, width = link.stage, link.stage.banding, 1.0
            assert banding
            if slice_count > 1:
                parts = slices(links[:length], slice_count) if links[0].sliced else []
                if len(parts) < slice_count or not (link.sliced or link.is_local):
                    return
                width = max(end - first for first, end in parts) / parts[-1][1] if link.sliced else 1
            first, end = demand.rows(link)
            fraction = (end - first) / banding.height / images * width
            arithmetic = stage.cycles * fraction * banding.padding(end - first) + _CALL_CYCLES
            cold += max(arithmetic, stage.weight_bytes * width / self.weight_rate)
            streamed += (
                max(arithmetic, stage.weight_bytes * width / SHARED_CACHE_RATE)
                + stage.weight_bytes * width / SHARED_CACHE_RATE / 8
            )
            warm += arithmetic
            weights += stage.weight_bytes * width
            local += stage.output.nbytes * fraction * link.is_local
            largest = max(largest, stage.output.nbytes * fraction * link.is_local)
            live = min(local, 2 * largest)
            stores += 0 if link.is_local else self.output(stage)
            reads.pop(stage.output.buffer, None)
            for view, _ in banding.reads:
                if view.buffer.region == Region.ARENA:
                    reads[view.buffer] = view.nbytes, slice_count > 1 and (view == banding.mixed or not link.sliced)
            later = warm if live + weights < self.cache * 0.75 else streamed
            cycles = cold * cold_turns + later * (turns - cold_turns) + self.spill(local, live) * turns + stores
            own, common = (
                sum(size for size, is_common in reads.values() if is_common == kind) for kind in (False, True)
            )
            share = Share.CHANNELS if slice_count > 1 else Share.ROWS if len(all_bands) * images > 1 else Share.CALLER
            yield Option(
                cycles, length, share, own, common, partial(chain_step, links[:length], band_count, slice_count)
            )

    def options(self, links: Sequence[Link]) -> Iterator[Option]:
        last = links[0].stage
        assert last.banding
        most = min(-(-last.banding.height // last.banding.granule), _MAX_TASKS // last.output.shape[0])
        size = sum(link.stage.output.nbytes for link in links) // last.output.shape[0]
        multiples = (1, 2, 3, 4, 7, 14, 28, 56, 128)
        useful = [
            count * self.threads for count in multiples if count == 1 or size // (count * self.threads) > 32 << 10
        ]
        for count in sorted({min(count, most) for count in (1, *useful)} - {0}):
            yield from self.chains(links, count, 1)
        if links[0].sliced and most:
            for count in sorted({self.threads, 2 * self.threads, 4 * self.threads} - {1}):
                yield from self.chains(links, 1, count)


class _Path(NamedTuple):
    cycles: float
    option: Option | None
    before: Share


def schedule(stages: Sequence[Stage], processor: Processor, threads: int) -> list[Step]:
    users = Counter(view.buffer for stage in stages for view in stage.operands)
    in_cache = sum(stage.weight_bytes for stage in stages) < SHARED_CACHE_BYTES
    model = _Model(threads, processor.private_cache, SHARED_CACHE_RATE if in_cache else MEMORY_RATE)
    best: list[dict[Share, _Path]] = [{Share.CALLER: _Path(0, None, Share.CALLER)}]
    for end, stage in enumerate(stages, 1):
        links: list[Link] = []
        for earlier in reversed(stages[max(end - _LONGEST_CHAIN, 0) : end]):
            if not (link := link_before(earlier, links, users[earlier.output.buffer])):
                break
            links.append(link)
        paths: dict[Share, _Path] = {}
        for option in [model.plain(stage), *(model.options(links) if links else [])]:
            for before, path in best[end - option.length].items():
                cycles = path.cycles + option.cycles + model.handover(before, option)
                if option.share not in paths or cycles < paths[option.share].cycles:
                    paths[option.share] = _Path(cycles, option, before)
        best.append(paths)
    steps, end = [], len(stages)
    path = min(best[end].values(), key=lambda path: path.cycles)
    while path.option:
        steps.append(path.option.make())
        end -= path.option.length
        path = best[end][path.before]
    return steps[::-1]
