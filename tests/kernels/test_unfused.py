"""The kernels that sort, accumulate, put and work on boxes, against the evaluator."""

import numpy as np
import pytest
from support.c_programs import run_exported
from support.kernels import (
    assert_kernels_match_oracle,
    assert_matches_oracle,
    each_processor,
    run_executable,
    run_kernels,
)

from lowtide.c_export.processors import named_processor
from lowtide.errors import InputError
from lowtide.ir import Graph, TensorType, build, ops
from lowtide.ir.dims import Symbol, smaller
from lowtide.ir.rewrite import specialize
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, INT64, UINT8
from lowtide.kernels.generate import emit_schedule
from lowtide.kernels.place.sizes import with_usual_sizes
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.processor import host_processor
from lowtide.kernels.schedule.scratch import Schedule
from lowtide.kernels.schedule.search import choose_steps
from lowtide.kernels.schedule.verify import verify_schedule
from lowtide.runtime.cpu import CpuModel
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image

SPECIAL = np.array([0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-42], np.float32)


def graph_of(function, *arrays):
    inputs = [build.placeholder(f"x{at}", TensorType(array.shape, array.dtype)) for at, array in enumerate(arrays)]
    return Graph(tuple(inputs), tuple(function(*inputs)))


def check(function, *arrays, processor=None, tolerance=None):
    graph, processor = graph_of(function, *arrays), processor or host_processor()
    verify_schedule(Schedule.of(choose_steps(plan_stages(graph, processor), processor.model, 2), 2))
    assert_kernels_match_oracle(graph, arrays, processor, tolerance=tolerance)


def awkward_rows(length, dtype):
    """Random, rising, falling, all equal, full of ties, and with the dtype's extremes."""
    random = np.random.default_rng(length)
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        plain, extremes = random.integers(limits.min, limits.max, length, dtype), [limits.min, limits.max, 0]
    else:
        plain, extremes = random.standard_normal(length).astype(dtype), SPECIAL.astype(dtype)
    extremes = np.where(random.random(length) < 0.3, random.choice(np.array(extremes, dtype), length), plain)
    rows = [plain, np.sort(plain), np.sort(plain)[::-1], np.full(length, plain[0]), random.choice(plain[:3], length)]
    return np.stack([*rows, extremes]).astype(dtype)


