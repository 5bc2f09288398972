"""Transposed convolutions of a dynamic size. As plain ones, they would need the host to interleave their results."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir import Node, Sliding, TensorType, build, ops
from lowtide.ir.types import FLOAT32

# Where each operator has its stride, padding, output padding, groups and dilation.
_ARGUMENTS = {
    "aten.conv_transpose1d.default": (3, 4, 5, 6, 7),
    "aten.conv_transpose2d.input": (3, 4, 5, 6, 7),
    "aten.convolution.default": (3, 4, 7, 8, 5),
}
_IS_TRANSPOSED = 6  # of `aten.convolution`


@dataclass(frozen=True)
class TransposedConv(ops.Conv):
    """Each cell of a channels-last image adds its window to the result, whose `pad` is cut off and `extra` added."""

    name = "transposed_conv"

    extra: tuple[int, ...] = (0, 0)

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        axes = zip(x.shape[1:3], self.windows, self.extra, strict=True)
        sizes = [length * w.stride + (w.span - w.stride - sum(w.pad) + extra) for length, w, extra in axes]
        return x.with_shape((x.shape[0], *sizes, weight.shape[0]))

    def evaluate(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        for axis, (window, extra) in enumerate(zip(self.windows, self.extra, strict=True), 1):
            cells = np.arange(x.shape[axis]) * window.stride + window.span - 1
            spread = np.zeros(ops.replaced(x.shape, axis, cells[-1] + window.span + extra), x.dtype)
            np.moveaxis(spread, axis, 0)[cells] = np.moveaxis(x, axis, 0)
            x = spread.take(range(window.pad[0], spread.shape[axis] - window.pad[1]), axis)
        plain = ops.Conv(tuple(Sliding(w.size, dilation=w.dilation) for w in self.windows), self.groups, True)
        return plain.evaluate(x, weight[:, ::-1, ::-1], bias)

    def permuted(self, order: ops.Order) -> None:
        return None


def _op_of(call: Node) -> TransposedConv | None:
    if not isinstance(foreign := call.op, ops.Foreign) or foreign.operator not in _ARGUMENTS:
        return None
    x, weight, *bias = call.inputs
    is_transposed = "transpose" in foreign.operator or foreign.arguments[_IS_TRANSPOSED]
    is_dynamic = not all(isinstance(size, int) for size in x.shape[2:])
    is_layer = all(part.is_constant for part in (weight, *bias)) and all(y.dtype == FLOAT32 for y in call.inputs)
    if not (is_transposed and is_dynamic and is_layer and x.rank == weight.rank in (3, 4)):
        return None
    stride, pad, extra, groups, dilation = (
        np.resize(np.array(foreign.arguments[place]), x.rank - 2).tolist() for place in _ARGUMENTS[foreign.operator]
    )
    windows = map(Sliding, weight.type.sizes[2:], stride, dilation, zip(pad, pad, strict=True))
    op = TransposedConv((Sliding(1), *windows)[-2:], groups[0], True)
    return replace(op, extra=(0, *extra)[-2:]) if np.less(extra, stride).all() else None


KEPT = dict.fromkeys(_ARGUMENTS, lambda call: _op_of(call) is not None)


def transposed_convolution(node: Node) -> Node | None:
    """The layer for a call that was kept whole."""
    if not (op := _op_of(node)):
        return None
    x, weight, *bias = node.inputs
    kernel, order = [window.size for window in op.windows], ops.channels_last_order(4)
    inputs, outputs = weight.type.sizes[0] // op.groups, weight.type.sizes[1]
    by_group = weight.data.reshape(op.groups, inputs, outputs, *kernel).transpose(0, 2, 3, 4, 1)
    image = build.transpose(build.reshape(x, (*x.shape[:2], *(1, *x.shape[2:])[-2:])), order)
    result = Node(op, [image, build.constant(by_group.reshape(-1, *kernel, inputs)), *bias])
    return build.quantize(build.reshape(build.transpose(result, ops.inverse(order)), node.shape), node.quant)
