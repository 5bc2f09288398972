"""Operators that sum products."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir.dims import static, upper_bound
from lowtide.ir.ops.base import Op, Order, inverse, reorder
from lowtide.ir.types import BFLOAT16, FLOAT32, TensorType
from lowtide.ir.windows import Sliding

ROW_STEPS = 255


def channels_last_order(rank: int) -> Order:
    """The transpose from N, C, spatial... to N, spatial..., C."""
    return (0, *range(2, rank), 1)


def row_steps(values: np.ndarray) -> np.ndarray:
    """Of rows that are rounded over their own ranges."""
    spans = values.max(-1, keepdims=True, initial=0) - values.min(-1, keepdims=True, initial=0)
    return np.asarray(np.maximum(spans / ROW_STEPS, np.finfo(values.dtype).tiny))


def _require_operands(op: Op, x: TensorType, weight: TensorType, bias: TensorType | None) -> None:
    """A float32 `x` may have a bfloat16 weight. It may then be rounded to bfloat16 too; the sums stay in float32."""
    is_mixed = (x.dtype, weight.dtype) == (FLOAT32, BFLOAT16)
    op.require_float(x, x if is_mixed else weight, bias or x)


@dataclass(frozen=True)
class Conv(Op, name="conv"):
    """Convolution of `x` with `weight` and an optional `bias`, with a window per spatial axis and zero padding.

    `x` is N, C, spatial... and `weight` is O, C / groups, spatial.... With `channels_last`, both have C last.
    """

    windows: tuple[Sliding, ...]
    groups: int = 1
    channels_last: bool = False

    @property
    def channel_axis(self) -> int:
        return len(self.windows) + 1 if self.channels_last else 1

    @property
    def spatial_axes(self) -> Order:
        return self._to_channels_first[2:]

    @property
    def _to_channels_first(self) -> Order:
        rank = len(self.windows) + 2
        return inverse(channels_last_order(rank)) if self.channels_last else tuple(range(rank))

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        _require_operands(self, x, weight, bias)
        ranks_match = self.windows and x.rank == weight.rank == len(self.windows) + 2
        self.require(ranks_match, "{} windows do not suit {} and {}", len(self.windows), x, weight)
        batch, channels, *lengths = reorder(x.shape, self._to_channels_first)
        outputs, group_channels, *kernel = reorder(weight.shape, self._to_channels_first)
        fits = self.groups > 0 and channels == group_channels * self.groups and outputs % self.groups == 0
        self.require(fits and 0 not in weight.shape, "weight {} in {} groups does not suit {}", weight, self.groups, x)
        self.require(kernel == [window.size for window in self.windows], "the windows do not suit {}", weight)
        self.require(bias is None or bias.shape == (outputs,), "bias {} does not suit {}", bias, weight)
        sizes = [window.output_size(length) for window, length in zip(self.windows, lengths, strict=True)]
        self.require(all(upper_bound(size) > 0 for size in sizes + lengths), "the windows leave no output from {}", x)
        return x.with_shape(reorder((batch, outputs, *sizes), inverse(self._to_channels_first)))

    def evaluate(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        x, weight = x.transpose(self._to_channels_first), weight.transpose(self._to_channels_first)
        sizes = [static(window.output_size(length)) for window, length in zip(self.windows, x.shape[2:], strict=True)]
        padded = np.pad(x, [(0, 0), (0, 0), *(window.pad for window in self.windows)])
        depth = weight.shape[1]
        total = np.zeros((len(x), self.groups, len(weight) // self.groups, math.prod(sizes)), x.dtype)
        for taps in itertools.product(*(range(window.size) for window in self.windows)):
            cells = [
                slice(tap * window.dilation, tap * window.dilation + (size - 1) * window.stride + 1, window.stride)
                for tap, window, size in zip(taps, self.windows, sizes, strict=True)
            ]
            patch = padded[(..., *cells)].reshape(len(x), self.groups, depth, total.shape[-1])
            total += np.ascontiguousarray(weight[(..., *taps)]).reshape(self.groups, -1, depth) @ patch
        if bias is not None:
            total += bias.reshape(self.groups, -1, 1)
        return total.reshape(len(x), len(weight), *sizes).transpose(inverse(self._to_channels_first))

    def permuted(self, order: Order) -> Op | None:
        flip = self._to_channels_first if self.channels_last else channels_last_order(len(order))
        return replace(self, channels_last=not self.channels_last) if order == flip else None


@dataclass(frozen=True)
class Linear(Op, name="linear"):
    """`x @ weight.T + bias` over the last axis of `x`. `weight` is outputs by inputs, and `bias` is optional.

    With `rounds_rows`, each row of `x` is first rounded to 256 even steps over its own range, as it comes. That is
    dynamic quantization, and implementations differ in where they put the steps.
    """

    rounds_rows: bool = False

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        _require_operands(self, x, weight, bias)
        self.require(weight.rank == 2 and x.shape[-1:] == weight.shape[1:], "weight {} does not suit {}", weight, x)
        self.require(bias is None or bias.shape == weight.shape[:1], "bias {} does not suit {}", bias, weight)
        return x.with_shape((*x.shape[:-1], weight.shape[0]))

    def evaluate(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        if self.rounds_rows:
            step = row_steps(x)
            x = np.rint(x / step) * step
        return x @ weight.T if bias is None else x @ weight.T + bias


@dataclass(frozen=True)
class MatMul(Op, name="matmul"):
    """Matrix product over the last two axes. The operands have one rank, and their leading axes broadcast."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        self.require_float(a, b)
        self.require(a.rank == b.rank >= 2 and a.shape[-1] == b.shape[-2], "cannot multiply {} by {}", a, b)
        return a.with_shape((*self.broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a @ b
