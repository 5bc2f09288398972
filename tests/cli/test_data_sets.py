"""Folders of images, arrays of many samples, and the file that will ship."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import lowtide

SCALING = ("--mean", "0.5", "--std", "0.25,0.5,0.25")
INT8 = ("--precision", "int8", "--calibration", "photos")


def colour_classifier(batch=1, blue=1.0):
    """It answers with the strongest colour: blue, green or red, which is their sorted order."""
    model = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    model[0].weight.data = (torch.eye(3).flip(0) * torch.tensor([1, 1, blue])).view(3, 3, 1, 1)
    return torch.export.export(model, (torch.zeros(batch, 3, 6, 8),))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random, rows = tmp_path_factory.mktemp("data"), np.random.default_rng(0), []
    for channel, colour in ((2, "blue"), (1, "green"), (0, "red")):
        (folder / "photos" / colour).mkdir(parents=True)
        for number in range(4):
            pixels = random.integers(0, 60, (6, 8, 3), np.uint8)
            pixels[..., 1 if (colour, number) == ("red", 3) else channel] += 180  # one is filed wrongly
            Image.fromarray(pixels).save(folder / "photos" / colour / f"{number}.png")
            rows.append(((pixels / 255 - 0.5) / [0.25, 0.5, 0.25]).transpose(2, 0, 1))
    np.savez(folder / "labelled.npz", images=rows, labels=np.arange(12) // 4, names=np.array([{}] * 12))
    for name, batch in (("model", 1), ("five", 5)):
        torch.export.save(colour_classifier(batch), folder / f"{name}.pt2")
    return folder


@pytest.mark.parametrize(("model", "flags"), [("model", ()), ("five", ("--integer-io", "--channels-last-io"))])
def test_from_a_folder_to_a_verified_file(command, tmp_path, model, flags):
    file = tmp_path / "shipped.pte"
    assert command("compile", f"{model}.pt2", *INT8, *SCALING, *flags, "-o", file).status == 0
    assert lowtide.load(file).preprocessing == lowtide.Preprocessing(0.5, (0.25, 0.5, 0.25))
    for data in ("photos", "labelled.npz"):
        result = command("verify", f"{model}.pt2", data, "--program", file)
        assert result.status == 0 and "Top-1: float 91.7%, compiled 91.7% (12 samples" in result.text
    (tmp_path / "classes.txt").write_bytes("\ufeffbleu\r\nvert\r\nrouge\r\n\r\n".encode())
    lines = command("run", file, "photos", "--labels", tmp_path / "classes.txt").text.splitlines()
    assert [line.split()[1] for line in lines] == [*["bleu"] * 4, *["vert"] * 4, *["rouge"] * 3, "vert"]
    (tmp_path / "classes.txt").write_text("\n")
    assert "is empty" in command("run", file, "photos", "--labels", tmp_path / "classes.txt").text


class ColumnsFirst(nn.Module):
    """As a reader of text gives its steps."""

    def forward(self, x):
        return x.mean(2).permute(2, 0, 1)


def test_each_image_gets_its_own_part_where_the_batch_comes_second(command, tmp_path):
    results = []
    for batch in (1, 5):
        lowtide.compile(ColumnsFirst(), (torch.zeros(batch, 3, 6, 8),)).save(tmp_path / "model.pte")
        assert command("run", tmp_path / "model.pte", "photos", *SCALING, "-o", tmp_path / "y.npy").status == 0
        results.append(np.load(tmp_path / "y.npy"))
    np.testing.assert_allclose(*results, atol=1e-6, strict=True)


def test_names_that_the_locale_cannot_print_are_escaped(folder, tmp_path):
    lowtide.compile(colour_classifier(), preprocessing=lowtide.Preprocessing(0, 1)).save(tmp_path / "model.pte")
    shutil.copy(folder / "photos/red/0.png", tmp_path / "café.png")
    arguments = [sys.executable, "-m", "lowtide", "run", "model.pte", "."]
    printed = subprocess.check_output(arguments, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert printed.startswith(rb"./caf\xe9.png: class 2")


def test_verify_compiles_and_scores_a_folder(command):
    result = command("verify", "model.pt2", "photos", *INT8, *SCALING, "--target", "xnnpack")
    assert result.status == 0 and "Top-1: float 91.7%, compiled 91.7%" in result.text
    assert "give --mean and --std" in command("verify", "model.pt2", "photos").text


def test_verify_checks_the_very_file_and_names_the_worst_samples(command, tmp_path):
    lowtide.compile(colour_classifier(blue=-1.0)).save(tmp_path / "wrong.pte")
    result = command("verify", "model.pt2", "photos", *SCALING, "--program", tmp_path / "wrong.pte")
    assert result.status == 1 and "12 of 12 calls differ" in result.text and "float 91.7%, compiled 0.0%" in result.text
    lowtide.compile(nn.ReLU(), (torch.zeros(1, 3, 6, 8),)).save(tmp_path / "other.pte")
    assert "not compiled from this model" in command("verify", "model.pt2", "--program", tmp_path / "other.pte").text
    assert "compiled already" in command("verify", "model.pt2", *INT8, "--program", tmp_path / "other.pte").text

    assert command("compile", "five.pt2", *INT8, *SCALING, "-o", tmp_path / "five.pte").status == 0
    with np.load("labelled.npz") as file:
        np.save(tmp_path / "x.npy", file["images"] * np.where(np.arange(12) == 7, 9, 1).reshape(-1, 1, 1, 1))
    text = command("verify", "five.pt2", tmp_path / "x.npy", "--program", tmp_path / "five.pte").text
    assert text.partition("The worst samples:\n")[2].startswith(f"  {tmp_path}/x.npy[7]: ")


def test_run_saves_a_row_for_each_image(command, tmp_path):
    assert command("compile", "five.pt2", "-o", f"{tmp_path}/").status == 0
    with np.load("labelled.npz") as file:
        expected = file["images"].mean((2, 3))[:, ::-1]
    for name in ("y.npy", "Y.NPZ", "y.json"):
        assert command("run", tmp_path / "five.pte", "photos", *SCALING, "-o", tmp_path / name).status == 0
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-5)
    for saved in (dict(np.load(tmp_path / "Y.NPZ")), json.loads((tmp_path / "y.json").read_text())):
        np.testing.assert_allclose(saved["output"], expected, atol=1e-5)
        assert saved["files"][5] == "photos/green/1.png"


def test_samples_that_make_only_one_call_are_scored_too(command, tmp_path):
    torch.export.save(colour_classifier(12), tmp_path / "twelve.pt2")
    result = command("verify", tmp_path / "twelve.pt2", "labelled.npz")
    assert "Top-1: float 91.7%, compiled 91.7% (12 samples" in result.text


def test_complex_samples_of_any_width_are_read(command, tmp_path):
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.fft(x)

    torch.export.save(torch.export.export(Spectrum(), (torch.zeros(4, dtype=torch.complex64),)), tmp_path / "fft.pt2")
    np.save(tmp_path / "signals.npy", np.ones((3, 4)) * 2j)
    result = command("verify", tmp_path / "fft.pt2", tmp_path / "signals.npy")
    assert result.status == 0 and "3 samples" in result.text and "largest value 8," in result.text


def test_labels_in_a_calibration_file_are_named(command, tmp_path):
    options = ("--precision", "int8", "-o", tmp_path / "a.pte", "--calibration")
    result = command("compile", "model.pt2", *options, "labelled.npz")
    assert result.status == 0 and "array 'labels' of labelled.npz, array 'names'" in result.warnings[0]
    np.savez(tmp_path / "odd.npz", day=np.zeros((2, 3, 6, 8)), night=np.zeros((2, 3, 6, 9)))
    assert "array 'night' of" in command("compile", "model.pt2", *options, tmp_path / "odd.npz").text


def test_an_array_that_has_one_inputs_name_is_not_given_to_another(tmp_path):
    class Difference(nn.Module):
        def forward(self, left, right):
            return left - right

    x = torch.ones(1, 4)
    np.savez(tmp_path / "swapped.npz", right=x, other=100 * x)
    with pytest.raises(lowtide.LowtideError, match=r"array 'right' of .* would be left"):
        lowtide.compile(Difference(), (x, x), precision="int8", calibration=tmp_path / "swapped.npz")


def test_labels_in_a_dictionary_are_named():
    arrays = {"images": np.ones((2, 3, 6, 8), np.float32), "labels": np.arange(2)}
    with pytest.raises(lowtide.LowtideError, match="in 'labels', input is int64"):
        lowtide.compile(colour_classifier(), precision="int8", calibration=arrays)


def test_a_path_calibrates_from_python(folder):
    program = lowtide.compile(
        colour_classifier(), precision="int8", calibration=f"{folder}/photos", preprocessing=lowtide.Preprocessing(0, 1)
    )
    assert program.report.to_dict()["accuracy"]["snr_db"] > 30
