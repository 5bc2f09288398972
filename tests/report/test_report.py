"""The report, as data, text and a page."""

import json
import re

import pytest
import torch
from support.stock import Function
from torch import nn

import lowtide


@pytest.fixture(scope="module")
def report():
    model = nn.Sequential().eval()
    model.add_module("pool", nn.AvgPool2d(3, 1, 1))
    model.add_module("<b>&", Function(lambda x: x.cumsum(1)))
    model.add_module("conv", nn.Conv2d(2, 3, 1))
    return lowtide.compile(model.eval(), (torch.randn(1, 2, 6, 6),), "xnnpack").report


def test_the_data_has_each_partition_rewrite_and_fallback(report):
    data = json.loads(json.dumps(report.to_dict()))
    assert [part["backend"] for part in data["partitions"]] == ["XnnpackBackend"] * 2
    assert data["host_kernels"] == {"aten::cumsum.out": 1, "aten::_to_copy.out": 1}
    (rewrite,), (fallback,) = data["rewrites"], data["fallbacks"]
    assert rewrite["module"] == "pool" and "counts padding" in rewrite["limit"] and rewrite["rules"]
    assert fallback["operator"] == data["graph"][fallback["node"]]["operator"] == "aten.cumsum.default"
    assert [node["partition"] for node in data["graph"]] == [None, 0, None, 1]
    assert data["memory"]["weight_bytes"] == 4 * (2 * 9 + 3 * 2 + 3)


def test_the_summary_names_a_fallbacks_layer_line_limit_and_remedy(report):
    assert re.search(
        r"Fallback: aten.cumsum.default in <b>& at stock.py:\d+\n  limit: .+\n  remedy: .+", report.summary()
    )
    assert report.summary() in str(report) and "Rewrite: aten.avg_pool2d" in str(report)


def test_the_page_is_self_contained_and_keeps_names_as_text(report):
    page = report.to_html()
    assert re.findall(r'<g id="node\d+" class="(\w+)"', page) == ["input", "part0", "host", "part1"]
    assert "<b>" not in page and "&lt;b&gt;&amp;" in page
    assert not re.search(r"<script|<link|src=|url\(|https?:", page)
