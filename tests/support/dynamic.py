"""Small models with dynamic axes, and calls that take each axis up and down between its bounds."""

import math
import random
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from support.stock import Function
from torch import nn
from torch.export import Dim

import lowtide
from lowtide import compiler

BOUNDS = {"b": (1, 3), "n": (1, 19), "m": (1, 7), "h": (8, 21), "w": (8, 18), "y": (1, 9), "x": (1, 11)}
IMAGE, TOKENS = ("b", 4, "h", "w"), ("b", "n", 16)


class Case(NamedTuple):
    make: Callable
    shapes: tuple  # a letter of `BOUNDS` is a dynamic size, and a digit before it is a factor


class Attention(nn.Module):
    """Its mask hides some rows wholly."""

    def __init__(self, masked):
        super().__init__()
        self.norm, self.mix, self.out, self.masked = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16), masked

    def forward(self, x):
        heads = [part.unflatten(2, (4, 4)).transpose(1, 2) for part in self.mix(self.norm(x)).chunk(3, -1)]
        mask = (x[:, None, :, :1] > -0.5) & (x[:, None, None, :, 1] > -0.5) if self.masked else None
        mixed = F.scaled_dot_product_attention(*heads, attn_mask=mask, is_causal=not self.masked)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gate = nn.Conv2d(4, 8, 3, 2, 1), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        x = F.silu(self.conv(x))
        return x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()


class ChannelsLastBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 5, padding=2, groups=4)
        self.mix = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 4))

    def forward(self, x):
        return x + self.mix(self.conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _function(function, *shapes):
    return Case(lambda: Function(function), shapes)


def _layers(make, shape=IMAGE):
    return Case(lambda: nn.Sequential(*make()), (shape,))


def _resize(shape=("b", 4, "h", "w"), **options):
    return _function(lambda x: F.interpolate(x * 2, **options), shape)


def _hidden_rows(scores):
    return torch.where(scores > 0, scores, -math.inf)


def _by_way_of_rows(x):
    """No delegate has float64, and what comes back has lost the batch and the length."""
    rows = (x * 2).flatten(0, 1).double().sin().float()
    return (rows + 1).view(x.shape).transpose(0, 1).exp(), rows.double()[x.shape[1] - 1]


CASES = {
    "classifier": _layers(
        lambda: [
            nn.Conv2d(4, 8, 3, 2, 1),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(8, 8, 3, 1, 1, groups=8),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(8, 5),
        ]
    ),
    "tiny images": _layers(
        lambda: [nn.Conv2d(4, 8, 3, 1, 1), nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1, count_include_pad=False)],
        (1, 4, "y", "x"),
    ),
    "pools": _layers(lambda: [nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(3, 1, 1), nn.AvgPool2d(2)]),
    "padded layer": _layers(
        lambda: [
            nn.ConstantPad2d((1, 2, 0, 3), 0.5),
            nn.Conv2d(4, 4, (1, 3), dilation=2),
            nn.BatchNorm2d(4),
            nn.PReLU(4),
        ]
    ),
    "excitation": Case(Excited, (IMAGE,)),
    "channels-last block": Case(ChannelsLastBlock, (IMAGE,)),
    "sound": _layers(
        lambda: [nn.Conv1d(4, 8, 3, 2), nn.GELU(), nn.Conv1d(8, 8, 3, padding=1), nn.MaxPool1d(2)], ("b", 4, "h")
    ),
    "means": _function(
        lambda x: (x.mean(1), x.mean(2), x.mean(3), x.mean((0, 2)), x.mean((1, 2, 3)), x.mean((0, 1))), IMAGE
    ),
    "means of a matrix": _function(lambda x: (x.mean(0), x.mean(1), x.mean()), ("n", "m")),
    "means of one image": _function(lambda x: (x.mean(1), x.mean(2), x.mean(3), x.mean((1, 3))), (1, 4, "y", "x")),
    "axes of size 1": _function(
        lambda x: (x[:, None] + 1, x[None, ..., None] * 2, x[:, :, :1].squeeze(2).exp()), TOKENS
    ),
    "slices and joins": _function(
        lambda x: (torch.cat([x[:, :, 3:], x[:, :, :7]], 2), x[:, 1:3, 2:5], x.transpose(1, 3)), IMAGE
    ),
    "first cells": _function(lambda x: x[:, :5] + 1, ("b", "h", 3)),
    "softmaxes": _function(lambda x: (x.softmax(1), x.softmax(2), x.log_softmax(1)), IMAGE),
    "instance norm": _layers(lambda: [nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4, affine=True)]),
    "products": _function(lambda a, b: (a @ b.transpose(1, 2)).softmax(-1) @ b, TOKENS, ("b", "m", 16)),
    "causal attention": Case(lambda: Attention(masked=False), ((1, "n", 16),)),
    "masked attention": Case(lambda: Attention(masked=True), ((1, "n", 16),)),
    "batched attention": _layers(lambda: [Attention(masked=True), Attention(masked=False)], TOKENS),
    "additive mask": _function(
        lambda x, y: F.scaled_dot_product_attention(x, x, x, _hidden_rows(y)), TOKENS, ("b", "n", "n")
    ),
    "resize to a fixed size": _resize(size=(7, 12), mode="bilinear"),
    "nearest": _resize(scale_factor=(2, 3)),
    "nearest of a line": _resize((1, 4, "n"), scale_factor=4),
    "nearest to a fixed size": _resize(size=(11, 6)),
    "nearest exact": _resize(size=(13, 9), mode="nearest-exact"),
    "nearest exact by a fraction": _resize(scale_factor=(1.5, 0.7), mode="nearest-exact"),
    "bicubic": _resize(scale_factor=(1.5, 0.7), mode="bicubic"),
    "bicubic with corners": _resize(size=(1, 9), mode="bicubic", align_corners=True),
    "reflections": _function(lambda x: (F.pad(x, (2, 1, 1, 2), "reflect"), x.flip(2, 3)[..., 1::2]), IMAGE),
    "bilinear": _resize(("b", 6, "y", "x"), scale_factor=(4, 3), mode="bilinear"),
    "bilinear by a fraction": _resize(scale_factor=(1.5, 0.7), mode="bilinear"),
    "bilinear with corners": _resize(scale_factor=3, mode="bilinear", align_corners=True),
    "linear": _resize((1, 4, "n"), scale_factor=3, mode="linear"),
    "linear by a fraction": _resize((1, 4, "h"), scale_factor=1.25, mode="linear"),
    "resize like another": _function(
        lambda x, y: F.interpolate(x, y.shape[2:], mode="bilinear") + y, ("b", 4, "y", "x"), IMAGE
    ),
    "transposed": _layers(
        lambda: [
            nn.ConvTranspose2d(4, 6, 2, 2),
            nn.ReLU(),
            nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2),
            nn.BatchNorm2d(4),
        ]
    ),
    "transposed with dilation": _layers(
        lambda: [nn.ConvTranspose2d(4, 3, (4, 3), (2, 3), (1, 0), dilation=(1, 2), bias=False)]
    ),
    "transposed sound": _layers(lambda: [nn.ConvTranspose1d(4, 3, 8, 4, 2), nn.Tanh()], (1, 4, "n")),
    "warp": _function(lambda x, grid: F.grid_sample(x, grid, align_corners=False), IMAGE, ("b", "y", "x", 2)),
    "group norm": _layers(lambda: [nn.Conv2d(4, 8, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.GroupNorm(1, 8)]),
    "pixel shuffle": _layers(lambda: [nn.Conv2d(4, 8, 1), nn.PixelShuffle(2)]),
    "sums and extremes": _function(lambda x: (x.sum(1), x.amax(1), x.argmax(1), x.log_softmax(1), x.sum(2)), TOKENS),
    "last cells": _function(lambda x: (x[:, :, -1] * 2, x[:, :, :-2] + 1, x[:, :, ::2], x.flip(3)), IMAGE),
    "host in the middle": _function(_by_way_of_rows, TOKENS),
    "one channel": _layers(lambda: [nn.Conv2d(1, 16, (3, 8), (1, 3))], ("b", 1, "h", "w")),
    "transposed, with a lone tap": _layers(lambda: [nn.ConvTranspose1d(4, 6, 5, 3, 1)], ("b", 4, "n")),
    "multiples": _function(
        lambda x: F.interpolate(F.avg_pool2d(x, 2), x.shape[2:], mode="bilinear"), (1, 2, "2y", "4x")
    ),
    "rolls": _function(lambda x: x.roll((-2, 3), (0, 1)), ("n", "m")),
    "positions": _function(lambda x: x + torch.arange(x.shape[1])[:, None] / x.shape[0], TOKENS),
}


