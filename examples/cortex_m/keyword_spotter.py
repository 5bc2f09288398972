"""Trains a keyword spotter, exports it, and runs it as firmware on an emulated Corstone-300.

    python examples/cortex_m/keyword_spotter.py build/keywords [cortex-m4] [--target ethos-u55-128]

The keywords are synthesized, so that nothing is downloaded: a buzz through two resonances that glide as a speaker's do.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from emulator import BOARDS, HERE, run_firmware, run_with_npu
from torch import nn

import lowtide

RATE, FRAMES, BANDS = 8000, 49, 16
# The first two formants, in hertz, at the start and the end of each word.
WORDS = {
    "yeah": ((280, 2250), (690, 1660)),
    "no": ((500, 1100), (380, 750)),
    "why": ((330, 700), (450, 2000)),
    "ow": ((730, 1250), (380, 850)),
}


def spoken(word: str) -> torch.Tensor:
    """A second of sound, with a random voice, timing and noise."""
    time = torch.arange(RATE) / RATE
    pitch, tract, start, length = (
        low + torch.rand(()) * span for low, span in ((100, 120), (0.9, 0.2), (0, 0.4), (0.3, 0.3))
    )
    progress = ((time - start) / length).clamp(0, 1)
    first, last = torch.tensor(WORDS[word], dtype=torch.float32) * tract
    formants, harmonics = torch.lerp(first, last, progress[:, None]), pitch * torch.arange(1, 18)
    gains = (1 / (1 + ((harmonics[:, None, None] - formants) / 90) ** 2)).sum(-1)
    voice = (gains * torch.sin(2 * torch.pi * harmonics[:, None] * time)).sum(0) * torch.sin(torch.pi * progress)
    return voice + torch.randn(RATE) * 0.1


def features(sound: torch.Tensor) -> torch.Tensor:
    """The logarithm of the energy in each frame and band."""
    power = torch.stft(sound, 256, 160, window=torch.hann_window(256), center=False, return_complex=True).abs() ** 2
    return power[4:84].T.reshape(1, FRAMES, BANDS, -1).mean(-1).log()


def block(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def trained(examples: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    separable = [layer for _ in range(2) for layer in (block(24, 24, 3, groups=24), block(24, 24, 1))]
    head = [nn.AdaptiveAvgPool2d((1, 4)), nn.Flatten(), nn.Linear(96, len(WORDS)), nn.Softmax(1)]
    model = nn.Sequential(block(1, 24, 5, 2), *separable, *head)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        batch = torch.randint(len(labels), (24,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model[:-1](examples[batch]), labels[batch]).backward()
        optimizer.step()
    return model.eval()


def main(folder: Path, cpu: str, target: str) -> None:
    torch.manual_seed(0)
    names, labels = list(WORDS), torch.arange(240) % len(WORDS)
    examples = torch.stack([features(spoken(names[label])) for label in labels])
    calibration = [(example[None].clone(),) for example in examples[:32]]
    exported = torch.export.export(trained(examples, labels), calibration[0])
    # The command line can do the next two steps from these files.
    folder.mkdir(parents=True, exist_ok=True)
    torch.export.save(exported, folder / "model.pt2")
    np.save(folder / "calibration.npy", examples[:32].numpy())

    options = {"integer_only": True} if target == "cpu" else {}
    program = lowtide.compile(exported, target=target, precision="int8", calibration=calibration, **options)
    code, _ = lowtide.export_c(program, "net", folder, cpu=cpu, log=print)

    said = ["why", "no", "yeah", "ow"]
    print("Saying:", *said)
    (folder / "features.bin").write_bytes(torch.stack([features(spoken(word)) for word in said]).numpy().tobytes())
    run = run_firmware if target == "cpu" else run_with_npu
    print(run(folder, [HERE / "keyword_spotter.c", code], cpu), end="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cpu", nargs="?", default="cortex-m55", choices=BOARDS)
    parser.add_argument("--target", default="cpu", help="or an Ethos-U, which Lowtide's simulator stands in for")
    main(**vars(parser.parse_args()))
