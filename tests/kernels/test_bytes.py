"""The kernels that work on bytes side by side: depthwise convolution, narrowing, and activations from tables."""

import numpy as np
import pytest
from support.c_programs import run_exported
from support.graphs import Builder
from support.kernels import (
    assert_kernels_match_oracle,
    assert_matches_oracle,
    each_processor,
    run_executable,
    run_kernels,
)
from support.microkernels import XEON_WITH_AMX, Layers

from lowtide.c_export.processors import named_processor
from lowtide.ir import Graph, Node, Quant, Sliding, TensorType, build, ops
from lowtide.ir.dims import Symbol
from lowtide.ir.evaluate import evaluate
from lowtide.ir.rewrite import specialize
from lowtide.ir.types import INT8, UINT8
from lowtide.kernels.place.sizes import with_usual_sizes
from lowtide.kernels.plan.byte_depthwise import ByteDepthwisePlan
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.processor import host_processor
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image

ARM = named_processor("aarch64-linux-gnu", "cortex-a76")
BYTES = XEON_WITH_AMX.isa.integer_microkernel


def depthwise_layers(seed, count):
    builder, outputs = Layers(seed, BYTES), []
    for _ in range(count):
        channels, sizes = builder.choice([4, 16, 24, 32, 52, 64, 144]), (builder.randint(1, 9), builder.randint(1, 15))
        down, across = builder.window(sizes[0], (2, 3, 3, 5, 7)), builder.window(sizes[1])
        op = ops.Conv((down, across), channels)
        y = builder.layer(
            op, builder.operand(builder.choice([1, 2]), channels, *sizes), channels, 1, down.size, across.size
        )
        quant = Quant(builder.choice([INT8, UINT8]), (builder.choice([0.002, 0.02]),), builder.choice([0, 100]))
        outputs.append(
            build.transpose(build.quantize(builder.activation(y), builder.choice([quant, quant, None])), (0, 2, 3, 1))
        )
    return builder.finish(*outputs)


@each_processor
@pytest.mark.parametrize("seed", range(2))
def test_depthwise_convolutions_of_bytes(processor, seed):
    assert_kernels_match_oracle(*depthwise_layers(seed, 8), processor)


def test_depthwise_convolutions_of_bytes_on_arm(tmp_path):
    graph, inputs = depthwise_layers(2, 10)
    assert any(isinstance(stage.plan, ByteDepthwisePlan) for stage in plan_stages(graph, ARM))
    assert_matches_oracle(run_exported(graph, inputs, ARM, tmp_path), graph, inputs, None)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_convolution_of_bytes_takes_any_size_at_run_time(stride):
    builder, side = Layers(0, BYTES), Symbol("side", 1, 12)
    y = builder.layer(ops.Conv((Sliding(5, stride, pad=(2, 2)),) * 2, 40), builder.operand(1, 40, 12, 12), 40, 1, 5, 5)
    x = build.placeholder("x", builder.inputs[0].type.with_shape((1, 40, side, side)))
    graph = with_usual_sizes(Graph((x,), (y.with_inputs([x, *y.inputs[1:]]),)))
    executable = Executable(Image.build(graph, host_processor(), 2))
    for size in (1, 2, 3, 4, 7, 12):
        arrays = [builder.arrays[0][..., :size, :size]]
        assert_matches_oracle(run_executable(executable, arrays), specialize(graph, {"side": size}), arrays, None)


@each_processor
@pytest.mark.parametrize("dtype", [INT8, UINT8], ids=str)
def test_vectors_that_are_narrowed_together_saturate_and_round_to_even(processor, dtype):
    values = [-np.inf, -1e20, -40000, -129, -0.5, 0.5, 1.5, 2.5, 127.5, 255.5, 40000, 3e9, np.inf, np.nan]
    builder = Builder(0)
    y = Node(ops.Linear(), [builder.input(len(values), 1), build.constant(np.ones((112, 1), np.float32))])
    graph, _ = builder.finish(build.quantize(y, Quant(dtype, (1.0,), 2)))
    inputs = [np.array(values, np.float32)[:, None]]
    np.testing.assert_array_equal(run_kernels(graph, inputs, processor)[0], evaluate(graph, inputs)[0])


@each_processor
@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh"])
def test_an_activation_that_is_rounded_to_bytes_seldom_moves_a_step(function, processor):
    quant = Quant(np.dtype(np.int16), (0.001,))
    x = build.placeholder("x", TensorType((1 << 16,), quant.dtype, quant))
    graph = Graph((x,), (build.unary(function, x, quant=Quant(INT8, (0.01,), -100)),))
    inputs = [np.arange(-(1 << 15), 1 << 15, dtype=np.int16)]
    steps = run_kernels(graph, inputs, processor)[0].astype(int) - evaluate(graph, inputs)[0]
    assert np.abs(steps).max() <= 1 and np.count_nonzero(steps) < steps.size / 50
