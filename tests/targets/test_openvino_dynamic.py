"""Dynamic shapes in OpenVINO, through Lowtide's runner and on the stock runtime."""

import subprocess
import sys

import pytest
import torch
from support.dynamic import CASES, calls, compiled
from support.oracle import arrays, assert_results_match, pytorch_results

import lowtide


def _assert_right_at_each_size(name, model, program, tolerance=None):
    from executorch.runtime import Runtime

    loaded = Runtime.get().load_program(program.to_bytes())
    method = loaded.load_method("forward")
    for inputs in calls(name):
        for results in (program.run(*inputs), arrays(method.execute(inputs))):
            assert_results_match(results, pytorch_results(model, inputs), tolerance)


@pytest.mark.parametrize("name", CASES)
def test_each_size_gives_pytorchs_result_with_the_work_delegated(name):
    model, program = compiled(name, "openvino")
    assert bool(program.report.to_dict()["fallbacks"]) == (name == "host in the middle")
    _assert_right_at_each_size(name, model, program)


@pytest.mark.parametrize("name", ["classifier", "excitation", "sound", "transposed", "batched attention"])
def test_int8_follows_the_sizes_too(name):
    _assert_right_at_each_size(name, *compiled(name, "openvino", precision="int8", calibration=calls(name)), 0.15)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_batch_of_any_size_is_resized(mode):
    torch.manual_seed(0)
    model, x = torch.nn.Upsample((7, 6), mode=mode), torch.randn(5, 2, 4, 4)
    program = lowtide.compile(model, (x[:3],), "openvino", dynamic_shapes=({0: torch.export.Dim("batch", max=6)},))
    assert_results_match(program.run(x), pytorch_results(model, (x,)))


def test_a_dynamic_program_runs_without_torch_or_executorch(tmp_path):
    compiled("pools", "openvino")[1].save(path := tmp_path / "pools.pte")
    script = f"""
import sys, numpy, lowtide
print(lowtide.load({str(path)!r})(numpy.ones((2, 4, 9, 17), "f")).shape, {{"torch", "executorch"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(2, 4, 2, 4) set()\n"
