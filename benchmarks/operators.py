"""Times the operators around a network, such as sorting and spectrograms, on `cpu` and in PyTorch, on one thread.

python -m benchmarks.operators [PATTERN]

Each time is the least CPU time of several short runs, which alternate between the two. Inputs change from call to
call, or the processor would learn the branches of a sort.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from itertools import cycle, starmap
from typing import Any

import torch
from torch import randn
from torch.nn import functional
from torchvision.ops import batched_nms, nms, roi_align

import lowtide
from benchmarks.timing import least_cpu_times

DRAWS = 8


class Function(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def boxes(count: int, extent: float) -> torch.Tensor:
    corners = torch.rand(count, 2) * extent * 0.7
    return torch.cat([corners, corners + torch.rand(count, 2) * extent * 0.3], 1)


def workloads() -> dict[str, tuple[Any, ...]]:
    window, ids = torch.hann_window(400), torch.randint(1000, (4096,))
    return {
        "topk 50 of 50,257": (lambda x: x.topk(50), randn(1, 50257)),
        "topk 300 of 8,400": (lambda x: x.topk(300), randn(1, 8400)),
        "topk 300 of 672,000": (lambda x: x.topk(300), randn(1, 672000)),
        "topk 8 of 64, 512 rows": (lambda x: x.topk(8), randn(512, 64)),
        "sort 50,257": (lambda x: x.sort(descending=True), randn(1, 50257)),
        "sort 100, 512 rows": (lambda x: x.sort(), randn(512, 100)),
        "median of 9, 65,536 rows": (lambda x: x.median(1)[0], randn(65536, 9)),
        "bucketize 100,000 in 256": (torch.bucketize, randn(100000), randn(256).sort()[0]),
        "cumsum 50,257": (lambda x: x.cumsum(1), randn(1, 50257)),
        "cumsum down 512 x 512": (lambda x: x.cumsum(0), randn(512, 512)),
        "logcumsumexp 64 x 1,024": (lambda x: x.logcumsumexp(1), randn(64, 1024)),
        "index_add 4,096 rows of 128": (lambda x, i, y: x.index_add(0, i, y), randn(1000, 128), ids, randn(4096, 128)),
        "embedding_bag 4,096 rows": (functional.embedding_bag, ids, randn(1000, 128), torch.arange(0, 4096, 32)),
        "fold 3 x 3, 32 x 56 x 56": (lambda x: functional.fold(x, 56, 3, padding=1), randn(1, 288, 3136)),
        "sin 100,000": (torch.sin, randn(100000) * 1000),
        "atan2 100,000": (torch.atan2, randn(100000), randn(100000)),
        "spectrogram of 30 s": (lambda x: x.stft(400, 160, 400, window, return_complex=True).abs() ** 2, randn(480000)),
        "rfft 1,024, 256 rows": (torch.fft.rfft, randn(256, 1024)),
        "rfft 65,536": (torch.fft.rfft, randn(65536)),
        "rfft 10,007": (torch.fft.rfft, randn(10007)),
        "rfft2 64 x 56 x 56": (torch.fft.rfft2, randn(64, 56, 56)),
        "nonzero of 8,400": (lambda x: (x > 1).nonzero(), randn(8400)),
        "nonzero of 100,000": (lambda x: (x > 1).nonzero(), randn(100000)),
        "nms of 1,000": (lambda x, s: nms(x, s, 0.5), boxes(1000, 640), randn(1000)),
        "batched_nms of 4,096": (lambda x, s, i: batched_nms(x, s, i % 80, 0.5), boxes(4096, 640), randn(4096), ids),
        "roi_align 100 x 256": (lambda x, r: roi_align(x, [r], 7, 1.0, 2), randn(1, 256, 50, 50), boxes(100, 50)),
    }


def main(pattern: str = "") -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Work | Lowtide, us | PyTorch, us |\n|---|---|---|")
    draws = [workloads() for _ in range(DRAWS)]
    for name, (function, *example) in draws[0].items():
        if re.search(pattern, name):
            model = lowtide.load(lowtide.compile(Function(function), tuple(example)).to_bytes(), threads=1)
            tensors = [draw[name][1:] for draw in draws]
            arrays = [[x.numpy() for x in inputs] for inputs in tensors]
            calls = {"ours": starmap(model, cycle(arrays)), "theirs": starmap(function, cycle(tensors))}
            ours, theirs = least_cpu_times({key: call.__next__ for key, call in calls.items()}).values()
            print(f"| {name} | {ours * 1e6:,.0f} | {theirs * 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
