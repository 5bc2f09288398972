"""State is updated in place where nothing still needs its earlier values, and is right either way."""

import numpy as np
import pytest
from support.graphs import Builder
from support.kernels import PROCESSORS, assert_kernels_match_oracle

from lowtide.ir import Graph, Node, Sliding, build, ops
from lowtide.ir.types import INT64
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.schedule.scratch import Schedule
from lowtide.kernels.schedule.search import choose_steps
from lowtide.kernels.schedule.verify import verify_schedule

HOST = PROCESSORS["host"]


def put(state, rows, at):
    return Node(ops.Put((0,)), [state, rows, build.constant(np.reshape(at, (-1, 1)), INT64)])


def test_a_cache_is_not_copied():
    builder = Builder(0)
    rows, cache = builder.input(2, 64), builder.input(4096, 64)
    before = build.reduce("sum", cache, [0])
    updated = put(put(cache, build.binary("add", rows, before), [7, 9]), rows, [0, 7])
    graph = Graph(tuple(builder.inputs), (build.reduce("max", updated, [0]), updated), state_pairs=1)
    writers = [stage.name for stage in plan_stages(graph, HOST) if stage.output.size == cache.type.size]
    assert writers == ["put", "put"]
    assert_kernels_match_oracle(graph, builder.arrays, tolerance=1e-4)


@pytest.mark.parametrize("seed", range(60))
def test_random_updates(seed):
    """Any value may be read, returned or kept, before or after an update."""
    builder = Builder(seed)
    values = [builder.input(6, 6) for _ in range(3)]
    makers = [
        lambda a, b: put(a, build.slice_axis(b, 0, 1, 2), builder.sample(range(6), 2)),
        lambda a, b: put(a, build.clamp(build.slice_axis(b, 0, 3, 1), 0), [builder.randrange(6)]),
        lambda a, b: build.transpose(a, (1, 0)),
        lambda a, b: build.binary("sub", a, b),
        lambda a, b: build.apply(ops.MatMul(), a, build.transpose(b, (1, 0))),
        lambda a, b: build.concat([build.slice_axis(a, 0, 1, 5), build.slice_axis(b, 0, 0, 1)], 0),
    ]
    for _ in range(6):
        values.append(builder.choice(makers)(builder.choice(values), builder.choice(values)))
    graph = Graph(tuple(builder.inputs), tuple(builder.choices(values, k=4)), state_pairs=2)
    verify_schedule(Schedule.of(choose_steps(plan_stages(graph, HOST), HOST.model, 2), 2))
    assert_kernels_match_oracle(graph, builder.arrays, tolerance=1e-4)


def test_a_band_does_not_overwrite_its_neighbours_rows():
    builder = Builder(0)
    state = builder.input(1, 4, 96, 300)
    smoothed = build.pool("average", state, dict.fromkeys((2, 3), Sliding(3, pad=(1, 1))))
    graph = Graph((state,), (build.binary("add", build.clamp(state, 0), smoothed),), state_pairs=1)
    verify_schedule(Schedule.of(choose_steps(plan_stages(graph, HOST), HOST.model, 4), 4))
    assert_kernels_match_oracle(graph, builder.arrays, threads=4)
