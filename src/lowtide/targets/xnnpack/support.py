"""What XNNPACK runs."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from lowtide.formats.xnnpack import MAX_RANK
from lowtide.ir import Node, ops
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT8
from lowtide.passes.frames import reads_pixels
from lowtide.passes.pooling import PoolLimits, check_pooling
from lowtide.targets.base import Refusal, lacks
from lowtide.targets.xnnpack import nodes
from lowtide.targets.xnnpack.dynamic import check_dynamic
from lowtide.targets.xnnpack.int8_weights import as_float_layer
from lowtide.targets.xnnpack.packed import has_kernel

POOLS = PoolLimits(dilated_max=True, quantized_average="none", reductions=("mean",))

_USE_FLOAT = "compile in float"
_NO_BLOCKS = Refusal("XNNPACK has no kernel for such blocks of weights", "compile the float model with w8 or w4")


def check(node: Node) -> Refusal | None:
    if type(node.op) not in nodes.EMITTERS:
        return lacks("XNNPACK", node)
    if isinstance(node.op, ops.PackedLinear):
        return _check_tensors(node) if has_kernel(node) else _NO_BLOCKS
    node = as_float_layer(node)
    for test in (_check_tensors, _check_operator, partial(check_pooling, limits=POOLS), check_dynamic):
        if refusal := test(node):
            return refusal
    return _check_quantized(node) if any(x.quant for x in (node, *node.inputs)) else None


def _check_tensors(node: Node) -> Refusal | None:
    converts = isinstance(node.op, ops.Cast)
    is_frame = reads_pixels(node) and node.dtype == FLOAT32
    for x in (node, *node.inputs[: 0 if is_frame else 1 if isinstance(node.op, ops.PackedLinear) else None]):
        if x.dtype not in ((INT8,) if x.quant else (FLOAT32, FLOAT16)) and not (converts and x.dtype == BFLOAT16):
            limit = f"XNNPACK computes in float32, float16 and quantized int8, and this is {x.dtype}"
            return Refusal(limit, "keep the layer's tensors in float32")
        if x.rank > MAX_RANK:
            return Refusal(f"a tensor has at most {MAX_RANK} axes, and this one has {x.rank}", "merge some axes")
        if 0 in x.shape:
            return Refusal("XNNPACK takes no empty tensor", "remove it from the model")
    if converts and FLOAT32 not in (node.dtype, node.inputs[0].dtype) and node.dtype != node.inputs[0].dtype:
        return Refusal("XNNPACK converts to and from float32 only", "convert in two steps")
    return None


def _check_operator(node: Node) -> Refusal | None:
    match node.op:
        case ops.Unary(function) if function not in nodes.UNARY:
            return lacks("XNNPACK", node)
        case ops.Unary("elu", alpha) if not 0 < alpha < math.inf:
            return Refusal(f"an ELU's alpha is positive, and this one is {alpha}", "use a positive alpha")
        case ops.Binary(function) if function not in nodes.BINARY:
            return lacks("XNNPACK", node)
        case ops.Conv(windows) if len(windows) != 2:
            return Refusal(f"a convolution is 2-d, and this one is {len(windows)}-d", "use a 2-d convolution")
        case ops.Conv() | ops.Linear() if not all(x.is_constant for x in node.inputs[1:]):
            return Refusal("weights and biases are constants", "make them parameters of the model")
        case ops.MatMul() if node.rank < 3:
            return Refusal("a matrix product has a batch axis", "use torch.bmm")
        case ops.Softmax(log=True) | ops.Softmax(masked=True):
            return Refusal("XNNPACK has only the plain softmax", "use softmax")
        case ops.Concat() if not 2 <= len(node.inputs) <= nodes.MAX_CONCAT:
            limit = f"a concatenation joins 2 to {nodes.MAX_CONCAT} tensors, and this one {len(node.inputs)}"
            return Refusal(limit, "join them in steps")
        case ops.Slice(steps=steps) if set(steps) != {1}:
            return Refusal(f"a slice has steps of 1, and this one has {steps}", "use a step of 1")
        case ops.Resize() if not _is_bilinear(node, node.op):
            return Refusal("a resize is bilinear, to a given size", "use mode='bilinear' with size=")
    return None


def _is_bilinear(node: Node, op: ops.Resize) -> bool:
    used = [(sampling, length) for sampling, length in zip(op.samplings, node.inputs[0].shape, strict=True) if sampling]
    modes = {sampling.mode for sampling, _ in used}
    if node.rank != 4 or len(used) > 2 or modes not in ({"linear"}, {"linear_corners"}):
        return False
    return all(
        sampling.step is None
        or (
            isinstance(length, int)
            and isinstance(sampling.outputs, int)
            and math.isclose(sampling.step * sampling.outputs, length, rel_tol=1e-7)
        )
        for sampling, length in used
    )


def _ratios_within(ratios: object, low: float, high: float) -> Refusal | None:
    values = np.atleast_1d(np.array(ratios, np.float32))
    if low <= values.min() and values.max() < high:
        return None
    return Refusal(f"an int8 operator rescales by {low:.3g} to {high:.3g}, and this one lies outside", _USE_FLOAT)


def _check_quantized(node: Node) -> Refusal | None:
    operands = node.inputs[:2] if isinstance(node.op, ops.Conv | ops.Linear) else node.inputs
    quants = [x.quant for x in (node, *operands) if x.quant]
    if isinstance(node.op, ops.Cast) and len(quants) == 1:
        return None
    if len(quants) != 1 + len(operands):
        return Refusal("an operator's tensors are all quantized or all float", _USE_FLOAT)
    result, first, second = (*quants, quants[-1])[:3]
    match node.op:
        case ops.Conv() | ops.Linear() if second.zero_point == 0 and second.axis in (None, 0):
            return _ratios_within(np.array(second.scales) * first.scale / result.scale, 2**-32, 2**8)
        case _ if any(quant.axis is not None for quant in quants):
            return Refusal("only weights are quantized per channel, symmetrically", _USE_FLOAT)
        case ops.Binary("add" | "sub"):
            return _ratios_within([first.scale / result.scale, second.scale / result.scale], 2**-10, 2**8)
        case ops.Binary("mul"):
            return _ratios_within(first.scale * second.scale / result.scale, 2**-16, 2**8)
        case ops.Cast():
            return _ratios_within(first.scale / result.scale, 2**-8, 2**7)
        case ops.Reduce() | ops.Unary():
            return None
        case ops.Movement() | ops.Pool() | ops.Clamp() | ops.Resize():
            return None if len(set(quants)) == 1 else Refusal("this operator keeps one quantization", _USE_FLOAT)
    return Refusal("XNNPACK has this operator in float only", _USE_FLOAT)
