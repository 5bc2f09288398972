"""Operators other than pools, and mixtures of all, on the targets that the stock runtime runs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_results_match, pytorch_results
from support.random_graphs import random_graph
from support.stock import Function, calls_of, compile_graph, run_on_stock_runtime
from torch import nn

import lowtide
from lowtide import compiler
from lowtide.errors import InputError, UnsupportedError
from lowtide.frontend.simulation import Simulation
from lowtide.ir.evaluate import evaluate
from lowtide.quantize import Quantization, Scheme, quantize
from lowtide.targets import get_target
from lowtide.targets.portable.foreign import STOCK_KERNELS
from lowtide.testing.cases import OPERATOR_CASES

TARGETS = ("portable", "xnnpack", "openvino")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", OPERATOR_CASES)
def test_an_operator_gives_pytorchs_result(name):
    model, inputs = OPERATOR_CASES[name].build()
    exported, expected = compiler.export(model, inputs), pytorch_results(model, inputs)
    for target in TARGETS:
        program = lowtide.compile(exported, target=target)
        assert_results_match(run_on_stock_runtime(program, inputs), expected, tolerance=2e-5)


# The later seeds hold patterns that a vendor's own passes get wrong, or that need many axes.
@pytest.mark.parametrize("seed", [*range(20), 163, 192, 295, 505, 585, 720, 865, 1382, 1450, 1637, 1802])
@pytest.mark.filterwarnings("ignore:OpenVINO's integer passes")
def test_a_random_graph_matches_the_evaluator(seed):
    graph, inputs = random_graph(seed)
    for target in TARGETS:
        program = compile_graph(graph, target)
        assert_results_match(program.run(*inputs), evaluate(graph, inputs), tolerance=1e-4)
        assert not program.report.to_dict()["fallbacks"]
    for target in ("xnnpack", "openvino"):
        scheme = Scheme("int8", Quantization(rounding="nearest"), get_target(target, "int8").constraints)
        rounded = quantize(graph, [inputs], Simulation, scheme)[0]
        assert_results_match(compile_graph(rounded, target, "int8").run(*inputs), evaluate(rounded, inputs), 0.1)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integer_division_is_right_at_the_ends_of_the_range(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = torch.tensor([low, low + 1, low // 2, 0, 5, 10, high // 2, high], dtype=dtype)
    model = Function(lambda a, b: (a % b, a.fmod(b), a // b, a.div(b, rounding_mode="trunc")))
    inputs = (values[:, None], values[values != 0])
    assert_results_match(lowtide.compile(model, inputs, "portable").run(*inputs), pytorch_results(model, inputs))


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (2, 0, 1)])
def test_a_transpose_may_be_both_operands_of_a_product(order):
    torch.manual_seed(0)
    model, x = Function(lambda x: (y := x.permute(order)) @ y), torch.randn(3, 3, 3)
    np.testing.assert_allclose(lowtide.compile(model, (x,), "xnnpack")(x), model(x), atol=1e-5)


def test_an_integer_sum_keeps_more_bits_than_a_float_has():
    model = Function(lambda x: (x.sum(0), x.sum(1), x.sum(), x.int().sum(1, dtype=torch.int32), x @ x.T))
    inputs = (torch.arange(6).view(2, 3) + 2**28,)
    assert_results_match(lowtide.compile(model, inputs, "portable").run(*inputs), pytorch_results(model, inputs))


@pytest.mark.parametrize("target", ["cpu", "portable", "xnnpack", "openvino"])
@pytest.mark.parametrize(("shape", "axes"), [((2, 400_009), [1]), ((500_000, 2), [0]), ((1, 2, 700, 600), [2, 3])])
def test_a_long_float_sum_keeps_its_later_terms(shape, axes, target):
    model = Function(lambda x: (x.mean(axes), x.sum(axes), x.half().mean(axes).float()))
    x = torch.full(shape, 0.1)
    program = lowtide.compile(model, (x,), target)
    mean, total, narrow_mean = program(x)
    np.testing.assert_allclose([mean, total * mean.size / x.numel()], 0.1, rtol=1e-4)
    np.testing.assert_allclose(narrow_mean, 0.1, rtol=1e-3)
    assert target != "xnnpack" or not program.report.to_dict()["fallbacks"]


@pytest.mark.parametrize("target", ["cpu", "portable", "xnnpack", "openvino"])
def test_integers_that_float32_cannot_hold_stay_exact(target):
    model = Function(lambda i: (i.amax(0), i.sum(0), i == 2**30, i > 3, i.argmax(0), i + 2, i.clamp(min=0)))
    i = torch.tensor([-7, 2**30, -8, 0, 2**30 + 1, -(2**30)], dtype=torch.int32)
    for ours, theirs in zip(lowtide.compile(model, (i,), target)(i), model(i), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("target", ["cpu", "portable", "xnnpack", "openvino"])
def test_a_window_of_only_padding_gives_minus_infinity(target):
    model, x = torch.nn.MaxPool2d(2, 1, 1, dilation=(3, 1)), torch.randn(1, 2, 2, 5)
    assert model(x).isinf().all()
    np.testing.assert_array_equal(lowtide.compile(model, (x,), target)(x), model(x))


FOREIGN = {
    "distances": lambda x: (torch.cdist(x, x * 2), F.pdist(x)),
    "masked": lambda x: x.masked_scatter(x > 0.5, -x),
    "put": lambda x: x.index_put((x[:, 0] > 0.5,), -x[:1], accumulate=True),
    "repeat": lambda x: x.repeat_interleave((x[:, 0] >= 0).long() * 2, 0, output_size=8),
}


def test_operators_outside_the_ir_run_as_stock_kernels():
    x, called = torch.rand(4, 6, generator=torch.Generator().manual_seed(0)), set()
    for function in FOREIGN.values():
        program = lowtide.compile(Function(function), (x,), "portable")
        assert_results_match(run_on_stock_runtime(program, (x,)), pytorch_results(function, (x,)))
        called.update(program.report.to_dict()["host_kernels"])
    assert {f"aten::{kernel.name}" for kernel in STOCK_KERNELS.values()} - called <= {"aten::grid_sampler_2d.out"}


@pytest.mark.parametrize("target", ["portable", "xnnpack"])
def test_an_index_out_of_range_is_an_error_that_leaves_the_program_usable(target):
    model, indices = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 2)).eval(), torch.tensor([1, 3])
    program = lowtide.compile(nn.Sequential(Function(torch.abs), model).eval(), (indices,), target)
    with pytest.raises(InputError, match="out of range"):
        program(indices + 1)
    assert_results_match(program.run(indices), pytorch_results(model, (indices,)))


class Interrupted(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Conv2d(3, 4, 3), Function(middle), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        y = self.first(x).relu()
        return self.last(self.middle(y) + y)


@pytest.mark.parametrize(("target", "precision"), [(t, p) for t in ("xnnpack", "openvino") for p in ("float", "int8")])
def test_an_unsupported_operator_in_the_middle_makes_two_partitions(target, precision):
    model, x = Interrupted(lambda y: y.masked_scatter(torch.ones(6).bool(), y)).eval(), torch.randn(1, 3, 8, 8)
    program = lowtide.compile(model, (x,), target, precision, [(x,)] if precision == "int8" else None)
    first, *middle, last = calls_of(program)
    assert first == last and first.endswith("Backend")
    assert middle == ["aten::masked_scatter"]
    for results in (run_on_stock_runtime(program, (x,)), lowtide.load(program.to_bytes()).run(x)):
        assert_results_match(results, pytorch_results(model, (x,)), tolerance=0.05 if precision == "int8" else None)
    (fallback,) = program.report.to_dict()["fallbacks"]
    assert fallback["module"] == "middle" and "stock.py:" in fallback["source"]


@torch.library.custom_op("stock_tests::homemade", mutates_args=())
def homemade(x: torch.Tensor) -> torch.Tensor:
    return x + 1


homemade.register_fake(lambda x: torch.empty_like(x))


@pytest.mark.parametrize("target", ["cpu", *TARGETS])
def test_operators_that_run_nowhere_are_refused_together(target):
    model = Interrupted(lambda y: torch.special.airy_ai(y) + homemade(y)).eval()
    with pytest.raises(UnsupportedError, match=r"(?s)airy_ai\S* in middle at stock.py:\d+.*homemade"):
        lowtide.compile(model, (torch.randn(1, 3, 8, 8),), target)


@pytest.mark.parametrize("target", ["cpu", *TARGETS])
def test_outputs_may_be_inputs_repeats_constants_or_scalars(target):
    model = Function(lambda x, unused, s: (x, (y := x * s), y, torch.ones(2), y.mean(), s))
    inputs = (torch.randn(2, 3), torch.randn(4), torch.tensor(2.0))
    program = lowtide.compile(model, inputs, target)
    results = program(*inputs)
    assert_results_match(results, pytorch_results(model, inputs))
    assert not np.shares_memory(results[1], results[2]) and not np.shares_memory(results[0], inputs[0].numpy())
    if target != "cpu":
        assert_results_match(run_on_stock_runtime(program, inputs), results)
