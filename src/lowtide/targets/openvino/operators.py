"""Each operator in OpenVINO's opset. An entry takes the model's sizes, the node, its op and the operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lowtide.ir import Adaptive, Node, ops
from lowtide.ir.dims import static
from lowtide.ir.types import BFLOAT16, BOOL, FLOATS, INT64, DType
from lowtide.passes.pooling.geometry import active_windows, counts_padding, spatial_windows
from lowtide.passes.precision import NARROW_FLOATS
from lowtide.runtime.openvino import import_openvino
from lowtide.targets.openvino.floats import float_constant, marked, rounded
from lowtide.targets.openvino.movement import MOVEMENTS, checked
from lowtide.targets.openvino.sizes import Sizes, integers, reshaped

ov = import_openvino()
opset = ov.opset15


def element_type(dtype: DType) -> Any:
    return ov.Type.bf16 if dtype == BFLOAT16 else ov.Type(dtype)


_SAME_NAMES = "abs acos acosh asin asinh atan atanh cos erf exp floor log mish sigmoid sign sin softplus sqrt tanh"
UNARY: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(opset, name) for name in _SAME_NAMES.split()},
    "ceil": opset.ceiling,
    "gelu": lambda x: opset.gelu(x, "ERF"),
    "gelu_tanh": lambda x: opset.gelu(x, "TANH"),
    "hardsigmoid": opset.hsigmoid,
    "hardswish": opset.hswish,
    "neg": opset.negative,
    "not": opset.bitwise_not,
    "round": lambda x: opset.round(x, "half_to_even"),
    "rsqrt": lambda x: opset.divide(np.float32(1), opset.sqrt(x)),
    "silu": opset.swish,
}
BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "add": opset.add,
    "sub": opset.subtract,
    "mul": opset.multiply,
    "div": opset.divide,
    "pow": opset.power,
    "maximum": opset.maximum,
    "minimum": opset.minimum,
    "eq": opset.equal,
    "ne": opset.not_equal,
    "lt": opset.less,
    "le": opset.less_equal,
    "gt": lambda a, b: opset.less(b, a),  # OpenVINO's own takes NaN for greater
    "ge": lambda a, b: opset.less_equal(b, a),
    "and": opset.bitwise_and,
    "or": opset.bitwise_or,
    "xor": opset.bitwise_xor,
}
GRID_SAMPLE = "aten.grid_sampler_2d.default"
_GRID_MODES: dict[object, str] = dict(enumerate(("bilinear", "nearest", "bicubic")))
_GRID_PADDINGS: dict[object, str] = dict(enumerate(("zeros", "border", "reflection")))
_ABOVE_ANY_HALF = 2e38
_CONVERSIONS = ("aten.to.", "aten._to_copy.", "aten.type_as.", "prims.convert_element_type.")
_LOGICAL = {"not": opset.logical_not, "and": opset.logical_and, "or": opset.logical_or, "xor": opset.logical_xor}


def _unary(sizes: Sizes, node: Node, op: ops.Unary, x: Any) -> Any:
    if op.function == "leaky_relu":
        return opset.prelu(x, np.array([op.alpha], np.float32))
    if op.function == "elu":
        return opset.elu(x, op.alpha)
    return (_LOGICAL if node.dtype == BOOL else UNARY)[op.function](x)


def exact_quotient(sizes: Sizes, node: Node, op: ops.Op, a: Any, b: Any) -> Any:
    """Otherwise OpenVINO multiplies by the reciprocal."""
    return _combined(node, lambda a, b: marked(opset.divide(a, b), "nonconvertable_divide_0"), a, b)


def _binary(sizes: Sizes, node: Node, op: ops.Binary, a: Any, b: Any) -> Any:
    return _combined(node, (_LOGICAL if node.dtype == BOOL and op.function in _LOGICAL else BINARY)[op.function], a, b)


def _combined(node: Node, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if not any(x.is_constant and x.rank > 1 and x.shape[0] != 1 for x in node.inputs):
        return function(a, b)
    # OpenVINO would fold a constant that varies along the first axis into a FakeQuantize that it cannot run.
    return opset.squeeze(function(opset.unsqueeze(a, integers(0)), opset.unsqueeze(b, integers(0))), integers(0))


def _clamp(sizes: Sizes, node: Node, op: ops.Clamp, x: Any) -> Any:
    if (op.low, op.high) == (0, math.inf):
        return opset.relu(x)
    if math.isinf(op.low) or math.isinf(op.high):  # an attribute cannot be infinite in the exported model
        x = x if op.low == -math.inf else opset.maximum(x, float_constant(op.low))
        return x if op.high == math.inf else opset.minimum(x, float_constant(op.high))
    return opset.clamp(x, op.low, op.high)


def _cast(sizes: Sizes, node: Node, op: ops.Cast, x: Any) -> Any:
    (source,) = node.inputs
    wanted = ov.Type.f32 if op.dtype in (*FLOATS, BOOL) else element_type(op.dtype)
    if source.dtype == INT64 and not source.rank and isinstance(source.op, ops.Input):
        x = reshaped(opset.convert(x.input_value(0), wanted), ())  # reshaping first would drop the high bits
    x = x if x.get_element_type() == wanted else opset.convert(x, wanted)
    if op.dtype == BOOL:
        return opset.not_equal(x, np.float32(0))
    is_written = node.origin.operator.startswith(_CONVERSIONS)  # as opposed to the end of a rewrite in float32
    return rounded(x, op.dtype) if op.dtype in NARROW_FLOATS and is_written else x


def _pool(sizes: Sizes, node: Node, op: ops.Pool | ops.PoolIndices, x: Any) -> Any:
    is_average = isinstance(op, ops.Pool) and op.kind == "average"
    result = int(isinstance(op, ops.PoolIndices))
    if any(isinstance(window, Adaptive) for window in active_windows(node).values()):
        bins = sizes.vector(node.shape[2:])
        if is_average:
            return opset.adaptive_avg_pool(x, bins)
        values, indices = opset.adaptive_max_pool(x, bins, "i32").outputs()
        return opset.convert(indices, ov.Type.i64) if result else values
    size, stride, dilation, before, after = zip(
        *((w.size, w.stride, w.dilation, *w.pad) for w in spatial_windows(node)), strict=True
    )
    if is_average:
        return opset.avg_pool(x, stride, before, after, size, exclude_pad=not counts_padding(node))
    return opset.max_pool(x, stride, dilation, before, after, size, axis=2).output(result)


def _conv(sizes: Sizes, node: Node, op: ops.Conv, x: Any, weight: Any, bias: Any = None) -> Any:
    stride, before, after, dilation = zip(*((w.stride, *w.pad, w.dilation) for w in op.windows), strict=True)
    if op.groups == 1:
        result = opset.convolution(x, weight, stride, before, after, dilation)
    else:
        grouped = reshaped(weight, [op.groups, -1, *node.inputs[1].type.sizes[1:]])
        result = opset.group_convolution(x, grouped, stride, before, after, dilation)
    return result if bias is None else opset.add(result, reshaped(bias, ops.replaced((1,) * node.rank, 1, -1)))


def _linear(sizes: Sizes, node: Node, op: ops.Linear, x: Any, weight: Any, bias: Any = None) -> Any:
    result = opset.matmul(x, weight, False, True)
    return result if bias is None else opset.add(result, bias)


def _reduce(sizes: Sizes, node: Node, op: ops.Reduce, x: Any) -> Any:
    """Two of OpenVINO's passes get a reduction's shape wrong, so their patterns are kept from them."""
    (source,), axes = node.inputs, op.axes
    if 1 in source.shape[1:] or isinstance(source.op, ops.Reshape):  # an unsqueeze, then a reduction
        kept = [axis for axis in range(source.rank) if source.shape[axis] != 1 or axis in axes]
        x, axes = sizes.reshaped(x, ops.reorder(source.shape, kept)), tuple(map(kept.index, axes))
    if op.selects and _follows_concat(source):  # a concatenation of two, then an extreme
        opposite = opset.reduce_min if op.kind == "max" else opset.reduce_max
        return sizes.reshaped(opset.negative(opposite(opset.negative(x), integers(axes), True)), node.shape)
    return sizes.reshaped(getattr(opset, f"reduce_{op.kind}")(x, integers(axes), True), node.shape)


def _follows_concat(node: Node) -> bool:
    while isinstance(node.op, ops.Reshape | ops.Transpose | ops.Cast):
        (node,) = node.inputs
    return isinstance(node.op, ops.Concat)


def _arg_reduce(sizes: Sizes, node: Node, op: ops.ArgReduce, x: Any) -> Any:
    return opset.topk(x, integers(1), op.axis, op.kind, "value", "i64", stable=True).output(1)


def _arg_sort(sizes: Sizes, node: Node, op: ops.ArgSort, x: Any) -> Any:
    if node.inputs[0].type.is_float:  # in halves, there is room for NaN above infinity
        halves = opset.clamp(opset.multiply(x, np.float32(0.5)), -_ABOVE_ANY_HALF, _ABOVE_ANY_HALF)
        x = opset.select(opset.not_equal(x, x), np.float32(1.5 * _ABOVE_ANY_HALF), halves)
    kind = "max" if op.descending else "min"
    return opset.topk(x, sizes.scalar(op.count), op.axis, kind, "value", "i64", stable=op.stable).output(1)


def _roi_align(sizes: Sizes, node: Node, op: ops.RoiAlign, x: Any, regions: Any) -> Any:
    images, boxes = (opset.gather(regions, integers(columns), integers(1)) for columns in (0, [1, 2, 3, 4]))
    images = checked(sizes, images, node.inputs[0].shape[0])
    centres = "half_pixel_for_nn" if op.aligned else "asymmetric"
    return opset.roi_align(x, boxes, images, op.height, op.width, op.samples, op.scale, "avg", centres)


def _grid_sample(sizes: Sizes, node: Node, op: ops.Foreign, x: Any, grid: Any) -> Any:
    _, _, mode, padding, align_corners = op.arguments
    options = {"mode": _GRID_MODES[mode], "padding_mode": _GRID_PADDINGS[padding], "align_corners": align_corners}
    return opset.grid_sample(x, grid, options)


def _softmax(sizes: Sizes, node: Node, op: ops.Softmax, x: Any) -> Any:
    return (opset.log_softmax if op.log else opset.softmax)(x, op.axis)


def _resize(sizes: Sizes, node: Node, op: ops.Resize, x: Any) -> Any:
    """By gathering, since Interpolate rounds its coordinates differently from PyTorch."""
    for axis, sampling in enumerate(op.samplings):
        if sampling:
            low, high, weight = sampling.sources(static(node.inputs[0].shape[axis]))
            near = opset.gather(x, integers(low), integers(axis))
            if not sampling.mode.startswith("nearest"):
                weight = ops.along(weight, axis, node.rank)
                far = opset.gather(x, integers(high), integers(axis))
                near = opset.add(opset.multiply(near, 1 - weight), opset.multiply(far, weight))
            x = near
    return x


OPERATORS: dict[type[ops.Op], Callable[..., Any]] = {
    **MOVEMENTS,
    ops.Unary: _unary,
    ops.Binary: _binary,
    ops.Clamp: _clamp,
    ops.Cast: _cast,
    ops.Where: lambda sizes, node, op, *operands: opset.select(*operands),
    ops.Pool: _pool,
    ops.PoolIndices: _pool,
    ops.Resize: _resize,
    ops.Conv: _conv,
    ops.Linear: _linear,
    ops.MatMul: lambda sizes, node, op, a, b: opset.matmul(a, b, False, False),
    ops.Reduce: _reduce,
    ops.ArgReduce: _arg_reduce,
    ops.ArgSort: _arg_sort,
    ops.Cumulate: lambda sizes, node, op, x: opset.cum_sum(x, integers(op.axis)),
    ops.RoiAlign: _roi_align,
    ops.Foreign: _grid_sample,
    ops.Softmax: _softmax,
    ops.Normalize: lambda sizes, node, op, x: opset.mvn(x, integers(op.axes), True, op.epsilon, "inside_sqrt"),
}