def _size(entry, sizes):
    if isinstance(entry, int):
        return entry
    return int(entry[0]) * sizes[entry[1]] if entry[1:] else sizes[entry]


def _inputs(case, sizes):
    return tuple(torch.randn([_size(entry, sizes) for entry in shape]) for shape in case.shapes)


def calls(name):
    """Each bound, growing and shrinking, and sizes that change on one axis alone."""
    choices = random.Random(name)
    low, high = ({letter: pair[end] for letter, pair in BOUNDS.items()} for end in (0, 1))
    middle = {letter: choices.randint(*pair) for letter, pair in BOUNDS.items()}
    letters = dict.fromkeys(size[-1] for shape in CASES[name].shapes for size in shape if isinstance(size, str))
    walk = [middle, low, high, low, *(middle | {letter: end[letter]} for letter in letters for end in (low, high))]
    torch.manual_seed(1)
    return [_inputs(CASES[name], sizes) for sizes in walk]


@cache
def exported(name):
    torch.manual_seed(0)
    case = CASES[name]
    model, dims = case.make().eval(), {letter: Dim(letter, min=low, max=high) for letter, (low, high) in BOUNDS.items()}
    shapes = tuple(
        {axis: _size(it, dims) for axis, it in enumerate(shape) if isinstance(it, str)} for shape in case.shapes
    )
    inputs = _inputs(case, {letter: high for letter, (_, high) in BOUNDS.items()})
    return model, compiler.export(model, inputs, (shapes,) if isinstance(model, Function) else shapes)


def compiled(name, target, **options):
    model, program = exported(name)
    return model, lowtide.compile(program, target=target, **options)
