"""Compile a pretrained ResNet-18, save it, load it and classify a photograph, beside PyTorch.

usage: python examples/classify_photo.py [PHOTO]
"""

import os
import statistics
import sys
import timeit
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_VERBOSITY", "error")

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from skimage import data

import lowtide

NAME = "resnet18.a1_in1k"
FILE = Path("build", f"{NAME}.pte")


def milliseconds(call):
    return 1000 * statistics.median(timeit.repeat(call, number=1, repeat=30))


def main():
    photo = Image.open(sys.argv[1]) if sys.argv[1:] else Image.fromarray(data.chelsea())
    photo = ImageOps.exif_transpose(photo).convert("RGB")
    model = timm.create_model(NAME, pretrained=True).eval()
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = preprocess(photo)[None]

    program = lowtide.compile(model, (x,), target="cpu")
    FILE.parent.mkdir(exist_ok=True)
    program.save(FILE)
    print(f"{program.report.summary()}\nSaved {FILE}\n")

    loaded = lowtide.load(FILE)
    pixels = x.numpy()
    logits = loaded(pixels)
    labels = timm.data.ImageNetInfo()
    best = torch.from_numpy(logits[0]).softmax(0).topk(5)
    for probability, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        print(f"{probability:6.1%}  {labels.index_to_description(index)}")

    ours = milliseconds(lambda: loaded(pixels))
    with torch.inference_mode():
        expected, theirs = model(x).numpy(), milliseconds(lambda: model(x))
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    print(f"\nError against PyTorch: {error:.1e} of the largest logit")
    print(f"Lowtide {ours:.1f} ms, PyTorch {theirs:.1f} ms")
    return 0 if error < 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
