"""Each operator as XNNPACK nodes. The graph is laid out: convolutions, pools and resizes have their channels last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowtide.formats import xnnpack
from lowtide.ir import Graph, Node, Quant, Sliding, TensorType, ops
from lowtide.ir.dims import Dim, upper_bound
from lowtide.ir.packed import bias_of, matrix_of
from lowtide.ir.types import FLOAT16, FLOAT32, INT32
from lowtide.passes.pooling.geometry import sliding_windows
from lowtide.targets.base import Payload
from lowtide.targets.xnnpack.dynamic import Lift, can_infer, image_of_mean, long_axes, pooled_axes
from lowtide.targets.xnnpack.transposed import TransposedConv
from lowtide.targets.xnnpack.writer import Writer

MAX_CONCAT = 5
UNARY = {
    "abs": "Abs",
    "ceil": "Ceiling",
    "cos": "Cos",
    "elu": "Elu",
    "exp": "Exp",
    "floor": "Floor",
    "gelu": "Gelu",
    "hardswish": "Hardswish",
    "leaky_relu": "LeakyRelu",
    "log": "Log",
    "neg": "Negate",
    "rsqrt": "ReciprocalSquareRoot",
    "sigmoid": "Sigmoid",
    "sin": "Sin",
    "sqrt": "SquareRoot",
    "tanh": "Tanh",
}
_CLAMPING_BINARY = {"add": "Add", "sub": "Subtract", "mul": "Multiply", "div": "Divide"}
BINARY = _CLAMPING_BINARY | {"maximum": "Maximum", "minimum": "Minimum", "prelu": "Prelu"}


def _sizes(shape: Sequence[Dim]) -> list[int]:
    """Zero stands for a size that follows from the input."""
    return [dim if isinstance(dim, int) else 0 for dim in shape]


def _reshape(out: Writer, x: Node | int, result: Node | TensorType) -> int:
    return out.add("Reshape", [x], result, rank=result.rank, shape=_sizes(result.shape))


def _transpose(out: Writer, x: Node | int, order: Sequence[int], result: Node | TensorType) -> int:
    return out.add("Transpose", [x], result, rank=result.rank, order=order)


def _any_reshape(out: Writer, node: Node, op: ops.Reshape) -> None:
    """To several dynamic axes, only axes of size 1 move, and an even number of them go."""
    (x,) = node.inputs
    if can_infer(node.shape):
        _reshape(out, x, node)
        return
    shapes = [node.shape]
    while len(shapes[0]) < x.rank:
        shapes.insert(0, (*shapes[0][:-1], 1, 1, shapes[0][-1]))
    long, units = iter(long_axes(x.shape)), (axis for axis in range(x.rank) if x.shape[axis] == 1)
    results: list[Node | TensorType] = [*map(node.type.with_shape, shapes[:-1]), node]
    value = _transpose(out, x, [next(units if size == 1 else long) for size in shapes[0]], results[0])
    for result in results[1:]:
        value = out.add("GlobalAveragePool", [value], result)


def _unary(out: Writer, node: Node, op: ops.Unary) -> None:
    alpha = {"alpha": op.alpha} if op.function in ("elu", "leaky_relu") else {}
    out.add(UNARY[op.function], node.inputs, node, **alpha)


def _window_fields(y: Sliding, x: Sliding) -> dict[str, int]:
    pads = {"top": y.pad[0], "bottom": y.pad[1], "left": x.pad[0], "right": x.pad[1]}
    steps = {"stride_y": y.stride, "stride_x": x.stride, "dilation_y": y.dilation, "dilation_x": x.dilation}
    return pads | steps | {"size_y": y.size, "size_x": x.size}


def _pool(out: Writer, node: Node, op: ops.Pool) -> None:
    windows = sliding_windows(node)
    fields = _window_fields(windows.get(1, Sliding(1)), windows.get(2, Sliding(1)))
    out.add("MaxPool" if op.kind == "max" else "AveragePool", node.inputs, node, **fields)


def _parameters(out: Writer, node: Node, stored: np.ndarray, flags: int = 0) -> list[int]:
    """The weight, in the form `stored`, and a bias, as values of their own: the runtime frees what it has packed.

    The weights cache finds a packing by these two names alone, among all the programs of a process. So there is always
    a bias, and its name stands for all else that decides the packing: the scales, the zero points and the kernel.
    """
    x, weight, *rest = node.inputs
    bias = rest[0].data if rest else np.zeros(weight.type.sizes[0], weight.type.real.dtype)
    bias_type = TensorType(bias.shape, bias.dtype)
    if x.quant and weight.quant:
        scales = np.float32(x.quant.scale) * np.array(weight.quant.scales, np.float32)
        quant = Quant(INT32, tuple(scales.tolist()), axis=weight.quant.axis)
        bias, bias_type = quant.quantize(bias), TensorType(bias.shape, INT32, quant)
    # XNNPACK merges a pad that nothing else reads into the convolution, which may then take another kernel.
    pad = (x.op, len(out.graph.users[x]), x in out.graph.outputs) if isinstance(x.op, ops.Pad) else None
    use = (node.op, x.type, weight.type, node.type, pad, flags)
    # The kernels that round rows pack the bias too, but are looked up by the weight's name alone.
    weight_use = (weight.type, bias.tobytes()) if _rounds_rows(node) else None
    weight_type = weight.type.with_shape(stored.shape)
    if _was_float16(node):  # XNNPACK widens them as it packs, so the file need not
        stored, bias = stored.astype(FLOAT16), bias.astype(FLOAT16)
        weight_type, bias_type = TensorType(stored.shape, FLOAT16), TensorType(bias.shape, FLOAT16)
    return [out.packed(stored, weight_type, weight_use), out.packed(bias, bias_type, use)]


def _was_float16(layer: Node) -> bool:
    """Whether the layer is a float16 one that was widened, so that float16 holds its parameters exactly."""
    x, *parameters = layer.inputs
    while isinstance(x.op, ops.Reshape | ops.Transpose):
        (x,) = x.inputs
    if x.op != ops.Cast(FLOAT32) or x.inputs[0].dtype != FLOAT16 or any(it.dtype != FLOAT32 for it in layer.inputs):
        return False
    with np.errstate(over="ignore"):
        return all(np.array_equal(it.data.astype(FLOAT16), it.data) for it in parameters)


def _rounds_rows(node: Node) -> bool:
    x, weight, *_ = node.inputs
    return isinstance(node.op, ops.Linear) and node.op.rounds_rows and bool(weight.quant) and not x.quant


def _linear(out: Writer, node: Node, op: ops.Linear) -> None:
    x, weight, *_ = node.inputs
    transposed = not weight.quant and not weight.data.flags.c_contiguous and out.holds(weight.data.T)
    stored, flags = (weight.data.T, xnnpack.TRANSPOSED_WEIGHTS) if transposed else (weight.data, 0)
    rows = out.rounded_rows(x) if _rounds_rows(node) else x
    out.add("FullyConnected", [rows, *_parameters(out, node, stored, flags)], node, flags=flags)


def _packed_linear(out: Writer, node: Node, op: ops.PackedLinear) -> None:
    """As with `_parameters`, the weight's name stands for all that is packed with it."""
    x, given = node.inputs[0], bias_of(node)
    bias = given.data if given else np.zeros(node.type.max_sizes[-1], FLOAT32)
    weight = out.block_matrix(matrix_of(node), (op, bias.tobytes()))
    rows = out.rounded_rows(x) if op.rounding else x
    out.add("FullyConnected", [rows, weight, out.packed(bias, TensorType(bias.shape, FLOAT32))], node)


