"""Convolutions of one tensor that are added become one, where that changes the result by rounding only."""

from random import Random

import numpy as np
import pytest
import timm
import torch
from support.networks import condition
from support.oracle import assert_graph_matches, assert_results_match, graph_of, pytorch_results

import lowtide
from lowtide.ir import ops
from lowtide.ir.serialize import decode_graph
from lowtide.passes.simplify import merge_parallel_convolutions
from lowtide.runtime.cpu.payloads import read_cpu_method
from lowtide.testing.cases import Case, Data

WIDE, POINT = "nn.Conv2d(4, 4, 3, padding=1)", "nn.Conv2d(4, 4, 1, bias=False)"
DEPTHWISE = "nn.Conv2d(4, 4, 3, padding=1, groups=4)"
HIDDEN = "x = F.conv2d(x, torch.linspace(-0.7, 0.9, 16).view(4, 4, 1, 1)).relu(); "


def convolutions(graph):
    return sum(isinstance(node.op, ops.Conv) for node in graph.operations)


def merged(source, layers, shape=(2, 4, 8, 7), seed=0):
    """The layers are `a`, `b` and `c`."""
    names = ", ".join("abc"[: len(layers)])
    case = Case(
        "", (f"{names}, = self.layer; {source}",), (Data(shape),), f"nn.ModuleList([{', '.join(layers)}])", seed
    )
    model, inputs = case.build()
    return merge_parallel_convolutions(graph_of(model, inputs)), model, inputs


@pytest.mark.parametrize(
    ("source", "layers", "left"),
    [
        ("a(x) + b(x)", [WIDE, POINT], 1),
        ("b(x) - a(x)", [WIDE, POINT], 1),
        ("a(x) + b(x) - c(x)", [POINT, WIDE, WIDE], 1),
        ("a(x) + b(x)", ["nn.Conv2d(4, 6, 5, 2, 2, groups=2)", "nn.Conv2d(4, 6, 3, 2, 2, 2, groups=2)"], 1),
        (f"{HIDDEN}a(x) + b(x) + c(x)", [WIDE, POINT, "nn.BatchNorm2d(4)"], 3),
        (f"{HIDDEN}x + (a(x) - b(x)) * torch.arange(4.0).view(4, 1, 1)", [DEPTHWISE, "nn.BatchNorm2d(4)"], 3),
        (f"{HIDDEN}(x - 1e4) + a(x)", [WIDE], 5),
        ("x + a(x)", [WIDE], 2),
        ("a(x) + b(x)", [WIDE, DEPTHWISE], 3),
        ("a(x) + b(x)", ["nn.Conv2d(4, 4, (1, 3), padding=(0, 1))", "nn.Conv2d(4, 4, (3, 1), padding=(1, 0))"], 3),
        ("a(x) + b(x)", [WIDE, "nn.Conv2d(4, 4, 3, padding=2, dilation=2)"], 3),
        ("a(x) + b(x)", [WIDE, "nn.Conv2d(4, 1, 1)"], 3),
        ("a(x) + b(-x)", [WIDE, POINT], 4),
        ("y = a(x); y + b(x), y", [WIDE, POINT], 3),
        ("a(x) + F.conv2d(x, torch.tensor([-1.0, 0, 1]).repeat(4, 4, 1, 1), padding=(0, 1))", [WIDE], 3),
    ],
)
def test_operations_that_are_left(source, layers, left):
    graph, model, inputs = merged(source, layers)
    assert len(graph.operations) == left
    assert_graph_matches(graph, model, inputs)


def test_random_windows():
    random, count = Random(0), 0
    for seed in range(40):
        axes, stride, groups = random.randint(1, 3), random.randint(1, 2), random.choice([1, 2, 4])
        layers = []
        for _ in range(3):
            sizes, dilation = [random.choice([1, 3, 3, 5]) for _ in range(axes)], random.choice([1, 1, 2])
            pads = [size // 2 * dilation for size in sizes]
            layers.append(f"nn.Conv{axes}d(4, 8, {sizes}, {stride}, {pads}, {dilation}, {groups}, {seed % 2 == 0})")
        graph, model, inputs = merged("a(x) - b(x) + c(x)", layers, (1, 4, *(9, 6, 5)[:axes]), seed)
        count += convolutions(graph) < 3
        assert_graph_matches(graph, model, inputs)
    assert count > 15


def test_a_nan_reaches_the_same_outputs():
    graph, model, inputs = merged("a(x) + b(x)", [DEPTHWISE, "nn.Conv2d(4, 4, 1, groups=4)"])
    inputs[0][1, 2, 3, 3] = torch.nan
    assert np.isnan(pytorch_results(model, inputs)[0]).sum() == 9
    assert_graph_matches(graph, model, inputs)


@pytest.mark.parametrize(("precision", "left"), [("float", 2), ("bfloat16", 4), ("int8", 5)])
def test_only_float32_weights_are_merged(precision, left):
    """In int8, the shortcut's batch norm is a convolution too."""
    torch.manual_seed(0)
    block = timm.models.byobnet.RepVggBlock
    x = torch.randn(2, 8, 12, 12)
    model = condition(torch.nn.Sequential(block(8, 16, stride=2), block(16, 16)), x)
    file = lowtide.compile(model, (x,), "cpu", precision, [(x,)] if precision == "int8" else None).to_bytes()
    assert convolutions(decode_graph(read_cpu_method(file).payload)) == left
    tolerance = None if precision == "float" else 0.05
    assert_results_match([lowtide.load(file)(x.numpy())], pytorch_results(model, (x,)), tolerance)
