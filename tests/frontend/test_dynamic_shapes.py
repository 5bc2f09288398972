"""One import serves every size within the bounds."""

from dataclasses import replace

import pytest
import torch
from support.oracle import assert_graph_matches, assert_results_match, graph_of, pytorch_results
from torch.export import Dim

import lowtide
from lowtide.errors import LowtideError, UnsupportedError
from lowtide.ir import dims
from lowtide.ir.rewrite import specialize
from lowtide.testing.cases import OPERATOR_CASES, Case, Data


def image_case(source, layer=None):
    return Case(source, (source,), (Data((2, 4, 12, 16)),), layer)


def check_sizes(case, axes, shapes):
    """`axes` makes axes of the one input dynamic."""
    model, inputs = case.build()
    graph = graph_of(model, inputs, (axes,))
    for shape in shapes:
        _, inputs = replace(case, inputs=(replace(case.inputs[0], shape=shape),)).build()
        sizes = {
            symbol.name: size
            for dim, size in zip(graph.inputs[0].shape, shape, strict=True)
            for symbol in dims.symbols_of(dim)
        }
        assert_graph_matches(specialize(graph, sizes), model, inputs)


@pytest.mark.parametrize(
    "case",
    [
        image_case("self.layer(x).mean((2, 3))", "nn.Conv2d(4, 3, 3, stride=2, padding=1)"),
        image_case("self.layer(x)", "nn.ConvTranspose2d(4, 3, 3, stride=2, padding=1)"),
        image_case("self.layer(x)", "nn.GroupNorm(2, 4)"),
        image_case("F.max_pool2d(x, 3, 2, ceil_mode=True, return_indices=True)"),
        image_case("F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, ceil_mode=True), F.adaptive_avg_pool2d(x, (3, 5))"),
        image_case("x + F.interpolate(F.adaptive_max_pool2d(x, 2), x.shape[2:], mode='bilinear')"),
        image_case("F.interpolate(x, scale_factor=1.5), F.interpolate(x, scale_factor=2.0, mode='bilinear')"),
        image_case("F.pad(x, (1, 2, 2, 1), 'reflect'), F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4))"),
        image_case("x[:, :, 1:-1, -3:], x[..., -1], x[..., ::2], x.flip(3), x.roll(2, 2)"),
        image_case("x.flatten(2).transpose(1, 2).softmax(1), x.var((2, 3))"),
        image_case("x / x.shape[3] + x.shape[2] ** -0.5 + torch.arange(x.shape[3]) + x.new_ones(x.shape[2], 1)"),
        image_case("F.scaled_dot_product_attention(x, x, x, is_causal=True)"),
        image_case("x = x * 2; x[..., 1:3] = 0; x"),
    ],
    ids=lambda case: case.layer or case.name[:50],
)
def test_any_batch_height_and_width(case):
    axes = {0: Dim("batch", max=4), 2: Dim("height", min=5, max=40), 3: Dim("width", min=5, max=40)}
    check_sizes(case, axes, [(1, 4, 5, 40), (4, 4, 40, 5), (3, 4, 18, 23)])


def test_any_length():
    source = "self.layer(x), F.max_pool1d(x, 2), torch.max_pool1d(x, [3], [2], [1]), F.avg_pool1d(x, 3)"
    case = Case("length", (source,), (Data((2, 3, 20)),), "nn.MaxPool1d(4, ceil_mode=True)")
    check_sizes(case, {2: Dim("length", min=4, max=64000)}, [(2, 3, 4), (2, 3, 1001)])


def test_a_feature_map_may_shrink_to_one_cell():
    layers = (
        "nn.Sequential(nn.Conv2d(4, 4, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 4, 3, 2, 1), nn.BatchNorm2d(4))"
    )
    axes = {2: Dim("height", min=8, max=40), 3: Dim("width", min=8, max=40)}
    check_sizes(image_case("self.layer(x).mean((2, 3))", layers), axes, [(2, 4, 8, 8), (2, 4, 33, 8)])


