"""Elementwise functions over the whole range of float32, and integers at their edges."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from support.kernels import PROCESSORS, each_processor, run_kernels

from lowtide.errors import InputError
from lowtide.ir import Graph, Quant, TensorType, build, ops
from lowtide.ir.evaluate import evaluate
from lowtide.ir.ops import elementwise
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, INT32, INT64, INTEGERS, UINT8
from lowtide.kernels.processor import host_processor
from lowtide.runtime.cpu import CpuModel

SPECIAL = [0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, np.inf, -np.inf, np.nan]
MAGNITUDES = np.concatenate([np.logspace(-44, 38, 400), np.linspace(0, 110, 1500)])
SWEEP = np.concatenate([SPECIAL, MAGNITUDES, -MAGNITUDES]).astype(np.float32)
# These tend to zero by cancellation, in PyTorch too, so their error is bounded absolutely.
ABSOLUTE = {"gelu": 1e-6, "gelu_tanh": 1e-6, "hardswish": 1e-6, "hardsigmoid": 1e-7}
DIVISIONS = {
    "floor_div": torch.floor_divide,
    "trunc_div": partial(torch.div, rounding_mode="trunc"),
    "remainder": torch.remainder,
    "fmod": torch.fmod,
}


def graph_of(function, *arrays):
    inputs = [build.placeholder(f"x{at}", TensorType(array.shape, array.dtype)) for at, array in enumerate(arrays)]
    return Graph(tuple(inputs), (function(*inputs),))


@each_processor
@pytest.mark.parametrize("name", [*elementwise.FLOAT_UNARY, *elementwise.PARAMETRIC_UNARY, "abs", "neg", "sign"])
def test_unary(name, processor):
    graph = graph_of(lambda x: build.unary(name, x, 0.3), SWEEP)
    with np.errstate(all="ignore"):
        exact = graph.outputs[0].op.evaluate(SWEEP.astype(np.float64)).astype(np.float32)
    (actual,) = run_kernels(graph, [SWEEP], processor)
    np.testing.assert_allclose(actual, exact, rtol=1e-6, atol=ABSOLUTE.get(name, 1e-35))


@each_processor
@pytest.mark.parametrize(
    "name", sorted(elementwise.BINARY.keys() - elementwise.BITWISE.keys() - elementwise.SHIFTS.keys())
)
def test_binary_on_special_floats(name, processor):
    a, b = np.array(list(itertools.product([*SPECIAL, 7.25, -0.1], repeat=2)), np.float32).T.copy()
    graph = graph_of(lambda x, y: build.binary(name, x, y), a, b)
    np.testing.assert_allclose(run_kernels(graph, [a, b], processor)[0], evaluate(graph, [a, b])[0], rtol=2e-6)


@each_processor
@pytest.mark.parametrize("name", DIVISIONS)
def test_float_divisions_equal_pytorchs_bit_for_bit(name, processor):
    random = np.random.default_rng(0)
    edges = np.array(list(itertools.product([*SPECIAL, 0.1, 3.3, -16.5, 1e-40, 3e38], repeat=2))).T
    spread = random.standard_normal((2, 20_000)) * 10.0 ** random.integers(-4, 5, (2, 20_000))
    a, b = np.concatenate([edges, spread], 1).astype(np.float32)
    (ours,) = run_kernels(graph_of(lambda x, y: build.binary(name, x, y), a, b), [a, b], processor)
    # Strided tensors take PyTorch's scalar code. Its vector code gives NaN for a remainder whose quotient overflows.
    theirs = DIVISIONS[name](*torch.from_numpy(np.stack([a, b], 1)).unbind(1)).numpy()
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[ours == 0]))


@each_processor
def test_float_powers_are_within_a_rounding_and_exact_where_they_can_be(processor):
    whole = np.array([(base, power) for base in range(-40, 41) for power in range(25) if abs(base**power) < 2**24])
    random = np.random.default_rng(0)
    bases = np.concatenate([MAGNITUDES, 1 + random.standard_normal(2000) / 50])
    with np.errstate(all="ignore"):
        spread = np.stack([bases, random.uniform(-110, 95, len(bases)) / np.log(bases)], 1)
        a, b = np.concatenate([whole, spread]).astype(np.float32).T.copy()
        exact = (a.astype(np.float64) ** b).astype(np.float32)
    (ours,) = run_kernels(graph_of(lambda x, y: build.binary("pow", x, y), a, b), [a, b], processor)
    np.testing.assert_array_equal(ours[: len(whole)], exact[: len(whole)])
    np.testing.assert_allclose(ours, exact, rtol=1.2e-7, atol=2e-45)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("name", DIVISIONS)
def test_an_integer_division_by_zero_is_an_error(name, dtype):
    a, b = np.full((2, 19), 7, dtype), np.full((2, 19), 7, dtype)
    model = CpuModel(graph_of(lambda x, y: build.binary(name, x, y), a, b))
    for place in (0, -1):
        b.flat[place] = 0
        with pytest.raises(InputError, match="division by zero"):
            model.run(a, b)
        b.flat[place] = 7
        assert (model.run(a, b)[0] == name.endswith("div")).all()


@pytest.mark.parametrize(("index", "divisor", "message"), [(5, 1, "out of range"), (1, 0, "by zero")])
def test_the_first_fault_is_the_one_reported(index, divisor, message):
    """Each would cause the other: a bad index reads the table's zero, and a bad quotient gives the index -1."""
    table = build.constant([0, 1], INT32)

    def look_up_twice(at, by):
        quotient = build.binary("floor_div", by, build.binary("mul", build.apply(ops.Take(0), table, at), by))
        return build.apply(ops.Take(0), table, build.binary("sub", quotient, 1))

    arrays = np.array([index], INT32), np.array([divisor], INT32)
    with pytest.raises(InputError, match=message):
        CpuModel(graph_of(look_up_twice, *arrays)).run(*arrays)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic_wraps_and_never_traps(dtype):
    info = np.iinfo(dtype)
    edges = [value for value in (info.min, -7, -1, 0, 1, 2, 7, info.max) if value >= info.min]
    a, b = np.array(list(itertools.product(edges, filter(None, edges))), dtype).T.copy()
    names = sorted(elementwise.BINARY.keys() - elementwise.FLOAT_BINARY.keys())
    x, y = (build.placeholder(label, TensorType(a.shape, dtype)) for label in "xy")
    graph = Graph((x, y), tuple(build.binary(name, x, y) for name in names))
    for name, ours, theirs in zip(names, run_kernels(graph, [a, b]), evaluate(graph, [a, b]), strict=True):
        np.testing.assert_array_equal(ours, theirs, name)