@each_processor
@pytest.mark.parametrize(
    ("length", "dtype"),
    [(1, FLOAT32), (9, FLOAT16), (64, INT64), (97, FLOAT32), (333, UINT8), (1200, INT64), (2500, FLOAT32)],
    ids=str,
)
def test_the_first_cells_in_order(length, dtype, processor):
    counts = sorted({1, min(7, length), length // 9 + 1, length})

    def sorts(x):
        return [build.apply(ops.ArgSort(1, count, descending=bool(at % 2)), x) for at, count in enumerate(counts)]

    check(sorts, awkward_rows(length, dtype), processor=processor)


def test_a_sort_along_an_outer_axis_feeds_a_concatenation():
    def sorts(x):
        return [build.concat([build.apply(ops.ArgSort(0, count), x) for count in (600, 3)], 0)]

    check(sorts, awkward_rows(600, INT32).T.copy())


@each_processor
@pytest.mark.parametrize("combine", ["add", "mul", "maximum", "minimum", "logaddexp"])
def test_running_totals(combine, processor):
    def totals(x, y, z):
        sources = [x, y] if combine == "logaddexp" else [x, y, z]
        return [build.apply(ops.Cumulate(combine, axis), it) for it in sources for axis in (0, 1)]

    x = awkward_rows(37, FLOAT32)
    check(totals, x, x[:3, :19].astype(BFLOAT16), awkward_rows(21, INT8), processor=processor)


def test_a_long_running_sum_keeps_its_later_terms():
    x = np.full(300_000, 0.1, np.float32)
    (sums,) = run_kernels(graph_of(lambda x: [build.apply(ops.Cumulate("add", 0), x)], x), [x])
    np.testing.assert_allclose(sums, x.astype(np.float64).cumsum(), rtol=1e-7)


@each_processor
@pytest.mark.parametrize("combine", ["set", "add", "mul", "maximum", "minimum"])
def test_puts_of_slices_and_of_cells(combine, processor):
    random = np.random.default_rng(0)
    x, updates = random.standard_normal((2, 3, 6, 21)).astype(np.float32)
    vector, cells = random.integers(-3, 3, 6, np.int32), random.integers(0, 3, x.shape)

    def puts(x, updates, vector, cells):
        half, turned = (build.cast(it, FLOAT16) for it in (x, updates)), build.transpose(x, (0, 2, 1))
        pairs = build.reshape(build.slice_axis(build.slice_axis(updates, 0, 0, 1), 2, 0, 6), (6, 6, 1))
        return [
            build.apply(ops.Put((1,), combine, wraps=True), *half, vector),
            build.apply(ops.Put((2,), combine, wraps=True), turned, build.transpose(updates, (0, 2, 1)), vector),
            build.apply(ops.Put((0, 2), combine, wraps=True), x, pairs, vector, build.unary("not", vector)),
            build.apply(ops.Put((0,), combine), x, updates, cells),
            build.apply(ops.Put((1,), combine), x, updates, build.slice_axis(cells, 2, 0, 1)),
        ]

    check(puts, x, updates, vector, cells, processor=processor)


@pytest.mark.parametrize(("wraps", "bad"), [(False, -1), (False, 5), (True, -6), (True, 2**62)])
def test_a_put_out_of_range_is_an_error(wraps, bad):
    arrays = np.zeros((5, 3), np.float32), np.ones((2, 3), np.float32), np.array([4, bad])
    model = CpuModel(graph_of(lambda *inputs: [build.apply(ops.Put((0,), wraps=wraps), *inputs)], *arrays))
    with pytest.raises(InputError, match="out of range"):
        model.run(*arrays)


@each_processor
@pytest.mark.parametrize("count", [1, 40, 700])
def test_suppression(count, processor):
    random = np.random.default_rng(count)
    corners = random.integers(0, 30, (count, 2))  # whole numbers, so that overlaps equal the threshold
    boxes = np.hstack([corners, corners + random.integers(0, 9, (count, 2))]).astype(np.float32)
    boxes[count // 2, 1] = np.nan

    def keep(boxes, groups):
        return [build.apply(ops.Suppress(threshold), boxes, groups) for threshold in (0.0, 0.1, 0.5)]

    check(keep, boxes, random.integers(0, 2, count) << 40, processor=processor)


@each_processor
def test_regions_inside_across_and_outside_an_image(processor):
    random = np.random.default_rng(0)
    x = random.standard_normal((2, 19, 7, 9)).astype(np.float32)
    regions = np.hstack([random.integers(0, 2, (12, 1)), random.uniform(-9, 25, (12, 4))]).astype(np.float32)

    def bins(x, regions):
        halves = [build.cast(it, FLOAT16) for it in (x, regions)]
        kinds = [(0, True), (0, False), (2, True)]
        return [
            *(build.apply(ops.RoiAlign(3, 2, 0.5, *kind), x, regions) for kind in kinds),
            build.apply(ops.RoiAlign(1, 1, 1.0, 1, False), *halves),
        ]

    check(bins, x, regions, processor=processor)


@each_processor
def test_shifts_by_any_count(processor):
    def shifts(a, b):
        pairs = [(build.cast(a, dtype), build.cast(b, dtype)) for dtype in (INT64, INT32, INT8, UINT8)]
        return [build.binary(function, *pair) for pair in pairs for function in ("left_shift", "right_shift")]

    check(shifts, np.array([[-(2**63)], [-77], [0], [201], [2**31 - 1]]), np.arange(-2, 67), processor=processor)


@each_processor
def test_sines_near_their_zeros_keep_their_digits(processor):
    x = (np.geomspace(1, 1e9, 20_000).round() * (np.pi / 2)).astype(np.float32)
    graph = graph_of(lambda x: [build.unary("sin", x), build.unary("cos", x)], x)
    wide = x.astype(np.float64)
    np.testing.assert_allclose(run_kernels(graph, [x], processor), [np.sin(wide), np.cos(wide)], rtol=3e-7)


@each_processor
def test_one_code_serves_every_size(processor):
    rows, length = Symbol("rows", 0, 40), Symbol("length", 0, 900)
    types = [((rows, length), FLOAT32), ((length, 4), FLOAT32), ((1, 3, rows + 1, 5), FLOAT32)]
    x, boxes, image = inputs = [build.placeholder(f"x{at}", TensorType(*type)) for at, type in enumerate(types)]
    order = build.apply(ops.ArgSort(1, length), x)
    slots = build.binary("and", build.positions(length), 3)
    regions = build.pad(build.binary("mul", boxes, 4), {1: (1, 0)})
    outputs = [
        order,
        *(build.apply(ops.ArgSort(1, smaller(length, count), descending=True), x) for count in (3, 90)),
        *(build.apply(ops.Cumulate("add", axis), x) for axis in (0, 1)),
        build.apply(ops.Put((1,)), x, x, order),
        build.apply(ops.Put((0,), "add"), build.pad(boxes, {0: (4, 0)}), boxes, slots),
        build.apply(ops.Suppress(0.3), build.apply(ops.Cumulate("maximum", 1), boxes), slots),
        build.apply(ops.RoiAlign(2, 2, 1.0, 0, True), image, regions),
    ]
    graph = with_usual_sizes(Graph(tuple(inputs), tuple(outputs)))
    schedule = Schedule.of(choose_steps(plan_stages(graph, processor), processor.model, 2, dynamic=True), 2)
    executable = Executable(Image.link(graph, emit_schedule(graph, schedule, processor), processor))
    for sizes in ({"rows": a, "length": b} for a, b in [(3, 0), (0, 5), (1, 1), (19, 37), (2, 900)]):
        static = specialize(graph, sizes)
        arrays = [np.random.default_rng(0).standard_normal(it.shape, np.float32) for it in static.inputs]
        assert_matches_oracle(run_executable(executable, arrays), static, arrays, 3e-5)


def test_code_that_is_exported_for_arm(tmp_path):
    def all_kinds(x, whole, boxes):
        groups, regions = build.binary("and", build.positions(50), 1), build.pad(boxes, {1: (1, 0)})
        finite = build.reshape(build.cast(build.binary("fmod", whole, 99), FLOAT32), (1, 6, 15, 20))
        return [
            *(build.apply(ops.ArgSort(1, count), it) for it in (x, whole) for count in (2, 20, 300)),
            *(build.apply(ops.Cumulate(combine, 1), x) for combine in ("add", "logaddexp")),
            *(build.unary(function, x) for function in ("sin", "atan")),
            build.apply(ops.Put((0,), "add"), boxes, boxes, groups),
            build.apply(ops.Suppress(0.2), boxes, groups),
            build.apply(ops.RoiAlign(2, 2, 1.0, 0, True), finite, regions),
        ]

    boxes = np.sort(np.random.default_rng(0).uniform(0, 20, (50, 4)).astype(np.float32))
    arrays = awkward_rows(300, FLOAT32), awkward_rows(300, INT64), boxes
    graph = graph_of(all_kinds, *arrays)
    processor = named_processor("aarch64-linux-gnu", "cortex-a53")
    assert_matches_oracle(run_exported(graph, arrays, processor, tmp_path), graph, arrays)
