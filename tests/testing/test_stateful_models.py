"""The tester and `lowtide verify` follow a model's state from call to call."""

import pytest
import torch
from support.stateful import Stateful
from typer.testing import CliRunner

from lowtide import compiler
from lowtide.cli import app
from lowtide.testing import Tester

X = torch.linspace(-1, 1, 32).reshape(4, 8)


def smoother(body="m.mean = m.mean / 2 + m.layer(x); y = m.mean.tanh()"):
    torch.manual_seed(0)
    model = Stateful(body, mean=torch.ones(4, 8))
    model.layer = torch.nn.Linear(8, 8).requires_grad_(False)
    return model


def lowered(model, flow):
    calibration = None if "float" in flow else [(X,), (X.flip(0),), (-X,)] * 2
    return Tester(model, (X,), flow, calibration=calibration).export().to_edge_transform_and_lower().to_executorch()


@pytest.mark.parametrize("flow", ["cpu:float", "cpu:int8", "xnnpack:float"])
def test_the_tester(flow):
    model = smoother()
    tester = lowered(model, flow).run_method_and_compare_outputs(num_runs=3)
    tester.serialize().run_method_and_compare_outputs(num_runs=2)
    assert (model.mean == 1).all()


def test_the_tester_notices_state_that_is_stored_wrongly(monkeypatch):
    monkeypatch.setattr(compiler, "simplify_throughout", lambda it: type(it)(it.inputs, (it.outputs[0],) * 2))
    tester = lowered(smoother(), "cpu:float").run_method_and_compare_outputs()
    with pytest.raises(AssertionError, match="wrong on run 2"):
        tester.run_method_and_compare_outputs(num_runs=2)


@pytest.mark.parametrize(
    "body", ["m.mean.add_(m.layer(x)); y = m.mean * 2", "m.mean.add_(m.layer(x)); y = m.mean[x > 0]"]
)
def test_verify(body, tmp_path):
    torch.export.save(torch.export.export(smoother(body), (X,)), tmp_path / "model.pt2")
    result = CliRunner().invoke(app, ["verify", str(tmp_path / "model.pt2"), "--layers"], catch_exceptions=False)
    assert result.exit_code == 0 and "output, called again" in result.output and "aten.linear" in result.output


def test_complex_inputs_and_state():
    model, x = Stateful("y = m.turn.mul_(x) + 1", turn=torch.ones(4, dtype=torch.complex64)), torch.fft.fft(X[0, :4])
    Tester(model, (x,)).export().to_edge_transform_and_lower().to_executorch().run_method_and_compare_outputs(
        num_runs=2
    )
