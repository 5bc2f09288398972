"""What OpenVINO runs, and the rewrites that lead there."""

from __future__ import annotations

import math
from dataclasses import replace

from lowtide.ir import Node, Sliding, build, ops
from lowtide.ir.dims import lower_bound, upper_bound
from lowtide.ir.rules.resizing import resize_by_lookups
from lowtide.ir.types import BOOL, FLOAT32, FLOAT64, INT8, INT16, UINT8
from lowtide.passes import decompose
from lowtide.passes.long_sums import LONGEST_SUM
from lowtide.passes.pooling import PoolLimits, check_pooling, counts_padding, pooling_rules
from lowtide.passes.pooling.geometry import has_empty_window
from lowtide.passes.pooling.windows import pad_explicitly
from lowtide.passes.precision import follows_layer, in_float32
from lowtide.targets.base import Refusal, lacks
from lowtide.targets.openvino import operators
from lowtide.targets.openvino.integers import check_integers, integers_in_float32
from lowtide.targets.openvino.movement import REDUCTIONS

_LONGEST_NORM = 1 << 17
_LONGEST_STABLE_SORT = 128
_ALMOST_ZERO = 2.0**-126
POOLS = PoolLimits(
    spatial_ranks=(1, 2, 3),
    channels_last=False,
    dilated_max=True,
    counted_padding=True,
    adaptive=("max", "average"),
    indices=True,
)


def check(node: Node) -> Refusal | None:
    if type(node.op) not in operators.OPERATORS or (isinstance(node.op, ops.Foreign) and not _is_grid_sample(node)):
        return lacks("OpenVINO", node)
    return _check_tensors(node) or _check_operator(node) or check_pooling(node, POOLS)


def _is_grid_sample(call: Node) -> bool:
    return isinstance(call.op, ops.Foreign) and call.op.operator == operators.GRID_SAMPLE and call.dtype == FLOAT32


KEPT = {operators.GRID_SAMPLE: _is_grid_sample}


def _check_tensors(node: Node) -> Refusal | None:
    for x in (node, *node.inputs):
        if x.dtype == FLOAT64:
            return Refusal("OpenVINO computes float64 in float32", "convert the model with .float()")
        if 0 in x.shape:
            return Refusal("OpenVINO takes no empty tensor", "remove it from the model")
    may_overflow = not node.op.selects and any(x.dtype != BOOL for x in node.inputs)
    if not node.quant and node.dtype in (INT8, UINT8, INT16) and may_overflow:
        return Refusal(f"OpenVINO saturates {node.dtype} results, which PyTorch wraps", "compute in int32")
    return check_integers(node)


def _check_operator(node: Node) -> Refusal | None:
    match node.op:
        case ops.Unary(function) if function not in (*operators.UNARY, "leaky_relu", "elu"):
            return lacks("OpenVINO", node)
        case ops.Unary(function) if _is_coarse(node, function):
            return Refusal(f"OpenVINO's {function} loses the digits of small results", "use another activation")
        case ops.Normalize(axes) if math.prod(ops.reorder(node.type.max_sizes, axes)) > _LONGEST_NORM:
            return Refusal(f"OpenVINO's norm loses digits past {_LONGEST_NORM} cells", "use more groups")
        case ops.Binary(function) if function not in operators.BINARY:
            return lacks("OpenVINO", node)
        case ops.Softmax(masked=True):
            return Refusal("OpenVINO's softmax gives NaN for a wholly masked row", "call softmax yourself")
        case ops.Pool() if node.inputs[0].quant and counts_padding(node):
            return Refusal("OpenVINO's int8 average counts padding without its zero point", "pad explicitly")
        case ops.Pad() if node.inputs[0].quant:
            return Refusal("OpenVINO's int8 pad loses the zero point", "use the next layer's own padding")
        case ops.Conv() if _reads_mostly_padding(node):
            return Refusal("OpenVINO crashes if all but one of the windows lie in padding", "pad explicitly")
        case ops.Conv() if _has_idle_stride(node):
            return Refusal("OpenVINO misreads one channel with a stride across one column", "use a stride of 1 there")
        case ops.Reduce("mean", axes) if any(lower_bound(node.inputs[0].shape[axis]) <= 0 for axis in axes):
            return Refusal("OpenVINO's mean of no cells is 0, and not NaN", "raise that axis's min")
        case ops.Resize() if not _resizes_fixed_axes(node, node.op):
            return Refusal("a resize reads cells that are known when compiling", "export those axes with fixed sizes")
        case ops.Put(axes, combine) if len(axes) > 1 or combine not in REDUCTIONS or not node.type.is_float:
            return Refusal("OpenVINO sets, adds or multiplies floats along one axis", "use scatter or index_add")
        case ops.Cumulate(combine, axis) if combine != "add" or _is_long_sum(node, axis):
            return Refusal(f"OpenVINO's one scan is a sum, which loses digits past {LONGEST_SUM} floats", "use cumsum")
        case ops.ArgSort(_, count, _, stable=True) if upper_bound(count) > _LONGEST_STABLE_SORT:
            return Refusal("OpenVINO's stable sort makes a pass for each cell that it gives", "use topk")
        case ops.Conv(windows) if len(windows) > 3:
            return Refusal("a convolution has at most 3 spatial axes", "use fewer")
    return None


