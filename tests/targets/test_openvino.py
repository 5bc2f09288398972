"""What OpenVINO would get wrong if it were handed a graph as it stands."""

import subprocess
import sys

import numpy as np
import pytest
from support.stock import compile_graph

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