@pytest.mark.parametrize("name", ["lstm", "transformer layer"])
@pytest.mark.parametrize("batch", [Dim("batch", min=1, max=4), Dim.DYNAMIC(min=1, max=4)], ids=["named", "hint"])
def test_any_batch(name, batch):
    check_sizes(OPERATOR_CASES[name], {0: batch}, [(1, 5, 8), (4, 5, 8)])


@pytest.mark.parametrize(
    "width", [4 * Dim("quarter", min=2, max=10), Dim.DYNAMIC(min=8, max=42)], ids=["derived", "guarded"]
)
def test_a_size_that_must_be_a_multiple_says_so_in_its_type(width):
    model, inputs = image_case("x.unflatten(3, (-1, 4)).sum(4)").build()
    graph = graph_of(model, inputs, ({3: width},))
    (symbol,) = graph.symbols
    sizes = [dims.bind(graph.inputs[0].shape[3], {symbol.name: value}) for value in range(symbol.low, symbol.high + 1)]
    assert sizes == list(range(8, 41, 4))
    assert_graph_matches(specialize(graph, {"x_dim3": 7}), model, (torch.randn(2, 4, 12, 28),))


def test_a_minimum_of_two_is_kept():
    graph = graph_of(*image_case("x + 1").build(), ({0: Dim("batch", min=2, max=4)},))
    assert [(symbol.low, symbol.high) for symbol in graph.symbols] == [(2, 4)]


@pytest.mark.parametrize(
    ("source", "axes", "message"),
    [
        ("x + 1", {0: Dim("batch")}, "axis 0 of input 'x' is dynamic without an upper bound"),
        ("x + 1", {2: Dim.AUTO}, "axis 2 of input 'x' is dynamic without an upper bound"),
        ("x.unflatten(3, (-1, 4))", {3: Dim("width", min=8, max=40)}, r"false where x.shape\[3\] is \d+\. Narrow"),
        (
            "x + (1 if x.shape[3] > x.shape[2] else 2)",
            {2: Dim.DYNAMIC(max=40), 3: Dim.DYNAMIC(max=40)},
            r"traced for x.shape\[3\] > x.shape\[2\]",
        ),
        (
            "F.interpolate(x, (5, 5), mode='bicubic', antialias=True)",
            {2: Dim("height", max=14)},
            "depends on the dynamic size x_dim2",
        ),
    ],
)
def test_refusals(source, axes, message):
    with pytest.raises(UnsupportedError, match=message):
        graph_of(*image_case(source).build(), (axes,))


def test_an_axis_that_the_model_fixes_cannot_be_dynamic():
    with pytest.raises(LowtideError, match=r"dynamic_shapes.*constant \(16\)"):
        graph_of(*image_case("self.layer(x)", "nn.Linear(16, 2)").build(), ({3: Dim("width", max=40)},))


def vector_case(source):
    return Case(source, (f"n = x.shape[0]; {source}",), (Data((12, 3), "ones"),))


def test_padding_to_a_multiple_over_a_long_range():
    case = Case("pad", ("F.pad(x, (0, -x.shape[0] % 4))",), (Data((20001,)),))
    check_sizes(case, {0: Dim("n", min=16384, max=65536)}, [(20003,), (65536,)])


def test_a_size_from_floats_rounds_as_floats_do():
    case = Case("scale", ("F.interpolate(x, scale_factor=0.7)",), (Data((1, 1, 20)),))
    model, inputs = case.build()
    length = graph_of(model, inputs, ({2: Dim.DYNAMIC(min=8, max=400)},)).outputs[0].shape[2]
    assert [dims.bind(length, {"x_dim2": n}) for n in range(8, 401)] == [int(n * 0.7) for n in range(8, 401)]


@pytest.mark.parametrize("high", [200, 10**5])
def test_a_condition_that_fails_for_one_pair_of_sizes_is_refused(high):
    model, inputs = image_case("x + (x.shape[2] * 1000 + x.shape[3] != 77123 and 1)").build()
    with pytest.raises(UnsupportedError, match=r"77123, which (is false where|has too many sizes)"):
        graph_of(model, inputs, ({2: Dim.DYNAMIC(max=high), 3: Dim.DYNAMIC(max=high)},))


