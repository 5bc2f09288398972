"""Each operator as calls of the stock runtime's kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lowtide.ir import ops
from lowtide.ir.dims import Dim, larger, lower_bound, product
from lowtide.ir.graph import Node
from lowtide.ir.ops.elementwise import BITWISE, DIVISIONS, SHIFTS
from lowtide.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, TensorType
from lowtide.ir.windows import Adaptive
from lowtide.passes.pooling.geometry import active_windows, torch_arguments
from lowtide.targets.portable.foreign import STOCK_KERNELS
from lowtide.targets.portable.plan import OptionalTensors, Plan, Slot
from lowtide.targets.portable.sampling import resize

_PLAIN_UNARY = (
    "abs acos acosh asin asinh atan atanh ceil cos erf exp expm1 floor log log1p neg round rsqrt sigmoid sign sin sqrt "
    "tanh trunc"
)

# The kernel, and the arguments that follow the tensors.
UNARY: dict[str, tuple[Any, ...]] = {
    **{name: (f"{name}.out",) for name in _PLAIN_UNARY.split()},
    "not": ("bitwise_not.out",),
    "gelu": ("gelu.out", "none"),
    "gelu_tanh": ("gelu.out", "tanh"),
    "leaky_relu": ("leaky_relu.out",),
    "elu": ("elu.out", 1, 1),
}
BINARY: dict[str, tuple[Any, ...]] = {
    "add": ("add.out", 1),
    "sub": ("sub.out", 1),
    **{name: (f"{name}.out",) for name in ("mul", "div", "maximum", "minimum", "atan2")},
    **{name: (f"{name}.Tensor_out",) for name in ("eq", "ne", "lt", "le", "gt", "ge", "remainder", "fmod")},
    **{name: (f"bitwise_{name}.Tensor_out",) for name in (*BITWISE, *SHIFTS)},
    "pow": ("pow.Tensor_Tensor_out",),
    "floor_div": ("div.out_mode", "floor"),
    "trunc_div": ("div.out_mode", "trunc"),
}


def _unary(plan: Plan, node: Node, op: ops.Unary) -> Slot:
    kernel, *rest = UNARY[op.function]
    alpha = [float(op.alpha)] if op.function in ("leaky_relu", "elu") else []
    return plan.call(kernel, *node.inputs, *alpha, *rest, out=node.type)


def _binary(plan: Plan, node: Node, op: ops.Binary) -> Slot:
    kernel, *rest = BINARY[op.function]
    a, b = node.inputs
    if op.function == "div" and lower_bound(b.type.size) <= 1:
        kernel, rest = "div.out_mode", [None]  # `div.out` multiplies by a single divisor's reciprocal
    may_trap = op.function in DIVISIONS and node.dtype in (INT32, INT64) and (not b.is_constant or -1 in b.data)
    if not may_trap:
        return plan.call(kernel, a, b, *rest, out=node.type)
    # The least integer over -1 would stop the process, so that quotient is a negation.
    negates = plan.call("eq.Scalar_out", b, -1, out=TensorType(b.shape, BOOL))
    quotient = plan.call(
        kernel, a, plan.call("masked_fill.Scalar_out", b, negates, 1, out=b.type), *rest, out=node.type
    )
    return plan.call("where.self_out", negates, plan.call("neg.out", a, out=a.type), quotient, out=node.type)


def _clamp(plan: Plan, node: Node, op: ops.Clamp) -> Slot:
    low = float(op.low) if math.isfinite(op.low) or math.isinf(op.high) else None
    return plan.call("clamp.out", *node.inputs, low, float(op.high) if math.isfinite(op.high) else None, out=node.type)


def _converted(plan: Plan, x: Slot, type: TensorType) -> Slot:
    return x if x.type == type else plan.call("_to_copy.out", x, False, None, out=type)


def _as_dtype(plan: Plan, x: Slot, dtype: DType) -> Slot:
    return _converted(plan, x, TensorType(x.type.shape, dtype))


def _cast(plan: Plan, node: Node, op: ops.Cast) -> Slot:
    x = plan.slot(node.inputs[0])
    if x.type == node.type:
        return plan.call("view_copy.out", x, node.shape, out=node.type)
    if quant := x.type.quant:
        arguments = [x, float(quant.scale), quant.zero_point, *quant.limits, quant.dtype, FLOAT32]
        (x,) = plan.kernel("quantized_decomposed::dequantize_per_tensor.out", arguments, [x.type.real])
    x = _converted(plan, x, node.type.real)
    if quant := node.quant:
        arguments = [x, float(quant.scale), quant.zero_point, *quant.limits, quant.dtype]
        (x,) = plan.kernel("quantized_decomposed::quantize_per_tensor.out", arguments, [node.type])
    return x


def _view(plan: Plan, x: Slot, *shape: Dim) -> Slot:
    return x if x.type.shape == shape else plan.call("view_copy.out", x, shape, out=x.type.with_shape(shape))


def _expanded(plan: Plan, x: Slot, *shape: Dim) -> Slot:
    return x if x.type.shape == shape else plan.call("expand_copy.out", x, shape, False, out=x.type.with_shape(shape))


def _slice(plan: Plan, node: Node, op: ops.Slice) -> Slot:
    """Flipping is slow, so it comes last, on the fewest cells."""
    x = source = plan.slot(node.inputs[0])
    for axis, (start, size, step) in enumerate(zip(op.starts, op.sizes, op.steps, strict=True)):
        length = x.type.shape[axis]
        if step < 0:
            start, step = larger(start + (size - 1) * step, 0), -step
        if size != length:
            type = x.type.with_shape(ops.replaced(x.type.shape, axis, size))
            x = plan.call("slice_copy.Tensor_out", x, axis, start, start + size * step, step, out=type)
    if backward := [axis for axis, step in enumerate(op.steps) if step < 0]:
        x = plan.call("flip.out", x, backward, out=x.type)
    return plan.call("view_copy.out", x, node.shape, out=node.type) if x is source else x


def _pad(plan: Plan, node: Node, op: ops.Pad) -> Slot:
    value = node.quant.quantize(op.value) if node.quant else op.value  # type: ignore[arg-type]
    scalar = float(value) if node.type.is_float else bool(value) if node.dtype == BOOL else int(value)
    pads = [pad for pair in reversed(op.pads) for pad in pair]
    return plan.call("constant_pad_nd.out", *node.inputs, pads, scalar, out=node.type)


def _long_indices(plan: Plan, node: Node) -> Slot:
    return _as_dtype(plan, plan.slot(node.inputs[1]), INT64)


def _gather(plan: Plan, node: Node, op: ops.Gather) -> Slot:
    x, indices = node.inputs
    if isinstance(indices.op, ops.ArgSort) and (indices.inputs[0], indices.op.axis) == (x, op.axis):
        return _top(plan, indices)[0]
    return plan.call("gather.out", x, op.axis, _long_indices(plan, node), False, out=node.type)


def _scatter(plan: Plan, node: Node, op: ops.Scatter) -> Slot:
    zeros = plan.call("full.out", node.shape, node.quant.zero_point if node.quant else 0, out=node.type)
    return plan.call("scatter.src_out", zeros, op.axis, _long_indices(plan, node), node.inputs[0], out=node.type)


def _put(plan: Plan, node: Node, op: ops.Put) -> Slot:
    x, updates, *indices = map(plan.slot, node.inputs)
    axis, adds = op.axes[0], op.combine == "add"
    if indices[0].type.rank > 1 or (node.rank == 1 and not op.wraps):
        index = _expanded(plan, _as_dtype(plan, indices[0], INT64), *updates.type.shape)
        return plan.call("scatter_add.out" if adds else "scatter.src_out", x, axis, index, updates, out=node.type)
    updates = _view(plan, updates, *(n for at, n in enumerate(updates.type.shape) if at not in op.axes[1:]))
    if ops.indexed_place(op.axes) != axis:
        order = (axis, *(other for other in range(updates.type.rank) if other != axis))
        moved = updates.type.with_shape(ops.reorder(updates.type.shape, order))
        updates = plan.call("permute_copy.out", updates, order, out=moved)
    listed = OptionalTensors(map(dict(zip(op.axes, indices, strict=True)).get, range(op.axes[-1] + 1)))
    return plan.call("index_put.out", x, listed, updates, adds, out=node.type)


def _top(plan: Plan, node: Node) -> list[Slot]:
    """The values and the positions that an `ArgSort` picks."""
    (x,), op = node.inputs, node.op
    assert isinstance(op, ops.ArgSort)
    results = [x.type.with_shape(node.shape), node.type]
    return plan.kernel("aten::topk.values", [x, op.count, op.axis, op.descending, True], results)


def _cumulate(plan: Plan, node: Node, op: ops.Cumulate) -> Slot:
    """The kernel sums in its result's dtype."""
    wide = FLOAT64 if node.type.is_float else node.dtype
    sums = plan.call("cumsum.out", *node.inputs, op.axis, wide, out=TensorType(node.shape, wide))
    return _converted(plan, sums, node.type)


