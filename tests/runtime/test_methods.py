"""Several methods in one file, which share their weights and their state."""

import numpy as np
import pytest
import torch
from support.stateful import Stateful
from torch import nn
from typer.testing import CliRunner

import lowtide
from lowtide.cli import app
from lowtide.errors import FormatError, UnsupportedError

WIDTH = 256
TARGETS = ["cpu", "portable", "xnnpack", "openvino"]


def methods(initial=0.5):
    torch.manual_seed(0)
    layer, memory = nn.Linear(WIDTH, WIDTH), torch.full((1, WIDTH), initial)
    models = {
        "store": Stateful("m.memory.add_(m.layer(x).sum(0))", memory=memory),
        "recall": Stateful("y = m.layer(x) * m.memory", memory=memory),
        "plain": Stateful("y = m.layer(x)"),
    }
    for model in models.values():
        model.layer = layer
    return models, {
        "store": (torch.randn(3, WIDTH),),
        "recall": (torch.randn(1, WIDTH),),
        "plain": (torch.ones(2, WIDTH),),
    }


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("target", TARGETS)
def test_methods_share_weights_and_state(target):
    models, inputs = methods()
    program = lowtide.compile(models, inputs, target)
    if target != "openvino":  # each of its payloads is a whole compiled model
        assert len(program.to_bytes()) < 1.2 * 4 * WIDTH * WIDTH
    loaded, fresh = lowtide.load(program.to_bytes()), models["recall"](*inputs["recall"])
    for name in ("recall", "store", "plain", "recall", "store", "recall"):
        expected = models[name](*inputs[name])
        actual = loaded.methods[name](*inputs[name])
        assert actual is None if expected is None else np.allclose(actual, expected, atol=1e-4)
    other = loaded.clone()
    loaded.methods["store"].reset()
    np.testing.assert_allclose(loaded.methods["recall"](*inputs["recall"]), fresh, atol=1e-4)
    np.testing.assert_allclose(other.methods["recall"](*inputs["recall"]), expected, atol=1e-4)


@pytest.mark.parametrize("initial", [0.0, 0.5])
def test_loading_a_method_on_the_stock_runtime_keeps_the_state(initial):
    from executorch.runtime import Runtime

    models, inputs = methods(initial)
    program = Runtime.get().load_program(lowtide.compile(models, inputs, "xnnpack").to_bytes())
    assert program.method_names == set(models)
    for name in ("store", "store", "plain", "recall"):
        expected, actual = models[name](*inputs[name]), program.load_method(name).execute(inputs[name])
    torch.testing.assert_close(actual[0], expected, atol=1e-4, rtol=0)


def test_forward_is_the_default_and_the_report_has_every_method():
    x = torch.randn(3)
    exported = {
        name: torch.export.export(layer, (x,)) for name, layer in {"tanh": nn.Tanh(), "forward": nn.ReLU()}.items()
    }
    program = lowtide.compile(exported)
    for _ in range(2):
        np.testing.assert_array_equal(program(x.numpy()), x.relu())
        np.testing.assert_allclose(program.methods["tanh"](x.numpy()), x.tanh(), atol=1e-6)
    assert list(program.report.to_dict()["methods"]) == ["tanh", "forward"] and "'tanh'" in program.report.summary()
    assert [node["op"] for node in program.methods["tanh"].report.to_dict()["graph"]] == ["input", "tanh"]
    with pytest.raises(lowtide.LowtideError, match="no method 'forward': choose 'tanh'"):
        lowtide.compile({"tanh": exported["tanh"]})(x)


def test_methods_are_calibrated_in_turn():
    models, inputs = methods(0.0)
    calibration = {name: [(torch.randn_like(x),) for _ in range(16)] for name, (x,) in inputs.items()}
    program = lowtide.compile(models, inputs, "cpu", "int8", calibration)
    for name in ["store"] * 8 + ["recall"]:
        call = calibration[name].pop()
        expected, actual = models[name](*call), program.methods[name](*call)
    assert np.square(actual - expected.numpy()).mean() < expected.var() / 100


def test_mistakes_name_the_method():
    models, inputs = methods()
    with pytest.raises(lowtide.LowtideError, match="example_inputs must be a dictionary by method"):
        lowtide.compile(models, inputs["store"])
    with pytest.raises(lowtide.LowtideError, match=r"method 'recall': .*needs example inputs"):
        lowtide.compile(models, {"store": inputs["store"]})
    renamed = Stateful("y = x * m.other", other=models["store"].memory)
    with pytest.raises(UnsupportedError, match="one tensor is 'memory' in 'store' but 'other' in 'recall'"):
        lowtide.compile(models | {"recall": renamed}, inputs)
    models["recall"].memory = torch.zeros(1, WIDTH)
    with pytest.raises(UnsupportedError, match="'store' and 'recall' give 'memory' other values"):
        lowtide.compile(models, inputs)


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models, inputs = methods()
    for name in ("store", "recall"):
        torch.export.save(torch.export.export(models[name], inputs[name]), f"{name}.pt2")
    np.save("x.npy", inputs["recall"][0])
    np.savez("data.npz", **{"store.x": np.ones((4, 3, WIDTH)), "recall.x": inputs["recall"][0]})

    def command(line):
        return CliRunner().invoke(app, line.split(), catch_exceptions=False).output

    assert "Method 'recall'" in command("compile store=store.pt2 recall=recall.pt2 -p w8 --calibration data.npz")
    command("run store.pte x.npy --method recall -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), models["recall"](*inputs["recall"]), atol=0.02)
    assert "State: memory (1.0 KiB)" in command("inspect store.pte --method store")
    assert "calls: median" in command("bench store.pte --method store --seconds 0 --profile")
    with pytest.raises(lowtide.LowtideError, match="--method"):
        command("run store.pte x.npy")


def test_a_file_is_checked_whole_though_its_graphs_are_not_kept(tmp_path):
    models, inputs = methods()
    file, path = lowtide.compile(models, inputs).to_bytes(), tmp_path / "model.pte"
    path.write_bytes(file)
    np.testing.assert_allclose(
        lowtide.load(path).methods["recall"](*inputs["recall"]), models["recall"](*inputs["recall"]), atol=1e-4
    )
    for position in range(72, len(file), len(file) // 97):
        path.write_bytes(file[:position] + bytes([file[position] ^ 1]) + file[position + 1 :])
        with pytest.raises(FormatError, match="checksum"):
            lowtide.load(path)