@pytest.mark.parametrize("processor", [*PROCESSORS.values(), host_processor().without("")], ids=str)
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_narrow_floats_round_to_nearest_even(dtype, processor):
    with np.errstate(all="ignore"):
        steps = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)
        values = np.concatenate([SWEEP, steps, steps[:-1] / 2 + steps[1:] / 2])
        graph = graph_of(lambda x: build.cast(build.cast(x, dtype), FLOAT32), values)
        np.testing.assert_array_equal(
            run_kernels(graph, [values], processor)[0], values.astype(dtype).astype(np.float32)
        )


@pytest.mark.parametrize("dtype", [INT32, INT64], ids=str)
@pytest.mark.parametrize("op", [ops.Take(0), ops.Take(1), ops.Gather(1), ops.Scatter(1, 20)], ids=str)
@pytest.mark.parametrize("bad", [-1, 20, 2**31 - 1])
def test_an_index_out_of_range_is_an_error(op, dtype, bad):
    table = np.ones((20, 20), np.float32)
    indices = np.zeros(19 if isinstance(op, ops.Take) else (20, 20), dtype)
    model = CpuModel(graph_of(lambda x, at: build.apply(op, x, at), table, indices))
    indices.flat[-1] = bad
    with pytest.raises(InputError, match="out of range"):
        model.run(table, indices)
    indices.flat[-1] = 19
    assert model.run(table, indices)[0].max() == 1


@each_processor
@pytest.mark.parametrize("dtype", [INT8, UINT8, INT16], ids=str)
def test_a_copy_to_another_zero_point_saturates(dtype, processor):
    values = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)
    x = build.placeholder("x", TensorType(values.shape, dtype, Quant(dtype, (0.5,), 20)))
    targets = [Quant(INT8, (0.5,), -100), Quant(INT8, (0.5,), 100), Quant(UINT8, (0.5,), 3), Quant(INT16, (0.5,), 0)]
    graph = Graph((x,), tuple(build.apply(ops.Concat(0), x, x, quant=quant) for quant in targets))
    for ours, theirs in zip(run_kernels(graph, [values], processor), evaluate(graph, [values]), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("dtype", "factor"), [(FLOAT16, 300), (BFLOAT16, 255)], ids=str)
def test_a_narrow_product_is_rounded_once_with_its_computed_bias(dtype, factor):
    x, bias = np.full((1, 1), factor, dtype), np.array([-65024], dtype)
    (y,) = run_kernels(graph_of(partial(build.apply, ops.Linear()), x, x, bias), [x, x, bias])
    assert y.dtype == dtype and float(y.item()) == factor**2 - 65024


def test_a_sum_of_millions_keeps_its_precision():
    values = np.full((3, 5_000_001), 0.1, np.float32)
    for axis, array in ((1, values), (0, values.T.copy())):
        (mean,) = run_kernels(graph_of(lambda x, axis=axis: build.reduce("mean", x, [axis]), array), [array])
        np.testing.assert_allclose(mean, 0.1, rtol=1e-5)