def _pool(plan: Plan, node: Node, op: ops.Pool | ops.PoolIndices) -> Slot:
    (x,) = node.inputs
    if any(isinstance(window, Adaptive) for window in active_windows(node).values()):
        return plan.call("_adaptive_avg_pool2d.out", x, node.shape[-2:], out=node.type)
    pool = torch_arguments(node)
    assert pool
    arguments = [x, pool.size, pool.stride, pool.padding]
    if isinstance(op, ops.Pool) and op.kind == "average":
        flags = (pool.ceil_mode, pool.count_include_pad, op.divisor)
        return plan.call("avg_pool2d.out", *arguments, *flags, out=node.type)
    results = [x.type.with_shape(node.shape), TensorType(node.shape, INT64)]
    arguments += [pool.dilation, pool.ceil_mode]
    values, indices = plan.kernel("aten::max_pool2d_with_indices.out", arguments, results)
    return values if isinstance(op, ops.Pool) else indices


def _conv(plan: Plan, node: Node, op: ops.Conv) -> Slot:
    x, weight, bias = (*node.inputs, None)[:3]
    stride, padding, dilation = zip(*((w.stride, w.pad[0], w.dilation) for w in op.windows), strict=True)
    not_transposed = (False, [0] * len(stride))
    return plan.call(
        "convolution.out", x, weight, bias, stride, padding, dilation, *not_transposed, op.groups, out=node.type
    )


