"""From PyTorch to firmware, as a user goes."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.c_programs import require
from support.firmware import TOOLS, Case, run_cases
from torch import nn

import lowtide
from lowtide.errors import LowtideError
from lowtide.ir.serialize import decode_graph
from lowtide.micro.machine.cores import Core, named_core
from lowtide.runtime.cpu.payloads import read_cpu_method

ROOT = Path(__file__).parents[2]


class Mixed(nn.Module):
    """Has what the quantizer leaves in floats: a gate, a layer norm, attention and a softmax."""

    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv1d(5, 12, 3, dilation=2, padding=2), nn.Conv1d(12, 12, 3, groups=12)
        self.gate, self.norm, self.head = nn.Linear(12, 12), nn.LayerNorm(12), nn.Linear(24, 7)

    def forward(self, x):
        x = nn.functional.silu(self.depthwise(nn.functional.hardswish(self.stem(x))))
        x = self.norm((x * torch.sigmoid(self.gate(x.mean(2)))[..., None]).transpose(1, 2))
        x = torch.softmax(x @ x.transpose(1, 2) * 0.3, -1) @ x
        return torch.softmax(self.head(torch.cat([nn.functional.gelu(x).amax(1), x[:, 0] - x[:, 1]], 1)), -1)


def compiled(precision, **options):
    torch.manual_seed(0)
    calls = [(torch.randn(1, 5, 20),) for _ in range(4)]
    return lowtide.compile(Mixed().eval(), calls[0], precision=precision, calibration=calls, **options), calls[0][0]


@pytest.mark.parametrize("options", [{}, {"integer_only": True}], ids=str)
@pytest.mark.parametrize("precision", ["int8", "a16w8"])
def test_what_the_quantizer_makes_runs(precision, options, tmp_path):
    program, x = compiled(precision, **options)
    graph = decode_graph(read_cpu_method(program.to_bytes()).payload)
    for cpu in ("cortex-m55", "cortex-m4"):
        (result,) = run_cases(tmp_path, [Case(graph, [[x.numpy()]])], Core(cpu))
        np.testing.assert_allclose(result.outputs[0][0], program(x), atol=0.01)
    if options:
        assert not result.firmware.float_layers


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.head = nn.Linear(6, 40), nn.Linear(40, 3)
        self.register_buffer("cache", torch.zeros(50, 40))
        self.register_buffer("place", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.cache.index_copy_(0, self.place, self.key(x))
        self.place += 1
        return self.head(self.cache)[:4]


class Rewinding(nn.Module):
    """The same buffers, by their names."""

    def __init__(self):
        super().__init__()
        self.register_buffer("place", torch.zeros(1, dtype=torch.int64))

    def forward(self, steps):
        self.place -= steps
        return self.place * 2


@pytest.mark.parametrize(("target", "options"), [("cpu", {"integer_only": True}), ("ethos-u55-128", {})])
def test_methods_share_state_that_is_stored_in_bytes(target, options, tmp_path):
    torch.manual_seed(0)
    rows, steps = [(torch.randn(1, 6),) for _ in range(4)], (torch.tensor([2]),)
    models, calibration = {"forward": Remembering(), "rewind": Rewinding()}, {"forward": rows, "rewind": [steps]}
    examples = {name: calls[0] for name, calls in calibration.items()}
    program = lowtide.compile(models, examples, target, "int8", calibration, **options)
    methods, calls = ["forward"] * 3 + ["rewind", "forward"], [*rows[:3], steps, rows[3]]
    case = Case(program, [[x.numpy()] for (x,) in calls], methods=methods)
    (result,) = run_cases(tmp_path, [case], Core("cortex-m55"))
    for method, call, (found,) in zip(methods, calls, result.outputs, strict=True):
        np.testing.assert_allclose(found, program.methods[method](*call), atol=0.02)
    assert result.firmware.workspace_bytes < models["forward"].cache.nbytes


def test_the_command_prints_the_memory_and_refuses_what_cannot_be(tmp_path):
    compiled("int8")[0].save(tmp_path / "model.pte")
    command = [sys.executable, "-m", "lowtide", "export", "model.pte", "--triple", "thumbv8.1m.main-none-eabihf"]
    printed = subprocess.check_output([*command, "--cpu", "cortex-m85"], cwd=tmp_path, text=True)
    workspace = re.search(r"Flash: .*\nRAM: +([\d,]+) bytes.*\nStack: \d+ bytes", printed)[1].replace(",", "")
    assert f"#define NET_WORKSPACE_BYTES {workspace}\n" in (tmp_path / "net.h").read_text()
    for options, message in [({"workspace_limit": 64}, "the least is"), ({"threads": 2}, "one thread")]:
        with pytest.raises(LowtideError, match=message):
            lowtide.export_c(tmp_path / "model.pte", "net", tmp_path, cpu="cortex-m4", **options)


def test_cores_are_named_by_triple_or_by_name():
    assert named_core("thumbv7em-none-eabi", None) == Core("cortex-m4", has_hard_floats=False)
    assert named_core("thumbv8m.main-unknown-none-eabihf", "cortex-m33") == Core("cortex-m33")
    assert named_core(None, "cortex-m7") == Core("cortex-m7")
    for triple, cpu in [("thumbv6m-none-eabi", None), ("thumbv7em-none-eabi", "cortex-m55"), (None, "cortex-m0")]:
        with pytest.raises(LowtideError, match=r"give one of|choose from"):
            named_core(triple, cpu)


def test_the_keyword_spotter_hears_what_was_said(tmp_path):
    require(*TOOLS)
    command = [sys.executable, ROOT / "examples/cortex_m/keyword_spotter.py", tmp_path]
    printed = subprocess.check_output(command, text=True)
    assert re.findall(r'Heard "(\w+)"', printed) == re.search(r"Saying: (.*)", printed)[1].split()
