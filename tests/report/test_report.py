"""The report as data and as text."""

import json
import re
from dataclasses import replace
from random import Random

import pytest
import torch
from support.reports import Stack, edited, fallen_back, ruined
from support.stock import Function

import lowtide
from lowtide.errors import FormatError, UnsupportedError
from lowtide.ir import Graph, Origin, TensorType, build
from lowtide.ir.graph import originating
from lowtide.ir.types import FLOAT32
from lowtide.passes.lower import Refusal
from lowtide.report import Report, verdict
from lowtide.report.blocks import Run, fold
from lowtide.report.wording import merged
from lowtide.targets import get_target
from lowtide.targets.placement import place


@pytest.fixture(scope="module")
def report():
    return fallen_back().report


def test_the_data_has_each_partition_rewrite_and_fallback(report):
    data = json.loads(json.dumps(report.to_dict()))
    assert {part["backend"] for part in data["partitions"]} == {"XnnpackBackend"} and len(data["partitions"]) == 13
    assert data["host_kernels"]["aten::cumsum.out"] == len(data["fallbacks"]) == len(data["rewrites"]) == 12
    rewrite, fallback = data["rewrites"][0], data["fallbacks"][0]
    assert rewrite["module"] == "blocks.0.pool" and "counts padding" in rewrite["limit"] and rewrite["rules"]
    node = data["graph"][fallback["node"]]
    assert fallback["operator"] == node["operator"] == data["layers"][node["layer"]]["operator"]
    assert [node["partition"] for node in data["graph"][:4]] == [None, 0, None, 1]


def test_the_layers_figures_are_those_of_the_model(report):
    data = report.to_dict()
    layers = {layer["module"]: layer for layer in data["layers"]}
    conv, before = layers["blocks.3.conv"], layers["blocks.3.sums"]
    assert (conv["multiply_adds"], conv["weight_bytes"]) == (6 * 6 * 2 * 2, 4 * (2 * 2 + 2))
    assert (conv["result_bytes"], conv["live_bytes"], conv["precision"]) == (4 * 72, 2 * 4 * 72, "float32")
    assert [data["layers"][at] for at in conv["inputs"]] == [before] and before["partition"] is None
    assert sum(layer["weight_bytes"] for layer in data["layers"]) == data["memory"]["weight_bytes"]
    assert max(layer["live_bytes"] for layer in data["layers"]) <= data["memory"]["activation_bytes"]


def test_the_text_puts_the_verdict_first_and_groups_what_is_alike(report):
    summary = report.summary()
    assert summary.startswith("Verdict: not quantized, 12 fallbacks, ") and len(summary.splitlines()) == 6
    fallback = r"Fallback: aten.cumsum.default in blocks.\{0-11\}.sums at stock.py:\d+ \(12 times\)"
    assert re.search(fallback + r"\n  limit: .+\n  remedy: .+", summary)
    assert summary in str(report) and str(report).count("Rewrite: aten.avg_pool2d") == 1
    assert len(str(report).splitlines()) < 16


def test_limits_that_differ_only_in_their_numbers_are_one_group(report):
    data = report.to_dict()
    for at, fallback in enumerate(data["fallbacks"]):
        fallback["limit"] = f"at most 64 rows, and this has {100 + at % 2}" if at > 1 else f"no int{8 << at}"
    limits = re.findall("limit: (.+)", Report(data).summary())
    assert limits == ["at most 64 rows, and this has {100, 101}", "no int8", "no int16"]


def test_a_remedy_names_rewrites_where_they_would_help():
    model = Stack(1, lambda: {"pool": torch.nn.AvgPool2d(3, 1, 1), "sums": Function(lambda x: x.cumsum(1))}).eval()
    report = lowtide.compile(model, (torch.randn(1, 2, 6, 6),), "xnnpack", rewrites=False).report
    assert [it["remedy"].endswith("or allow rewrites") for it in report.to_dict()["fallbacks"]] == [True, False]


def test_a_refusal_groups_its_layers():
    x = y = build.placeholder("x", TensorType((3,), FLOAT32))
    for at in range(30):
        with originating(Origin("aten.sin.default", f"blocks.{at}.wave")):
            y = build.unary("sin", y)
    target = replace(get_target("cpu", None), check=lambda node: Refusal("no sine", "avoid it"), rules=())
    with pytest.raises(UnsupportedError) as caught:
        place(Graph((x,), (y,)), target)
    assert str(caught.value).splitlines()[1:] == ["  aten.sin.default in blocks.{0-29}.wave", "    no sine; avoid it"]


