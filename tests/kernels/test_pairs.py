"""The paired microkernel adds weights to activations, yet must be as accurate as plain sums at any scale."""

import numpy as np
import pytest
from support.kernels import run_executable
from support.microkernels import all_microkernels, expanded, prefer

from lowtide.ir import Graph, Node, TensorType, build, ops
from lowtide.ir.dims import Symbol
from lowtide.ir.types import FLOAT32
from lowtide.kernels.machine.pairs import PairedMicrokernel
from lowtide.kernels.place.sizes import with_usual_sizes
from lowtide.kernels.plan.balancing import can_balance
from lowtide.kernels.plan.groups import plan_stages
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image

((PAIRED, OWNER),) = ((it, owner) for it, owner in all_microkernels().items() if isinstance(it, PairedMicrokernel))
ROWS, TERMS, COLUMNS = 23, 200, 56


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.fixture
def linear(monkeypatch):
    prefer(PAIRED, monkeypatch)

    def make(weight):
        x = build.placeholder("x", TensorType((ROWS, TERMS), FLOAT32))
        graph, processor = Graph((x,), (Node(ops.Linear(), [x, build.constant(weight)]),)), expanded(OWNER)
        assert plan_stages(graph, processor)[0].plan.balancing
        executable = Executable(Image.build(graph, processor, 2))
        return lambda values: run_executable(executable, [values.astype(np.float32)])[0]

    return make


def assert_accurate(result, x, weight):
    """Each output's error is held to the size of its own terms."""
    x, weight = x.astype(np.float32).astype(float), weight.astype(float)
    assert (np.abs(result - x @ weight.T) <= 4e-6 * np.sqrt(x**2 @ weight.T**2)).all()


def test_rows_terms_and_columns_may_each_have_any_scale(linear):
    by_term, by_column = (10 ** np.linspace(-6, 6, count, dtype=np.float32) for count in (TERMS, COLUMNS))
    weight = normal(COLUMNS, TERMS) * by_term * by_column[:, None]
    weight[3], weight[:, 7] = 0, 0
    by_row = 10 ** np.linspace(-24, 24, ROWS)[:, None]
    by_row[5] = 0
    run = linear(weight)
    for x in (normal(ROWS, TERMS, seed=1), np.maximum(normal(ROWS, TERMS, seed=2), 0), normal(ROWS, TERMS) + 1e4):
        assert_accurate(run(x * by_row / by_term), x * by_row / by_term, weight)


def test_outliers_infinities_and_nans_change_only_their_own_rows(linear):
    weight, x = normal(COLUMNS, TERMS), normal(ROWS, TERMS, seed=1)
    weight[:, 9] = weight[4] = 0
    run, unusual, rows = linear(weight), x.copy(), [0, 7, 8, 15, 22]
    unusual[rows, [0, 100, 9, 199, 1]] = np.inf, np.nan, np.inf, -np.inf, 1e9
    result = run(unusual)
    np.testing.assert_array_equal(np.delete(result, rows, 0), np.delete(run(x), rows, 0))
    with np.errstate(invalid="ignore"):
        expected = (unusual[rows, None].astype(float) * weight).sum(2)
    np.testing.assert_allclose(result[rows], expected, rtol=0, atol=4e-6 * 1e9)


def test_small_whole_numbers_are_exact(linear):
    weight, x = np.rint(normal(COLUMNS, TERMS) * 6) * 2 + 1, np.rint(normal(ROWS, TERMS, seed=1) * 5)
    np.testing.assert_array_equal(linear(weight)(x), x @ weight.T)


def test_only_dense_and_finite_weights_are_paired():
    weight = normal(64, 64)
    assert can_balance(weight)
    assert can_balance(np.ones((64, 64), np.float32))
    pruned = weight * (normal(64, 64, seed=1) < 2)
    assert not can_balance(pruned)
    for others in (np.eye(64), np.kron(np.eye(2), np.ones((32, 32))), np.tri(64), np.eye(64) + 1e-4, 0):
        assert not can_balance(weight * others)
    for place, value in (((5, 6), 1e6), ((5, 6), np.inf), ((5, 6), np.nan), ((5, slice(1, None)), 0)):
        changed = weight.copy()
        changed[place] = value
        assert not can_balance(changed)


def test_a_call_may_have_fewer_rows_than_a_tile(monkeypatch):
    prefer(PAIRED, monkeypatch)
    weight, processor = normal(640, 420), expanded(OWNER)
    x = build.placeholder("x", TensorType((Symbol("rows", 1, 300), 420), FLOAT32))
    graph = Graph((x,), (Node(ops.Linear(), [x, build.constant(weight)]),))
    plan = plan_stages(with_usual_sizes(graph), processor)[0].plan
    assert plan.balancing and plan.waits_for_weights
    executable = Executable(Image.build(graph, processor, 2))
    for values in (normal(rows, 420, seed=1) for rows in (1, 2, 3, 5, 14)):
        assert_accurate(run_executable(executable, [values])[0], values, weight)
