"""The IR's float32 operators in PyTorch, as far as they have gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lowtide.ir import Sliding, Window, ops
from lowtide.ir.ops.base import checked_indices
from lowtide.ir.ops.products import ROW_STEPS

_SAME_NAME = (
    *("sigmoid", "tanh", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "erf", "sin", "cos", "abs", "neg"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2"),
    *("add", "sub", "mul", "div", "pow", "maximum", "minimum"),
)
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    **{name: getattr(functional, name) for name in ("silu", "hardsigmoid", "hardswish", "gelu", "softplus", "mish")},
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "prelu": lambda x, slope: torch.where(x > 0, x, x * slope),
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}


def differentiable(op: ops.Op, operands: Sequence[Any]) -> Tensor | None:
    """The result, or None for an op without a gradient. Only the float32 operands are tensors; the rest are arrays."""
    if isinstance(op, ops.Where):
        return torch.where(_copied(operands[0]), *operands[1:])
    if not operands or not isinstance(x := operands[0], Tensor):
        return None
    match op:
        case ops.Unary(function) | ops.Binary(function) if function in _FUNCTIONS:
            return _FUNCTIONS[function](*operands)
        case ops.Unary("leaky_relu" | "elu" as function, alpha):
            return functional.elu(x, alpha) if function == "elu" else functional.leaky_relu(x, alpha)
        case ops.Clamp(low, high):
            return x.clamp(low, high)
        case ops.Cast():
            return x
        case ops.Movement():
            return _moved(op, x, operands)
        case ops.Conv(windows, groups, False) if len(windows) <= 3 and x.numel():
            return _convolved(windows, groups, *operands)
        case ops.Linear(rounds_rows) if isinstance(operands[1], Tensor):  # weights to be packed may be bfloat16
            return functional.linear(_rows_rounded(x) if rounds_rows and x.numel() else x, *operands[1:])
        case ops.MatMul():
            return x @ operands[1]
    return _along_axes(op, x)


def _rows_rounded(x: Tensor) -> Tensor:
    """The gradient passes through."""
    low, high = x.detach().aminmax(dim=-1, keepdim=True)
    step = ((high.clamp(min=0) - low.clamp(max=0)) / ROW_STEPS).clamp(min=torch.finfo(x.dtype).tiny)
    result = x.clone()
    result.detach().div_(step).round_().mul_(step)
    return result


def _copied(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(array))


def _padded(x: Tensor, pads: Sequence[tuple[Any, Any]], value: float = 0.0) -> Tensor:
    """`pads` are for the last axes."""
    return functional.pad(x, [pad for pair in reversed(pads) for pad in pair], value=value)


def _moved(op: ops.Movement, x: Tensor, operands: Sequence[Any]) -> Tensor | None:
    fields: Any = op  # whose sizes are numbers by now
    match op:
        case ops.Reshape():
            return x.reshape(fields.shape)
        case ops.Transpose(order):
            return x.permute(order)
        case ops.Slice():
            for axis, (start, size, step) in enumerate(zip(fields.starts, fields.sizes, op.steps, strict=True)):
                cells = torch.from_numpy(start + step * np.arange(size))
                x = x.narrow(axis, start, size) if step == 1 and size else x.index_select(axis, cells)
            return x
        case ops.Pad(pads, value):
            return _padded(x, pads, value)
        case ops.Concat(axis):
            return torch.cat(list(operands), axis)
        case ops.Broadcast():
            return x.expand(fields.shape)
        case ops.Take(axis):
            return x.index_select(axis, _copied(checked_indices(operands[1], x.shape[axis])))
        case ops.Gather(axis):
            return x.gather(axis, _copied(checked_indices(operands[1], x.shape[axis])).long())
        case ops.Scatter(axis):
            zeros = x.new_zeros(ops.replaced(x.shape, axis, fields.size))
            return zeros.scatter(axis, _copied(checked_indices(operands[1], fields.size)).long(), x)
    return None


def _convolved(
    windows: Sequence[Sliding], groups: int, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    pads = [min(window.pad) for window in windows]
    if any(before != after for before, after in (window.pad for window in windows)):
        x, pads = _padded(x, [window.pad for window in windows]), [0] * len(windows)
    strides, dilations = [window.stride for window in windows], [window.dilation for window in windows]
    return torch.convolution(x, weight, bias, strides, pads, dilations, False, [0] * len(windows), groups)


def _along_axes(op: ops.Op, x: Tensor) -> Tensor | None:
    match op:
        case ops.Reduce("prod", axes):
            for axis in axes:
                x = x.prod(axis, keepdim=True)
            return x
        case ops.Reduce(kind, axes):
            return _REDUCTIONS[kind](x, axes, keepdim=True)
        case ops.Softmax(axis, log, masked):
            result = x.log_softmax(axis) if log else x.softmax(axis)
            return result.masked_fill(x.isneginf().all(axis, keepdim=True), 0) if masked else result
        case ops.Normalize(axes, epsilon):
            centred = x - x.mean(axes, keepdim=True)
            return centred * (centred.square().mean(axes, keepdim=True) + epsilon).rsqrt()
        case ops.Pool(_, windows, divisor):
            for axis, window in enumerate(windows):
                x = _pooled(op, window, x.movedim(axis, -1)).movedim(-1, axis) if window else x
            return x / divisor if divisor else x
        case ops.Resize(samplings):
            for axis, sampling in enumerate(samplings):
                if sampling:
                    low, high, weight = sampling.sources(x.shape[axis])
                    near, far = (x.index_select(axis, _copied(cells)) for cells in (low, high))
                    x = near if op.selects else near.lerp(far, _copied(ops.along(weight, axis, x.ndim)))
            return x
    return None


def _pooled(op: ops.Pool, window: Window, x: Tensor) -> Tensor:
    """Along the last axis."""
    length, neutral = x.shape[-1], -math.inf if op.selects else 0.0
    if isinstance(window, Sliding):
        cells = _padded(x, [window.pad], neutral).unfold(-1, window.span, window.stride)[..., :: window.dilation]
    else:
        first, count = window.cells(length)
        taps = np.arange(count.max())
        cells = x[..., _copied(np.minimum(first[:, None] + taps, length - 1))]
        cells = cells.masked_fill(_copied(taps >= count[:, None]), neutral)
    if op.selects:
        return cells.amax(-1)
    return cells.sum(-1) if op.divisor else cells.sum(-1) / _copied(window.divisors(length))
