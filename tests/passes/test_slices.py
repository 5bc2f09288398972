"""A slice moves ahead of the work that only it reads, and the result stays the same."""

from random import Random

import pytest
import torch
from support.oracle import arrays, assert_graph_matches, assert_results_match, graph_of, pytorch_results
from torch import nn

import lowtide
from lowtide.ir import ops
from lowtide.ir.dims import upper_bound
from lowtide.ir.serialize import decode_graph
from lowtide.passes.simplify import move_slices_early
from lowtide.runtime.cpu.payloads import read_cpu_method
from lowtide.testing.cases import Case, Data

LINEAR = "nn.Linear(6, 6)"
STEPS = (
    "self.layer(x)", "self.layer(x) + x", "x.tanh() * x.mean(3, keepdim=True)", "x - x.amax(1, keepdim=True)",
    "F.layer_norm(x, (6,))", "F.layer_norm(x, (6, 6))", "x.softmax(2)", "x.softmax(3)", "x @ x.transpose(2, 3) / 6",
    "x[:1, :1].tanh() @ x", "x @ x[:1].tanh()", "x.transpose(1, 2)", "x.permute(0, 3, 1, 2)", "x * torch.arange(6.0)",
    "x.flatten(1, 2).tanh().view(2, 6, 6, 6)", "self.layer(x.flatten(0, 1)).view(2, 6, 6, 6)", "x.cumsum(1) / 3",
    "x.view(2, 6, 3, 12).softmax(3).view(2, 6, 6, 6)", "torch.where(x > 0, x, torch.arange(6.0).view(6, 1))",
)  # fmt: skip
CUTS = (":", ":", "0:1", "-1:", "1::3", ":2")


def moved(graph):
    return move_slices_early(graph, lambda node: True)


def rows(graph):
    """Of each product."""
    products = (node for node in graph.operations if isinstance(node.op, ops.Linear | ops.MatMul))
    return [upper_bound(node.type.size // node.shape[-1]) for node in products]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("self.layer(self.layer(x).relu())[:, 0]", [16, 16]),
        ("y = self.layer(x); (y + self.layer(F.layer_norm(y, (6,)))).tanh()[:, -1]", [16, 16]),
        ("self.layer(x).tanh()[1:, ::2, 3:4]", [2]),
        ("self.layer(x).tanh().flip(1)[:, :2]", [32]),
        ("y = self.layer(x).tanh(); y[:, 0], y[:, 1]", [64]),
        ("y = self.layer(x).tanh(); y[:, 0], y", [64]),
        ("self.layer(x).softmax(1)[:, 0]", [64]),
        ("self.layer(x).tanh()[:, 1:]", [64]),
        ("self.layer(x).tanh()[..., 0]", [64]),
        ("(self.layer(x) @ x.transpose(2, 3)).softmax(3)[:, :, 0]", [8, 8]),
        ("(x.transpose(2, 3) @ self.layer(x))[:, :, 0]", [64, 8]),
    ],
)
def test_rows_that_are_left(source, expected):
    model, inputs = Case("", (source,), (Data((2, 4, 8, 6)),), LINEAR).build()
    graph = moved(graph_of(model, inputs))
    assert rows(graph) == expected
    assert_graph_matches(graph, model, inputs)


def test_random_chains_keep_their_result():
    random, changed = Random(0), 0
    for seed in range(60):
        cut = f"x.tanh()[{', '.join(random.choices(CUTS, k=3))}]"
        case = Case("", (*random.choices(STEPS, k=4), cut), (Data((2, 6, 6, 6)),), LINEAR, seed)
        model, inputs = case.build()
        graph = graph_of(model, inputs)
        changed += rows(moved(graph)) != rows(graph)
        assert_graph_matches(moved(graph), model, inputs)
    assert changed > 15


class OneToken(nn.Module):
    def __init__(self, token):
        super().__init__()
        self.token, self.block = token, nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=True)

    def forward(self, x):
        return self.block(x)[:, self.token]


@pytest.mark.parametrize("target", ["cpu", "xnnpack"])
@pytest.mark.parametrize("token", [0, -1])
def test_one_token_of_a_dynamic_sequence(target, token):
    torch.manual_seed(0)
    model, shapes = OneToken(token).eval(), ({1: torch.export.Dim("tokens", min=2, max=80)},)
    program = lowtide.compile(model, (torch.randn(1, 9, 32),), target, dynamic_shapes=shapes)
    loaded = lowtide.load(program.to_bytes())
    for length in (2, 33, 80):
        inputs = (torch.randn(1, length, 32),)
        assert_results_match([loaded(*arrays(inputs))], pytorch_results(model, inputs))


@pytest.mark.parametrize("precision", ["float", "int8", "w8"])
def test_a_compiled_block_has_one_row_after_its_keys_and_values(precision):
    torch.manual_seed(0)
    model, x = OneToken(0).eval(), torch.randn(1, 40, 32)
    calibration = [(torch.randn_like(x),) for _ in range(8)] if precision == "int8" else None
    file = lowtide.compile(model, (x,), precision=precision, calibration=calibration).to_bytes()
    graph = decode_graph(read_cpu_method(file).payload)
    assert [node.shape[-2] for node in graph.operations if node.shape[-1:] == (64,)][-1] == 1
    assert_results_match([lowtide.load(file)(x.numpy())], pytorch_results(model, (x,)), 0.05)