def _matmul(plan: Plan, node: Node, op: ops.MatMul) -> Slot:
    a, b = map(plan.slot, node.inputs)
    *batch, rows, columns = node.shape
    if lower_bound(depth := a.type.shape[-1]) <= 0:  # without a term, the kernels leave their result unwritten
        wider = a.type.with_shape((*a.type.shape[:-1], depth + 1))
        taller = b.type.with_shape((*b.type.shape[:-2], depth + 1, columns))
        a = plan.call("constant_pad_nd.out", a, [0, 1], 0, out=wider)
        b = plan.call("constant_pad_nd.out", b, [0, 0, 0, 1], 0, out=taller)
    if product(b.type.shape[:-2]) == 1:
        a, b = _view(plan, a, product(batch) * rows, a.type.shape[-1]), _view(plan, b, *b.type.shape[-2:])
        result = plan.call("mm.out", a, b, out=node.type.with_shape((a.type.shape[0], columns)))
        return _view(plan, result, *node.shape)

    def stacked(x: Slot) -> Slot:
        shape = (*batch, *x.type.shape[-2:])
        return _view(plan, _expanded(plan, x, *shape), product(batch), *shape[-2:])

    result = plan.call("bmm.out", stacked(a), stacked(b), out=node.type.with_shape((product(batch), rows, columns)))
    return _view(plan, result, *node.shape)


