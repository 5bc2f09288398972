"""Each layer's time and memory on the cpu target, as the page is given them."""

import json
import re

import pytest
import torch
from torch import nn

import lowtide
from lowtide.cli import app
from lowtide.runtime.cpu.model import CpuModel
from lowtide.runtime.cpu.payloads import read_cpu_method


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Layer 2 has nearly all the work."""
    model = nn.Sequential(nn.Conv2d(2, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 5), nn.Conv2d(64, 1, 1)).eval()
    path = tmp_path_factory.mktemp("times") / "my net.pte"
    lowtide.compile(model, (torch.randn(1, 2, 24, 24),)).save(path)
    return path


def _figures(page, key):
    layers = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])["layers"]
    return {layer["module"]: layer[key] for layer in layers if key in layer}


def test_the_estimate_follows_the_work_and_the_memory_of_the_generated_code(file):
    page = lowtide.load(file).report.to_html()
    cycles = _figures(page, "cycles")
    assert cycles.keys() == {"0", "2", "3"} and cycles["2"] > 0.8 * sum(cycles.values())
    header = CpuModel(read_cpu_method(file).payload, threads=1).executable(()).image.header
    reserved = header.arena_bytes + header.thread_bytes
    assert reserved / 2 < max(_figures(page, "planned_bytes").values()) <= reserved


def test_the_page_does_without_the_estimate_if_the_file_has_gone(file, tmp_path):
    (copy := tmp_path / "copy.pte").write_bytes(file.read_bytes())
    model = lowtide.load(copy)
    copy.unlink()
    page = model.report.to_html()
    assert _figures(page, "cycles") == {} and _figures(page, "multiply_adds")["2"] == 20 * 20 * 64 * 64 * 25


def test_bench_gives_each_layer_its_measured_time(file, tmp_path):
    app(["bench", str(file), "--seconds=0", "--threads=1", "--html", str(tmp_path)], standalone_mode=False)
    page = (tmp_path / "my net.html").read_text(encoding="utf-8")
    seconds = _figures(page, "seconds")
    assert seconds.keys() == {"0", "2", "3"} and min(seconds.values()) > 0
    assert "Measured time" in page and "<title>Lowtide report: my net.pte, cpu, float</title>" in page
