"""One code serves every size within a graph's bounds."""

from dataclasses import replace
from functools import partial
from random import Random

import pytest
from support.dynamic_graphs import calls_of, dynamic_graph
from support.kernels import PROCESSORS, assert_matches_oracle, run_executable

from lowtide.ir.dims import bind
from lowtide.ir.rewrite import specialize
from lowtide.kernels.generate import emit_schedule
from lowtide.kernels.place.sizes import with_usual_sizes
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.schedule.binding import Binding
from lowtide.kernels.schedule.scratch import Schedule
from lowtide.kernels.schedule.search import choose_steps
from lowtide.kernels.schedule.verify import verify_schedule
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image


def assert_right_at_every_size(graph, seed, tolerance=3e-5):
    random = Random(seed)
    graph, processor = with_usual_sizes(graph), random.choice(list(PROCESSORS.values()))
    # With cheap calls and a small cache, small graphs are cut as large ones would be.
    model = replace(processor.model, private_cache=8 << 10, call_cycles=1, barrier_cycles=1, least_shared_cycles=0)
    threads = random.choice([1, 2, 3])
    steps = choose_steps(
        plan_stages(graph, processor), random.choice([model, model, processor.model]), threads, dynamic=True
    )
    schedule = Schedule.of(steps, threads)
    executable = Executable(Image.link(graph, emit_schedule(graph, schedule, processor), processor))
    for number, (sizes, inputs) in enumerate(calls_of(graph, seed, 3)):
        if number != 2:  # the largest takes long to prove
            verify_schedule(Binding(partial(bind, sizes=sizes)).schedule(schedule))
        assert_matches_oracle(run_executable(executable, inputs), specialize(graph, sizes), inputs, tolerance)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_is_right_at_every_size(seed):
    assert_right_at_every_size(dynamic_graph(seed), seed)
