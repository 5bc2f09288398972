"""What the benchmarks run."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from random import Random

import torch
from torch import nn

import lowtide
from lowtide.ir import Graph
from lowtide.ir.serialize import decode_graph
from lowtide.runtime.cpu.payloads import read_cpu_method
from lowtide.targets import FLOAT_PRECISIONS
from tests.support import networks

TUNED = (*networks.CONVOLUTIONAL, "resnet50")
OTHERS = (
    "alexnet", "efficientnet_b0", "inception_v3", "mnasnet0_5", "mobilenet_v3_large", "regnet_x_400mf",
    "regnet_y_400mf", "resnext50_32x4d", "shufflenet_v2_x1_0", "vgg11", "timm:ghostnet_100", "timm:hrnet_w18_small",
    "timm:repvgg_a0", "timm:xception41",
)  # fmt: skip
# No cost or kernel was tuned on these.
UNSEEN = (
    "resnet34", "mnasnet1_0", "regnet_y_800mf", "shufflenet_v2_x1_5", "squeezenet1_0", "timm:cs3darknet_focus_s",
    "timm:dla34", "timm:efficientnet_lite0", "timm:ese_vovnet19b_dw", "timm:lcnet_100", "timm:mobilenetv4_conv_small",
    "timm:resnet26d", "timm:levit_128s", "timm:pit_ti_224", "timm:pvt_v2_b0", "timm:vit_small_patch32_224",
)  # fmt: skip
TRAINED = (
    "timm:resnet18.a1_in1k", "timm:resnet50.a1_in1k", "timm:mobilenetv2_100.ra_in1k", "timm:regnety_002.pycls_in1k",
    "timm:mobilenetv4_conv_small.e2400_r224_in1k",
)  # fmt: skip
BEYOND_CONVOLUTIONS = (
    "convnext_tiny", "swin_t", "maxvit_t", *networks.PRETRAINED, *networks.VIDEO, *networks.SEGMENTATION, "audio",
)  # fmt: skip


@dataclass
class Workload:
    name: str
    make: Callable[[], tuple[nn.Module, tuple[torch.Tensor, ...]]]

    @cached_property
    def built(self) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
        return self.make()

    @cached_property
    def exported(self) -> torch.export.ExportedProgram:
        return torch.export.export(*self.built)

    def compiled(self, precision: str) -> bytes:
        """For the cpu target. Random weights may be too sensitive to quantize well, which does not matter to speed."""
        quantizing = {"calibration": [self.built[1]], "quantization": lowtide.Quantization(min_snr=None)}
        options = {} if precision in FLOAT_PRECISIONS else quantizing
        return lowtide.compile(self.exported, precision=precision, **options).to_bytes()

    def graph(self, precision: str) -> Graph:
        return decode_graph(read_cpu_method(self.compiled(precision)).payload)

    @property
    def file_stem(self) -> str:
        return re.sub(r"\W+", "_", self.name)


def _trained(name: str, batch: int, size: int | None) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    """On a photograph, since a product that skips zeros takes as long as its data makes it."""
    import skimage.data
    import timm
    from PIL import Image

    model = timm.create_model(name.removeprefix("timm:"), pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config({"img_size": size}, model=model))
    return model, (transform(Image.fromarray(skimage.data.chelsea())).repeat(batch, 1, 1, 1),)


def network(name: str, batch: int = 1, size: int | None = None) -> Workload:
    """A timm name with a tag, as in `timm:resnet50.a1_in1k`, has those weights."""
    make = _trained if name.startswith("timm:") and "." in name else networks.network
    details = [f"batch {batch}"] * (batch > 1) + [f"size {size}"] * bool(size)
    return Workload(", ".join([name, *details]), partial(make, name, batch, size))


class Mean(nn.Module):
    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(self.axes)


def pool(layer: str, *shape: int) -> Workload:
    def make() -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
        return eval(layer, {**vars(nn), "Mean": Mean}), (torch.randn(shape),)

    return Workload(f"{layer} on {'x'.join(map(str, shape))}", make)


def common_pools() -> list[Workload]:
    """Layers of well-known networks."""
    return [
        pool("MaxPool2d(3, 2, 1)", 1, 64, 112, 112),
        pool("MaxPool2d(2)", 1, 6, 28, 28),
        pool("MaxPool2d(2)", 1, 64, 224, 224),
        pool("MaxPool2d(3, 2, ceil_mode=True)", 8, 128, 55, 55),
        pool("MaxPool2d(3, 1, 1)", 1, 480, 14, 14),
        pool("MaxPool2d(13, 1, 6)", 1, 512, 20, 20),
        pool("MaxPool2d(2, return_indices=True)", 1, 64, 96, 96),
        pool("AvgPool2d(3, 1, 1)", 1, 192, 35, 35),
        pool("AvgPool2d(2)", 4, 128, 56, 56),
        pool("AdaptiveAvgPool2d(1)", 1, 1280, 7, 7),
        pool("AdaptiveAvgPool2d(6)", 1, 512, 60, 47),
        pool("AdaptiveMaxPool2d(7)", 2, 256, 38, 50),
        pool("MaxPool3d(3, 2, 1)", 1, 32, 16, 56, 56),
        pool("AvgPool3d(2)", 1, 64, 8, 28, 28),
        pool("MaxPool1d(4)", 1, 64, 16000),
        pool("AvgPool1d(5, 2, 2)", 2, 128, 999),
        pool("Mean(2, 3)", 8, 96, 56, 56),
        pool("Mean(1)", 1, 197, 768),
    ]


def _random_layer(random: Random, axes: int, shortest: int) -> str:
    size = min(random.choice([2, 2, 3, 3, 3, 4, 5, 7, 9, 16] if axes < 3 else [2, 3]), shortest)
    window = f"{size}, {random.choice([1, 2, 2, size])}, {random.choice([0, size // 2])}"
    ceil_mode = ", ceil_mode=True" * (random.random() < 0.25)
    bins = random.randint(1, min(shortest, 12))
    reduced = sorted(random.sample(range(1, axes + 2), random.randint(1, axes)))
    return random.choice(
        [
            *[f"MaxPool{axes}d({window}{ceil_mode})"] * 3,
            f"MaxPool{axes}d({window}, dilation=2)" if 2 * size <= shortest else f"MaxPool{axes}d({size})",
            f"MaxPool{axes}d({window}, return_indices=True)",
            *[f"AvgPool{axes}d({window}{ceil_mode})"] * 2,
            f"AvgPool{axes}d({window}, count_include_pad=False)",
            f"LPPool{axes}d(2, {size})",
            f"AdaptiveAvgPool{axes}d({bins})",
            f"AdaptiveMaxPool{axes}d({bins})",
            *[f"Mean({', '.join(map(str, reduced))})"] * 2,
        ]
    )


def random_pools(count: int, seed: int) -> list[Workload]:
    """Every kind, 1-d to 3-d, at batch 1 to 8, from 6x28x28 to 64x224x224 elements."""
    random, result = Random(seed), []
    while len(result) < count:
        axes = random.choice([1, 2, 2, 2, 3])
        lengths = [int(2 ** random.uniform(*{1: (6, 14), 2: (2.9, 7.8), 3: (2.4, 6)}[axes])) for _ in range(axes)]
        shape = (random.choice([1, 1, 1, 2, 4, 8]), int(2 ** random.uniform(1.6, 9)), *lengths)
        if 6 * 28 * 28 <= torch.Size(shape).numel() <= 64 * 224 * 224:
            result.append(pool(_random_layer(random, axes, min(lengths)), *shape))
    return result
