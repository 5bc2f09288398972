"""A dynamic program's working memory has room to grow, but only where there is some."""

import subprocess
import sys

SCRIPT = """
import resource
import numpy as np
from lowtide.ir import Graph, TensorType, build, ops
from lowtide.ir.dims import Symbol
from lowtide.ir.types import FLOAT32
from lowtide.runtime.cpu import CpuModel

x = build.placeholder("x", TensorType((Symbol("n", 1, 1 << 20), 256), FLOAT32))
model = CpuModel(Graph((x,), (build.reduce("sum", build.apply(ops.Softmax(1), x), [1]),)), threads=1)
with open("/proc/self/statm") as file:
    limit = int(file.read().split()[0]) * resource.getpagesize() + (64 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(model.run(np.ones((3, 256), np.float32))[0].sum())
"""


def test_a_small_call_runs_in_little_memory():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False)
    assert result.stdout.split() == ["3.0"], result.stderr
