"""Linear layers and embeddings on packed weights, against the evaluator."""

from dataclasses import replace

import numpy as np
import pytest
from support.c_programs import run_exported
from support.kernels import (
    IS_X86,
    PROCESSORS,
    assert_kernels_match_oracle,
    assert_matches_oracle,
    each_processor,
    run_executable,
    run_kernels,
)
from support.oracle import assert_results_match
from support.packed import on_steps, packed_graph, random_matrix

from lowtide.c_export.processors import named_processor
from lowtide.errors import InputError
from lowtide.ir import Graph, TensorType, build
from lowtide.ir.blocks import BlockMatrix, stored_values
from lowtide.ir.dims import Symbol
from lowtide.ir.evaluate import evaluate
from lowtide.ir.packed import PackedWeights
from lowtide.ir.rewrite import specialize
from lowtide.ir.serialize import encode_graph
from lowtide.ir.types import FLOAT32, INT64
from lowtide.kernels.generate import generate
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.schedule.scratch import Schedule
from lowtide.kernels.schedule.steps import plain_step
from lowtide.kernels.schedule.verify import verify_schedule
from lowtide.runtime.cpu import CpuModel
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image

HOST = PROCESSORS["host"]
OTHERS = [HOST.without("avx512vnni", "avxvnni", "amx"), HOST.without("avx512", "amx"), HOST.without("a", "f")]


def uniform_matrix(bits, step, rows=40, depth=64):
    values = stored_values(np.full((rows, depth), step), bits)
    return BlockMatrix(bits, depth, 32, values, np.ones((rows, depth // 32), FLOAT32))


def layer_on(matrix, values):
    x = build.placeholder("x", TensorType(values.shape, FLOAT32))
    return Graph((x,), (PackedWeights(matrix).linear(x, rounding=32),))


@each_processor
@pytest.mark.parametrize("seed", range(20))
def test_every_format_matches_the_evaluator(seed, processor):
    assert_kernels_match_oracle(*packed_graph(seed), processor)


@pytest.mark.skipif(not IS_X86, reason="needs x86-64")
@pytest.mark.parametrize("seed", range(20, 32))
def test_so_it_does_with_fewer_instructions(seed):
    assert_kernels_match_oracle(*packed_graph(seed), OTHERS[seed % 3])


@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a76"])
def test_so_it_does_on_arm(cpu, tmp_path):
    graphs, inputs = zip(*map(packed_graph, range(50, 62)), strict=True)
    graph = Graph(sum((it.inputs for it in graphs), ()), sum((it.outputs for it in graphs), ()))
    inputs = [array for own in inputs for array in own]
    results = run_exported(graph, inputs, named_processor("aarch64-linux-gnu", cpu), tmp_path)
    assert_results_match(results, evaluate(graph, inputs))


@pytest.mark.parametrize("seed", range(8))
def test_any_division_of_the_work_is_sound(seed):
    stages = plan_stages(packed_graph(seed, (3, 17))[0], HOST)
    verify_schedule(Schedule.of([plain_step(stage, dict.fromkeys(stage.axes, 3)) for stage in stages], threads=3))


@each_processor
def test_threads_and_chunks_cover_many_long_rows(processor):
    numbers = np.random.default_rng(0)
    matrix = uniform_matrix(4, numbers.integers(-8, 8, (70, 4096)), 70, 4096)
    values = numbers.integers(-127, 128, (211, 4096)).astype(FLOAT32)
    values[:, ::32] = 127
    assert_kernels_match_oracle(layer_on(matrix, values), [values], processor)


@each_processor
@pytest.mark.parametrize(("bits", "step"), [(4, -8), (4, 7), (8, -128), (8, 127)])
def test_the_largest_products_do_not_saturate(bits, step, processor):
    values = np.array([[127] * 64, [-127] * 64], FLOAT32)
    (result,) = run_kernels(layer_on(uniform_matrix(bits, step), values), [values], processor)
    np.testing.assert_allclose(result, np.repeat([[127 * 64 * step], [-127 * 64 * step]], 40, 1), rtol=1e-6)


@each_processor
@pytest.mark.parametrize("is_rotated", [False, True])
def test_each_row_is_rounded_alone_at_any_size(is_rotated, processor):
    numbers = np.random.default_rng(0)
    matrix = replace(uniform_matrix(8, numbers.integers(-9, 9, (40, 64))), is_rotated=is_rotated)
    values = (numbers.normal(size=(7, 64)) * [[1], [1e-25], [1e30], [0], [1], [1], [1]]).astype(FLOAT32)
    values[4:, 3] = np.nan, np.inf, -np.inf
    graph = layer_on(matrix, values)
    (actual,), (expected,) = run_kernels(graph, [values], processor), evaluate(graph, [values])
    for ours, theirs in zip(actual[:4], expected[:4], strict=True):
        assert np.abs(ours - theirs).max() <= 1e-5 * np.abs(theirs).max()
    assert np.isnan(actual[4:]).all()


@each_processor
@pytest.mark.parametrize("seed", [2, 5, 9])
def test_one_code_takes_any_number_of_rows(seed, processor):
    weights, rows = PackedWeights(matrix := random_matrix(seed)), Symbol("rows", 0, 500)
    x = build.placeholder("x", TensorType((rows, matrix.depth), FLOAT32))
    indices = build.placeholder("indices", TensorType((rows,), INT64))
    graph = Graph((x, indices), (weights.linear(x, rounding=32 * (matrix.block % 32 == 0)), weights.take(indices)))
    executable, numbers = Executable(Image.build(graph, processor, 2)), np.random.default_rng(seed)
    for count in (0, 1, 3, 4, 12, 19, 500):
        arrays = [
            on_steps(numbers.normal(size=(count, matrix.depth)), matrix),
            numbers.integers(len(matrix.values), size=count),
        ]
        assert_matches_oracle(run_executable(executable, arrays), specialize(graph, {"rows": count}), arrays)


def test_a_tied_table_is_in_memory_once():
    weights = PackedWeights(uniform_matrix(4, 3, rows=512, depth=256))
    indices = build.placeholder("indices", TensorType((3,), INT64))
    graph = Graph((indices,), (weights.linear(weights.take(indices), rounding=32),))
    assert generate(graph, HOST, 1).weights.size == sum(part.nbytes for part in weights.matrix.parts)


@pytest.mark.parametrize("index", [-1, 40])
def test_an_index_outside_the_table_is_an_error(index):
    indices = build.placeholder("indices", TensorType((2,), INT64))
    model = CpuModel(encode_graph(Graph((indices,), (PackedWeights(uniform_matrix(4, 1)).take(indices),))))
    with pytest.raises(InputError, match="out of range"):
        model.run(np.array([0, index]))