def _resizes_fixed_axes(node: Node, op: ops.Resize) -> bool:
    return all(isinstance(x.shape[axis], int) for x in (node, *node.inputs) for axis in op.axes)


def _is_long_sum(node: Node, axis: int) -> bool:
    return node.type.is_float and node.type.max_sizes[axis] > LONGEST_SUM


def _is_coarse(node: Node, function: str) -> bool:
    """Whether the kernel's error of 1e-7 could show. An activation fused with a layer has that layer's rounding too."""
    if function not in ("softplus", "elu", "mish") or node.quant or node.inputs[0].quant:
        return False
    return function == "softplus" or not follows_layer(node.inputs[0])


def _has_idle_stride(node: Node) -> bool:
    """Whether a convolution of one channel may have a stride across its only column."""
    if not isinstance(node.op, ops.Conv):
        return False
    return node.inputs[0].shape[1] == 1 and lower_bound(node.shape[-1]) <= 1 < node.op.windows[-1].stride


def add_spare_column(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Conv) or not _has_idle_stride(node):
        return None
    *others, last = node.op.windows
    windows = (*others, replace(last, pad=(last.pad[0], last.pad[1] + last.stride)))
    wider = Node(replace(node.op, windows=windows), node.inputs, node.quant)
    return build.slice_axis(wider, node.rank - 1, 0, node.shape[-1])


def _reads_mostly_padding(node: Node) -> bool:
    """Whether a convolution may have windows wholly in its padding, on an axis so short that few others remain."""
    axes = zip(node.op.windows, node.inputs[0].shape[2:], strict=True) if isinstance(node.op, ops.Conv) else ()
    return any(lower_bound(size) <= it.span + it.stride and has_empty_window(it, size) for it, size in axes)


def pad_short_axes(node: Node) -> Node | None:
    """OpenVINO would fold a pad of exact zeros back into the layer."""
    if not isinstance(node.op, ops.Conv) or not _reads_mostly_padding(node):
        return None
    x, *parameters = node.inputs
    padded = build.pad(x, {axis: window.pad for axis, window in enumerate(node.op.windows, 2)}, _ALMOST_ZERO)
    windows = tuple(replace(window, pad=(0, 0), counted=(0, 0)) for window in node.op.windows)
    return Node(replace(node.op, windows=windows), [padded, *parameters], node.quant)


def pad_quantized_average(node: Node) -> Node | None:
    is_affected = isinstance(node.op, ops.Pool) and node.inputs[0].quant and counts_padding(node)
    return pad_explicitly(node, POOLS) if is_affected else None


def mean_by_rows(node: Node) -> Node | None:
    """The stages of a large image's mean, as pools, which keep the layout that convolutions use."""
    if node.op != ops.Reduce("mean", (2, 3)) or node.rank != 4 or not (x := node.inputs[0]).type.is_float:
        return None
    height, width = x.shape[2:]
    if not (isinstance(height, int) and isinstance(width, int)):
        return None
    if node.quant or not x.inputs or not max(height, width) <= LONGEST_SUM < height * width:
        return None
    return build.pool("average", build.pool("average", x, {3: Sliding(width)}), {2: Sliding(height)})


RULES = (
    in_float32,
    integers_in_float32,
    *pooling_rules(POOLS),
    pad_quantized_average,
    pad_short_axes,
    add_spare_column,
    decompose.expand_activation,
    decompose.expand_prelu,
    decompose.expand_exact_division,
    decompose.softmax_by_parts,
    decompose.normalize_by_parts,
    decompose.cumulation_as_masked_sum,
    decompose.fourier_as_products,
    resize_by_lookups,
    decompose.pad_as_concat,
    decompose.through_float,
)
