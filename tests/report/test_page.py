"""The report's page, in Chromium."""

import re

import pytest
import torch
from support.browser import DOWN, END, ENTER, ESCAPE, HOME, RIGHT, TAB, chromium
from support.c_programs import require
from support.reports import edited, fallen_back, ruined

import lowtide
from lowtide.report import Report
from lowtide.report.methods import MethodsReport

NAMES, BOXES = ".layers tbody b", ".canvas g[role] > .name"
FILLS = (".canvas .face", "getComputedStyle(it).fill")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    require("chromium", "chromedriver")
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Whatever a test then does, the page must ask for nothing and have no error."""
    path = tmp_path / "report.html"

    def show(report, **device):
        path.write_text(report.to_html(), encoding="utf-8")
        browser.open(path, **device)

    yield show
    assert browser.requests() == [path.as_uri()] and browser.complaints() == []


def _column(browser, title):
    return browser.each(".layers thead button").index(title) + 1


def _sort(browser, title):
    """Gives the column's cells."""
    browser.click(f".layers thead th:nth-child({_column(browser, title)}) button")
    return browser.each(f".layers tbody tr > :nth-child({_column(browser, title)})")


def test_a_ruined_model_opens_on_its_verdict_and_its_culprit(browser, show):
    show(ruined().report)
    assert re.search(r"Ruined accuracy \(.+ dB\), no fallbacks", browser.each(".verdict.bad")[0])
    assert [title.strip("✓✕") for title in browser.each(".card h2")][:3] == ["Accuracy", "Fallbacks", "Memory"]
    assert max(browser.each(".card", "it.getBoundingClientRect().bottom")) < browser.evaluate("innerHeight")
    assert browser.each(NAMES)[0] == browser.each(".card.bad .link")[0] == "blocks.1.loud"
    browser.click(".card.bad .link")
    assert browser.each(".chosen b") == browser.each(".layers [aria-current] b") == ["blocks.1.loud"]
    assert browser.each(".canvas [aria-current] .name") == ["loud"]


def test_the_verdict_needs_no_script(browser, show):
    show(fallen_back().report, scripts=False)
    assert "12 fallbacks" in browser.each(".verdict")[0] and browser.each(".explorer") == []
    (row,) = browser.each(".fallbacks tbody tr")
    assert "blocks.{0-11}.sums" in row and "(12 times)" in row


def test_the_table_sorts_searches_and_groups(browser, show):
    show(ruined().report)
    ratios = [float(cell.split()[0]) for cell in _sort(browser, "Signal to noise") if "dB" in cell]
    assert ratios == sorted(ratios) and len(ratios) == 29
    again = _sort(browser, "Signal to noise")
    assert float(again[0].split()[0]) == ratios[-1] and "dB" not in again[-1]
    _sort(browser, "Layer")
    browser.press("/QUIET blocks.1")
    assert browser.each(NAMES) == [f"blocks.{at}.quiet" for at in (1, 10, 11, 12, 13)]
    browser.click(".grouping [value=family]")
    assert browser.each(NAMES) == ["blocks.{0-13}.quiet"] and _sort(browser, "Weights") == ["1.6 KiB"]
    browser.press("/nothing")
    assert browser.each(NAMES) == [] and browser.each(".count")[0].startswith("0 of ")


def test_the_graph_folds_and_unfolds(browser, show):
    show(ruined().report)
    assert "blocks.{0-13}" in browser.each(BOXES) and len(browser.each(BOXES)) < 6
    browser.click(".canvas .run .name")
    assert browser.each(BOXES)[1:] == ["loud", "quiet"] and browser.each(".trail select", "it.selectedIndex") == [1]
    browser.click(".folding")
    assert len(browser.each(BOXES)) == len(ruined().report.to_dict()["layers"])


def test_each_colouring_singles_out_the_layer_that_differs(browser, show):
    usual = {"partition": 0, "precision": "int8", "snr_db": 35.0, "error_share": 0.01}
    usual |= {"cycles": 1, "weight_bytes": 1, "result_bytes": 1}
    odd = dict(zip(usual, [None, "w4", 0.0, 0.9, 99, 99, 99], strict=True))
    data = ruined().report.to_dict()
    layers = [data["layers"][-2] | usual | {"inputs": [], key: value} for key, value in odd.items()]
    show(Report(data | {"layers": layers, "graph": [], "estimates": {"cycles": 105}}))
    for at, key in enumerate(odd):
        browser.click(f".colouring [value={key.replace('partition', 'place')}]")
        fills = browser.each(*FILLS)
        assert fills.count(fills[at]) == 1 and len(set(fills)) == 2


def test_the_plot_finds_the_peak_of_memory(browser, show):
    show(
        edited(fallen_back().report, lambda it: it | {"live_bytes": 3 << 20 if it["module"] == "blocks.7.conv" else 9})
    )
    assert browser.each(".reading") == ["The peak is 3.0 MiB at blocks.7.conv (conv)."]
    assert browser.each(".scale span") == [f"{mark} MiB" for mark in (3.2, 2.4, 1.6, 0.8, 0)]
    assert browser.each(".plot path", "it.getBBox().height") == [pytest.approx(3 / 3.2)]
    browser.click(".plot")
    assert browser.each(".reading")[0].startswith(f"9 B at {browser.each('.chosen b')[0]} ")


