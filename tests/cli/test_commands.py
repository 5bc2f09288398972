import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import lowtide
from lowtide import cli
from lowtide.targets import TARGETS


class Pair(nn.Module):
    def forward(self, image, offset):
        return {"sum": image + offset, "file": image.amax(1)}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(72, 20)).eval()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("dossier à espaces")
    samples = torch.randn(6, 3, 8, 8)
    pair = (samples[:1].clone(), torch.tensor([2], dtype=torch.int32))
    for name, module, inputs in (("model", model, (torch.zeros(1, 3, 8, 8),)), ("pair", Pair(), pair)):
        exported = torch.export.export(module, inputs)
        torch.export.save(exported, folder / f"{name}.pt2")
        lowtide.compile(exported).save(folder / f"{name}.pte")
    np.save(folder / "x.npy", samples[:1].numpy())
    np.savez(folder / "batches.npz", samples.numpy())
    return folder


def expected(model, folder):
    return model(torch.from_numpy(np.load(folder / "x.npy"))).detach().numpy()


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lowtide", "--help"], capture_output=True, text=True
    )
    assert all(name in result.stdout for name in ("compile", "run", "verify", "inspect", "bench", "conformance"))
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not imported & {"numpy", "torch", "llvmlite"}


def test_an_error_is_one_short_message(folder):
    result = subprocess.run(
        [sys.executable, "-m", "lowtide", "run", "none.pte"], capture_output=True, text=True, cwd=folder
    )
    assert (result.returncode, result.stderr) == (1, "error: cannot read none.pte: No such file or directory\n")


def test_the_systems_errors_are_one_message_too(folder):
    def message(*arguments):
        with Path("/dev/full").open("w") as full:
            command = [sys.executable, "-m", "lowtide", *arguments]
            result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, cwd=folder)
        assert result.returncode == 1
        return result.stderr

    assert message("inspect", "model.pte") == "error: No space left on device\n"
    assert message("inspect", "model.pte", "--html", "y" * 300) == f"error: {'y' * 300}: File name too long\n"


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [((), 1e-5), (("--target", "xnnpack", "--precision", "int8", "--calibration", "batches.npz"), 0.02)],
)
def test_compile_run_and_inspect(command, model, folder, tmp_path, options, tolerance):
    file = tmp_path / "out.pte"
    assert "1 delegate call" in command("compile", "model.pt2", *options, "-o", file).text
    assert command("run", file, "x.npy", "-o", tmp_path / "y.npy").status == 0
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected(model, folder), atol=tolerance)
    assert json.loads(command("inspect", file, "--json").text) == lowtide.load(file).report.to_dict()
    assert command("inspect", file, "--html", tmp_path / "report.html").status == 0
    assert "Live memory over the run" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "save",
    [
        lambda file, x: np.save(file, np.asfortranarray(x)),
        lambda file, x: np.save(file, x.astype(">f4")),
        lambda file, x: np.save(file, x.astype(np.float64)),
        lambda file, x: np.savez_compressed(file, anything=x),
        lambda file, x: np.savez(file, labels=np.arange(3), input=x),
    ],
)
def test_inputs_as_users_save_them(command, model, folder, tmp_path, save):
    with (tmp_path / "données x").open("wb") as file:
        save(file, np.load(folder / "x.npy"))
    assert command("run", "model.pte", tmp_path / "données x", "-o", tmp_path / "y.npy").status == 0
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected(model, folder), atol=1e-5)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def cut_short(file, x):
    np.savez_compressed(file, x)
    file.truncate(300)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda file, x: np.save(file, x.transpose(0, 2, 3, 1)), "channels last"),
        (lambda file, x: np.save(file, x.astype(np.uint8)), "is uint8"),
        (lambda file, x: np.save(file, x.astype(np.float64) * 1e300), "float32 cannot hold"),
        (lambda file, x: np.save(file, np.array([Trap()])), "pickled"),
        (lambda file, x: np.savez(file, np.array([Trap()])), "pickled"),
        (lambda file, x: np.savez(file, a=x, b=x), "use those names"),
        (lambda file, x: np.savez(file, x, x), "2 arrays were given"),
        (lambda file, x: torch.save(torch.from_numpy(x), file), "torch.save"),
        (lambda file, x: file.write(b"1,2,3"), "not a .npy"),
        (cut_short, "damaged or cut short"),
    ],
)
def test_unusable_inputs_name_the_cause(command, folder, tmp_path, save, message):
    with (tmp_path / "x").open("wb") as file:
        save(file, np.load(folder / "x.npy"))
    result = command("run", "model.pte", tmp_path / "x", "-o", tmp_path / "y.npy")
    assert result.status == 1
    assert message in result.text
    assert not (tmp_path / "y.npy").exists()


