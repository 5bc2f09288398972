"""Top-1 accuracy of pretrained timm networks in int8, beside NNCF's and ExecuTorch's quantizers."""

from __future__ import annotations

import re
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import timm
import torch
import typer
from PIL import Image, ImageOps

import lowtide
from benchmarks.executorch_export import export_with_executorch
from benchmarks.timing import alternate
from lowtide.runtime.openvino import core
from lowtide.verification.compare import signal_to_noise

NETWORKS = (
    "mobilenetv2_100.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "efficientnet_b0.ra_in1k",
    "resnet18.a1_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
)
_SUFFIXES = (".jpg", ".jpeg", ".png")

Classifier = Callable[[np.ndarray], np.ndarray]


def labelled_images(folder: Path) -> list[tuple[Path, int]]:
    """In a fixed random order. A label is an ImageNet id in the path, or else the place of the image's sub-folder."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    ids = {name: label for label, name in enumerate(timm.data.ImageNetInfo().label_names())}
    folders = sorted({path.parent for path in paths})

    def label(path: Path) -> int:
        named = [name for name in re.findall(r"n\d{8}", str(path.relative_to(folder))) if name in ids]
        if not named and len(folders) == 1:
            raise typer.BadParameter(
                f"{path} has no label: make a sub-folder for each class, or put its id in the name"
            )
        return ids[named[0]] if named else folders.index(path.parent)

    return [(paths[place], label(paths[place])) for place in np.random.default_rng(0).permutation(len(paths))]


def prepared(model: Any, paths: Sequence[Path]) -> list[np.ndarray]:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return [transform(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))[None].numpy() for path in paths]


def _nncf(model: Any, calibration: Sequence[np.ndarray]) -> Classifier:
    """With its mixed preset, and for a transformer its smoothing."""
    runtime = core()
    import nncf
    import openvino

    example = torch.from_numpy(calibration[0])
    converted = openvino.convert_model(model, example_input=example, input=[tuple(example.shape)])
    is_transformer = any("Attention" in type(module).__name__ for module in model.modules())
    quantized = nncf.quantize(
        converted,
        nncf.Dataset(list(calibration)),
        subset_size=len(calibration),
        preset=nncf.QuantizationPreset.MIXED,
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
    )
    compiled = runtime.compile_model(quantized, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda image: compiled(image)[0].copy()


def _executorch(model: Any, calibration: Sequence[np.ndarray]) -> Classifier:
    from executorch.runtime import Runtime

    exported = torch.export.export(model, (torch.from_numpy(calibration[0]),))
    program = Runtime.get().load_program(export_with_executorch(exported, "xnnpack", [(x,) for x in calibration]))
    method = program.load_method("forward")
    return lambda image, held=program: method.execute([torch.from_numpy(image)])[0].numpy().copy()


def _contenders(
    model: Any, calibration: Sequence[np.ndarray], targets: Sequence[str], peers: bool
) -> Iterator[tuple[str, Callable[[], Classifier]]]:
    exported = torch.export.export(model, (torch.from_numpy(calibration[0]),))
    for target in targets:
        yield target, partial(lowtide.compile, exported, None, target, "int8", [(x,) for x in calibration])
    if peers:
        yield "NNCF", partial(_nncf, model, calibration)
        yield "ExecuTorch", partial(_executorch, model, calibration)


def figures_of(logits: np.ndarray, exact: np.ndarray, labels: np.ndarray) -> list[str]:
    """The signal leaves out the logits' mean, which no prediction depends on."""
    answers, mean = logits.argmax(1), exact.mean()
    agreement, snr = (answers == exact.argmax(1)).mean(), signal_to_noise(logits - mean, exact - mean)
    return [f"{(answers == labels).mean():.1%}", f"{agreement:.1%}", f"{snr:.1f}"]


def _slowdown(program: lowtide.Program, model: Any, calibration: Sequence[np.ndarray]) -> str:
    """Against plain int8: in Vela's cycles, or else in time."""
    report, example = program.report.to_dict(), torch.from_numpy(calibration[0])
    options = lowtide.Quantization(repair=False, min_snr=None)
    plain = lowtide.compile(model, (example,), report["target"], "int8", calibration[:8], quantization=options)
    if "cycles" in report["estimates"]:
        return f"{report['estimates']['cycles'] / plain.report.to_dict()['estimates']['cycles']:.2f}"
    seconds = alternate({"repaired": partial(program, calibration[0]), "plain": partial(plain, calibration[0])})
    return f"{seconds['repaired'] / seconds['plain']:.2f}"


def main(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Labelled images.")],
    network: Annotated[list[str] | None, typer.Option(help="Of timm; repeatable.")] = None,
    target: Annotated[list[str] | None, typer.Option(help="By default cpu and xnnpack.")] = None,
    calibration: Annotated[int, typer.Option(min=1, help="Images to calibrate on.")] = 64,
    images: Annotated[int, typer.Option(min=1, help="Other images to judge on, at most.")] = 500,
    peers: bool = True,
    speed: Annotated[bool, typer.Option(help="Measure what the repairs cost, against plain int8.")] = False,
) -> None:
    """Print a table. "Agrees" is the share of images that get the float network's class."""
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    chosen = labelled_images(folder)[: calibration + images]
    if len(chosen) <= calibration:
        raise typer.BadParameter(f"{folder} has {len(chosen)} images, which leaves none to judge on")
    labels = np.array([label for _, label in chosen[calibration:]])
    print(
        "| Network | Quantizer | Top-1 | Agrees | dB | Seconds to compile | Slowdown |\n|---|---|--:|--:|--:|--:|--:|"
    )
    for name in network or NETWORKS:
        model = timm.create_model(name, pretrained=True).eval()
        arrays = prepared(model, [path for path, _ in chosen])
        tests = arrays[calibration:]
        exact = np.concatenate([model(torch.from_numpy(image)).numpy() for image in tests])
        print(f"| {name} | float | {figures_of(exact, exact, labels)[0]} | | | | |", flush=True)
        for label, build in _contenders(model, arrays[:calibration], target or ["cpu", "xnnpack"], peers):
            start = time.perf_counter()
            classify = build()
            seconds = time.perf_counter() - start
            figures = figures_of(np.concatenate(list(map(classify, tests))), exact, labels)
            is_timed = speed and isinstance(classify, lowtide.Program)
            slowdown = _slowdown(classify, model, arrays[:calibration]) if is_timed else ""
            print(f"| | {' | '.join([label, *figures])} | {seconds:.0f} | {slowdown} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
