"""Whole models: their signatures, their origins, and what is said when one cannot be imported."""

import copy

import numpy as np
import pytest
import torch
from support.networks import network
from support.oracle import arrays, assert_graph_matches, graph_of
from torch import nn

import lowtide
from lowtide import frontend
from lowtide.errors import LowtideError, UnsupportedError
from lowtide.ir import ops
from lowtide.ir.evaluate import evaluate
from lowtide.ir.types import FLOAT32

IMAGE = torch.linspace(-1, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    ("name", "size"), [("resnet18", 64), ("mobilenet_v3_small", 64), ("timm:test_vit", None), ("audio", None)]
)
def test_network(name, size):
    model, inputs = network(name, size=size)
    assert_graph_matches(graph_of(model, inputs), model, inputs, tolerance=1e-4)


def test_keyword_arguments_and_nested_results():
    class Nested(nn.Module):
        def forward(self, pair, gain, *, extras):
            return {"sum": pair[0] + pair[1] * gain, "rest": [extras["bias"].neg(), None, 7]}

    x = torch.ones(2)
    graph, signature = frontend.import_program(frontend.capture(Nested(), ((x, x), 3), None, {"extras": {"bias": x}}))
    assert [node.op.label for node in graph.inputs] == ["pair_0", "pair_1", "extras_bias"]
    a, b, c = np.float32([[1, 2], [3, 4], [5, 6]])
    result = signature.unflatten(evaluate(graph, signature.flatten([(a, b), 3], {"extras": {"bias": c}})))
    np.testing.assert_equal(result, {"sum": a + 3 * b, "rest": [-c, None, 7]})


def test_a_node_knows_its_operator_module_and_line():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = nn.MaxPool2d(2)

        def forward(self, x):
            return self.pool(x)

    (node,) = graph_of(nn.Sequential(Head()), (IMAGE,)).operations
    line = Head.forward.__code__.co_firstlineno + 1
    assert str(node.origin) == f"aten.max_pool2d.default in 0.pool at test_models.py:{line}"


@torch.library.custom_op("tests::shifted", mutates_args=())
def shifted(x: torch.Tensor, by: int, times: int = 1) -> torch.Tensor:
    return x + by * times


shifted.register_fake(lambda x, *_: torch.empty_like(x))


def test_an_operator_outside_the_ir_is_foreign_with_all_its_arguments():
    (node,) = graph_of(Function(lambda x: torch.ops.tests.shifted(x, 2)), (IMAGE,)).operations
    assert (node.op.operator, node.op.arguments, node.dtype) == (
        "tests.shifted.default",
        (ops.Operand(0), 2, 1),
        FLOAT32,
    )


def test_all_unsupported_operators_are_listed_at_once():
    class Odd(nn.Module):
        def forward(self, x):
            noisy = x + torch.rand_like(x)
            return torch.ops.tests.shifted(noisy, 2), torch.ones(x.argmax().item())

    with pytest.raises(UnsupportedError) as caught:
        graph_of(nn.Sequential(Odd()), (IMAGE,))
    for name in ("rand_like.default", "shifted.default", "ones.default"):
        assert f".{name} in 0 at test_models.py:" in str(caught.value)


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm2d(3),
        nn.BatchNorm2d(3, momentum=None),
        nn.Dropout(),
        nn.RReLU(),
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(3)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_training_mode_is_refused_where_it_matters_and_the_model_is_left_alone(layer):
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(LowtideError, match=r"training mode") as caught:
        graph_of(layer, (IMAGE[:1],))
    assert "model.eval()" in str(caught.value)
    assert layer.training
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_training_mode_is_accepted_where_it_changes_nothing():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(0), nn.InstanceNorm2d(4), nn.MaxPool2d(2))
    assert_graph_matches(graph_of(model, (IMAGE,)), model, (IMAGE,))


def test_a_program_and_its_model_do_not_change_each_other():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 2)).eval()
    before = copy.deepcopy(model.state_dict())
    program = lowtide.compile(model, (IMAGE,))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    (expected,) = arrays(model(IMAGE))
    for parameter in model.parameters():
        parameter.detach().zero_()
    np.testing.assert_allclose(program(IMAGE), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (nn.ReLU(), None, "needs example inputs"),
        (nn.Linear(2, 2).state_dict(), (IMAGE,), "Load a state_dict into its model"),
        (nn.LazyLinear(2), (IMAGE,), "lazy layers.*Call it once"),
        (torch.relu, (IMAGE,), "must be an nn.Module"),
        (nn.Linear(8, 2).double(), (IMAGE.double(),), r"float64.*\.float\(\)"),
        (nn.Linear(8, 2, device="meta"), (IMAGE.to("meta"),), "meta device"),
        (nn.Linear(5, 2), (IMAGE,), r"model\(\*example_inputs\) fails at linear.py:\d+, also without compiling: mat1"),
        (Function(lambda x: torch.from_numpy(x.numpy() + 1)), (IMAGE,), r"cannot trace.*in place of NumPy arrays$"),
        (Function(lambda x: Function(x)), (IMAGE,), r"cannot trace.*Return tensors"),
        (Function(lambda x, _: x), (IMAGE, object()), r"cannot trace.*Pass tensors"),
        (Function(lambda x: torch.linalg.lstsq(x, x)[0]), (IMAGE,), r"cannot trace.*depends on a tensor's values"),
        (nn.ReLU(), (torch.eye(3).to_sparse(),), r"sparse_coo.*to_dense\(\)"),
        (Function(lambda x: x if x.sum() > 0 else -x), (IMAGE,), "depends on a tensor's values"),
        (Function(lambda x: torch.ones(x.argmax().item())), (IMAGE,), "torch._check"),
        (Function(lambda x: 3), (IMAGE,), "returns no tensor"),
    ],
)
def test_a_bad_model_gets_a_short_message_and_no_noise(model, inputs, message, capfd):
    with pytest.raises(LowtideError, match=message) as caught:
        graph_of(model, inputs)
    assert len(str(caught.value)) < 400
    assert capfd.readouterr() == ("", "")


def test_a_long_chain_needs_no_recursion():
    model = nn.Sequential(*(layer for _ in range(600) for layer in (nn.Tanh(), nn.ReLU(inplace=True))))
    graph = graph_of(model, (IMAGE,))
    assert len(graph.operations) == 1200
    assert_graph_matches(graph, model, (IMAGE,))
