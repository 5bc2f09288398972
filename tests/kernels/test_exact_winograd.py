"""Winograd's algorithm in integers gives the very sums of a direct convolution, at the limits of every range."""

import itertools

import numpy as np
import pytest
from support.kernels import run_executable, run_kernels
from support.microkernels import multiplying_words, runnable

from lowtide.c_export.processors import named_processor
from lowtide.ir import Graph, Node, Quant, Sliding, TensorType, build, ops
from lowtide.ir.dims import Symbol
from lowtide.ir.types import INT8, UINT8
from lowtide.kernels.plan import layers
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.plan.winograd.exact import LARGEST_EXACT, ExactTransform, is_exact, spare_bits
from lowtide.kernels.plan.winograd.transform import Tiling
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image

PROCESSOR = multiplying_words()
RANDOM = np.random.default_rng(0)


def convolution(shape, quant, steps, pads):
    """With scales of one, so that its floats are the sums themselves."""
    x = build.placeholder("x", TensorType(shape, quant.dtype, quant))
    weight = build.constant(steps.astype(INT8), quant=Quant(INT8, (1.0,)))
    windows = tuple(Sliding(size, pad=(pad, pad)) for size, pad in zip(steps.shape[2:], pads, strict=True))
    return Graph((x,), (Node(ops.Conv(windows, 1), [x, weight]),))


def direct_sums(cells, quant, steps, pads):
    axes = range(2, cells.ndim)
    padded = np.pad(cells.astype(float) - quant.zero_point, [(0, 0), (0, 0), *((pad, pad) for pad in pads)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, steps.shape[2:], tuple(axes))
    sums = np.tensordot(windows, steps, ([1, *range(cells.ndim, windows.ndim)], [1, *axes]))
    return np.moveaxis(sums, -1, 1).astype(np.float32)


def assert_exact(cells, quant, steps, pads, processor=PROCESSOR):
    graph = convolution(cells.shape, quant, steps, pads)
    (result,) = run_kernels(graph, [cells.astype(quant.dtype)], processor)
    np.testing.assert_array_equal(result, direct_sums(cells, quant, steps, pads))
    return " ".join(stage.name for stage in plan_stages(graph, processor))


@pytest.mark.parametrize(
    ("outputs", "taps", "quant"),
    [
        ((4, 4), (3, 3), Quant(INT8, (1.0,), -128)),
        ((3, 2), (3, 3), Quant(UINT8, (1.0,), 255)),
        ((2, 2), (5, 3), Quant(INT8, (1.0,), 7)),
        ((1, 3), (1, 4), Quant(UINT8, (1.0,), 0)),
    ],
)
def test_the_largest_cells_and_weights_of_either_sign(outputs, taps, quant, monkeypatch):
    tiling = Tiling(*map(ExactTransform, outputs, taps))
    assert is_exact(tiling, 6)
    monkeypatch.setattr(layers, "choose_tiling", lambda *_: tiling)
    cells, steps = RANDOM.choice(quant.limits, (8, 22, 11, 9)), RANDOM.choice([-128, 127], (13, 22, *taps))
    # Each image and filter is the same in all channels, and has the signs that make one transformed value largest.
    for at, point in enumerate((0, 1, -1, 2, -2, None)):
        signs = np.outer(*(np.resize(np.sign([*it.others(point), 0]), it.size) for it in tiling[:2]))
        cells[at, :, : signs.shape[0], : signs.shape[1]] = np.where(signs > 0, *quant.limits[::-1])
    for at, (sign, turn) in enumerate(itertools.product((1, -1), repeat=2)):
        steps[at] = np.where(sign * turn ** np.indices(taps).sum(0) > 0, 127, -128)
    assert "winograd" in assert_exact(cells, quant, steps, (0, 0))


@pytest.mark.parametrize(
    ("shape", "kernel"), [((1, 48, 21, 18), (3, 3)), ((2, 64, 150), (3,)), ((1, 24, 3, 12, 13), (3, 3, 3))], ids=str
)
def test_layers_take_it_where_bytes_have_no_dot_product(shape, kernel):
    cells, steps = RANDOM.integers(-128, 128, shape), RANDOM.integers(-127, 128, (64, shape[1], *kernel))
    assert "winograd" in assert_exact(cells, Quant(INT8, (1.0,), 5), steps, [1] * len(kernel))


@pytest.mark.parametrize("name", ["cascadelake", "alderlake"])
@pytest.mark.parametrize(
    ("shape", "gains"), [((1, 96, 27, 32), True), ((1, 64, 4, 24, 24), True), ((1, 96, 7, 7), False)], ids=str
)
def test_large_images_take_it_despite_a_dot_product(name, shape, gains):
    processor, kernel = runnable(named_processor("x86_64-linux-gnu", name)), [3] * (len(shape) - 2)
    cells, steps = RANDOM.integers(-128, 128, shape), RANDOM.integers(-127, 128, (96, shape[1], *kernel))
    assert ("winograd" in assert_exact(cells, Quant(INT8, (1.0,), 5), steps, [1] * len(kernel), processor)) == gains


def test_one_code_is_exact_at_every_size():
    quant, steps = Quant(INT8, (1.0,), -3), RANDOM.integers(-127, 128, (40, 48, 3, 3))
    graph = convolution((1, 48, Symbol("height", 1, 200), Symbol("width", 1, 200)), quant, steps, (1, 1))
    executable = Executable(Image.build(graph, PROCESSOR, 2))
    assert "winograd" in " ".join(step.kernels for step in executable.steps)
    for sides in ((1, 1), (6, 13), (19, 8)):
        cells = RANDOM.integers(-128, 128, (1, 48, *sides), INT8)
        np.testing.assert_array_equal(run_executable(executable, [cells])[0], direct_sums(cells, quant, steps, (1, 1)))


def test_sums_without_bits_to_spare_take_a_smaller_transform():
    cells, quant = np.full((1, 128, 24, 24), 127), Quant(INT8, (1.0,), -128)
    steps = np.full((32, 128, 3, 3), 127)
    assert "F(4x4)" in assert_exact(cells, quant, steps // 2, (1, 1))
    assert spare_bits(steps, quant) == 5
    assert "F(4x4)" not in assert_exact(cells, quant, steps, (1, 1))


def test_filters_that_outgrow_16_bits_are_not_transformed():
    widest = ExactTransform(LARGEST_EXACT - 4, 5)
    assert not is_exact(Tiling(widest, widest), 31)