def test_several_inputs_and_outputs(command, folder, tmp_path):
    x = np.load(folder / "x.npy")
    np.savez(tmp_path / "in.npz", offset=np.array([5]), image=x)
    assert "save them to a .npz" in command("run", "pair.pte", tmp_path / "in.npz", "-o", tmp_path / "y.npy").text
    assert command("run", "pair.pte", tmp_path / "in.npz", "-o", tmp_path / "y.npz").status == 0
    with np.load(tmp_path / "y.npz") as results:
        np.testing.assert_array_equal(results["sum"], x + 5)
        np.testing.assert_array_equal(results["file"], x.max(1))
    assert command("verify", "pair.pt2").status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.pt2", "--target", "xnpack"], "did you mean 'xnnpack'"),
        (["model.pt2", "--precision", "int8"], "needs calibration data"),
        (["model.pt2", "--symmetric"], "would have no effect"),
        (["model.pt2", "--memory-mode", "Sram_Only"], "has no option memory_mode"),
        (["model.pt2", "--input-shape", "1,3,8,8"], "is for timm:NAME"),
        (["timm:resnet18", "--input-shape", "big"], "four sizes"),
        (["missing.pt2"], "missing.pt2"),
    ],
)
def test_a_failed_compile_leaves_no_file(command, tmp_path, arguments, message):
    result = command("compile", *arguments, "-o", tmp_path / "out.pte")
    assert (result.status, list(tmp_path.iterdir())) == (1, [])
    assert message in result.text


def test_a_destination_is_checked_first(command):
    assert "it is an input" in command("compile", "model.pt2", "-o", "model.pt2").text
    assert "there is no folder" in command("compile", "model.pt2", "-o", "none/out.pte").text


def test_a_private_file_stays_private(command, tmp_path):
    (tmp_path / "y.npy").touch(0o600)
    assert command("run", "model.pte", "x.npy", "-o", tmp_path / "y.npy").status == 0
    assert np.load(tmp_path / "y.npy").shape == (1, 20) and (tmp_path / "y.npy").stat().st_mode & 0o777 == 0o600


def test_an_outputs_name_is_honoured_or_refused(command, model, folder, tmp_path):
    for name in ("Y.NPZ", "y.json", "Y.Npy", ""):
        assert command("run", "model.pte", "x.npy", "-o", f"{tmp_path}/{name}").status == 0
    saved = [np.load(tmp_path / name)["output"] for name in ("Y.NPZ", "outputs.npz")]
    for values in (*saved, np.load(tmp_path / "Y.Npy"), json.loads((tmp_path / "y.json").read_text())["output"]):
        np.testing.assert_allclose(values, expected(model, folder), atol=1e-5)
    assert "end it in .npy, .npz or .json" in command("run", "model.pte", "x.npy", "-o", tmp_path / "y.csv").text
    assert "end it in" in command("run", "model.pte", "x.npy", "-o", "/dev/shm/y.csv").text
    assert "there is no folder" in command("run", "model.pte", "x.npy", "-o", f"{tmp_path}/none/").text
    assert "standard output" in command("export", "model.pte", "-o", "-").text
    assert len(list(tmp_path.iterdir())) == 4 and not (folder / "-").exists()


