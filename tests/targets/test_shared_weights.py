"""Equal weights are stored once, and int8 weights stay int8."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_results_match, pytorch_results
from support.phone import SOURCES, assert_same_on_phone
from support.stock import Function, compile_graph
from torch import nn
from torch.export import Dim

import lowtide
from lowtide import compiler
from lowtide.ir import Graph, Node, Quant, Sliding, TensorType, build, ops
from lowtide.ir.contents import Contents
from lowtide.ir.dims import Symbol
from lowtide.ir.evaluate import evaluate
from lowtide.ir.rewrite import specialize
from lowtide.ir.types import FLOAT32, INT8
from lowtide.targets import get_target
from lowtide.targets.base import lacks
from lowtide.targets.placement import place

_WEIGHT = torch.randn(256, 128, generator=torch.Generator().manual_seed(0)) / 12
_COPY, _ROWS, _TOKENS = _WEIGHT.clone(), _WEIGHT[:3] * 12, torch.tensor([[3, 200, 77]])
_EVERY_TARGET = ("cpu", "portable", "xnnpack", "openvino", "tosa", "vgf")

# The payloads of the other targets can neither read a weight transposed nor refer to one outside themselves.
TIES = {
    "embedding": (lambda i: F.linear(F.embedding(i, _WEIGHT).tanh(), _WEIGHT), _TOKENS, _EVERY_TARGET),
    "copies": (lambda x: F.linear(x, _WEIGHT) * F.linear(x.tanh(), _COPY, _WEIGHT[:, 0]), _ROWS, _EVERY_TARGET),
    "transposed": (lambda x: F.linear(x, _WEIGHT).relu() @ _COPY, _ROWS, _EVERY_TARGET[:3]),
    "transposed first": (lambda x: F.linear((x.repeat(1, 2) @ _WEIGHT).relu(), _WEIGHT), _ROWS, _EVERY_TARGET[:3]),
    "two partitions": (lambda x: F.linear(F.linear(x, _WEIGHT)[:, :128].atan(), _COPY), _ROWS, _EVERY_TARGET[1:3]),
}


@pytest.mark.parametrize(("name", "target"), [(name, target) for name in TIES for target in TIES[name][2]])
def test_a_tied_weight_is_stored_once(name, target):
    function, x, _ = TIES[name]
    program = lowtide.compile(Function(function), (x,), target)
    assert len(program.to_bytes()) < 1.2 * _WEIGHT.nbytes
    results = lowtide.load(program.to_bytes()).run(x)
    assert_results_match(results, pytorch_results(function, (x,)))
    if target == "xnnpack":
        assert_same_on_phone(program, (x,), results, SOURCES)


def test_arrays_have_one_key_exactly_when_their_bytes_are_equal():
    random, contents = np.random.default_rng(0), Contents()
    arrays = [np.zeros(0, np.int8), np.array(0.0), np.array(-0.0)]
    for _ in range(60):
        array = np.zeros((8, 8), np.float32)
        array[tuple(random.choice([0, 4, 7], 2))] = random.choice([0.0, -0.0, 1, np.nan])
        arrays += [array, array.T, array.view(np.int32).ravel()]
    pairs = {(contents.key(array), array.tobytes()) for array in arrays}
    assert len(pairs) == len({key for key, _ in pairs}) == len({data for _, data in pairs})


def _weight_count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def _int8(model, x, axes):
    shapes = ({axis: Dim(f"n{axis}", min=2, max=24) for axis in axes},)
    return lowtide.compile(model.eval(), (x,), "xnnpack", "int8", [(x,), (-x,)], shapes)


class _Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.feed = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 512), nn.GELU(), nn.Linear(512, width))

    def forward(self, x):
        x = x + F.scaled_dot_product_attention(*self.mix(self.norm(x)).chunk(3, -1))
        return (x + self.feed(x)).softmax(-1)


def test_linear_layers_stay_delegated_in_int8_with_a_dynamic_batch_and_length():
    torch.manual_seed(0)
    model, x = _Block(128), torch.randn(8, 20, 128) / 2
    program = _int8(model, x, (0, 1))
    linear = [node for node in program.report.to_dict()["graph"] if node["op"] == "linear"]
    assert len(linear) == 3 and all(node["partition"] is not None for node in linear)
    assert len(program.to_bytes()) < 1.4 * _weight_count(model)
    exact = lowtide.compile(model, (x,), "xnnpack", dynamic_shapes=({0: Dim("b", max=8), 1: Dim("n", max=20)},))
    for part in (x, x[:2, :7], x[:5, :2]):
        assert_results_match(program.run(part), pytorch_results(model, (part,)), 0.1)
        assert_results_match(exact.run(part), pytorch_results(model, (part,)))
    assert_same_on_phone(program, (x[:3, :9],), program.run(x[:3, :9]))


def test_int8_weights_that_fall_to_the_host_stay_int8():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(32, 128, 3), nn.ReLU(), nn.Conv2d(128, 32, 2)), torch.randn(1, 32, 12, 12)
    exported, xnnpack = compiler.export(model.eval(), (x,)), get_target("xnnpack", "int8")
    graph, signature = compiler.import_model(exported)
    graph, _ = compiler.quantize_model(graph, xnnpack, "int8", [(x,)])
    refusing = replace(xnnpack, check=lambda node: lacks("this target", node))
    program = compiler.serialize(compiler.emit(place(graph, refusing), signature, "int8"))
    assert program.report.to_dict()["host_kernels"]["aten::convolution.out"] == 2
    assert len(program.to_bytes()) < 1.3 * _weight_count(model)
    assert_results_match(program.run(x), pytorch_results(model, (x,)), 0.05)


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("shape", [(2, 3, 301), (301,), (2, 301, 3, 5), (1, 301, 7)], ids=str)
def test_float_layers_keep_their_int8_weights_in_the_delegate(shape, per_channel):
    random, is_linear = np.random.default_rng(0), shape[-1] == 301
    windows = () if is_linear else (Sliding(1),) * (len(shape) - 2)
    op, stored = ops.Linear() if is_linear else ops.Conv(windows), random.integers(-127, 128, (203, 301))
    x, coarse = build.placeholder("x", TensorType(shape, FLOAT32)), Quant(INT8, (1 / 32,), 3)
    bias = build.constant(random.standard_normal(203), FLOAT32)

    def weight(scale):
        scales = tuple(scale * (1 + channel % 3) for channel in range(203 if per_channel else 1))
        quant = Quant(INT8, scales, axis=0 if per_channel else None)
        return build.constant(stored.reshape(203, 301, *(1,) * len(windows)), quant=quant)

    outputs = (
        Node(op, [x, weight(2**-12), bias]),
        build.clamp(Node(op, [x, weight(2**-11)]), 0),
        Node(op, [x, weight(2**-13)]),
        Node(op, [build.quantize(x, coarse), weight(2**-12), bias]),
        build.cast(Node(op, [x, weight(2**-12)], coarse), FLOAT32),
    )
    graph, inputs = Graph((x,), outputs), [random.standard_normal(shape, np.float32)]
    program = compile_graph(graph, "xnnpack", "int8")
    assert not program.report.to_dict()["fallbacks"] and len(program.to_bytes()) < 1.5 * stored.size
    results, expected = program.run(*inputs), evaluate(graph, inputs)
    assert_results_match(results[:4], expected[:4])
    np.testing.assert_allclose(results[4], expected[4], atol=coarse.scale)
    assert_same_on_phone(program, inputs, results, SOURCES)


_BATCH, _LENGTH = Symbol("batch", 1, 4), Symbol("length", 1, 40)


@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 5), (2, _LENGTH), (_BATCH, _LENGTH)], ids=str)
def test_rows_are_rounded_as_they_come_in_the_delegate(leading):
    random, rounding = np.random.default_rng(0), ops.Linear(rounds_rows=True)
    stored, bias = random.integers(-127, 128, (203, 301)), build.constant(random.standard_normal(203), FLOAT32)
    by_channel = build.constant(stored, quant=Quant(INT8, tuple(2.0 ** -(9 + at % 3) for at in range(203)), axis=0))
    as_whole = build.constant(stored, quant=Quant(INT8, (2**-10,)))
    x = build.placeholder("x", TensorType((*leading, 301), FLOAT32))
    outputs = (
        Node(rounding, [x, by_channel, bias]),
        build.clamp(Node(rounding, [x, as_whole, bias]), -1),
        Node(rounding, [x, by_channel]),
        Node(ops.Linear(), [x, by_channel]),
    )
    graph = Graph((x,), outputs)
    program = compile_graph(graph, "xnnpack", "int8")
    report = program.report.to_dict()
    assert {node["op"] for node in report["graph"] if node["partition"] is None} <= {"input", "reshape"}
    assert len(program.to_bytes()) < 1.2 * stored.size * len(outputs)
    for sizes in ({"batch": 3, "length": 7}, {"batch": 1, "length": 1}, {"batch": 4, "length": 40}):
        shape = [sizes[size.name] if isinstance(size, Symbol) else size for size in leading]
        rows = (random.standard_normal((*shape, 301)) * 10 ** random.uniform(-3, 3, (*shape, 1))).astype(np.float32)
        rows.reshape(-1, 301)[1:2] = 0
        results = program.run(rows)
        for ours, theirs in zip(results, evaluate(specialize(graph, sizes), [rows]), strict=True):
            # Two roundings of a row to 256 steps agree to about 37 dB, whatever its size.
            assert (np.linalg.norm(ours - theirs, axis=-1) <= 0.03 * np.linalg.norm(theirs, axis=-1)).all()
        assert not np.allclose(results[2], results[3], rtol=1e-4, atol=0)
        assert_same_on_phone(program, (rows,), results, SOURCES)
