"""How much of a trained model survives quantization, beside ExecuTorch's quantizer.

usage: python -m benchmarks.accuracy [TARGET...]
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import timm
import torch
from sklearn.datasets import load_digits
from torch import nn

import lowtide
from benchmarks.executorch_export import quantize_with_executorch
from benchmarks.photos import CALIBRATION_PHOTOS, TEST_PHOTOS, crops
from lowtide.verification.compare import signal_to_noise

NETWORKS = ("resnet18.a1_in1k", "mobilenetv2_100.ra_in1k")
Batches = Sequence[tuple[np.ndarray]]


def contenders(exported: Any, calibration: Batches, targets: Sequence[str]) -> Iterator[tuple[str, Callable]]:
    def ours(target: str = "cpu", precision: str = "int8", samples: int | None = None, **options: Any) -> Callable:
        quantization = lowtide.Quantization(**options)
        return lowtide.compile(exported, None, target, precision, calibration[:samples], quantization=quantization)

    theirs = quantize_with_executorch(exported, calibration).module()
    yield "ExecuTorch int8", lambda x: theirs(torch.from_numpy(x)).numpy()
    for target in targets:
        yield f"int8 on {target}", ours(target)
    yield "int8, nearest rounding", ours(rounding="nearest")
    yield "int8, 1 sample", ours(samples=1)
    yield "int8, 1 sample, nearest", ours(samples=1, rounding="nearest")
    yield "a16w8", ours(precision="a16w8")


def logits(run: Callable, batches: Batches) -> np.ndarray:
    """Less each row's mean, which no prediction depends on, and which would flatter a ratio."""
    rows = np.concatenate([run(*batch) for batch in batches])
    return rows - rows.mean(1, keepdims=True)


def photographs(name: str, targets: Sequence[str]) -> None:
    model = timm.create_model(name, pretrained=True).eval()
    familiar = crops(CALIBRATION_PHOTOS, 64)
    calibration, tests = familiar[:32], (familiar[32:], crops(TEST_PHOTOS, 32))
    expected = [logits(lambda x: model(torch.from_numpy(x)).numpy(), batches) for batches in tests]
    exported = torch.export.export(model, (torch.from_numpy(calibration[0][0]),))
    print(f"\n{name + ', dB':34}{'other crops':>14}{'other photos':>14}")
    for label, run in contenders(exported, calibration, targets):
        ratios = (signal_to_noise(logits(run, batches), exact) for batches, exact in zip(tests, expected, strict=True))
        print(f"{label:34}" + "".join(f"{ratio:14.1f}" for ratio in ratios), flush=True)


def trained_on(images: np.ndarray, labels: np.ndarray) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(128, 10)),
    )
    x, y = torch.from_numpy(images), torch.from_numpy(labels)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with torch.enable_grad():
        for _ in range(15):
            for chosen in torch.randperm(len(x)).split(64):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[chosen]), y[chosen]).backward()
                optimizer.step()
    return model.eval()


def digits(targets: Sequence[str], held_out: int = 600) -> None:
    dataset = load_digits()
    images, labels = (dataset.images[:, None] / 16).astype(np.float32), dataset.target
    model = trained_on(images[:-held_out], labels[:-held_out])
    calibration, tests = ([(image[None],) for image in part] for part in (images[:32], images[-held_out:]))
    expected = logits(lambda x: model(torch.from_numpy(x)).numpy(), tests)
    exported = torch.export.export(model, (torch.from_numpy(images[:1]),))
    print(f"\n{'digits':34}{'dB':>14}{'correct':>14}")
    print(f"{'float PyTorch':48}{(expected.argmax(1) == labels[-held_out:]).mean():14.1%}")
    for label, run in contenders(exported, calibration, targets):
        actual = logits(run, tests)
        correct = (actual.argmax(1) == labels[-held_out:]).mean()
        print(f"{label:34}{signal_to_noise(actual, expected):14.1f}{correct:14.1%}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    chosen_targets = sys.argv[1:] or ["cpu", "xnnpack", "openvino"]
    for network in NETWORKS:
        photographs(network, chosen_targets)
    digits(chosen_targets)
