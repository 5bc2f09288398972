"""What a step costs: arithmetic, weights, and moving data between caches and cores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from lowtide.ir.dims import static
from lowtide.ir.memory import ceil_div
from lowtide.kernels.abi import Region
from lowtide.kernels.deferred import known
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.place.views import Buffer
from lowtide.kernels.plan.stage import Stage
from lowtide.kernels.schedule.bands import Banding
from lowtide.kernels.schedule.chains import Demand, Link, channel_slices
from lowtide.kernels.schedule.steps import WHOLE, divide, nth_span

_KEPT_FRACTION = 0.75  # of the private cache, that one task's weights and buffers may fill and still stay for the next
_MOST_SLICED = 8  # private caches. A slice of channels uses a part of its buffer, but each thread has room for it all
_UNHIDDEN_FRACTION = 1 / 8  # of the time to stream weights, that arithmetic does not cover


class Share(Enum):
    """Which part of a step's result each core has in its cache."""

    ROWS = 0
    CHANNELS = 1
    CALLER = 2


def _share(*, is_cut: bool, by_channels: bool) -> Share:
    if not is_cut:
        return Share.CALLER
    return Share.CHANNELS if by_channels else Share.ROWS


class Option(NamedTuple):
    """A way to run the last `length` stages as one step. It reads `own` bytes once, and `common` on every thread.

    A chain has `bands` and `slices`.
    """

    cycles: float
    length: int
    share: Share
    own: float
    common: float
    bands: int = 0
    slices: int = 0


@dataclass(frozen=True)
class StepCosts:
    """Of static stages. `weight_rate` is that of the level which holds all the program's weights."""

    model: MachineModel
    threads: int
    weight_rate: float

    @staticmethod
    def of(stages: Sequence[Stage], model: MachineModel, threads: int) -> StepCosts:
        in_cache = sum(stage.weight_bytes for stage in stages) < model.shared_cache
        return StepCosts(model, threads, model.shared_rate if in_cache else model.memory_rate)

    def _remote(self, size: float) -> float:
        """Fetching data of which other cores hold their share."""
        return size * (1 - 1 / self.threads) / self.model.remote_rate

    def _spill(self, size: float, working_set: float) -> float:
        """Data going out to the shared cache and back, as the working set outgrows the private one, and then beyond."""
        model = self.model
        shared = min(max(working_set / model.private_cache - 0.5, 0) * 2, 1)
        uncached = min(working_set * self.threads / model.shared_cache / 2, 1)
        return size * shared * (1 / model.shared_rate + uncached / model.memory_rate)

    def _output(self, stage: Stage) -> float:
        """Writing to the arena, whose lines another core may hold."""
        size = stage.output.nbytes / self.threads
        return self._spill(size, 2 * size) + self._remote(size) / 2

    def handover(self, before: Share, option: Option) -> float:
        """Starting a step, after one that left its result shared as `before`."""
        if self.threads == 1 or before == option.share == Share.CALLER:
            return 0
        readers = 1 if option.share == Share.CALLER else self.threads
        moved = option.common + (0 if before == option.share else option.own / readers)
        return self.model.barrier_cycles + self._remote(moved)

    def plain(self, stage: Stage) -> Option:
        """The stage as a step of its own."""
        division = divide(stage, self.model, self.threads, self.weight_rate)
        busiest = known(division.busiest) / WHOLE
        main = next((name for name in stage.axes if division.parts[name] != 1), None)
        share = _share(is_cut=main is not None, by_channels=main == stage.sliced_by)
        has_bands = stage.row_axis is not None
        # A cut of the outermost axis gives each thread its own matrices, which suits neither neighbour.
        by_matrix = has_bands and stage.flops != 0 and main == stage.work[0].name
        shares_weights = share == Share.CHANNELS or by_matrix or not has_bands
        weights = stage.weight_bytes * (busiest if shares_weights else 1)
        repeated = sum(axis.setup * (known(division.parts[axis.name]) - 1) for axis in stage.work) / self.threads
        cycles = max(stage.cycles * busiest + repeated, weights / self.weight_rate) + self._output(stage)

        sources = (buffer for buffer in stage.traffic if buffer is not stage.output.buffer)
        read = sum(stage.traffic[buffer] for buffer in sources if buffer.region == Region.ARENA)
        common = max((view.nbytes for view in Banding(stage).mixed), default=0) if share == Share.CHANNELS else 0
        if by_matrix and share == Share.ROWS:
            cycles += self._remote((read + stage.output.nbytes) / self.threads)
        return Option(cycles, 1, share, max(read - common, 0), common)

    def chains(self, links: Sequence[Link], band_count: int, slice_count: int) -> Iterator[Option]:
        """An option for each length of the chain, judged by the tallest of its bands nearest the middle."""
        model, last = self.model, links[0].banding
        images, bands = static(last.stage.output.shape[0]), known(last.most_bands(band_count))
        earlier = (last.band(bands, index) for index in range(bands // 2, -1, -1))
        demand = Demand(last, max(earlier, key=lambda band: known(band[1] - band[0])))
        is_sliced = slice_count > 1
        share = _share(is_cut=bands * images * slice_count > 1, by_channels=is_sliced)
        turns = ceil_div(bands * images * slice_count, self.threads)
        cold_turns = min(ceil_div(slice_count, self.threads), turns)

        # A task's cycles with its weights far away, in the shared cache, and in its own.
        cold = streamed = warm = 0.0
        weights = local = largest = stores = 0.0
        reads: dict[Buffer, tuple[float, bool]] = {}
        for length, link in enumerate(links, 1):
            stage, banding = link.stage, link.banding
            slices = channel_slices(links[:length], slice_count) if is_sliced else None
            is_too_large = link.is_local and stage.output.nbytes > _MOST_SLICED * model.private_cache * images
            if is_sliced and (slices is None or is_too_large):
                return
            width = known(nth_span(*slices, 0)[1]) / slices.channels if slices and link.sliced else 1
            first, end = map(known, demand.rows(link))
            rows = (end - first) / static(banding.height) / images
            fraction, repeated = rows * width, (1 - width) * (banding.channels.setup if banding.channels else 0)

            arithmetic = (stage.cycles * fraction + repeated * rows) * banding.overwork(end - first) + model.call_cycles
            own_weights = stage.weight_bytes * width
            streaming = own_weights / model.shared_rate
            cold += max(arithmetic, own_weights / self.weight_rate)
            streamed += max(arithmetic, streaming) + streaming * _UNHIDDEN_FRACTION
            warm += arithmetic
            weights += own_weights

            if link.is_local:
                local += stage.output.nbytes * fraction
                largest = max(largest, stage.output.nbytes * fraction)
            else:
                stores += self._output(stage)
            live = min(local, 2 * largest)
            later = warm if live + weights < model.private_cache * _KEPT_FRACTION else streamed
            cycles = cold * cold_turns + later * (turns - cold_turns) + self._spill(local, live) * turns + stores

            reads.pop(stage.output.buffer, None)
            for view in (access.view for access, _ in reversed(banding.reads)):
                if view.buffer.region == Region.ARENA:
                    reads[view.buffer] = view.nbytes, is_sliced and (view in banding.mixed or not link.sliced)
            own = sum(size for size, is_common in reads.values() if not is_common)
            common = sum(size for size, is_common in reads.values() if is_common)
            yield Option(cycles, length, share, own, common, bands, slice_count)