def test_a_condition_on_long_axes_is_proved():
    source = "x * 2 if int(x.shape[2] * 1.5) * x.shape[3] + x.shape[3] // 2 * 2 != x.shape[3] % 2 + 7 else x"
    axes = {2: Dim.DYNAMIC(min=4, max=8000), 3: Dim.DYNAMIC(min=4, max=8000)}
    check_sizes(image_case(source), axes, [(2, 4, 5, 7)])


@pytest.mark.parametrize("size", [Dim("n", min=1, max=16), Dim.DYNAMIC(max=16)], ids=["named", "hint"])
@pytest.mark.parametrize(
    "source",
    [
        "x * 2 if n > 1 else x * 3",
        "x if n == 1 else x.relu()",
        "x + 1 if n - 1 else x",
        "x * int(n > 1)",
        "x.squeeze(0)",
        "x[-2:] * 2",
    ],
)
def test_what_tracing_decided_for_two_or_more_is_not_kept_at_one(source, size):
    with pytest.raises(UnsupportedError, match=r"at case.py:\d+ was traced .* x.shape\[0\] is 1\. Raise"):
        graph_of(*vector_case(source).build(), ({0: size},))
    check_sizes(vector_case(source), {0: Dim("n", min=2, max=16)}, [(2, 3)])


def test_a_branch_on_a_derived_size_of_one_is_not_kept():
    with pytest.raises(UnsupportedError, match=r"x.shape\[0\] is [4-7]\."):
        graph_of(*vector_case("x * 2 if n // 4 != 1 else x").build(), ({0: Dim.DYNAMIC(min=4, max=16)},))


def test_a_squeeze_in_an_exported_program_is_not_kept_at_one():
    exported = torch.export.export(*vector_case("x.squeeze()").build(), dynamic_shapes=({0: Dim("n", max=16)},))
    exported.example_inputs = None
    with pytest.raises(UnsupportedError, match=r"aten\.squeeze"):
        graph_of(exported, None)


@pytest.mark.parametrize(
    "source",
    ["F.scaled_dot_product_attention(x, x, x, is_causal=bool(n > 1))", "x.squeeze().reshape(n, -1)", "x[-1:], x[:1]"],
)
def test_a_decision_that_changes_nothing_at_one_is_accepted(source):
    check_sizes(vector_case(source), {0: Dim("n", min=1, max=16)}, [(1, 3), (5, 3)])


def test_a_comparison_of_sizes_is_an_operand():
    check_sizes(vector_case("x * (n > 3)"), {0: Dim("n", min=2, max=16)}, [(2, 3), (5, 3)])


@pytest.mark.parametrize(
    ("case", "axes", "least"),
    [
        (image_case("self.layer(x).relu().mean((2, 3)).softmax(1)", "nn.Conv2d(4, 3, 3, padding=1)"), (0, 3), (0, 1)),
        (image_case("self.layer(x), x.flatten(0, 2), x.sum((0, 2))", "nn.Linear(16, 3)"), (0, 2), (0, 0)),
        (image_case("F.scaled_dot_product_attention(x, x, F.layer_norm(x, [16]))"), (2,), (0,)),
        (image_case("x[:, :, -1:] * 2"), (0, 2), (0, 1)),
        (image_case("x * 2 if x.shape[0] > 0 else x.sum()"), (0,), (1,)),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_size_may_be_zero_on_cpu_where_the_model_allows_it(case, axes, least):
    model, (x,) = case.build()
    program = lowtide.compile(model, (x,), dynamic_shapes=({axis: Dim(f"size{axis}", max=20) for axis in axes},))
    (type,) = program.inputs.values()
    assert tuple(dims.lower_bound(type.shape[axis]) for axis in axes) == least
    for axis, size in zip(axes, least, strict=True):
        inputs = (x.narrow(axis, 0, size),)
        assert_results_match(program.run(*inputs), pytorch_results(model, inputs))