def test_the_keyboard_reaches_everything(browser, show):
    def tab_to(selector):
        for _ in range(20):
            browser.press(TAB)
            if browser.each(f"{selector}:focus"):
                return
        pytest.fail(f"Tab does not reach {selector}")

    show(ruined().report)
    browser.press("/")
    tab_to(".layers thead button")
    browser.press(ENTER)
    tab_to(".layers tbody tr")
    browser.press(HOME + DOWN * 3)
    assert browser.each(".chosen b") == browser.each("tr:focus b") == ["blocks.0.quiet"]
    tab_to(".canvas g")
    browser.press(ESCAPE)
    assert browser.each("g:focus > .name") == ["blocks.{0-13}"]
    browser.press(ENTER + END + ENTER)
    assert browser.each(".chosen b") == ["blocks.1.quiet"]
    tab_to(".plot")
    browser.press(RIGHT)
    assert browser.each(".chosen b") == ["blocks.2.loud"]
    tab_to(".close")
    browser.press(ENTER)
    assert browser.each(".chosen") == [] and browser.each("tr:focus b") == ["blocks.2.loud"]
    browser.press(f"/9.quiet{ENTER}")
    assert browser.each(".chosen b") == browser.each("tr:focus b") == ["blocks.9.quiet"]


def test_names_stay_text(browser, show):
    name = "</script><img src=x onerror=alert(1)><!-- \"'&amp; \u2028 __proto__"
    data = edited(fallen_back().report, lambda layer: layer | {"module": name + layer["module"], "op": name}).to_dict()
    for entry in (*data["fallbacks"], *data["rewrites"]):
        entry |= {"module": name, "limit": name}
    show(MethodsReport({name: Report(data | {"target": name, "note": name}), "other": ruined().report}))
    browser.click("header button")
    browser.click("article .fallbacks .link")
    assert browser.evaluate("document.images.length") == 0 and name in browser.each("header button")[0]
    assert browser.each(".chosen b") == [f"{name}blocks.0.sums"] and name in browser.each(".fallbacks td")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_a_phone_and_follows_the_colour_scheme(browser, show, scheme):
    def brightness(property):
        (colour,) = browser.each("body", f"getComputedStyle(it).{property}")
        return sum(map(int, re.findall(r"\d+", colour))) / 3

    show(edited(fallen_back().report, lambda it: it | {"module": "x" * 90 + it["module"]}), width=360, scheme=scheme)
    browser.each("details", "(it.open = true)")
    browser.click(".fallbacks .link")
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360
    assert browser.each(".chosen", "it.getBoundingClientRect().bottom")[0] < browser.evaluate("innerHeight")
    assert (brightness("color") - brightness("backgroundColor")) * (1 if scheme == "dark" else -1) > 180


def test_a_language_model_has_a_part_for_each_method(browser, show):
    import transformers
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, **sizes)).eval()
    model.generation_config.update(use_cache=True, cache_implementation="static")
    wrapper, tokens = TorchExportableModuleWithStaticCache(model, 1, 16), torch.export.Dim("tokens", max=8)
    program = lowtide.compile(
        {"prefill": wrapper, "decode": wrapper},
        example_kwargs={
            name: {"input_ids": torch.zeros(1, count, dtype=torch.long), "cache_position": torch.arange(count)}
            for name, count in (("prefill", 2), ("decode", 1))
        },
        dynamic_shapes={"prefill": {"input_ids": {1: tokens}, "cache_position": {0: tokens}}},
    )
    show(program.report)
    assert "for int64[1, 8], int64[8]" in browser.each(".card")[-1]
    browser.click("header button:last-child")
    assert len(browser.each(".verdict")) == 1 and "int64" not in browser.each(".card")[-1]
    assert browser.each(".canvas .run .name") == ["model.model.layers.{0, 1, 2}"] and len(browser.each(BOXES)) < 40


def test_thousands_of_layers_put_few_elements_on_the_page(browser, show):
    data = ruined().report.to_dict()
    layers = [
        data["layers"][-2] | {"module": f"layers.{at // 50}.part{'abcde'[at % 5]}{'x' * (at % 50 // 5)}"}
        | {"inputs": [at - 1] * bool(at), "cycles": at}
        for at in range(5000)
    ]  # fmt: skip
    show(Report(data | {"layers": layers, "estimates": {"cycles": sum(range(5000))}}))
    assert browser.evaluate("document.querySelectorAll('*').length") < 3000
    assert browser.each(".layers tbody small") == ["100 layers: conv"] * 50
    browser.click(".grouping [value=layer]")
    _sort(browser, "Estimated NPU cycles")
    browser.click(".next")
    browser.click(".layers tbody tr")
    assert browser.each(".chosen b") == [layers[-101]["module"]] and len(browser.each(BOXES)) == 51


def test_an_older_file_shows_what_it_has(browser, show):
    data = fallen_back().report.to_dict()
    del data["layers"]
    show(Report(data | {"graph": [{key: it[key] for key in it.keys() - {"layer"}} for it in data["graph"]]}))
    assert len(browser.each(NAMES)) == len(data["graph"]) and browser.each(".memory") == []
    assert "blocks.{0-11}" in browser.each(BOXES)
