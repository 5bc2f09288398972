"""The TOSA that Vela compiles for each family, as `vela --supported-ops-report` states it. It has no fallback."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.types import INT8, INT16, INT32
from lowtide.passes.layout import channels_last
from lowtide.passes.lower import Refusal
from lowtide.targets.ethos_u import tuning
from lowtide.targets.tosa.support import INTEGER_DTYPES, POOL_LIMITS, Support, kernel_of
from lowtide.targets.tosa.tensors import MAX_AXIS, Tensor

CHANNEL_BLOCK = 16  # how the NPU stores channels
MAX_STRIDE = 3
MAX_KERNEL_HEIGHT, MAX_KERNEL_AREA = 64, 4096
_MAX_WEIGHT_SUM = 127 << 16
_MAX_ARGMAX = 127
_MISSING_FROM_U55 = (
    *("BITWISE_AND", "BITWISE_NOT", "BITWISE_OR", "BITWISE_XOR", "INTDIV", "GATHER"),
    *("LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR", "LOGICAL_XOR", "SELECT", "EQUAL", "GREATER", "GREATER_EQUAL"),
)
_USE_U85 = "use another operator, or an Ethos-U85"


def _resizes(tensor: Tensor) -> bool:
    x, scale = tensor.inputs[0], tensor.inputs[1].data
    factors = (2, 4, 8) if tensor.attributes["mode"] == "NEAREST" else (2,)
    return min(x.shape[1:3]) > 1 and any(np.array_equal(np.asarray(scale), [2 * f, 2, 2 * f, 2]) for f in factors)


def _geometry_refusals(tensor: Tensor) -> Iterator[Refusal]:
    # For an Ethos-U85 Vela takes a longer stride, but a depthwise convolution then reads its first channels only.
    if (stride := max(tensor.attributes["stride"])) > MAX_STRIDE:
        yield Refusal(f"a convolution's stride is at most {MAX_STRIDE}, and this one is {stride}", "use a smaller one")
    # Past these, Vela crashes or takes all of the machine's memory.
    _, height, width, _ = tensor.inputs[0].shape
    if height > MAX_AXIS or (width > MAX_AXIS and max(tensor.attributes["dilation"]) > 1):
        limit = f"a convolution's input has at most {MAX_AXIS} rows, and as many columns if it is dilated"
        yield Refusal(f"{limit}, and this one is {height}x{width}", "split the input")


def _shared_refusals(tensor: Tensor) -> Iterator[Refusal]:
    if kernel_of(tensor) and tensor.inputs[1].data is None:
        yield Refusal("a convolution's weights are constants", "make them a parameter of the model")
    if tensor.operator == "CONV2D" and (channels := tensor.inputs[0].shape[3]) > MAX_AXIS:
        yield Refusal(f"a layer has at most {MAX_AXIS} inputs, and this one has {channels}", "pool before it")
    if tensor.operator in ("CONV2D", "DEPTHWISE_CONV2D"):
        yield from _geometry_refusals(tensor)
    if tensor.operator == "CONV3D":
        yield Refusal("a convolution has 2 spatial axes, and this one has 3", "convolve frame by frame")
    if tensor.operator == "RESIZE" and not _resizes(tensor):
        yield Refusal("a resize doubles H and W, or repeats each cell 4 or 8 times", "choose such a factor")


def _convolution_refusals(tensor: Tensor) -> Iterator[Refusal]:
    (height, width), weight = kernel_of(tensor), tensor.inputs[1].data
    assert weight is not None
    if height > MAX_KERNEL_HEIGHT or height * width > MAX_KERNEL_AREA:
        limit = f"a kernel has at most {MAX_KERNEL_HEIGHT} rows and {MAX_KERNEL_AREA} cells"
        yield Refusal(f"{limit}, and this one is {height}x{width}", "use a smaller kernel")
    is_long = tensor.operator == "CONV2D" and weight[0].size > MAX_AXIS
    if is_long and np.abs(weight, dtype=INT16).sum((1, 2, 3)).max() > _MAX_WEIGHT_SUM:
        yield Refusal(f"an output sums at most {MAX_AXIS} products, and this one {weight[0].size}", "use fewer inputs")


def _transposes(x: Tensor, order: list[int]) -> bool:
    if x.dtype == INT32:
        return x.rank <= 3 and order in ([1, 0], [1, 0, 2], [0, 2, 1]) and max(x.shape) <= MAX_AXIS // 4
    return max(x.shape) <= MAX_AXIS and math.prod(sorted(x.shape)[2:]) <= MAX_AXIS


def _u55_refusals(tensor: Tensor) -> Iterator[Refusal]:
    yield from _shared_refusals(tensor)
    x = tensor.inputs[0]
    match tensor.operator:
        case "CONV2D" | "DEPTHWISE_CONV2D":
            yield from _convolution_refusals(tensor)
        case "TRANSPOSE" if not _transposes(x, tensor.attributes["perms"]):
            yield Refusal(f"a transpose of {x.dtype}{list(x.shape)} is too large", "make the tensor smaller")
        case "RESIZE" if x.shape[0] > 1 or tensor.attributes["mode"] != "NEAREST":
            yield Refusal("a resize repeats the cells of one image", "use the nearest mode and a batch of 1")
        case "MATMUL" if x.dtype != INT8:
            yield Refusal("a product of two activations is in 8 bits", "use the int8 precision, or an Ethos-U85")
        case "ARGMAX" if x.dtype != INT8 or x.rank != 2 or x.shape[0] > MAX_AXIS or x.shape[1] > _MAX_ARGMAX:
            yield Refusal(f"an argmax is over at most {_MAX_ARGMAX} int8 values, at {MAX_AXIS} places", _USE_U85)
        case "CAST" | "REDUCE_MAX" if x.dtype == INT32:
            yield Refusal(f"there is no {tensor.operator} from int32", _USE_U85)
        case operator if operator in _MISSING_FROM_U55:
            yield Refusal(f"there is no {operator} operator", _USE_U85)


def u55_needs_8_bits(node: Node) -> bool:
    return isinstance(node.op, ops.MatMul | ops.ArgReduce)


def _layout(node: Node) -> ops.Order | None:
    """The NPU sums and searches along the last axis."""
    if isinstance(node.op, ops.Softmax | ops.ArgReduce | ops.Normalize):
        axes = node.op.axes if isinstance(node.op, ops.Normalize) else (node.op.axis,)
        return (*(axis for axis in range(node.rank) if axis not in axes), *axes)
    return channels_last(node)


# Given a longer stride, Vela writes a command for each output pixel, on an Ethos-U85 too.
# It takes a larger padded average for an Ethos-U85, but writes the sums of a batch past the memory that it allots them.
_POOL_LIMITS = replace(POOL_LIMITS, max_stride=MAX_STRIDE, max_length=MAX_AXIS, max_padded_average=8)
_U55_POOL_LIMITS = replace(
    _POOL_LIMITS,
    max_size=256,
    max_area=1 << 16,
    batched_average=False,
    reductions=("sum", "mean", "max", "prod"),  # Vela crashes on some minima, so they become negated maxima
)

U85 = Support(
    "an Ethos-U85", INTEGER_DTYPES, _POOL_LIMITS, lambda x: next(_shared_refusals(x), None), _layout, tuning.for_u85
)
U55 = Support(
    "an Ethos-U55 or U65",
    (INT8, INT16, INT32),
    _U55_POOL_LIMITS,
    lambda x: next(_u55_refusals(x), None),
    _layout,
    tuning.for_u55,
)
