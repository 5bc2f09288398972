"""Models that XNNPACK cannot run whole: the host calls and the time of Lowtide's file and of ExecuTorch's own."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
import typer
from torch import nn
from torch.export import Dim

import lowtide
from benchmarks.executorch_export import export_with_executorch
from benchmarks.peers import FOLDER
from benchmarks.timing import alternate, least_cpu_times
from lowtide.runtime.cores import available_cores
from tests.support import networks
from tests.support.decoders import with_static_cache

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Model(NamedTuple):
    module: nn.Module
    inputs: dict[str, torch.Tensor]
    dynamic_shapes: dict[str, dict[int, Any]] | None = None

    @torch.no_grad()
    def exported(self) -> torch.export.ExportedProgram:
        is_strict = "cache_position" in self.inputs  # or ExecuTorch's compiler fails on the cache
        return torch.export.export(self.module, (), self.inputs, dynamic_shapes=self.dynamic_shapes, strict=is_strict)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.join = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for down in self.down[:-1]:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for up, join in zip(self.up, self.join, strict=True):
            x = join(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


class Warp(nn.Module):
    """Predicts a flow at a quarter of the size, and moves the image along it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.flow = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 2, 3, 2, 1), nn.Tanh())
        self.register_buffer("grid", F.affine_grid(torch.eye(2, 3)[None], [1, 3, size, size], align_corners=False))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        flow = F.interpolate(self.flow(x), scale_factor=4, mode="bilinear").permute(0, 2, 3, 1)
        return F.grid_sample(x, self.grid + flow / 8, align_corners=False)


def _text_encoder(batch: int) -> Model:
    module, (tokens, mask) = networks.network(MINILM, batch)
    axes = {1: Dim("length", max=256)} | ({0: Dim("batch", max=8)} if batch > 1 else {})
    return Model(module, {"input_ids": tokens, "attention_mask": mask}, {"input_ids": axes, "attention_mask": axes})


def _any_image(name: str) -> Model:
    module = UNet().eval() if name == "U-Net" else networks.network(name)[0]
    module = Results(module, "out").eval() if name in networks.SEGMENTATION else module
    axes = {axis: 32 * Dim(side, min=2, max=12) for axis, side in ((2, "rows"), (3, "columns"))}
    return Model(module, {"x": torch.randn(1, 3, 192, 224)}, {"x": axes})


def _enlarger(layer: nn.Module, channels: int = 16) -> Model:
    """`layer` takes so many channels, and gives 16."""
    convolutions = [nn.Conv2d(*widths, 3, padding=1) for widths in ((3, 32), (32, channels), (16, 3))]
    module = nn.Sequential(convolutions[0], nn.ReLU(), convolutions[1], layer, convolutions[2]).eval()
    axes = {axis: 2 * Dim(side, min=8, max=96) for axis, side in ((2, "rows"), (3, "columns"))}
    return Model(module, {"input": torch.randn(1, 3, 96, 112)}, {"input": axes})


def _decoder(tokens: int) -> Model:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    module = with_static_cache(512, num_hidden_layers=4, vocab_size=8192, **sizes)
    inputs = {"input_ids": torch.randint(8192, (1, tokens)), "cache_position": torch.arange(tokens)}
    length = Dim("length", max=128)
    return Model(module, inputs, {"input_ids": {1: length}, "cache_position": {0: length}} if tokens > 1 else None)


class Results(nn.Module):
    """Some of a model's results, as plain tensors."""

    def __init__(self, model: nn.Module, *fields: str) -> None:
        super().__init__()
        self.model, self.fields = model, fields

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        results = self.model(x)
        return [results[field] for field in self.fields]


def _speech_encoder() -> Model:
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").get_encoder()
    return Model(Results(encoder, "last_hidden_state").eval(), {"x": torch.randn(1, 80, 3000) / 2})


def _detector() -> Model:
    detector = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Model(Results(detector, "logits", "pred_boxes").eval(), {"x": torch.randn(1, 3, 320, 416)})


MODELS: dict[str, Callable[[], Model]] = {
    "MiniLM, any length": partial(_text_encoder, 1),
    "MiniLM, any batch and length": partial(_text_encoder, 2),
    "MobileNetV3, any size": partial(_any_image, "mobilenet_v3_small"),
    "ResNet-18, any size": partial(_any_image, "resnet18"),
    "LR-ASPP, any size": partial(_any_image, "lraspp_mobilenet_v3_large"),
    "U-Net, any size": partial(_any_image, "U-Net"),
    "Pixel shuffle, any size": lambda: _enlarger(nn.PixelShuffle(2), 64),
    "Nearest-exact by 2, any size": lambda: _enlarger(nn.Upsample(scale_factor=2, mode="nearest-exact")),
    "Nearest-exact by 1.5, any size": lambda: _enlarger(nn.Upsample(scale_factor=1.5, mode="nearest-exact")),
    "Bicubic, any size": lambda: _enlarger(nn.Upsample(scale_factor=2, mode="bicubic")),
    "Warp": lambda: Model(Warp(256).eval(), {"x": torch.randn(1, 3, 256, 256)}),
    "Llama, any length": partial(_decoder, 32),
    "Llama, one token": partial(_decoder, 1),
    "Whisper-tiny's encoder": _speech_encoder,
    "DETR": _detector,
}


def host_calls(file: bytes) -> int:
    """Kernels that compute or copy. Arithmetic on sizes, and views that move no data, are left out."""
    from executorch.exir._serialize._program import deserialize_pte_binary

    (plan,) = deserialize_pte_binary(file).program.execution_plan
    calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
    names = [plan.operators[call.op_index].name for call in calls if hasattr(call, "op_index")]
    return sum(not name.startswith(("executorch_prim::", "aten::sym_")) for name in names)


def _files(name: str, model: Model) -> list[bytes]:
    """ExecuTorch's is kept, since it is slow to make."""
    exported = model.exported()
    ours = lowtide.compile(exported, target="xnnpack").to_bytes()
    path = FOLDER / (re.sub(r"\W+", "_", name) + ".pte")
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        path.write_bytes(export_with_executorch(exported))
    return [ours, path.read_bytes()]


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Parts of the models' names.")] = None,
    threads: int = available_cores(),
    rounds: int = 7,
) -> None:
    """Print a table of host calls, and of milliseconds for one call. One thread is timed by its processor time."""
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    warnings.simplefilter("ignore")
    portable_lib._unsafe_reset_threadpool(threads)
    print("| Model | Host calls | ExecuTorch's | Time | ExecuTorch's | Speed-up |\n|---|--:|--:|--:|--:|--:|")
    for name in (name for name in MODELS if not names or any(part in name for part in names)):
        torch.manual_seed(0)
        model = MODELS[name]()
        files, inputs = _files(name, model), list(model.inputs.values())
        programs = list(map(Runtime.get().load_program, files))
        ours, theirs = (partial(program.load_method("forward").execute, inputs) for program in programs)
        for result, expected in zip(ours(), theirs(), strict=True):
            torch.testing.assert_close(result, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
        engines = {"ours": ours, "theirs": theirs}
        times = least_cpu_times(engines, rounds) if threads == 1 else alternate(engines, rounds, 0.15)
        cells = [*map(str, map(host_calls, files)), *(f"{seconds * 1e3:.3g}" for seconds in times.values())]
        print(f"| {name} | {' | '.join(cells)} | {times['theirs'] / times['ours']:.2f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