def _expanded(name):
    if not (found := re.search(r"\{(.*?)\}", name)):
        return [name]
    spans = [list(map(int, span.split("-"))) for span in found[1].split(", ")]
    numbers = (number for span in spans for number in range(span[0], span[-1] + 1))
    return [it for number in numbers for it in _expanded(name.replace(found[0], str(number), 1))]


def test_merged_names_stand_for_exactly_the_names_given():
    random = Random(0)
    for _ in range(200):
        patterns = ["a.{}.b{}.{}", "a.{}.c", "{}", "head"]
        names = {random.choice(patterns).format(*random.choices(range(random.choice([2, 12])), k=3)) for _ in range(40)}
        assert sorted(it for name in merged(sorted(names)) for it in _expanded(name)) == sorted(names)


def test_a_ruined_model_says_so_and_names_the_layer_that_ruins_it():
    report = ruined().report
    assert report.summary().startswith("Verdict: ruined accuracy")
    assert re.search(r"\nError: (9\d|100)% from blocks.1.loud", report.summary())
    ratios = {layer["module"]: layer["snr_db"] for layer in report.to_dict()["layers"]}
    assert report.to_dict()["layers"][0]["snr_db"] > 30  # the input's
    assert ratios["blocks.0.quiet"] > 25 and ratios["blocks.1.quiet"] < 10


def test_each_layers_error_is_what_the_program_gives_up_to_there():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Hardswish()).eval()
    x = torch.randn(1, 3, 300, 300)  # so large that it is sampled
    program = lowtide.compile(model, (x,), precision="int8", calibration=[(x,)] * 2)
    expected = model(x).detach()
    true = 10 * torch.log10(expected.square().sum() / (torch.from_numpy(program(x)) - expected).square().sum())
    (layer,) = (layer for layer in program.report.to_dict()["layers"] if layer["module"] == "1")
    assert layer["snr_db"] == pytest.approx(float(true), abs=0.3)


@pytest.mark.parametrize(
    ("changes", "grade"),
    [
        ({"snr_db": 30.0}, "GOOD"),
        ({"snr_db": 15.0}, "DOUBTFUL"),
        ({"snr_db": -200.0}, "BAD"),
        ({"snr_db": 45.0, "held_out": False, "samples": 2}, "DOUBTFUL"),
        ({"snr_db": 45.0, "held_out": False, "samples": 0}, "DOUBTFUL"),
        ({"snr_db": -1.0, "held_out": False, "samples": 0}, "BAD"),
        (None, "DOUBTFUL"),
    ],
)
def test_only_a_measured_and_close_result_is_called_good(changes, grade):
    data = ruined().report.to_dict()
    assert verdict.grade(data | {"accuracy": changes and data["accuracy"] | changes}).name == grade


def _outline(items):
    return [f"{it.name} x{len(it.blocks)}" if isinstance(it, Run) else "layer" for it in items]


def test_repeated_modules_and_the_turns_of_a_loop_are_folded(report):
    assert _outline(fold(report.to_dict()["layers"])) == ["layer", "blocks.{0-11} x12"]
    cell = Stack(1, lambda: {"mix": torch.nn.Linear(4, 4), "squash": torch.nn.Tanh()})
    looped = torch.nn.Sequential(*[cell] * 9).eval()
    layers = lowtide.compile(looped, (torch.randn(1, 4),)).report.to_dict()["layers"]
    assert [name.rpartition(" ")[2] for name in _outline(fold(layers))] == ["layer", "x9"]


def test_every_layer_is_folded_once_whatever_the_names(report):
    def members(items):
        for item in items:
            yield from (at for block in item.blocks for at in members(block.items)) if isinstance(item, Run) else [item]

    random, (layer, *_) = Random(0), report.to_dict()["layers"]
    for _ in range(100):
        paths = [".".join(random.choices(["0", "1", "2", "a", ""], k=random.randrange(4))) for _ in range(60)]
        layers = [layer | {"module": path, "op": random.choice(["conv", "add"])} for path in sorted(paths)]
        assert sorted(members(fold(layers))) == list(range(60))


@pytest.mark.parametrize("changes", [{"inputs": [999]}, {"snr_db": float("nan")}, {"cycles": "9"}])
def test_damaged_layers_are_refused(report, changes):
    with pytest.raises(FormatError, match="malformed"):
        edited(report, lambda layer: layer | changes)
