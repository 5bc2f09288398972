"""How well networks' schedules keep many cores busy, by the machine model. Nothing is run."""

from __future__ import annotations

import math
from typing import Annotated, NamedTuple

import typer

from lowtide.ir import Graph
from lowtide.ir.dims import static
from lowtide.kernels.deferred import known
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.processor import Processor, host_processor
from lowtide.kernels.schedule.search import choose_steps
from lowtide.kernels.schedule.steps import StageCall, Step

THREADS = (4, 8, 16)


class Usage(NamedTuple):
    """The speed-up over one core, and the shares of all cores' time that go to no use."""

    speed_up: float
    steps: int
    idle: float
    repeated: float
    barriers: float

    def __str__(self) -> str:
        return f"{self.speed_up:.1f} | {self.steps} | {self.idle:.0%} | {self.repeated:.0%} | {self.barriers:.0%}"


def _cycles(call: StageCall) -> float:
    """Its share of the stage's, in whole granules."""
    shares = []
    for axis in call.stage.work:
        first, end = map(known, call.spans[axis.name])
        shares.append(math.ceil((end - first) / axis.granule) / math.ceil(static(axis.size) / axis.granule))
    return call.stage.cycles * math.prod(shares)


def busy_cycles(step: Step, threads: int) -> list[float]:
    """Each thread's, when each task goes to the first one free."""
    busy = [0.0] * threads
    for task in step.tasks:
        busy[busy.index(min(busy))] += sum(map(_cycles, task))
    return busy


def usage(graph: Graph, processor: Processor, threads: int) -> Usage:
    stages = plan_stages(graph, processor)
    steps = choose_steps(stages, processor.model, threads)
    loads = [busy_cycles(step, threads) for step in steps]
    needed, done, longest = sum(stage.cycles for stage in stages), sum(map(sum, loads)), sum(map(max, loads))
    barriers = processor.model.barrier_cycles * sum(len(step.tasks) > 1 for step in steps)
    time = longest + barriers
    shares = ((longest - done / threads) / time, (done - needed) / threads / time, barriers / time)
    return Usage(needed / time, len(steps), *shares)


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Networks. Default: resnet18 and mobilenet_v2.")] = None,
    precision: str = "float",
) -> None:
    """Print each schedule's speed-up in arithmetic, and what keeps it from the number of threads."""
    from benchmarks import workloads

    print("| Network | Threads | Speed-up | Steps | Idle | Repeated | Barriers |\n|---|--:|--:|--:|--:|--:|--:|")
    for name in names or ["resnet18", "mobilenet_v2"]:
        graph = workloads.network(name).graph(precision)
        for threads in THREADS:
            print(f"| {name} | {threads} | {usage(graph, host_processor(), threads)} |")


if __name__ == "__main__":
    typer.run(main)