def _reduce(plan: Plan, node: Node, op: ops.Reduce) -> Slot:
    x = plan.slot(node.inputs[0])
    if op.kind in ("max", "min"):
        return plan.call(f"a{op.kind}.out", x, op.axes, True, out=node.type)
    dtype = None if node.type.is_float or node.dtype == INT64 else node.dtype  # the default widens integers
    if op.kind == "sum" and len(op.axes) == 1 and node.dtype != FLOAT32:
        # Over one axis, the kernel sums in float32. Over two, it sums in the result's dtype.
        x = _view(plan, x, *x.type.shape, 1)
        type = node.type.with_shape((*node.shape, 1))
        return _view(plan, plan.call("sum.IntList_out", x, (*op.axes, node.rank), True, dtype, out=type), *node.shape)
    if op.kind != "prod":
        kernel = "mean.out" if op.kind == "mean" else "sum.IntList_out"
        return plan.call(kernel, x, op.axes, True, dtype, out=node.type)
    for axis in op.axes:
        type = x.type.with_shape(ops.replaced(x.type.shape, axis, 1))
        x = plan.call("prod.int_out", x, axis, True, dtype, out=type)
    return x


def _softmax(plan: Plan, node: Node, op: ops.Softmax) -> Slot:
    return plan.call("_log_softmax.out" if op.log else "_softmax.out", *node.inputs, op.axis, False, out=node.type)


def _foreign(plan: Plan, node: Node, op: ops.Foreign) -> Slot:
    kernel, operands = STOCK_KERNELS[op.operator], [plan.slot(x) for x in node.inputs]
    wide = kernel.sums_in if node.type.is_float and node.dtype != FLOAT64 else None
    if wide is not None:
        operands = [_as_dtype(plan, x, wide) if x.type.is_float else x for x in operands]

    arguments = op.arguments_with(operands)
    if op.operator == "aten.index_put.default":
        arguments[1] = OptionalTensors(arguments[1])
    results = op.results if wide is None else [TensorType(node.shape, wide)]
    return _converted(plan, plan.kernel(f"aten::{kernel.name}", arguments, results)[op.index], node.type)


def _direct(kernel: str, arguments: Callable[..., list[Any]]) -> Callable[[Plan, Node, Any], Slot]:
    """One call, whose arguments follow from the op and the node's inputs."""
    return lambda plan, node, op: plan.call(kernel, *arguments(op, *node.inputs), out=node.type)


KERNELS: dict[type[ops.Op], Callable[[Plan, Node, Any], Slot]] = {
    ops.Unary: _unary,
    ops.Binary: _binary,
    ops.Clamp: _clamp,
    ops.Cast: _cast,
    ops.Where: _direct("where.self_out", lambda op, *inputs: list(inputs)),
    ops.Reshape: _direct("view_copy.out", lambda op, x: [x, op.shape]),
    ops.Transpose: _direct("permute_copy.out", lambda op, x: [x, op.order]),
    ops.Concat: _direct("cat.out", lambda op, *inputs: [inputs, op.axis]),
    ops.Broadcast: _direct("expand_copy.out", lambda op, x: [x, op.shape, False]),
    ops.Take: _direct("index_select.out", lambda op, x, indices: [x, op.axis, indices]),
    ops.Iota: _direct("arange.start_out", lambda op: [op.start, op.start + op.size, 1]),
    ops.Slice: _slice,
    ops.Pad: _pad,
    ops.Gather: _gather,
    ops.Scatter: _scatter,
    ops.Put: _put,
    ops.ArgSort: lambda plan, node, op: _top(plan, node)[1],
    ops.Cumulate: _cumulate,
    ops.Pool: _pool,
    ops.PoolIndices: _pool,
    ops.Resize: resize,
    ops.Conv: _conv,
    ops.MatMul: _matmul,
    ops.Reduce: _reduce,
    ops.ArgReduce: lambda plan, node, op: plan.call(f"arg{op.kind}.out", *node.inputs, op.axis, True, out=node.type),
    ops.Softmax: _softmax,
    ops.Foreign: _foreign,
}


def call_kernels(plan: Plan, node: Node) -> Slot:
    return KERNELS[type(node.op)](plan, node, node.op)
