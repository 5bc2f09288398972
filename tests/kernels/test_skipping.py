"""Products that skip a rectified input's zeros, on any machine."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support.graphs import Builder
from support.kernels import PROCESSORS, assert_kernels_match_oracle, assert_matches_oracle, run_executable
from support.schedules import assert_same_bits_as_whole_steps

from lowtide.c_export.processors import named_processor
from lowtide.ir import Graph, Sliding, TensorType, build, ops
from lowtide.ir.dims import Symbol
from lowtide.ir.rewrite import specialize
from lowtide.ir.types import FLOAT32
from lowtide.kernels.place.sizes import with_usual_sizes
from lowtide.kernels.plan import layers, products
from lowtide.kernels.plan.groups import plan_stages
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image


@pytest.fixture(params=PROCESSORS.values(), ids=PROCESSORS)
def processor(request, monkeypatch):
    """It skips zeros wherever that is legal."""
    monkeypatch.setattr(products, "_WORTH_SKIPPING", math.inf)
    monkeypatch.setattr(products, "_LEAST_SKIPPING_ROWS", 1)
    monkeypatch.setattr(layers, "choose_tiling", lambda *_: None)
    own = replace(request.param)
    vars(own)["model"] = replace(own.model, skipping_bytes=24 << 10)
    return own


def skips(graph, processor):
    return [bool(stage.plan.skipping) for stage in plan_stages(graph, processor) if hasattr(stage.plan, "skipping")]


def linear(x, weight):
    return build.apply(ops.Linear(), build.clamp(x, 0), build.constant(weight))


@pytest.mark.parametrize("seed", range(10))
def test_any_layer_and_schedule(seed, processor):
    builder = Builder(seed)
    groups, sides = builder.choice([1, 1, 2]), [builder.randint(1, 14) for _ in range(builder.randint(1, 2))]
    x = builder.input(builder.randint(1, 2), groups * builder.choice([17, 48, 64, 100, 130]), *sides)
    windows = [builder.window(side, (1, 1, 3)) for side in sides]
    y = builder.conv(build.clamp(x, 0), groups * builder.choice([19, 64, 130, 250]), windows, groups)
    y = builder.activation(build.binary("add", y, builder.input(*y.shape)) if seed % 2 else y)
    graph, inputs = builder.finish(y)
    assert skips(graph, processor) == [True]
    assert_kernels_match_oracle(graph, inputs, processor)
    assert_same_bits_as_whole_steps(graph, inputs, processor, builder)


def test_rows_that_are_empty_full_or_not_finite(processor):
    builder = Builder(0)
    graph, (x,) = builder.finish(linear(builder.input(300, 150), builder.normal(70, 150)))
    x[0], x[1], x[2, :-1], x[299, 149], x[7, 64], x[8, 63] = -1, 1, 0, np.nan, np.inf, -np.inf
    assert_kernels_match_oracle(graph, [x], processor)


def test_a_weight_that_is_not_finite_meets_the_zeros_too(processor):
    builder = Builder(0)
    weight = builder.normal(70, 150)
    weight[3, 4] = np.inf
    graph, inputs = builder.finish(linear(builder.input(30, 150), weight))
    assert skips(graph, processor) == [False]
    assert_kernels_match_oracle(graph, inputs, processor)


def test_any_number_of_rows(processor):
    builder, rows = Builder(0), Symbol("rows", 0, 400)
    x = build.placeholder("x", TensorType((rows, 90), FLOAT32))
    graph = Graph((x,), (linear(x, builder.normal(300, 90)),))
    assert skips(with_usual_sizes(graph), processor) == [True]
    executable = Executable(Image.build(graph, processor, 2))
    for count in (0, 1, 2, 129, 400):
        inputs = [builder.normal(count, 90)]
        assert_matches_oracle(run_executable(executable, inputs), specialize(graph, {"rows": count}), inputs)


def test_only_wide_layers_after_a_plain_relu_skip():
    builder, point = Builder(0), [Sliding(1)] * 2
    x = builder.input(1, 256, 14, 14)
    y = builder.conv(x, 256, point)
    rectified, summed = build.clamp(y, 0), build.clamp(build.binary("add", x, y), 0)
    outputs = [
        builder.conv(rectified, 256, point),
        builder.conv(rectified, 32, point),
        builder.conv(summed, 256, point),
    ]
    graph, _ = builder.finish(*outputs)
    assert skips(graph, named_processor("x86_64-linux-gnu", "znver5")) == [False, True, False, False]
