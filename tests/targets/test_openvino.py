"""What OpenVINO would get wrong if it were handed a graph as it stands."""

import itertools
import math
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_results_match, pytorch_results
from support.stock import Function, calls_of, compile_graph, run_on_stock_runtime
from torchvision.ops import roi_align

import lowtide
from lowtide.errors import InputError
from lowtide.ir import Graph, Node, Quant, TensorType, build, ops
from lowtide.ir.evaluate import evaluate
from lowtide.ir.types import FLOAT32, INT8

STEP = 0.05
QUANT = Quant(INT8, (STEP,), 0)


def _rounded(x):
    return Node(ops.Cast(FLOAT32), [x], QUANT)


def _in_int8(function, x, integers):
    return Node(ops.Binary(function), [_rounded(x), build.constant(integers, quant=QUANT)], QUANT)


def _in_float(function, x, integers):
    return _rounded(build.binary(function, x, build.constant(integers * STEP, FLOAT32)))


@pytest.mark.parametrize("shape", [(2, 4), (2, 4, 3, 5)])
@pytest.mark.parametrize("compute", [_in_int8, _in_float])
@pytest.mark.parametrize("function", ["mul", "add", "sub"])
def test_each_channel_keeps_its_own_constant_in_int8(shape, compute, function):
    x = build.placeholder("x", TensorType(shape, FLOAT32))
    inputs = [np.random.default_rng(0).normal(size=shape).astype(np.float32)]
    result = compute(function, x, ops.along(np.array([-8, 30, -21, 11]), 1, x.rank))
    graph = Graph((x,), (Node(ops.Cast(FLOAT32), [build.concat([result, _rounded(x)], 0)]),))
    (actual,), (expected,) = compile_graph(graph, "openvino", "int8").run(*inputs), evaluate(graph, inputs)
    np.testing.assert_allclose(actual, expected, atol=1.5 * STEP)


_LAYERS = """
import resource
import numpy as np
from lowtide.errors import LowtideError
from lowtide.ir import Graph, Node, TensorType, build, ops
from lowtide.ir.types import FLOAT32
from lowtide.targets.openvino import emit

def layers(width):
    x = y = build.placeholder("x", TensorType((1, width), FLOAT32))
    for number in range(8):
        y = Node(ops.Linear(), [y, build.constant(np.full((width, width), number + 2, FLOAT32))])
    return Graph((x,), (y,))
"""


def _printed_by(script):
    return subprocess.run([sys.executable, "-c", _LAYERS + script], capture_output=True, text=True, check=True).stdout


def test_compiling_holds_the_weights_less_than_three_times():
    script = """
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024

emit("CPU", layers(8), 0)
before = peak()
size = len(emit("CPU", layers(1536), 0).data)
print((peak() - before) / size)
"""
    assert 1 < float(_printed_by(script)) < 2.7


def test_a_full_temporary_folder_is_an_error():
    script = """
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    emit("CPU", layers(256), 0)
except LowtideError as error:
    print(error)
"""
    assert "set TMPDIR" in _printed_by(script)


class Tokens(torch.nn.Module):
    """What text encoders do with their int64 inputs."""

    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(9, 4), torch.nn.Embedding(6, 4)

    def forward(self, ids, mask, scale):
        places = ids.ne(1).int().cumsum(1).long()
        x = self.words(ids) + self.places(places) + self.words.weight[ids - 3] + self.words(mask.clamp(0, 8))
        return x * scale.float() + (1 - mask[..., None]) * -1e4, mask[:, None].bool()


def test_token_numbers_stay_in_the_delegate_with_all_their_bits():
    model, inputs = Tokens().eval(), (torch.tensor([[8, 0, 1, 3]]), torch.tensor([[1, 0, 2**32, -(2**40)]]))
    inputs += (torch.tensor(2**32 + 5),)
    program = lowtide.compile(model, inputs, "openvino")
    assert calls_of(program).count("OpenvinoBackend") == 1 and not program.report.to_dict()["fallbacks"]
    assert_results_match(run_on_stock_runtime(program, inputs), pytorch_results(model, inputs))


INDEXING = {
    "embedding": lambda table, i: F.embedding(i, table),
    "index": lambda table, i: table[i - 5],
    "gather": lambda table, i: table.gather(0, i[:, None].long()),
}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_is_an_error(name, dtype):
    model, table, good = Function(INDEXING[name]), torch.randn(5, 3), torch.tensor([4, 0], dtype=dtype)
    program = lowtide.compile(model, (table, good), "openvino")
    assert not program.report.to_dict()["fallbacks"]
    for bad in (-1, 10 if name == "index" else 5, 2**32 + 1 if dtype == torch.int64 else 2**31 - 1):
        with pytest.raises(InputError, match="out of range"):
            program(table, torch.tensor([1, bad], dtype=dtype))
    with pytest.raises(RuntimeError):
        run_on_stock_runtime(program, (table, good - 1))
    assert_results_match(program.run(table, good), pytorch_results(model, (table, good)))