def _matmul(out: Writer, node: Node, op: ops.MatMul) -> None:
    a, b = node.inputs
    if a is b and isinstance(b.op, ops.Transpose | ops.Reshape):
        # XNNPACK alters a transpose that only a product reads, as if that were its right operand alone.
        EMITTERS[type(a.op)](out, b := Node(a.op, a.inputs, a.quant), a.op)
    out.add("BatchMatMul", [a, out.packed(b.data, b.type) if b.is_constant else b], node)


def _conv(out: Writer, node: Node, op: ops.Conv) -> None:
    x, weight, *_ = node.inputs
    outputs, _, _, group_inputs = weight.type.sizes
    if weight.quant and not x.quant:  # it is pointwise, and only the product has kernels for this mixture
        out.add("FullyConnected", [x, *_parameters(out, node, weight.data.reshape(outputs, group_inputs))], node)
        return
    # XNNPACK picks its depthwise kernels from the groups.
    groups = {"groups": op.groups, "group_inputs": group_inputs, "group_outputs": outputs // op.groups}
    kind, fields = "Conv", _window_fields(*op.windows) | groups
    if isinstance(op, TransposedConv):
        kind, fields = "TransposedConv", fields | {"adjust_y": op.extra[0], "adjust_x": op.extra[1]}
    out.add(kind, [x, *_parameters(out, node, weight.data)], node, **fields)


def _mean(out: Writer, node: Node, op: ops.Reduce) -> None:
    """The one reduction is a mean over H and W, so bring the axes together and make them those."""
    (x,) = node.inputs
    if op.axes == pooled_axes(x.rank):
        out.add("GlobalAveragePool", [x], node, flags=xnnpack.KEEP_DIMS)
        return
    before, after = range(op.axes[0]), [axis for axis in range(op.axes[0], x.rank) if axis not in op.axes]
    source, order = out.id(x), [*before, *op.axes, *after]
    if order != sorted(order):
        source = _transpose(out, x, order, x.type.with_shape(ops.reorder(x.shape, order)))
    outer, _, cells, inner = image_of_mean(x.shape, op.axes)
    image = _reshape(out, source, x.type.with_shape((outer, 1, cells, inner)))
    means = out.add("GlobalAveragePool", [image], node.type.with_shape((outer, 1, 1, inner)), flags=xnnpack.KEEP_DIMS)
    _reshape(out, means, node)


def _concat(out: Writer, node: Node, op: ops.Concat) -> None:
    out.add(f"Concat{len(node.inputs)}", node.inputs, node, axis=op.axis)


def _slice(out: Writer, node: Node, op: ops.Slice) -> None:
    sizes = list(map(upper_bound, op.sizes))  # XNNPACK stops at the end of an axis
    out.add("Slice", node.inputs, node, rank=node.rank, starts=op.starts, sizes=sizes)


def _pad(out: Writer, node: Node, op: ops.Pad) -> None:
    before, after = zip(*op.pads, strict=True)
    value = op.value if not node.quant else node.quant.dequantize(node.quant.quantize(np.array(op.value))).item()
    out.add("Pad", node.inputs, node, before=before, after=after, value=value)


def _resize(out: Writer, node: Node, op: ops.Resize) -> None:
    corners = any(sampling.mode == "linear_corners" for sampling in op.samplings if sampling)
    flags = xnnpack.ALIGN_CORNERS if corners else 0
    out.add("ResizeBilinear", node.inputs, node, height=node.shape[1], width=node.shape[2], flags=flags)


def _cast(out: Writer, node: Node, op: ops.Cast) -> None:
    out.add("Copy" if node.type == node.inputs[0].type else "Convert", node.inputs, node)


EMITTERS: dict[type[ops.Op], Callable[[Writer, Node, Any], object]] = {
    ops.Unary: _unary,
    ops.Binary: lambda out, node, op: out.add(BINARY[op.function], node.inputs, node),
    ops.Clamp: lambda out, node, op: out.add("Clamp", node.inputs, node),
    ops.Cast: _cast,
    ops.Reshape: _any_reshape,
    Lift: lambda out, node, op: out.add("Multiply", node.inputs, node),
    ops.Transpose: lambda out, node, op: _transpose(out, node.inputs[0], op.order, node),
    ops.Slice: _slice,
    ops.Pad: _pad,
    ops.Concat: _concat,
    ops.Pool: _pool,
    ops.Resize: _resize,
    ops.Conv: _conv,
    TransposedConv: _conv,
    ops.Linear: _linear,
    ops.PackedLinear: _packed_linear,
    ops.MatMul: _matmul,
    ops.Reduce: _mean,
    ops.Softmax: lambda out, node, op: out.add("Softmax", node.inputs, node),
}


def _fusable_clamps(graph: Graph) -> dict[Node, Node]:
    """Each clamp that the node before it can apply, by that node."""
    outputs, fused = set(graph.outputs), {}
    for node in graph.operations:
        x = node.inputs[0]
        if isinstance(node.op, ops.Clamp) and x.type == node.type and len(graph.users[x]) == 1 and x not in outputs:
            clamps = isinstance(x.op, ops.Binary) and x.op.function in _CLAMPING_BINARY
            if clamps or isinstance(x.op, ops.Conv | ops.Linear | ops.PackedLinear | ops.Pool):
                fused[x] = node
    return fused


def emit(graph: Graph, number: int) -> Payload:
    out = Writer(graph, _fusable_clamps(graph))
    applied = set(out.fused.values())
    for node in graph.operations:
        if node not in applied:
            EMITTERS[type(node.op)](out, node, node.op)
    return out.payload()
