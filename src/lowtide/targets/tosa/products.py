"""Convolutions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowtide.ir import Node, Sliding, ops
from lowtide.ir.evaluate import real_values
from lowtide.ir.types import INT8, INT16, INT32
from lowtide.targets.tosa.fixed_point import accumulator, narrow
from lowtide.targets.tosa.table import emits, is_quantized, missing, quant_of, shape_of
from lowtide.targets.tosa.tensors import Inexpressible, Tensor, apply, cast, constant, cut, reshape, transpose


def fitted(x: Tensor, windows: Sequence[Sliding]) -> tuple[Tensor, dict[str, Any]]:
    """TOSA's last window must end exactly where the padded input does. Gives that input, with `pad` and `stride`."""
    sizes, pads, strides = list(x.shape), [], []
    for axis, window in enumerate(windows, 1):
        overhang = window.overhang(sizes[axis])
        strides.append(window.stride if window.output_size(sizes[axis]) != 1 else 1)
        sizes[axis] += min(overhang, 0)
        pads += [window.pad[0], max(overhang, 0)]
    if min(sizes) < 1:
        raise Inexpressible("a window must reach its input, and this one lies wholly in padding", "use less padding")
    return cut(x, [0] * x.rank, sizes), {"pad": pads, "stride": strides}


def zero_point(node: Node) -> Tensor:
    return constant(node.quant.zero_point if node.quant else 0, node.dtype)


def _accumulator_steps(node: Node) -> np.ndarray:
    """For each output channel, or for all, the real value of one unit of the sum."""
    x, weight, *bias = node.inputs
    if not weight.quant or weight.dtype != INT8 or weight.quant.axis not in (None, 0) or x.dtype not in (INT8, INT16):
        raise Inexpressible("quantized weights are int8, with scales along the outputs", "quantize them so")
    if bias and not bias[0].is_constant:
        raise Inexpressible("a quantized layer's bias is a constant", "add it afterwards")
    return quant_of(x).scale * np.array(weight.quant.scales)


def _convolved(
    operator: str,
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: Sequence[int],
    geometry: dict[str, Any],
) -> Tensor:
    wide = accumulator(x.dtype)
    zeros = map(zero_point, node.inputs[:2])
    attributes: dict[str, Any] = geometry | {"local_bound": False, "acc_type": wide}
    if not is_quantized(node):
        return apply(
            operator, x, weight, bias or constant(np.zeros(shape[-1]), x.dtype), *zeros, shape=shape, **attributes
        )
    steps = _accumulator_steps(node)
    real = real_values(node.inputs[2].data, node.inputs[2].type) if bias else np.zeros(shape[-1])
    limit = 2**31 - 1 if wide == INT32 else 2**39 - 1  # an Ethos-U holds a bias in 40 bits
    units = np.rint(real / steps)
    if np.abs(units).max() > limit:
        raise Inexpressible("a bias must fit the accumulator at the input's and weights' scales", "use coarser scales")
    total = apply(operator, x, weight, constant(units, wide), *zeros, shape=shape, dtype=wide, **attributes)
    return narrow(total, steps, quant_of(node))


@emits(ops.Conv)
def convolution(node: Node, op: ops.Conv, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    windows, shape = op.windows, shape_of(node)
    if len(windows) == 1:
        windows, shape = (Sliding(1), *windows), (shape[0], 1, *shape[1:])
        x, weight = (reshape(tensor, (tensor.shape[0], 1, *tensor.shape[1:])) for tensor in (x, weight))
    channels, operator = x.shape[-1], f"CONV{len(windows)}D"
    if len(windows) > 3:
        raise Inexpressible(f"a convolution has at most 3 spatial axes, and this one {len(windows)}")
    if op.groups == channels > 1 and len(windows) == 2:
        operator, (outputs, height, width, _) = "DEPTHWISE_CONV2D", weight.shape
        weight = reshape(transpose(weight, (1, 2, 0, 3)), (height, width, channels, outputs // channels))
    elif op.groups > 1:
        raise Inexpressible(f"a convolution is plain or 2-d depthwise, and this one has {op.groups} groups", "use 1")
    x, geometry = fitted(x, windows)
    geometry["dilation"] = [window.dilation for window in windows]
    return reshape(_convolved(operator, node, x, weight, bias, shape, geometry), shape_of(node))


@emits(ops.Linear)
def linear(node: Node, op: ops.Linear, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.data is None:
        raise Inexpressible("a linear layer's weight is a constant", "use torch.matmul")
    rows, (outputs, inputs) = math.prod(x.shape[:-1]), weight.shape
    x, weight = reshape(x, (rows, 1, 1, inputs)), reshape(weight, (outputs, 1, 1, inputs))
    geometry = {"pad": [0] * 4, "stride": [1, 1], "dilation": [1, 1]}
    return reshape(_convolved("CONV2D", node, x, weight, bias, (rows, 1, 1, outputs), geometry), shape_of(node))


@emits(ops.MatMul)
def matrix_product(node: Node, op: ops.MatMul, a: Tensor, b: Tensor) -> Tensor:
    if a.shape[:-2] != b.shape[:-2]:
        raise Inexpressible("a matrix product does not broadcast its batch", "expand the operands")
    if a.dtype != b.dtype or a.dtype == INT32:
        raise missing(node, f"product of {a.dtype} and {b.dtype}")
    batch = math.prod(a.shape[:-2])
    a, b = (reshape(x, (batch, *x.shape[-2:])) for x in (a, b))
    shape = (batch, a.shape[1], b.shape[2])
    total = apply("MATMUL", a, b, *map(zero_point, node.inputs), shape=shape, dtype=accumulator(a.dtype))
    if not is_quantized(node):
        return reshape(cast(total, node.dtype), shape_of(node))
    step = math.prod(quant_of(source).scale for source in node.inputs)
    return reshape(narrow(total, step, quant_of(node)), shape_of(node))