_WITHOUT_VNNI = """
from lowtide import compiler
from lowtide.frontend.simulation import Simulation
from lowtide.ir import Sliding
from lowtide.ir.evaluate import evaluate
from lowtide.ir.signature import Signature
from lowtide.quantize import Quantization, Scheme, quantize
from lowtide.targets import get_target
from lowtide.targets.placement import place

random = np.random.default_rng(0)
inputs = tuple(build.placeholder(name, TensorType((1, 16, 8, 8), FLOAT32)) for name in "abcde")
data = [random.random((1, 16, 8, 8), np.float32)] * len(inputs)
weights = lambda *shape: build.constant(random.random(shape), FLOAT32)
results = [Node(ops.Conv((Sliding(3),) * 2, n), [x, weights(16, 16 // n, 3, 3)]) for x, n in zip(inputs, (1, 4, 16))]
results += [Node(ops.Linear(), [inputs[3], weights(4, 8), weights(4)]), Node(ops.MatMul(), [inputs[4]] * 2)]
graph = Graph(inputs, tuple(results))
for symmetric in (False, True):
    for wide_weights, vnni in ((False, False), (True, False), (True, True)):
        constraints = get_target("openvino", "int8", vnni=wide_weights).constraints
        scheme = Scheme("int8", Quantization(symmetric=symmetric, rounding="nearest"), constraints)
        rounded = quantize(graph, [tuple(data)], Simulation, scheme)[0]
        placed = place(rounded, get_target("openvino", "int8", vnni=vnni))
        program = compiler.serialize(compiler.emit(placed, Signature.flat(list("abcde"), len(results)), "int8"))
        pairs = zip(program.run(*data), evaluate(rounded, data))
        print(max(np.abs(ours - theirs).max() / theirs.max() for ours, theirs in pairs))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 saturates")
def test_int8_does_not_saturate_without_vnni(monkeypatch):
    """With Lowtide's own weights, and with 8-bit ones, as a model that came quantized has."""
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    own, imported, unguarded = np.array(_printed_by(_WITHOUT_VNNI).split(), float).reshape(2, 3).T
    assert max(*own, *imported) < 0.012 < 0.04 < min(unguarded)


def _regions(x):
    boxes = torch.tensor([[0, -3, 1.2, 4.4, 9], [1, 2, 2, 2.3, 2.1], [1, 0.5, 0, 30, 5]]) + x.mean().clamp(0, 0)
    return [roi_align(x, boxes, (2, 3), 0.7, samples, aligned) for samples in (0, 2) for aligned in (False, True)]


def _warps(x):
    grid, options = x.view(2, 7, 9, 2), itertools.product(("bilinear", "nearest", "bicubic"), (False, True))
    paddings = ("zeros", "border", "reflection")
    return [F.grid_sample(x, grid, mode, padding, corners) for mode, corners in options for padding in paddings]


def _writes(x):
    rows, cells = (x[0, 0, 0, :3] > 0).long() * 2, x.argmax(3, True).expand(2, 3, 6, 2)
    slices = x.index_copy(1, rows[:1], -x[:, :1]), x.index_add(1, rows, x), x.index_put((rows[:1] - 2,), x[:1])
    return *slices, x.scatter_add(3, cells, x), x.scatter(3, cells[..., :1], 2.0)


def _with_extremes(x):
    return torch.where(x > 2, math.nan, torch.where(x < -2, math.inf, x))


OWN_KERNELS = {
    "angles": lambda x: [f(x) for f in (torch.asin, torch.acos, torch.atan, torch.asinh, torch.acosh, torch.atanh)],
    "running sums": lambda x: (x.cumsum(3), x.cumsum(0), (x > 0).cumsum(2)),
    "best cells": lambda x: (*x.topk(3), *x.topk(2, 2, largest=False), _with_extremes(x).topk(2)[0]),
    "ties": lambda x: (
        x.round().argsort(dim=3, stable=True),
        _with_extremes(x).floor().argsort(dim=2, descending=True, stable=True),
    ),
    "writes": _writes,
    "regions": _regions,
    "warps": _warps,
    "spectra": lambda x: torch.fft.rfft(x).abs(),
}


@pytest.mark.parametrize("name", OWN_KERNELS)
def test_an_operator_beyond_layers_is_delegated(name):
    model, x = Function(OWN_KERNELS[name]), torch.randn(2, 3, 6, 7, generator=torch.Generator().manual_seed(0))
    program = lowtide.compile(model, (x,), "openvino")
    assert not program.report.to_dict()["fallbacks"]
    assert_results_match(program.run(x), pytorch_results(model, (x,)))
