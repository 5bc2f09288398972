from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.arm import U55, U85, Lowered
from support.oracle import arrays, graph_of, pytorch_results
from support.random_graphs import random_graph
from support.stock import Function
from torch import nn

from lowtide import LowtideError
from lowtide.ir.evaluate import evaluate
from lowtide.testing.cases import OPERATOR_CASES


@cache
def imported(name):
    model, inputs = OPERATOR_CASES[name].build()
    return graph_of(model, inputs), arrays(inputs), pytorch_results(model, inputs)


@pytest.mark.parametrize(("flow", "delegated"), [("tosa:float", 222), (f"{U55}:int8", 180), (f"{U85}:a16w8", 210)])
def test_each_operator_is_right_and_most_are_delegated(flow, delegated):
    fallen = {}
    for name in (name for name, case in OPERATOR_CASES.items() if case.is_finite):
        graph, inputs, expected = imported(name)
        try:
            lowered = Lowered(graph, inputs, flow)
            # A tie that rounds the other way grows through a chain of 8-bit operators.
            # So does one in the reciprocal that a complex magnitude takes.
            chained = len(lowered.graph.operations) > 5 and (flow.endswith("int8") or name == "stft")
            lowered.assert_within(expected if flow == "tosa:float" else None, fraction=0.1 if chained else 0.005)
        except (AssertionError, LowtideError) as error:
            error.add_note(name)
            raise
        fallen[name] = bool(lowered.placement.fallbacks)
    assert list(fallen.values()).count(False) >= delegated, [name for name in fallen if fallen[name]]


@pytest.mark.parametrize("flow", ["tosa:float", f"{U55}:a16w8", f"{U85}:a16w8"])
def test_random_graphs_are_one_delegate(flow):
    for seed in range(15):
        lowered = Lowered(*random_graph(seed), flow)
        assert lowered.is_one_delegate, seed
        lowered.assert_within(fraction=1e-3)


LAYERS = {
    "three channels at stride 2": (lambda: nn.Conv2d(3, 8, 7, 2, 3), (2, 3, 15, 16)),
    "one channel at stride 3": (lambda: nn.Conv2d(1, 8, 4, 3, 5), (1, 1, 13, 15)),
    "stride 4": (lambda: nn.Conv2d(3, 8, 11, 4, 2), (1, 3, 31, 29)),
    "patches": (lambda: nn.Conv2d(3, 8, 16, 16), (1, 3, 32, 48)),
    "dilated at stride 5": (lambda: nn.Conv2d(4, 8, 3, 5, 1, dilation=3), (2, 4, 17, 23)),
    "depthwise at stride 4": (lambda: nn.Conv2d(8, 8, 5, 4, 2, groups=8), (1, 8, 17, 17)),
    "over time alone": (lambda: nn.Conv3d(4, 8, (3, 1, 1), (2, 1, 1), (1, 0, 0)), (1, 4, 7, 3, 5)),
    "waveform": (lambda: nn.Conv1d(1, 8, 80, 16), (1, 1, 1000)),
    "shuffle": (lambda: nn.Sequential(nn.Conv2d(4, 12, 1), nn.ChannelShuffle(3), nn.MaxPool2d(2)), (1, 4, 6, 6)),
    "long transpose": (lambda: Function(lambda x: x.t()), (9, 1030)),
    "nearest": (lambda: nn.Upsample(scale_factor=4), (1, 4, 3, 5)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("target", [U55, U85])
def test_layers_that_an_npu_needs_in_another_form(target, name):
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    x = torch.randn(shape)
    lowered = Lowered(graph_of(make().eval(), (x,)), arrays(x), f"{target}:int8")
    assert lowered.is_one_delegate
    lowered.assert_within(steps=1)


FUNCTIONS = {
    "softmax": lambda x: x.softmax(-1),
    "softmax across channels": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "group norm": lambda x: F.group_norm(x, 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("spread", [0.002, 1, 30])
def test_integer_softmax_and_norms_round_once(name, spread):
    x = torch.randn(2, 6, 300, generator=torch.Generator().manual_seed(0)) * spread
    graph = graph_of(Function(FUNCTIONS[name]), (x,))
    for precision, fraction in (("int8", 0), ("a16w8", 0.005)):
        lowered = Lowered(graph, arrays(x), f"{U55}:{precision}")
        assert lowered.is_one_delegate
        lowered.assert_within(steps=1, fraction=fraction)


def test_a_16_bit_root_is_accurate_near_zero():
    x = torch.linspace(0, 1, 500) ** 4
    lowered = Lowered(graph_of(Function(torch.sqrt), (x,)), arrays(x), "tosa:a16w8")
    lowered.assert_within(steps=10)


def test_a_16_bit_step_function_is_not_blurred():
    x = torch.linspace(-3, 3, 500)
    lowered = Lowered(graph_of(Function(torch.floor), (x,)), arrays(x), "tosa:a16w8")
    assert "has no float32 tensors" in str(lowered.program.report)
    np.testing.assert_array_equal(lowered.run(), evaluate(lowered.graph, arrays(x)))


def test_indices_cross_the_boundary_as_int64():
    model = Function(lambda table, rows: table[rows].argmax(-1))
    inputs = (torch.randn(5, 7), torch.tensor([[4, -1], [0, 2]]))
    lowered = Lowered(graph_of(model, inputs), arrays(inputs), "tosa:float")
    assert lowered.is_one_delegate
    lowered.assert_within(pytorch_results(model, inputs))


def test_a_hash_that_needs_64_bits_is_not_narrowed():
    model = Function(lambda table, keys: F.embedding(keys * 1000003 % 100, table))
    inputs = (torch.randn(100, 4), torch.tensor([30001, 50007, 2**31 + 7]))
    Lowered(graph_of(model, inputs), arrays(inputs), "tosa:float").assert_within(pytorch_results(model, inputs))


def test_a_long_float_sum_keeps_its_later_terms():
    x = torch.full((500000, 2), 0.1)
    lowered = Lowered(graph_of(Function(lambda x: x.mean(0)), (x,)), arrays(x), "tosa:float")
    assert lowered.is_one_delegate
    np.testing.assert_allclose(lowered.run()[0], 0.1, rtol=1e-4)
