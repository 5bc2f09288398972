"""Train a digit classifier, quantize it, export it, and run it from a C program.

Usage: python train_and_export.py FOLDER
The data is the UCI optical digits set (E. Alpaydin and C. Kaynak), as scikit-learn ships it.
"""

import subprocess
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import lowtide

folder = Path(sys.argv[1])
digits = load_digits()
images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
known, unseen = slice(0, 1400), slice(1400, None)

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 10))
optimizer = torch.optim.Adam(model.parameters(), 0.02)
for _ in range(80):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images[known]), labels[known]).backward()
    optimizer.step()

program = lowtide.compile(model.eval(), (images[:1],), precision="int8", calibration=[(x[None],) for x in images[:100]])
lowtide.export_c(program, "digits", folder)

main = Path(__file__).with_name("main.c")
subprocess.run(["cc", main, folder / "digits.o", "-I", folder, "-lm", "-o", folder / "classify"], check=True)
answers = subprocess.check_output([folder.resolve() / "classify"], input=images[unseen].numpy().tobytes())
in_c, in_torch = torch.tensor([int(word) for word in answers.split()]), model(images[unseen]).argmax(1)
for name, guesses in (("C, int8", in_c), ("PyTorch", in_torch)):
    print(f"{name}: {(guesses == labels[unseen]).float().mean():.1%} of {len(guesses)} unseen digits are right")
