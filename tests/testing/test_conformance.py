import json

import pytest
from support.faulty import crashing_or_hanging

from lowtide import cli
from lowtide.testing import Flow
from lowtide.testing.cases import Call, Case, Data
from lowtide.testing.conformance import run_conformance
from lowtide.testing.conformance.matrix import Matrix
from lowtide.testing.conformance.outcome import Outcome, Trial
from lowtide.testing.conformance.trial import attempt

CPU, XNNPACK = Flow("cpu", "float"), Flow("xnnpack", "float")
PADDED = Case("padded", (Call("nn.AvgPool2d", {"kernel_size": 3, "padding": 1}),), (Data((1, 2, 6, 6)),))
IMPURE = Case("impure", ("x * (1 if torch.compiler.is_exporting() else 2)",), (Data((3,)),))


@pytest.mark.parametrize(
    ("trial", "status"),
    [
        (Trial(PADDED, CPU), "delegated"),
        (Trial(PADDED, XNNPACK), "rewritten"),
        (Trial(PADDED, XNNPACK, rewrites=False), "fallback"),
        (Trial(Case("airy", ("torch.special.airy_ai(x)",), (Data((3,)),)), CPU), "refused"),
        (Trial(IMPURE, CPU), "wrong"),
    ],
)
def test_statuses(trial, status):
    assert attempt(trial).status == status


def test_a_printed_case_is_a_test_that_fails():
    namespace = {"__name__": "printed"}
    exec(Trial(IMPURE, CPU).as_test(), namespace)
    with pytest.raises(AssertionError, match="worst element"):
        namespace["test_case"]()


def test_it_survives_crashes_and_hangs_and_shrinks():
    cases = [Case(name, ("x + 1",), (Data((size,)),)) for name, size in (("crashes", 40), ("hangs", 1), ("fine", 9))]
    crashed, hung, fine = run_conformance(cases, [CPU], jobs=2, timeout=2, judge=crashing_or_hanging)
    assert (crashed.status, crashed.detail) == ("wrong", "it crashed: Aborted")
    assert crashed.minimal.trial.case.inputs[0].shape == (5,)
    assert (hung.status, hung.detail) == ("wrong", "it hung: no result within 2 s")
    assert fine.status == "delegated"


def test_the_page_keeps_text_as_text():
    trial = Trial(Case("<script>", ("x",), (Data((1,)),)), CPU)
    wrong = Outcome(trial, "wrong", '"><img src=x>')
    page = Matrix([Outcome(trial, "delegated"), Outcome(trial, "wrong", wrong.detail, wrong)], 0).to_html()
    assert "<script" not in page
    assert "<img" not in page
    assert "wrong<small>1/2</small>" in page


def test_the_command(tmp_path, capsys):
    files = [f"--{kind}={tmp_path / kind}" for kind in ("json", "html", "markdown")]
    with pytest.raises(SystemExit, match="0"):
        cli.app(["conformance", "--suite=pooling", "--cases=5", "--flow=xnnpack:int8", "--flow=tosa", "-j1", *files])
    totals = json.loads((tmp_path / "json").read_text())["totals"]
    assert {flow: sum(counts.values()) for flow, counts in totals.items()} == {"xnnpack:int8": 5, "tosa:float": 5}
    assert "| Operator variants | xnnpack int8 | tosa float |" in (tmp_path / "markdown").read_text()
    assert "<table>" in (tmp_path / "html").read_text()
    assert "xnnpack:int8" in capsys.readouterr().out
