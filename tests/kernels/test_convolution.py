"""The choices that make convolutions fast, which must not change their results."""

import numpy as np
import pytest
from support.graphs import Builder, node_by_node, quantized
from support.kernels import assert_kernels_match_oracle, each_processor

from lowtide.ir import Graph, Quant, Sliding, TensorType, build, ops
from lowtide.ir.types import INT8, UINT8
from lowtide.kernels.emit.stages import emit_stage
from lowtide.kernels.emit.winograd.arithmetic import transform_cells, transform_filter, transform_products
from lowtide.kernels.generate import generate
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.plan.winograd.transform import LARGEST, Transform
from lowtide.kernels.processor import host_processor

# Images, input channels, output channels, the image's size, the kernel's.
WINOGRAD_SHAPES = [
    (1, 32, 40, (27, 30), (3, 3)),
    (2, 40, 33, (13, 18), (3, 3)),
    (1, 48, 48, (22, 21), (5, 5)),
    (1, 64, 64, (17, 17), (1, 7)),
    (1, 128, 120, (7, 8), (3, 3)),
    (2, 64, 64, (201,), (5,)),
    (1, 24, 32, (5, 12, 13), (3, 3, 3)),
    (1, 40, 48, (3, 16, 12), (1, 3, 3)),
    (2, 96, 96, (11, 5, 6), (3, 1, 1)),
]


def winograd_case(images, channels, columns, sizes, kernel):
    builder = Builder(channels)
    x, skip = builder.input(images, channels, *sizes), builder.input(images, columns, *sizes)
    y = builder.conv(x, columns, [Sliding(size, pad=(size // 2,) * 2) for size in kernel])
    return builder.finish(build.binary("add", y, skip))


@pytest.mark.parametrize(("outputs", "taps"), [(m, r) for r in (3, 4, 5, 7) for m in range(1, LARGEST + 2 - r)])
def test_transforms_compute_a_correlation(outputs, taps):
    class Number(float):
        is_float = True

        def fma(self, factor, addend):
            return Number(self * factor + addend)

    transform, random = Transform(outputs, taps), np.random.default_rng(0)
    cells, filter = random.standard_normal(transform.size), random.standard_normal(taps)
    for name in ("__add__", "__sub__", "__mul__"):
        setattr(Number, name, lambda a, b, name=name: Number(getattr(float, name)(a, float(b))))
    values = transform_filter(transform, list(map(Number, filter))) * transform.scales()
    np.testing.assert_allclose(values, transform.filter_matrix() @ filter)
    products = transform_cells(transform, list(map(Number, cells))) * values
    results = transform_products(transform, list(map(Number, products)))
    np.testing.assert_allclose(results, np.correlate(cells, filter), atol=1e-9)


@each_processor
@pytest.mark.parametrize("shape", WINOGRAD_SHAPES, ids=str)
def test_winograd_keeps_nan_and_infinity_where_pytorch_has_them(shape, processor):
    graph, inputs = winograd_case(*shape)
    assert any("winograd" in stage.name for stage in plan_stages(graph, processor))
    inputs[0].flat[[0, inputs[0].size // 3 + 40, -2]] = np.nan, np.inf, -np.inf
    assert_kernels_match_oracle(graph, inputs, processor, tolerance=1e-5)


@pytest.mark.parametrize("dilation", [2, 5, 9, 11, 12, 30])
@pytest.mark.parametrize("stride", [1, 2])
def test_taps_that_meet_only_padding_are_skipped(dilation, stride):
    builder = Builder(dilation)
    window = Sliding(3, stride, dilation, (dilation, dilation))
    graph, inputs = builder.finish(builder.conv(build.clamp(builder.input(2, 20, 11, 10), 0), 24, [window] * 2))
    assert_kernels_match_oracle(graph, inputs)
    assert_kernels_match_oracle(*node_by_node(quantized(graph, inputs), inputs))
    products = max(stage.flops for stage in plan_stages(graph, host_processor())) // (2 * graph.outputs[0].type.size)
    assert products == 20 if dilation >= 11 else products > 20


@pytest.mark.parametrize("dtype", [INT8, UINT8])
@pytest.mark.parametrize(("channels", "groups"), [(12, 2), (4, 4), (8, 2)])
def test_a_grouped_dot_product_reads_nothing_past_its_input(channels, groups, dtype):
    random = np.random.default_rng(0)
    pixels = build.placeholder("x", TensorType((1, 4, 4, channels), dtype, Quant(dtype, (0.1,), 3)))
    steps = random.integers(-9, 9, (16 * groups, channels // groups, 1, 1))
    weight = build.constant(steps, quant=Quant(INT8, (0.1,)))
    op, x = ops.Conv((Sliding(1),) * 2, groups), build.transpose(pixels, (0, 3, 1, 2))
    graph = Graph((pixels,), (build.apply(op, x, weight, quant=Quant(INT8, (0.3,))),))
    assert_kernels_match_oracle(graph, [random.integers(0, 100, pixels.shape).astype(dtype)])


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_nan_sum_is_quantized_to_the_zero_point(groups):
    builder = Builder(0)
    x, weight = builder.input(1, 4, 3, 5), build.constant(builder.normal(4, 4 // groups, 1, 1))
    op = ops.Conv((Sliding(1),) * 2, groups)
    graph, inputs = builder.finish(build.apply(op, x, weight, quant=Quant(INT8, (0.1,), 5)))
    inputs[0][0, 1, 2, 3] = np.nan
    assert_kernels_match_oracle(graph, inputs)


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_a_large_inverted_residual_never_stores_its_widest_tensor(threads):
    builder = Builder(1)
    x = builder.same_conv(builder.input(1, 3, 150, 160), 32, 3)
    graph, inputs = builder.finish(builder.same_conv(builder.inverted_residual(x), 8, 1))
    widest = max(node.type.nbytes for node in graph.operations)
    plan = generate(graph, host_processor(), threads)
    assert plan.arena_bytes + plan.thread_bytes < widest
    assert_kernels_match_oracle(graph, inputs, threads=threads)


def test_concatenation_is_a_placement():
    builder = Builder(2)
    x = builder.same_conv(builder.input(1, 3, 9, 9), 16, 1)
    for _ in range(3):
        x = build.concat([x, builder.same_conv(x, 16, 1)], 1)
    graph, inputs = builder.finish(build.reduce("mean", x, (2, 3)))
    assert [stage.name.split()[0] for stage in plan_stages(graph, host_processor())] == ["conv"] * 4 + ["mean"]
    assert_kernels_match_oracle(graph, inputs)


def test_a_change_of_layout_moves_whole_vectors():
    builder = Builder(3)
    graph, inputs = builder.finish(builder.same_conv(builder.input(1, 128, 32, 32), 16, 1))
    copy = plan_stages(graph, host_processor())[0]
    assert copy.name == "copy" and "load float" not in emit_stage(copy, host_processor()).body
    assert_kernels_match_oracle(graph, inputs)