def test_a_program_comes_through_a_pipe_and_its_results_go_into_one(model, folder):
    arguments = [sys.executable, "-m", "lowtide", "run", "-", "x.npy", "-o", "-"]
    printed = subprocess.check_output(arguments, input=(folder / "model.pte").read_bytes(), cwd=folder)
    np.testing.assert_allclose(np.load(io.BytesIO(printed)), expected(model, folder), atol=1e-5)


@pytest.mark.parametrize("arguments", [["inspect", "--html=-"], ["bench", "--profile", "--seconds=0"], ["export"]])
def test_every_command_reads_a_pipe(command, folder, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as stream:
        stream.write((folder / "pair.pte").read_bytes())
    with os.fdopen(reading):
        assert command(*arguments, f"/dev/fd/{reading}").status == 0


def test_a_compiled_program_goes_to_standard_output_alone(folder, capsysbinary):
    with pytest.raises(SystemExit):
        cli.app(["compile", str(folder / "model.pt2"), "-o", "-"])
    assert capsysbinary.readouterr().out == (folder / "model.pte").read_bytes()


def test_verify_exits_on_a_mismatch_and_shows_each_layer(command):
    assert command("verify", "model.pt2").text.endswith("PASS\n")
    result = command("verify", "model.pt2", "x.npy", "--target", "xnnpack", "--tolerance", "0")
    assert result.status == 1
    assert all(text in result.text for text in ("worst element", "2 (aten.avg_pool2d.default)", "FAIL"))


def test_verify_finds_where_accuracy_went(command, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1, bias=False)).eval()
    with torch.no_grad():  # an unused channel takes up nearly all of one tensor's range
        model[2].bias[0], model[3].weight[:, 0] = 400, 0
    torch.export.save(torch.export.export(model, (torch.zeros(1, 3, 8, 8),)), tmp_path / "outlier.pt2")
    quantized = ("--precision", "int8", "--calibration", "batches.npz")
    assert command("verify", tmp_path / "outlier.pt2", *quantized).status == 0
    quantized += ("--no-repair",)
    result = command("verify", tmp_path / "outlier.pt2", *quantized)
    assert result.status == 1
    assert "The most accuracy is lost at aten.conv2d.default in 3" in result.text
    refused = command("compile", tmp_path / "outlier.pt2", *quantized, "-o", tmp_path / "outlier.pte")
    assert refused.status and "would be unusable" in refused.text and not (tmp_path / "outlier.pte").exists()
    accepted = command(
        "compile", tmp_path / "outlier.pt2", *quantized, "--min-snr=-inf", "-o", tmp_path / "outlier.pte"
    )
    assert accepted.status == 0 and "Accuracy: " in accepted.text
    assert command("verify", tmp_path / "outlier.pt2", *quantized, "--keep-float=2", "--keep-float=3").status == 0
    assert "no layer '7'" in command("verify", "model.pt2", *quantized, "--keep-float=7").text
    assert command("verify", "model.pt2", *quantized, "--integer-io", "--channels-last-io").status == 0
    assert command("verify", "model.pt2", *quantized, "--min-snr", "90").status == 1


def test_bench(command):
    figures = json.loads(command("bench", "model.pte", "--seconds", "0.01", "--threads", "1", "--json").text)
    assert 0 < figures["fastest_ms"] <= figures["median_ms"] <= figures["slowest_ms"]
    assert "median" in command("bench", "model.pt2", "x.npy", "--seconds", "0").text
    assert "compiled already" in command("bench", "model.pte", "--target", "xnnpack").text


def test_targets(command):
    assert [line.split()[0] for line in command("targets").text.splitlines()[1:]] == list(TARGETS)
    precisions = json.loads(command("targets", "--json").text)["cpu"]["precisions"]
    assert precisions == ["float", "int8", "a16w8", "bfloat16", "w8", "w4"]


def test_bench_profile_gives_each_kernel_its_share(command):
    steps = json.loads(command("bench", "model.pt2", "--profile", "--seconds", "0.05", "--json").text)["steps"]
    assert sum(entry["step"]["flops"] for entry in steps if "conv" in entry["step"]["kernels"]) >= 2 * 8 * 36 * 27
    assert all(entry["seconds"] > 0 and entry["memory_share"] > 0 for entry in steps)
