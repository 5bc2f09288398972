"""Pools of planes whose rows lie along the lanes: tiles of several rows, joined rows, and indices."""

import numpy as np
import pytest
from support.graphs import Builder, node_by_node, quantized
from support.kernels import PROCESSORS, assert_kernels_match_oracle, each_processor
from support.schedules import assert_same_bits_as_whole_steps

from lowtide.ir import Sliding, build, ops
from lowtide.kernels.plan.groups import plan_stages


def planes(builder):
    sides = [builder.randint(1, builder.choice([9, 20, 70])) for _ in range(2)]
    depth = [builder.randint(1, 9)] * (builder.random() < 0.3)
    return builder.input(builder.choice([1, 2]), builder.choice([1, 3, 5]), *depth, *sides)


def with_ties_and_holes(builder, array):
    array[...] = array.round()
    for value in (np.nan, -np.inf, np.inf):
        array[builder.numbers.random(array.shape) < builder.choice([0, 0.02, 0.3])] = value


def used(builder, y):
    """What follows decides whether rows of results are consecutive."""
    match builder.randrange(5):
        case 0:
            return build.binary("add", y, builder.input(*y.shape[:-2], 1, y.shape[-1]))
        case 1:
            return build.binary("mul", y, builder.input(*y.shape))
        case 2:
            return build.concat([y, builder.input(*y.shape)], builder.randrange(y.rank))
    return y


def check(builder, graph, inputs):
    processor = builder.choice(list(PROCESSORS.values()))
    assert_kernels_match_oracle(graph, inputs, processor)
    assert_same_bits_as_whole_steps(graph, inputs, processor, builder)


@pytest.mark.parametrize("seed", range(40))
def test_values(seed):
    builder = Builder(seed)
    x = planes(builder)
    graph, inputs = builder.finish(used(builder, builder.any_pool(build.unary("neg", x) if seed % 2 else x)))
    if seed % 3 == 0:
        with_ties_and_holes(builder, inputs[0])
    elif seed % 5 == 0:
        graph, inputs = node_by_node(quantized(graph, inputs), inputs)
    check(builder, graph, inputs)


@pytest.mark.parametrize("seed", range(16))
def test_indices(seed):
    builder = Builder(seed)
    x = planes(builder)
    windows = [None, None, *map(builder.pool_window, x.shape[2:])]
    graph, inputs = builder.finish(build.apply(ops.PoolIndices(tuple(windows)), x))
    with_ties_and_holes(builder, inputs[0])
    check(builder, graph, inputs)


@each_processor
def test_small_planes_are_pooled_where_they_lie(processor):
    builder, window = Builder(0), Sliding(3, 2, pad=(1, 1))
    x = builder.input(1, 3, 12, 6)
    values = build.pool("max", x, {2: window, 3: window})
    graph, _ = builder.finish(values, build.apply(ops.PoolIndices((None, None, window, window)), x))
    pool, indices = (stage.plan for stage in plan_stages(graph, processor))
    assert pool.tall.joins_rows and indices.tiling
