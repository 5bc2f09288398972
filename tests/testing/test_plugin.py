import subprocess
import sys

import pytest

from lowtide.testing import installed_flows


@pytest.fixture
def run_pytest(tmp_path):
    def run(source, *options):
        (tmp_path / "test_user.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "-q", "-rA", "-p", "no:hypothesispytest", *options]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return result.stdout + result.stderr

    return run


def test_it_leaves_other_projects_alone(run_pytest):
    source = """
import sys, pytest

@pytest.fixture
def flow():
    return "their own"

@pytest.mark.parametrize("dtype", ["theirs"])
def test_theirs(flow, dtype):
    assert (flow, dtype) == ("their own", "theirs")
    assert not {"torch", "numpy", "llvmlite"} & set(sys.modules)
"""
    assert "1 passed" in run_pytest(source)


def test_flows(run_pytest):
    source = "def test_it(flow): pass"
    assert f"{len(installed_flows())} tests collected" in run_pytest(source, "--collect-only")
    assert "has no precision 'int4'" in run_pytest(source, "--flow", "cpu:int4")


def test_a_ported_suite_with_options_and_workers(run_pytest):
    source = """
import torch
from lowtide.testing.executorch import OperatorTest, TestFlow, dtype_test, operator_test

@operator_test
class Pools(OperatorTest):
    @dtype_test
    def test_plain(self, flow: TestFlow, dtype):
        self._test_op(torch.nn.MaxPool2d(2), (torch.randn(1, 2, 4, 4).to(dtype),), flow)

    def test_needs_a_rewrite(self, flow: TestFlow):
        self._test_op(torch.nn.AvgPool2d(3, 1, 1), (torch.randn(1, 2, 4, 4),), flow)

def test_seed(flow, request):
    import zlib
    assert torch.initial_seed() == zlib.crc32(request.node.nodeid.encode(), 7)
"""
    options = ["--flow=xnnpack", "--flow-dtype=float32", "--flow-dtype=float16", "--no-rewrites", "--lowtide-seed=7"]
    text = run_pytest(source, *options, "-n", "1")
    assert "1 failed, 3 passed" in text
    assert "FAILED test_user.py::Pools::test_needs_a_rewrite[xnnpack:float]" in text
