"""Small programs whose reports have something to say."""

from collections import OrderedDict
from functools import cache

import torch
from support.stock import Function
from torch import nn

import lowtide
from lowtide.report import Report


class Stack(nn.Module):
    def __init__(self, count, parts):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(OrderedDict(parts())) for _ in range(count)))

    def forward(self, x):
        return self.blocks(x)


@cache
def fallen_back():
    """Each of its blocks has a rewrite and a fallback."""

    def parts():
        return {"pool": nn.AvgPool2d(3, 1, 1), "sums": Function(lambda x: x.cumsum(1)), "conv": nn.Conv2d(2, 2, 1)}

    return lowtide.compile(Stack(12, parts).eval(), (torch.randn(1, 2, 6, 6),), "xnnpack")


@cache
def ruined():
    """In the second block, one channel that nothing reads is so loud that the others round to nothing."""
    torch.manual_seed(0)
    model = Stack(14, lambda: {"loud": nn.Conv2d(16, 16, 1), "quiet": nn.Conv2d(16, 16, 1, bias=False)}).eval()
    with torch.no_grad():
        for block in model.blocks:
            for layer in block:
                nn.init.orthogonal_(layer.weight)
        model.blocks[1].loud.weight[0] *= 300
        model.blocks[1].quiet.weight[:, 0] = 0
    calibration = [(torch.randn(1, 16, 8, 8),) for _ in range(20)]
    options = lowtide.Quantization(min_snr=None, repair=False)
    return lowtide.compile(model, calibration[0], "cpu", "int8", calibration, quantization=options)


def edited(report, change):
    """With a change to each layer."""
    data = report.to_dict()
    return Report(data | {"layers": list(map(change, data["layers"]))})
