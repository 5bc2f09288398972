"""Each layer's time for the report: estimated by the cost model, or shared out from a profile."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from lowtide.ir import Origin, TensorType
from lowtide.ir.dims import usual
from lowtide.ir.rewrite import with_dims
from lowtide.ir.serialize import decode_graph
from lowtide.kernels.abi import Region
from lowtide.kernels.deferred import known
from lowtide.kernels.place.sizes import with_usual_sizes
from lowtide.kernels.place.views import Buffer
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.processor import host_processor
from lowtide.kernels.schedule.costs import StepCosts
from lowtide.kernels.schedule.search import choose_steps
from lowtide.kernels.schedule.steps import Step
from lowtide.report.timing import Profile, Schedule
from lowtide.runtime.cores import available_cores
from lowtide.runtime.cpu.profile import StepProfile


def estimate(payload: bytes | memoryview, inputs: int) -> Schedule:
    """Plans the kernels, and generates none. The graph's first `inputs` are the user's, and the rest is state."""
    graph = decode_graph(payload)
    sizes = ""
    if graph.symbols:
        graph = with_dims(with_usual_sizes(graph), usual)
        sizes = ", ".join(str(node.type) for node in graph.inputs[:inputs])
    processor = host_processor()
    stages = plan_stages(graph, processor)
    costs, steps = StepCosts.of(stages, processor.model, 1), choose_steps(stages, processor.model, 1)
    cycles: Counter[Origin] = Counter()
    planned: dict[Origin, int] = {}
    for step, size in zip(steps, _bytes_in_use(steps), strict=True):
        for stage in step.stages:
            cycles[stage.origin] += round(costs.plain(stage).cycles)
            planned[stage.origin] = max(planned.get(stage.origin, 0), size)
    return Schedule(cycles, planned, sizes)


def _bytes_in_use(steps: Sequence[Step]) -> Iterator[int]:
    shared = [[it for it in step.buffers if it.region == Region.ARENA and it not in step.local] for step in steps]
    last = {buffer: at for at, buffers in enumerate(shared) for buffer in buffers}
    live: set[Buffer] = set()
    for at, step in enumerate(steps):
        live = {buffer for buffer in (*live, *shared[at]) if last[buffer] >= at}
        yield sum(known(buffer.size) for buffer in live) + sum(map(known, step.local.values()))


def measured(profile: Sequence[StepProfile], inputs: Sequence[np.ndarray], threads: int | None) -> Profile:
    """The kernels of one step run interleaved, so they share its time as they share its estimated cycles."""
    seconds: dict[Origin, float] = defaultdict(float)
    for entry in profile:
        total = sum(cycles + 1 for _, cycles in entry.step.stages)
        for origin, cycles in entry.step.stages:
            seconds[Origin(*origin)] += entry.seconds * (cycles + 1) / total
    types = ", ".join(str(TensorType(array.shape, array.dtype)) for array in inputs)
    return Profile(seconds, threads or available_cores(), types)
