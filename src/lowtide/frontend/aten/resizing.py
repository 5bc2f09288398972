"""Interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch

from lowtide.frontend.aten.operands import fixed
from lowtide.frontend.aten.products import matmul
from lowtide.frontend.aten.table import Declined, imports
from lowtide.frontend.tensors import to_numpy
from lowtide.ir import Node, Sampling, TensorType, build, ops

Mode = Literal["nearest", "nearest_exact", "linear", "linear_corners"]


def _factors(scales: Sequence[Any]) -> list[float | None]:
    """The scale factors, which arrive as one list or as an argument per axis. Where given, they set the step."""
    factors = scales[0] if scales and isinstance(scales[0], list) else scales
    if any(isinstance(factor, Node) for factor in factors):
        raise Declined
    return [*factors, None, None, None]


def resize(mode: Mode, x: Node, _: Any, *scales: Any, result: TensorType) -> Node:
    samplings: list[Sampling | None] = [None, None]
    for length, outputs, factor in zip(x.shape[2:], result.shape[2:], _factors(scales), strict=False):
        step = 1 / factor if factor and factor % 1 and mode != "linear_corners" else None
        is_copy = outputs == length and (step is None or mode == "linear")
        samplings.append(None if is_copy else Sampling(outputs, mode, step))
    return build.apply(ops.Resize(tuple(samplings)), x) if any(samplings) else x


for _count in (1, 2, 3):
    imports(f"upsample_nearest{_count}d")(partial(resize, "nearest"))
    imports(f"_upsample_nearest_exact{_count}d")(partial(resize, "nearest_exact"))


@imports("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
def resize_linear(x: Node, sizes: Any, align_corners: bool, *scales: Any, result: TensorType) -> Node:
    if not x.type.real.is_float:
        raise Declined
    return resize("linear_corners" if align_corners else "linear", x, sizes, *scales, result=result)


def resize_filtered(name: str, x: Node, _: Any, align_corners: bool, *scales: Any, result: TensorType) -> Node:
    """Wider filters, as a matrix for each axis. Resizing an identity matrix's rows gives that matrix."""
    if not x.type.real.is_float:
        raise Declined
    matrices = []
    for length, outputs, factor in zip(x.shape[2:], result.shape[2:], _factors(scales), strict=False):
        identity = torch.eye(fixed(length, "this kind of resizing"))[None, :, None, :]
        sizes = [1, fixed(outputs, "this kind of resizing")]
        resized = getattr(torch.ops.aten, name).default(identity, sizes, align_corners, None, factor)
        matrices.append(build.constant(to_numpy(resized[0, :, 0]), result.dtype))
    return matmul(build.transpose(matrices[0], (1, 0)), matmul(x, matrices[1]))


for _name in ("upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"):
    imports(_name)(partial(resize_filtered, _name))
