"""A large value, a NaN or an infinity reaches only the outputs whose windows hold it."""

import numpy as np
import pytest
import torch
from support.graphs import Builder
from support.kernels import each_processor

from lowtide.ir import Adaptive, Sliding, build, ops
from lowtide.ir.evaluate import evaluate
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.processor import host_processor
from lowtide.kernels.schedule.search import choose_steps
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image

LARGE = (30, -300, 3000, -9999, 1e6, 1e20, -3e38, -np.inf, np.nan)
# Input channels, output channels, the image's size, the kernel's.
SHAPES = [
    (64, 64, (28, 28), (3, 3)),
    (24, 33, (27, 30), (3, 3)),
    (128, 120, (7, 8), (3, 3)),
    (48, 48, (22, 21), (5, 5)),
    (64, 64, (17, 17), (1, 7)),
    (64, 64, (201,), (3,)),
    (24, 32, (5, 12, 13), (3, 3, 3)),
]


def convolution(weight, sizes, groups=1):
    builder = Builder(0)
    windows = tuple(Sliding(size, pad=(size // 2,) * 2) for size in weight.shape[2:])
    x = builder.input(1, weight.shape[1] * groups, *sizes)
    graph, (values,) = builder.finish(build.apply(ops.Conv(windows, groups), x, build.constant(weight, np.float32)))
    return graph, values


def filters(channels, columns, kernel):
    return Builder(1).normal(columns, channels, *kernel, scale=(channels * np.prod(kernel)) ** -0.5)


def runner(graph, processor=None, threads=1, *, expecting):
    executable = Executable(Image.build(graph, processor or host_processor(), threads))
    assert any(expecting in step.kernels for step in executable.image.header.steps)
    return lambda x: executable.run(x)[0]


def assert_large_values_stay_in_their_windows(run, x, kernel):
    """In one channel and in all, at a lone pixel and at so many that a tile has several."""
    random, expected = np.random.default_rng(0), run(x)
    spread = getattr(torch, f"max_pool{len(kernel)}d")
    for pixels in (1, x[0, 0].size // np.prod(kernel)):
        for channels in (slice(-1, None), slice(None)):
            for value in LARGE:
                marks = np.zeros(x.shape[2:], np.float32)
                marks.flat[random.choice(marks.size, pixels)] = 1
                reached = spread(torch.tensor(marks[None]), kernel, 1, [size // 2 for size in kernel])[0].numpy() > 0
                spoiled = x.copy()
                spoiled[0, channels, marks > 0] = value
                errors = np.abs(run(spoiled) - expected)[0][:, ~reached]
                assert errors.max(initial=0) < 1e-4 * expected.std(), (value, pixels, channels)


@each_processor
@pytest.mark.parametrize(("channels", "columns", "sizes", "kernel"), SHAPES, ids=str)
def test_winograd(channels, columns, sizes, kernel, processor):
    graph, x = convolution(filters(channels, columns, kernel), sizes)
    assert_large_values_stay_in_their_windows(runner(graph, processor, expecting="winograd"), x, kernel)


@pytest.mark.parametrize("kind", ["shifts", "edges", "ill-scaled", "pruned channel"])
def test_winograd_with_structured_filters(kind):
    weight, scales = np.zeros((64, 64, 3, 3)), np.ones((64, 1, 1), np.float32)
    if kind == "shifts":
        weight[range(64), range(64), 2, 2] = 1
    elif kind == "edges":
        weight[range(64), range(64)] = np.outer([1, 2, 1], [1, 0, -1])
    elif kind == "ill-scaled":
        scales[:32] = 1e5
        weight = filters(64, 64, (3, 3)) / scales
    else:
        weight[:, :-1] = filters(63, 64, (3, 3))
    graph, x = convolution(weight, (28, 28))
    assert_large_values_stay_in_their_windows(runner(graph, expecting="winograd"), x * scales, (3, 3))


@pytest.mark.parametrize("kind", ["normal", "rectified", "positive", "checkered", "huge", "tiny", "zero"])
def test_ordinary_images_are_not_convolved_directly(kind):
    """The filters for that come last among the weights, and here they are destroyed."""
    weight = filters(64, 64, (3, 3))
    graph, x = convolution(np.abs(weight) if kind == "positive" else weight, (28, 30))
    factors = {"rectified": x > 1, "positive": np.sign(x), "huge": 1e12, "tiny": 1e-12, "zero": 0}
    x *= np.indices(x.shape[2:]).sum(0) % 2 if kind == "checkered" else factors.get(kind, 1)
    image = Image.build(graph, host_processor(), 1)
    weights = image.weights.copy()
    weights[-weight.size * 4 :] = 0xFF
    broken = Executable(Image(image.header, image.objects, image.table, weights))
    assert np.isfinite(broken.run(x)[0]).all()
    x[0, 0, 9, 9] = 1e18
    assert np.isnan(broken.run(x)[0]).any()


def test_overlapping_bands_agree_on_a_tile_that_is_convolved_directly():
    builder = Builder(0)
    y = builder.same_conv(builder.input(1, 32, 28, 28), 32, 3)
    pooled = build.pool("average", y, dict.fromkeys((2, 3), Sliding(3, pad=(1, 1))))
    graph, (x,) = builder.finish(pooled, build.reduce("sum", y, [0, 1]))
    x[0, 5, 11:17:5, ::9] = np.nan
    steps = choose_steps(plan_stages(graph, host_processor()), host_processor().model, 2)
    calls = [call for step in steps for task in step.tasks for call in task if call.stage.name == "winograd output"]
    assert calls[0].spans["rows"][1] > calls[1].spans["rows"][0] and not any(
        it.stage.output.buffer in it.shifts for it in calls
    )
    alone, shared = (Executable(Image.build(graph, host_processor(), threads)) for threads in (1, 2))
    expected = [y.tobytes() for y in alone.run(x)]
    assert all([y.tobytes() for y in shared.run(x)] == expected for _ in range(2000))


def test_the_cut_of_channels_does_not_decide_what_is_convolved_directly():
    weight = filters(128, 128, (3, 3))
    weight[64:, 0] = 0
    graph, x = convolution(weight, (12, 12))
    x[0, 0, 5, 5] = 1e6
    alone, shared = (runner(graph, threads=threads, expecting="winograd")(x) for threads in (1, 4))
    assert alone.tobytes() == shared.tobytes()


@each_processor
@pytest.mark.parametrize(("depth", "columns", "kernel"), [(4, 4, (3, 3)), (1, 2, (3, 3)), (3, 1, (1, 1))], ids=str)
def test_narrow_groups_that_share_a_vector_stay_apart(depth, columns, kernel, processor):
    weight = filters(depth, 8 * columns, kernel)
    weight[:, 0, 0, 0] = -0.0
    graph, x = convolution(weight, (9, 11), groups=8)
    x[0, [0, 5, -1], [2, 4, 7], 3] = np.inf, np.nan, -np.inf
    np.testing.assert_allclose(runner(graph, processor, expecting="conv")(x), evaluate(graph, [x])[0], atol=1e-5)


@each_processor
@pytest.mark.parametrize("window", [Sliding(3, pad=(1, 1)), Sliding(13, 2), Sliding(5, 1, 2), Adaptive(7)], ids=str)
@pytest.mark.parametrize("axes", [(2, 3), (1, 2)], ids=str)
def test_average_pools(axes, window, processor):
    builder = Builder(0)
    graph, (x,) = builder.finish(build.pool("average", builder.input(1, 40, 40, 40), dict.fromkeys(axes, window)))
    run, marks = runner(graph, processor, expecting="pool"), np.zeros_like(x)
    marks[0, [3, 20], [17, 4], [8, 30]] = 1
    apart = run(marks) == 0
    for value in LARGE:
        np.testing.assert_array_equal(run(np.where(marks > 0, np.float32(value), x))[apart], run(x)[apart])
