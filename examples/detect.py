"""Draw boxes round the objects in a photograph with DETR. The program gives the boxes, the surest first.

usage: python examples/detect.py [PHOTO] [--output boxes.png] [--check]
"""

import argparse
import os
import sys
import time
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_VERBOSITY", "error")

import torch
from PIL import Image, ImageDraw, ImageOps
from skimage import data
from transformers import AutoImageProcessor, DetrForObjectDetection

import lowtide

NAME = "facebook/detr-resnet-50"


class Detector(torch.nn.Module):
    """Gives scores, classes, and corners as fractions of the image. How many there are depends on the image."""

    def __init__(self, model, threshold=0.8):
        super().__init__()
        self.model, self.threshold = model, threshold

    def forward(self, pixels):
        found = self.model(pixel_values=pixels)
        scores, classes = found.logits[0].softmax(-1)[:, :-1].max(-1)  # the last class is "no object"
        centres, sizes = found.pred_boxes[0].split(2, -1)
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
        scores, order = scores.sort(descending=True)
        is_sure = scores > self.threshold
        return scores[is_sure], classes[order[is_sure]], corners[order[is_sure]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photo", nargs="?")
    parser.add_argument("--output", type=Path, default=Path("build", "boxes.png"))
    parser.add_argument("--check", action="store_true", help="compare the boxes with PyTorch's")
    arguments = parser.parse_args()

    photo = Image.open(arguments.photo) if arguments.photo else Image.fromarray(data.coffee())
    photo = ImageOps.exif_transpose(photo).convert("RGB")
    pixels = AutoImageProcessor.from_pretrained(NAME)(photo, return_tensors="pt").pixel_values
    detector = Detector(DetrForObjectDetection.from_pretrained(NAME)).eval()
    program = lowtide.load(lowtide.compile(detector, (pixels,)).to_bytes())
    print(program.report.summary(), file=sys.stderr)

    start = time.perf_counter()
    results = program(pixels)
    print(f"[{time.perf_counter() - start:.2f} s]", file=sys.stderr)
    canvas = ImageDraw.Draw(photo)
    for score, index, corners in zip(*results, strict=True):
        box = (corners * (photo.size * 2)).round().astype(int).tolist()
        label = f"{detector.model.config.id2label[index]} {score:.0%}"
        canvas.rectangle(box, outline="lime", width=3)
        canvas.text((box[0] + 5, box[1] + 3), label, "white", stroke_width=2, stroke_fill="black", font_size=16)
        print(label, box)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    photo.save(arguments.output)
    print(f"Saved {arguments.output}", file=sys.stderr)
    if arguments.check:
        with torch.no_grad():
            torch.testing.assert_close(tuple(map(torch.from_numpy, results)), detector(pixels), rtol=0, atol=1e-3)
        print("[PyTorch gives the same boxes]", file=sys.stderr)


if __name__ == "__main__":
    main()
