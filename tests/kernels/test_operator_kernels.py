"""Fourier transforms by butterflies, sums of looked-up rows and a mask's positions, against the evaluator."""

import numpy as np
import pytest
from support.kernels import PROCESSORS, assert_kernels_match_oracle, run_executable, run_kernels
from support.oracle import assert_results_match

from lowtide.errors import InputError
from lowtide.frontend.aten.selection import true_positions
from lowtide.ir import Graph, TensorType, build, ops
from lowtide.ir.dims import Symbol
from lowtide.ir.evaluate import evaluate
from lowtide.ir.rewrite import specialize
from lowtide.ir.serialize import encode_graph
from lowtide.ir.types import BOOL, FLOAT32, INT32, INT64
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.schedule.scratch import Schedule
from lowtide.kernels.schedule.steps import plain_step
from lowtide.kernels.schedule.verify import verify_schedule
from lowtide.runtime.cpu import CpuModel
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image

HOST = PROCESSORS["host"]
NARROW = HOST.without("a", "f")
KINDS = ["complex", "from_real", "to_real"]


def stage_names(graph):
    """After a proof that any division of the work is sound."""
    stages = plan_stages(graph, HOST)
    verify_schedule(Schedule.of([plain_step(stage, dict.fromkeys(stage.axes, 3)) for stage in stages], threads=3))
    return [stage.name for stage in stages]


def transform(kind, points, rows):
    length = points if kind == "complex" else 2 * points
    shape = {"complex": (2, points), "from_real": (1, length), "to_real": (2, points + 1)}[kind]
    x = build.placeholder("x", TensorType((*rows, *shape), FLOAT32))
    return Graph((x,), (build.apply(ops.Fourier(kind, length), x),))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("points", "rows", "processor"), [(28, (), HOST), (200, (2, 3), HOST), (2048, (2,), HOST), (180, (3,), NARROW)]
)
def test_butterflies_match_the_evaluator(kind, points, rows, processor):
    graph = transform(kind, points, rows)
    x = np.random.default_rng(0).normal(size=graph.inputs[0].shape).astype(FLOAT32)
    assert stage_names(graph) == ["fourier"]
    (result,) = run_kernels(graph, [x], processor)
    assert_results_match([result], evaluate(graph, [x]), 1e-6)
    assert kind != "from_real" or not result[..., 1, [0, -1]].any()


def test_any_number_of_rows_are_transformed_each_alone():
    graph = transform("from_real", 32, (Symbol("rows", 0, 50),))
    executable = Executable(Image.build(graph, HOST, 2))
    for count in (0, 1, 7):
        x = np.random.default_rng(0).normal(size=(count, 1, 64)).astype(FLOAT32)
        x[1::3], x[2::3] = np.nan, 0
        (result,) = run_executable(executable, [x])
        assert_results_match([result[::3]], [evaluate(specialize(graph, {"rows": count}), [x])[0][::3]])
        assert np.isnan(result[1::3]).all() and not result[2::3].any()


def bags(width, combine, has_gains):
    types = {
        "table": ((9, width), FLOAT32),
        "rows": ((12,), INT64),
        "places": ((12,), INT32),
        "gains": ((12, 1), FLOAT32),
    }
    table, rows, places, gains = inputs = [build.placeholder(name, TensorType(*type)) for name, type in types.items()]
    terms = build.apply(ops.Take(0), table, rows)
    terms = build.binary("mul", gains, terms) if has_gains else terms
    if combine:
        result = build.apply(ops.Put((0,), combine), build.constant(np.ones((4, width)), FLOAT32), terms, places)
    else:
        result = build.reduce("sum", build.reshape(terms, (4, 3, width)), [1])
    random = np.random.default_rng(width)
    values = (
        random.normal(size=(9, width)),
        random.integers(9, size=12),
        random.integers(4, size=12),
        random.normal(size=(12, 1)),
    )
    return Graph(tuple(inputs), (result,)), [
        array.astype(node.dtype) for array, node in zip(values, inputs, strict=True)
    ]


@pytest.mark.parametrize(
    "case", [(37, "add", False), (3, "add", True), (1, "maximum", False), (16, "set", True), (20, None, True)]
)
def test_looked_up_rows_go_straight_into_their_sums(case):
    graph, arrays = bags(*case)
    assert [name for name in stage_names(graph) if name != "copy"] == ["put"]
    assert_kernels_match_oracle(graph, arrays)


def test_a_row_outside_the_table_is_an_error():
    graph, arrays = bags(8, "add", False)
    arrays[1][5] = 9
    with pytest.raises(InputError, match="out of range"):
        CpuModel(encode_graph(graph)).run(*arrays)


@pytest.mark.parametrize("length", [3, 8, 45, Symbol("cells", 0, 99)])
def test_the_positions_of_true_cells(length):
    mask = build.placeholder("mask", TensorType((length,), BOOL))
    graph = Graph((mask,), true_positions(mask)[:1])
    assert [stage.name for stage in plan_stages(graph, HOST) if stage.name != "copy"] == ["select"]
    executable, random = Executable(Image.build(graph, HOST, 2)), np.random.default_rng(0)
    for cells in [length] if isinstance(length, int) else [0, 1, 16, 99]:
        for share in (0, 0.3, 1):
            values = random.random(cells) < share
            expected = np.pad(np.flatnonzero(values), (0, cells - values.sum()))
            np.testing.assert_array_equal(run_executable(executable, [values])[0], expected)
