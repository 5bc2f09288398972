"""Imported graphs, run by the evaluator, against PyTorch."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from support.oracle import arrays, assert_graph_matches, graph_of
from support.pooling import HARD_CASES, pooling_cases

from lowtide import frontend
from lowtide.errors import InputError, UnsupportedError
from lowtide.ir import ops
from lowtide.ir.evaluate import evaluate
from lowtide.testing.cases import OPERATOR_CASES, Call, Case, Data


def check(case):
    model, inputs = case.build()
    graph = graph_of(model, inputs)
    assert_graph_matches(graph, model, inputs)
    return graph


def code(source, *inputs):
    return Case(source, (source,), inputs)


@pytest.mark.parametrize("name", OPERATOR_CASES)
def test_operator(name):
    check(OPERATOR_CASES[name])


@pytest.mark.parametrize("case", HARD_CASES, ids=lambda case: case.name)
def test_hard_pooling_case(case):
    check(case)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_random_pooling(dtype, subtests):
    for case in pooling_cases(200 if dtype == "float32" else 50, seed=len(dtype), dtypes=[dtype], non_finite=True):
        with subtests.test(str(case)):
            check(case)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "name", ["batch_norm after conv", "batch_norm", "layer_norm", "attention", "var on axes", "gru"]
)
def test_16_bit_floats(name, dtype):
    case = OPERATOR_CASES[name]
    check(replace(case, inputs=tuple(replace(data, dtype=dtype) for data in case.inputs)))


def test_a_factor_beyond_float16_is_not_rounded_to_it():
    check(code("(x * 1000) / 1e5, x * 1e-7 * 1e7", Data((4, 5), "positive", "float16")))


@pytest.mark.parametrize(
    "name", ["batch_norm after conv", "conv_transpose2d overlapping", "linear", "group_norm", "write to a slice"]
)
def test_program_decomposed_to_core_aten(name):
    model, inputs = OPERATOR_CASES[name].build()
    exported = torch.export.export(model, inputs).run_decompositions()
    assert_graph_matches(frontend.import_program(exported).graph, model, inputs)


def transposed_convolutions(count):
    random = Random(0)
    for _ in range(count):
        rank, groups = random.choice((1, 2, 2, 3)), random.choice((1, 2))
        options = {
            "in_channels": 2 * groups,
            "out_channels": 3 * groups,
            "groups": groups,
            "bias": random.random() < 0.7,
        }
        for name, low, high in (("kernel_size", 1, 5), ("stride", 1, 4), ("padding", 0, 3), ("dilation", 1, 3)):
            options[name] = [random.randint(low, high) for _ in range(rank)]
        options["output_padding"] = [
            random.randrange(max(pair)) for pair in zip(options["stride"], options["dilation"], strict=True)
        ]
        shape = (*random.choice([(), (2,)]), 2 * groups, *(random.randint(1, 6) for _ in range(rank)))
        yield Case("transposed", (Call(f"nn.ConvTranspose{rank}d", options),), (Data(shape),))


def test_random_transposed_convolutions(subtests):
    cases = list(filter(Case.is_valid, transposed_convolutions(80)))
    assert len(cases) > 50
    for case in cases:
        with subtests.test(str(case)):
            check(case)


def test_transposed_convolution_multiplies_each_weight_once_and_no_zeros():
    graph = check(OPERATOR_CASES["conv_transpose2d output_padding"])
    weights = [node.inputs[1].data for node in graph.operations if isinstance(node.op, ops.Conv)]
    assert sum(weight.size for weight in weights) == 4 * 6 * 3 * 3
    assert all(weight.all() for weight in weights)


def test_random_resizes(subtests):
    random = Random(0)
    for _ in range(80):
        rank = random.randint(1, 3)
        options = {"mode": random.choice(["nearest", "nearest-exact", ("linear", "bilinear", "trilinear")[rank - 1]])}
        if "linear" in options["mode"]:
            options["align_corners"] = random.random() < 0.5
        if random.random() < 0.5:
            options["size"] = [random.randint(1, 14) for _ in range(rank)]
        else:
            options["scale_factor"] = [random.choice((0.5, 0.75, 1.0, 1.1, 1.5, 2.0, 2.1, 3.0)) for _ in range(rank)]
        shape = (1, 2, *(random.randint(2, 12) for _ in range(rank)))
        case = Case("resize", (Call("F.interpolate", options),), (Data(shape),))
        with subtests.test(str(case)):
            check(case)


@pytest.mark.parametrize(
    "equation", ["ij,jk", "ij,ij->", "ij,kl->ljik", "ij->j", "ij,jk,kl->li", "...j,jk->k...", "ii,ij->j", "ij,ij->ij"]
)
def test_einsum(equation):
    count = equation.count(",") + 1
    check(code(f"torch.einsum({equation!r}, {', '.join('xyz'[:count])})", *[Data((3, 3))] * count))


@pytest.mark.parametrize(
    ("source", "index"),
    [("x[y]", 3), ("x[y]", -4), ("x[y * 0, y]", 4), ("F.embedding(y, x)", -1), ("F.one_hot(y, 3)", 3)],
)
def test_an_index_out_of_range_is_an_error(source, index):
    model, inputs = code(source, Data((3, 4)), Data((2,), "indices")).build()
    with pytest.raises(InputError, match="out of range"):
        evaluate(graph_of(model, inputs), [arrays(inputs)[0], np.array([0, index])])


def test_constants_fold_even_through_operators_without_an_importer():
    graph = check(code("x * torch.linspace(0, 1, 5).cumsum(0).sort(descending=True)[0].atan()", Data((5,))))
    assert [node.op for node in graph.operations] == [ops.Binary("mul")]


def test_an_operator_that_fails_on_its_constants_is_named():
    model, inputs = code("x + torch.linalg.inv(torch.zeros(2, 2))", Data((2, 2))).build()
    with pytest.raises(UnsupportedError, match=r"linalg_inv.*fails on the model's constants.*singular"):
        graph_of(model, inputs)
