"""What the stock kernels run, and the rewrites that lead there."""

from __future__ import annotations

from dataclasses import replace

from lowtide.ir import Node, build, ops
from lowtide.ir.rules.resizing import resize_by_lookups
from lowtide.ir.types import FLOAT64
from lowtide.passes import decompose
from lowtide.passes.pooling import PoolLimits, check_pooling, pooling_rules
from lowtide.passes.precision import NARROW_FLOATS, in_float32
from lowtide.passes.resampling import resize_line_as_image
from lowtide.targets.base import Refusal, lacks
from lowtide.targets.portable import kernels
from lowtide.targets.portable.division import check_division, from_floor_division, from_fmod
from lowtide.targets.portable.foreign import STOCK_KERNELS
from lowtide.targets.portable.sampling import check_resize

_RUNTIME = "the stock runtime"
POOLS = PoolLimits(
    channels_last=False,
    torch_padding=True,
    dilated_max=True,
    counted_padding=True,
    divisor=True,
    adaptive=("average",),
    indices=True,
)


def check(node: Node) -> Refusal | None:
    op = node.op
    if isinstance(op, ops.Foreign):
        return _check_foreign(node, op)
    return _check_types(node) or _check_operator(node) or check_division(node) or check_pooling(node, POOLS)


def _check_foreign(node: Node, op: ops.Foreign) -> Refusal | None:
    kernel = STOCK_KERNELS.get(op.operator)
    if not kernel:
        return Refusal(f"{_RUNTIME} has no kernel for this operator", "express the layer with other operators")
    if node.inputs[0].dtype not in kernel.dtypes:
        return Refusal(f"the stock {kernel.name} takes no {node.inputs[0].dtype}", f"use {kernel.dtypes[0]}")
    return None


def _check_types(node: Node) -> Refusal | None:
    tensors = (node, *node.inputs)
    if isinstance(node.op, ops.Cast):
        return None
    only_moves = isinstance(node.op, ops.Movement) and all(
        x.quant == node.quant for x in node.inputs if x.type.real.is_float
    )
    if any(x.quant for x in tensors) and not only_moves:
        return Refusal("stock kernels do not compute on quantized tensors", "compile in float")
    if any(x.dtype in NARROW_FLOATS for x in tensors) and not only_moves:
        return Refusal("stock kernels round each step of 16-bit arithmetic", "use float32")
    return None


def _check_operator(node: Node) -> Refusal | None:
    match node.op:
        case ops.Unary(function) if function not in kernels.UNARY:
            return lacks(_RUNTIME, node)
        case ops.Binary(function) if function not in kernels.BINARY:
            return lacks(_RUNTIME, node)
        case ops.Unary("sign") if node.type.is_float:
            return Refusal("the stock sign of NaN is NaN", "compare with zero")
        case ops.Put(combine=combine) if combine not in ("set", "add"):
            return Refusal(f"the stock scatter kernels set or add, and have no {combine}", "compile for cpu")
        case ops.ArgSort(stable=True):
            return Refusal("the stock topk leaves equal values in any order", "use topk")
        case ops.Cumulate(combine) if combine != "add":
            return lacks(_RUNTIME, node)
        case ops.RoiAlign(samples=0):
            return Refusal("stock kernels cannot vary the number of samples", "set sampling_ratio, or compile for cpu")
        case ops.Suppress():
            return Refusal(f"{_RUNTIME} has no kernel for non-maximum suppression", "compile for cpu")
        case ops.Softmax(log=True) if node.dtype == FLOAT64:
            return Refusal("the stock log_softmax takes no float64", "use float32")
        case ops.Softmax(masked=True):
            return Refusal("the stock softmax gives NaN for a wholly masked row", "call softmax yourself")
        case ops.Resize():
            return check_resize(node, node.op)
        case ops.Conv(windows) if len(windows) > 2:
            return Refusal("the stock convolution has at most 2 spatial axes", "use 2-d convolutions")
        case ops.Conv(windows) if any(window.pad[0] != window.pad[1] for window in windows):
            return Refusal("the stock convolution pads both sides alike", "pad explicitly")
    return None if type(node.op) in kernels.KERNELS else lacks(_RUNTIME, node)


def pad_before_convolution(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Conv) or all(window.pad[0] == window.pad[1] for window in node.op.windows):
        return None
    x, *parameters = node.inputs
    pads = {axis: window.pad for axis, window in zip(node.op.spatial_axes, node.op.windows, strict=True)}
    windows = tuple(replace(window, pad=(0, 0), counted=(0, 0)) for window in node.op.windows)
    return Node(replace(node.op, windows=windows), [build.pad(x, pads), *parameters], node.quant)


RULES = (
    decompose.through_float,
    in_float32,
    *pooling_rules(POOLS),
    decompose.expand_activation,
    decompose.expand_prelu,
    decompose.softmax_by_parts,
    decompose.normalize_by_parts,
    decompose.linear_as_matmul,
    decompose.conv3d_as_2d,
    resize_line_as_image,
    decompose.resize_by_axis,
    decompose.cumulation_by_doubling,
    decompose.stable_by_two_sorts,
    decompose.fourier_as_products,
    decompose.roi_align_by_lookups,
    resize_by_lookups,
    pad_before_convolution,
    from_floor_division,
    from_fmod,
)
