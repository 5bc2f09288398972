"""Dividing the stages into the steps that cost least, by dynamic programming."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from lowtide.ir.dims import lower_bound, static, usual
from lowtide.ir.memory import align
from lowtide.kernels.deferred import Amount, defer, deferred, greatest, if_below, known
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.plan.stage import Stage
from lowtide.kernels.schedule.bands import Banding
from lowtide.kernels.schedule.binding import Binding
from lowtide.kernels.schedule.chains import Link, chain_step, channel_slices, longest_chains
from lowtide.kernels.schedule.costs import Option, Share, StepCosts
from lowtide.kernels.schedule.steps import Step, cycles_of, divide, plain_step

_MAX_TASKS = 8192
_BANDS_PER_THREAD = (2, 3, 4, 7, 14, 28, 56, 128)  # worth trying, besides one
_SLICES_PER_THREAD = (1, 2, 4)
_LEAST_BAND_BYTES = 32 << 10
# A dynamic program is judged as if this share of its calls were small, with so much of the usual work.
_SMALL_CALLS, _SMALL_WORK = 1 / 4, 1 / 32


class _Path(NamedTuple):
    """The cheapest way through some first stages: its last step, and how the step before that left its result."""

    cycles: float
    option: Option | None
    before: Share


def _chain_options(costs: StepCosts, links: Sequence[Link]) -> Iterator[Option]:
    last, threads = links[0].banding, costs.threads
    images = static(last.stage.output.shape[0])
    most = known(last.most_bands(_MAX_TASKS // images))
    if not most:
        return
    image_bytes = sum(link.stage.output.nbytes for link in links) // images
    finer = [count * threads for count in _BANDS_PER_THREAD if image_bytes // (count * threads) > _LEAST_BAND_BYTES]
    for count in sorted({min(count, most) for count in (1, threads, *finer)}):
        yield from costs.chains(links, count, 1)
    for count in _SLICES_PER_THREAD:
        if count * threads > 1:
            yield from costs.chains(links, 1, count * threads)


def _for_small_calls(option: Option, links: Sequence[Link], costs: StepCosts) -> Option:
    """Every band reads all the weights. A call with few rows then waits for them, and threads gain it nothing."""
    if option.share != Share.ROWS:
        return option
    stages = [link.stage for link in links[: option.length]]
    arithmetic = sum(
        it.cycles * max(lower_bound(it.output.size) / max(it.output.usual_size, 1), _SMALL_WORK) for it in stages
    )
    reading = sum(stage.weight_bytes for stage in stages) / costs.weight_rate
    slowdown = max(arithmetic, reading * costs.threads) / max(arithmetic, reading, 1)
    return option._replace(cycles=option.cycles * (1 + (slowdown - 1) * _SMALL_CALLS))


def _dynamic_bands(links: Sequence[Link], option: Option, model: MachineModel, threads: int) -> Amount:
    """Bands about as tall as at the usual sizes, and so many that each thread has its share of the tasks."""
    last = links[0].banding
    height = usual(last.height)
    bands = greatest((deferred(last.height) * option.bands + height // 2) // height, 1) if option.bands > 1 else 1
    cycles = sum(cycles_of(link.stage) for link in links)
    used = if_below(cycles, int(model.least_shared_cycles), 1, threads)
    return align(bands, used // defer("gcd", last.stage.output.shape[0] * option.slices, used))


def _step(stage: Stage, links: Sequence[Link], option: Option, costs: StepCosts, *, dynamic: bool) -> Step:
    if not option.bands:
        return plain_step(stage, divide(stage, costs.model, costs.threads, costs.weight_rate).parts, dynamic=dynamic)
    links = links[: option.length]
    is_static = all(isinstance(size, int) for link in links for size in link.stage.output.shape)
    bands = option.bands if is_static else _dynamic_bands(links, option, costs.model, costs.threads)
    return chain_step(
        links, bands, channel_slices(links, option.slices) if option.slices > 1 else None, dynamic=dynamic
    )


def choose_steps(stages: Sequence[Stage], model: MachineModel, threads: int, *, dynamic: bool = False) -> list[Step]:
    """A dynamic program's steps are those that suit its usual sizes. Each call cuts them into tasks for its own."""
    chains = judged_chains = list(longest_chains(stages))
    judged = stages
    if dynamic:
        twin = Binding(usual).stage
        banding = cache(lambda stage: Banding(twin(stage)))
        judged = list(map(twin, stages))
        judged_chains = [
            [it._replace(stage=twin(it.stage), banding=banding(it.stage)) for it in links] for links in chains
        ]
    costs = StepCosts.of(stages, model, threads)
    best: list[dict[Share, _Path]] = [{Share.CALLER: _Path(0, None, Share.CALLER)}]
    for stage, judged_links, links in zip(judged, judged_chains, chains, strict=True):
        paths: dict[Share, _Path] = {}
        options = _chain_options(costs, judged_links) if links else []
        for option in [costs.plain(stage), *(_for_small_calls(it, links, costs) if dynamic else it for it in options)]:
            for before, path in best[-option.length].items():
                cycles = path.cycles + option.cycles + costs.handover(before, option)
                if option.share not in paths or cycles < paths[option.share].cycles:
                    paths[option.share] = _Path(cycles, option, before)
        best.append(paths)

    steps, end = [], len(stages)
    path = min(best[end].values(), key=lambda path: path.cycles)
    while path.option:
        steps.append(_step(stages[end - 1], chains[end - 1], path.option, costs, dynamic=dynamic))
        end -= path.option.length
        path = best[end][path.before]
    return steps[::-1]
