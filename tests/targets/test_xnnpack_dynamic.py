"""Dynamic shapes on the stock runtime: what stays in XNNPACK, and that it is right at every size."""

import numpy as np
import pytest
import torch
from support.dynamic import CASES, calls, compiled
from support.oracle import assert_results_match, pytorch_results
from support.phone import run_on_phone
from support.stock import compile_graph
from torch import nn

import lowtide
from lowtide.ir import Graph, Node, TensorType, build, ops
from lowtide.ir.dims import Symbol
from lowtide.ir.evaluate import evaluate
from lowtide.ir.rewrite import specialize
from lowtide.ir.types import FLOAT32

MASK = {"gt", "bitwise_and", "where"}
CAUSAL_MASK = {"arange", "sub", "ge", "where"}
LOOKUPS = {"arange", "_to_copy", "mul", "index_select"}
ON_HOST = {
    "causal attention": CAUSAL_MASK,
    "masked attention": MASK,
    "batched attention": MASK | CAUSAL_MASK,
    "additive mask": MASK,
    "nearest to a fixed size": {"upsample_nearest2d"},
    "nearest exact": LOOKUPS,
    "nearest exact by a fraction": LOOKUPS,
    "bicubic": LOOKUPS | {"add", "minimum", "maximum"},
    "bicubic with corners": LOOKUPS | {"add", "minimum", "maximum"},
    "reflections": {"slice_copy", "flip"},
    "bilinear by a fraction": {"upsample_bilinear2d"},
    "bilinear with corners": {"upsample_bilinear2d"},
    "linear by a fraction": {"upsample_bilinear2d"},
    "resize like another": {"upsample_bilinear2d"},
    "warp": {"grid_sampler_2d"},
    "sums and extremes": {"argmax", "_log_softmax", "sum", "amax"},
    "last cells": {"slice_copy", "flip"},
    "host in the middle": {"_to_copy", "sin", "slice_copy"},
    "multiples": {"upsample_bilinear2d"},
    "rolls": {"slice_copy"},
    "positions": {"arange", "_to_copy"},
}


def host_kernels(program):
    """Their names, without the runtime's own arithmetic on sizes."""
    kernels = program.report.to_dict()["host_kernels"]
    return {name.split("::")[1].split(".")[0] for name in kernels if name.startswith("aten::")} - {"sym_size"}


@pytest.mark.parametrize("name", CASES)
def test_each_size_gives_pytorchs_result_with_the_work_delegated(name):
    model, program = compiled(name, "xnnpack")
    assert host_kernels(program) <= ON_HOST.get(name, set())
    on_phone = run_on_phone([(program, inputs) for inputs in calls(name)], "mapping")
    for inputs, with_cache in zip(calls(name), on_phone, strict=True):
        assert_results_match(results := program.run(*inputs), pytorch_results(model, inputs))
        for ours, theirs in zip(results, with_cache, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(("batch", "precision"), [(1, "float"), (2, "float"), (2, "int8")])
def test_a_pixel_shuffle_between_layers_is_right(batch, precision):
    layers = nn.Conv2d(3, 18, 1), nn.PReLU(18), nn.PixelShuffle(3), nn.Conv2d(2, 3, 3)
    model, inputs = nn.Sequential(*layers).eval(), (torch.randn(batch, 3, 5, 7),)
    program = lowtide.compile(model, inputs, "xnnpack", precision, [inputs] if precision == "int8" else None)
    assert not host_kernels(program)
    assert_results_match(program.run(*inputs), pytorch_results(model, inputs), 0.1 if precision == "int8" else None)


@pytest.mark.parametrize("name", ["classifier", "pools", "excitation", "sound", "means", "nearest", "transposed"])
def test_int8_follows_the_sizes_too(name):
    model, program = compiled(name, "xnnpack", precision="int8", calibration=calls(name))
    assert not host_kernels(program)
    for inputs in calls(name):
        assert_results_match(program.run(*inputs), pytorch_results(model, inputs), 0.15)


@pytest.mark.parametrize("name", [name for name in CASES if "linear" in name or "nearest" in name or name == "warp"])
def test_the_stock_kernels_alone_resample_as_pytorch_does(name):
    model, program = compiled(name, "portable")
    for inputs in calls(name):
        assert_results_match(program.run(*inputs), pytorch_results(model, inputs))


def test_two_programs_share_a_transposed_convolution_through_the_cache():
    (model, first), (_, second) = compiled("transposed", "xnnpack"), compiled("transposed", "xnnpack")
    runs = [(program, inputs) for program in (first, second) for inputs in calls("transposed")[:3]]
    for (_, inputs), results in zip(runs, run_on_phone(runs, "file"), strict=True):
        assert_results_match(results, pytorch_results(model, inputs))


@pytest.mark.parametrize("target", ["xnnpack", "openvino"])
def test_a_tensor_may_be_empty_in_some_calls(target):
    length = Symbol("n", 1, 6)
    x = build.placeholder("x", TensorType((2, length, 8), FLOAT32))
    tail = build.unary("tanh", build.slice_axis(x, 1, 1, length - 1))
    turned = build.transpose(tail, (0, 2, 1))
    results = [Node(ops.Softmax(1), [tail]), Node(ops.MatMul(), [x, turned]), Node(ops.MatMul(), [turned, tail])]
    graph = Graph((x,), (*results, build.reduce("mean", tail, [1]), build.concat([tail, x], 1)))
    program = compile_graph(graph, target)
    for size in (4, 1, 6, 1):
        inputs = [np.random.default_rng(size).normal(size=(2, size, 8)).astype(FLOAT32)]
        assert_results_match(program.run(*inputs), evaluate(specialize(graph, {"n": size}), inputs))
