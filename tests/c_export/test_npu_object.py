"""An Ethos-U program as an object that calls the driver. The simulator answers those calls."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support.c_programs import link_and_run, require
from support.firmware import Case, run_cases
from torch import nn

import lowtide
from lowtide.c_export import export_array
from lowtide.micro.machine.cores import Core
from lowtide.runtime.arm import driver


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(3, 8, 3), nn.Linear(8, 5)

    def forward(self, x, y):
        features = self.conv(x).relu()
        return self.linear(features.mean((2, 3)) + y), features


def compiled(target, precision="int8", **quantization):
    torch.manual_seed(0)
    inputs = torch.randn(1, 3, 9, 10), torch.randn(1, 8)
    options = {"calibration": [inputs], "quantization": lowtide.Quantization(**quantization)}
    return lowtide.compile(TwoHeads().eval(), inputs, target, precision, **options), [x.numpy() * 1.5 for x in inputs]


def with_driver(folder):
    """`net.o` becomes the object and the driver together."""
    require("gcc")
    (folder / "net.o").rename(folder / "own.o")
    subprocess.run(["gcc", "-r", "own.o", driver.FOLDER / "ethosu_driver.c", "-o", "net.o"], cwd=folder, check=True)


@pytest.mark.parametrize(
    ("target", "precision", "integer_io"),
    [("ethos-u55-128", "int8", False), ("ethos-u65-256", "int8", True), ("ethos-u85-256", "a16w8", False)],
)
def test_it_gives_what_the_file_gives(target, precision, integer_io, tmp_path, monkeypatch):
    program, inputs = compiled(target, precision, integer_io=integer_io)
    if integer_io:
        inputs = [type.quant.quantize(x) for type, x in zip(program.inputs.values(), inputs, strict=True)]
    lowtide.export_c(program, "net", tmp_path)
    with_driver(tmp_path)
    monkeypatch.setenv("LOWTIDE_PYTHON", sys.executable)
    for ours, expected in zip(
        link_and_run(tmp_path, inputs, list(program.outputs.values())), program(*inputs), strict=True
    ):
        np.testing.assert_array_equal(ours, expected)
    monkeypatch.setenv("LOWTIDE_PYTHON", "false")
    with pytest.raises(subprocess.CalledProcessError) as failure:
        link_and_run(tmp_path, inputs, list(program.outputs.values()))
    assert f"#define NET_NPU_FAILED {failure.value.returncode}\n" in (tmp_path / "net.h").read_text()


def test_on_a_cortex_m_it_needs_only_the_driver(tmp_path):
    require("arm-none-eabi-nm")
    lowtide.export_c(compiled("ethos-u55-128")[0], "net", tmp_path, "thumbv8.1m.main-none-eabihf", "cortex-m55")
    wanted = subprocess.check_output(["arm-none-eabi-nm", "-u", "-j", "net.o"], cwd=tmp_path, text=True).split()
    own = [name for name in wanted if not name.startswith("__aeabi_")]
    assert own == ["ethosu_invoke_v3", "ethosu_release_driver", "ethosu_reserve_driver"]


class Streaming(nn.Module):
    """Has state, and on a U55 a lookup, a comparison and a sort before, between and after the NPU's layers."""

    def __init__(self):
        super().__init__()
        self.words, self.conv, self.linear = nn.Embedding(3000, 8), nn.Conv1d(8, 8, 3), nn.Linear(8, 6)
        self.register_buffer("history", torch.randn(1, 8, 2))
        self.register_buffer("last", torch.zeros(1, 8))

    def forward(self, x, word):
        window = torch.cat([self.history, x + self.words(word).transpose(1, 2)], 2)
        self.history.copy_(window[..., -2:])
        features = self.conv(window).mean(2)
        chosen = torch.where(features > 0.1, features, self.last)
        self.last.copy_(chosen.tanh())
        best = self.linear(chosen).topk(2)
        return best.values, features.argmin(1), x


def streaming(target, precision, **options):
    torch.manual_seed(0)
    calls = [(torch.randn(1, 8, 4), torch.randint(3000, (1, 4))) for _ in range(5)]
    options |= {"calibration": calls, "quantization": lowtide.Quantization(min_snr=None, repair=False)}
    return lowtide.compile(Streaming().eval(), calls[0], target, precision, **options), calls


@pytest.mark.parametrize(
    ("target", "precision", "cpu"),
    [("ethos-u55-128", "int8", "cortex-m55"), ("ethos-u65-256", "a16w8", "cortex-m33")],
)
def test_firmware_runs_fallbacks_and_keeps_state(target, precision, cpu, tmp_path):
    program, calls = streaming(target, precision)
    assert len(program.report.to_dict()["partitions"]) > 1
    (result,) = run_cases(tmp_path, [Case(program, [[x.numpy() for x in call] for call in calls])], Core(cpu))
    assert result.statuses == [0] * len(calls)
    assert all("aten.gt" in layer for layer in result.firmware.float_layers)  # the quantizer keeps a threshold exact
    for call, (values, position, same) in zip(calls, result.outputs, strict=True):
        expected = program(*call)
        np.testing.assert_allclose(values, expected[0], atol=0.02 if precision == "int8" else 1e-3)
        np.testing.assert_array_equal(position, expected[1])
        np.testing.assert_array_equal(same, expected[2])


def test_the_file_holds_a_large_constant_of_the_host_once():
    program, _ = streaming("ethos-u55-128", "int8")
    assert len(program.to_bytes()) < 2 * 3000 * 8


def test_a_program_for_the_linux_driver_is_refused(tmp_path):
    x = torch.randn(1, 8)
    program = lowtide.compile(nn.Linear(8, 4).eval(), (x,), "ethos-u85-256", "int8", [(x,)], linux=True)
    with pytest.raises(lowtide.LowtideError, match="without --linux"):
        lowtide.export_c(program, "net", tmp_path, cpu="cortex-m55")


def test_the_file_can_be_an_array(tmp_path):
    require("gcc")
    program, _ = compiled("ethos-u55-128")
    export_array(program, "net", tmp_path)
    main = '#include <stdio.h>\n#include "net_pte.h"\n'
    main += "int main(void) { fwrite(net_pte, 1, NET_PTE_BYTES, stdout); return (size_t)net_pte % 16; }"
    subprocess.run(["gcc", "-x", "c", "-", "-o", "main"], cwd=tmp_path, input=main, text=True, check=True)
    assert subprocess.check_output([tmp_path / "main"]) == program.to_bytes()
