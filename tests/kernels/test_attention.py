"""Attention as one kernel, against the evaluator's separate products and softmax."""

from random import Random

import numpy as np
import pytest
from support.c_programs import run_exported
from support.kernels import (
    PROCESSORS,
    assert_kernels_match_oracle,
    assert_matches_oracle,
    each_processor,
    run_executable,
    run_image,
    run_kernels,
)
from support.oracle import assert_results_match

from lowtide.c_export.processors import named_processor
from lowtide.ir import Graph, Node, TensorType, build, ops
from lowtide.ir.dims import Symbol
from lowtide.ir.evaluate import evaluate
from lowtide.ir.rewrite import specialize
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32
from lowtide.kernels.generate import emit_schedule
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.schedule.scratch import Schedule
from lowtide.kernels.schedule.steps import plain_step
from lowtide.kernels.schedule.verify import verify_schedule
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image

HOST = PROCESSORS["host"]
LOWEST = np.finfo(FLOAT32).min


def attend(queries, keys, values, mask=None, *, masked=True, is_eager=False):
    heads = queries.shape[1]

    def repeated(x):
        batch, own, *rest = x.shape
        copies = build.broadcast(build.reshape(x, (batch, own, 1, *rest)), (batch, own, heads // own, *rest))
        return build.reshape(copies, (batch, heads, *rest))

    queries = queries if is_eager else build.binary("mul", queries, 0.3)
    scores = Node(ops.MatMul(), [queries, build.transpose(repeated(keys), (0, 1, 3, 2))])
    scores = build.binary("div", scores, 3) if is_eager else scores
    scores = build.binary("add", scores, mask) if mask else scores
    return Node(ops.MatMul(), [Node(ops.Softmax(3, masked=masked), [scores]), repeated(values)])


def graph_on(arrays, **options):
    inputs = [build.placeholder(f"x{index}", TensorType(it.shape, FLOAT32)) for index, it in enumerate(arrays)]
    return Graph(tuple(inputs), (attend(*inputs, **options),)), [it.astype(FLOAT32) for it in arrays]


def random_case(seed):
    random, numbers = Random(seed), np.random.default_rng(seed)
    batch, heads, group = random.choice([1, 2]), random.choice([1, 3]), random.choice([1, 2])
    rows, length = [1, 3, 9, 16, 21, 33, 50, 70][seed % 8], random.choice([32, 37, 48, 67, 96, 200])
    depth, width = random.choice([(64, 64), (8, 24), (19, 3), (1, 1), (40, 150)])
    own = random.choice([1, batch]), heads, length
    arrays = [
        numbers.normal(size=shape) for shape in ((batch, heads * group, rows, depth), (*own, depth), (*own, width))
    ]
    shape = random.choice([(1, 1, rows), (batch, 1, 1), (1, heads * group, rows)])
    ends = numbers.integers(length + 1, size=(*shape, 1))
    if seed % 5:
        arrays.append(
            np.where(np.arange(length) < ends, numbers.normal(size=(*shape, length)), random.choice([-np.inf, LOWEST]))
        )
    return graph_on(arrays, masked=seed % 3 > 0, is_eager=seed % 7 < 3)


def names(graph):
    return [stage.name for stage in plan_stages(graph, HOST)]


@each_processor
@pytest.mark.parametrize("seed", range(16))
def test_it_matches_the_evaluator(seed, processor):
    graph, inputs = random_case(seed)
    assert "attention" in names(graph)
    assert_kernels_match_oracle(graph, inputs, processor, threads=1 + seed % 3)


@pytest.mark.parametrize("seed", [1, 4])
def test_so_it_does_on_arm(seed, tmp_path):
    graph, inputs = random_case(seed)
    results = run_exported(graph, inputs, named_processor("aarch64-linux-gnu", "cortex-a76"), tmp_path)
    assert_results_match(results, evaluate(graph, inputs))


@pytest.mark.parametrize("seed", [2, 4, 5, 6])
def test_any_division_of_the_work_gives_the_same_bits(seed):
    graph, inputs = random_case(seed)
    stages = plan_stages(graph, HOST)
    schedule = Schedule.of([plain_step(stage, dict.fromkeys(stage.axes, 7)) for stage in stages], threads=2)
    verify_schedule(schedule)
    divided = run_image(Image.link(graph, emit_schedule(graph, schedule, HOST), HOST), inputs)
    np.testing.assert_array_equal(divided, run_kernels(graph, inputs, threads=1))


@pytest.mark.parametrize("rows", [2, 40])
def test_extreme_scores_stay_in_their_own_rows(rows):
    numbers = np.random.default_rng(0)
    queries, keys, values = (numbers.normal(size=(1, 4, length, 8)) for length in (rows, 130, 130))
    mask = np.zeros((1, 4, rows, 130))
    queries[0, 0, 0] *= 1e4
    queries[0, 1, 1, 2] = mask[0, 2, 0, 129] = np.nan
    mask[0, 3, 1, 100] = np.inf
    mask[0, 3, 0, :120] = -np.inf
    assert_kernels_match_oracle(*graph_on([queries, keys, values, mask]))


@pytest.mark.parametrize("masked", [False, True])
def test_one_code_takes_any_numbers_of_queries_and_keys(masked):
    rows, length = Symbol("rows", 0, 80), Symbol("length", 0, 300)
    shapes = [(1, 4, rows, 24), (1, 2, length, 24), (1, 2, length, 24), *[(1, 1, rows, length)] * masked]
    inputs = tuple(build.placeholder(f"x{at}", TensorType(shape, FLOAT32)) for at, shape in enumerate(shapes))
    graph = Graph(inputs, (attend(*inputs, masked=masked),))
    executable, numbers = Executable(Image.build(graph, HOST, 2)), np.random.default_rng(0)
    for pair in [(1, 1), (1, 300), (0, 5), (3, 0), (9, 0), (7, 33), (16, 16), (20, 97), (31, 7), (45, 130), (80, 99)]:
        fixed = specialize(graph, dict(zip(("rows", "length"), pair, strict=True)))
        arrays = [numbers.normal(size=it.type.sizes).astype(FLOAT32) for it in fixed.inputs]
        for mask in arrays[3:]:
            mask[..., ~np.tri(*pair, pair[1] // 2, bool)] = -np.inf
        assert_matches_oracle(run_executable(executable, arrays), fixed, arrays)


def test_weights_that_are_also_returned_are_computed_apart():
    graph, inputs = random_case(4)
    graph = Graph(graph.inputs, (*graph.outputs, graph.outputs[0].inputs[0]))
    assert "attention" not in names(graph)
    assert_kernels_match_oracle(graph, inputs)


@pytest.mark.parametrize(("dtype", "rows"), [(FLOAT16, 1), (BFLOAT16, 21)])
def test_operands_may_be_widened_from_halves(dtype, rows):
    """Such a cast has no kernel of its own."""
    shapes, numbers = [(1, 2, rows, 16), (1, 2, 40, 16), (1, 2, 40, 16), (1, 1, rows, 40)], np.random.default_rng(0)
    inputs = tuple(build.placeholder("x", TensorType(shape, dtype)) for shape in shapes)
    graph = Graph(inputs, (attend(*(build.cast(x, FLOAT32) for x in inputs)),))
    assert "attention" in [stage.name for stage in plan_stages(graph, HOST)]
    assert_kernels_match_oracle(graph, [numbers.normal(size=shape).astype(dtype) for shape in shapes], tolerance=1e-5)
