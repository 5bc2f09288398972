"""Valid TOSA that Vela 5.2 compiles to wrong commands without a word, and forms of it that Vela gets right."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from lowtide.ir import Graph, Node, ops
from lowtide.ir.rewrite import transform
from lowtide.ir.types import BOOL, INT8, INT16, INT32
from lowtide.targets.ethos_u.fences import behind, fence, fenced, with_inputs
from lowtide.targets.tosa.support import kernel_of
from lowtide.targets.tosa.tensors import INT48, Tensor, apply, constant, reshape, shape_constant

Workaround = Callable[[Tensor], Tensor]

# What the NPU's registers hold.
_MAX_DILATION, _MAX_PAD, NPU_RANK = 2, 127, 4
_SUM_FACTORS = {INT8: 1 << 19, INT16: 1 << 14}  # by which a U55 multiplies the coarser operand of an addition

_WINDOWS = ("CONV2D", "DEPTHWISE_CONV2D", "AVG_POOL2D", "MAX_POOL2D")
_REDUCTIONS = ("REDUCE_MAX", "REDUCE_MIN", "REDUCE_SUM", "ARGMAX")
_RESHAPED = (*_REDUCTIONS, "TRANSPOSE")  # Vela gives their results a view of its own
_JOINS = ("CONCAT", "PAD")
_ABSORBED = ("RESHAPE", "RESCALE")  # by a neighbour, where Vela can
_ABSORB_A_RESCALE = ("CONV2D", "DEPTHWISE_CONV2D", "MATMUL", "REDUCE_SUM")
_END_IN_A_RESCALE = (ops.Softmax, ops.Normalize, ops.Cast)  # that nothing absorbs


def copy_shared_masks(graph: Graph) -> Graph:
    """On the NPU true is -1. Vela turns a boolean output's to 1, for its other readers too."""
    outputs = (Node(ops.Binary("or"), [y, y]) if y.dtype == BOOL and graph.users[y] else y for y in graph.outputs)
    return Graph(graph.inputs, tuple(outputs), graph.state_pairs)


def fence_shared_reshapes(graph: Graph) -> Graph:
    """Vela copies a lone rescale for each elementwise reader. Across a reshape, a copy's two shapes are at odds."""
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.operations:
        for source in node.inputs:
            readers[source].append(node)

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        is_shared = len(readers[node]) > 1 and all(isinstance(it.op, ops.Elementwise) for it in readers[node])
        if (
            isinstance(node.op, ops.Reshape)
            and is_shared
            and node.quant
            and isinstance(inputs[0].op, _END_IN_A_RESCALE)
        ):
            inputs = [Node(ops.Clamp(-math.inf, math.inf), inputs, inputs[0].quant)]
        return node.with_inputs(inputs)

    return transform(graph, rebuild)


def _reaches_input(tensor: Tensor, axis: int) -> bool:
    """Whether each of a convolution's windows has a cell that is not padding."""
    pad, stride, dilation = (tensor.attributes[name] for name in ("pad", "stride", "dilation"))
    starts = np.arange(tensor.shape[axis + 1]) * stride[axis] - pad[2 * axis]
    skipped = np.maximum(-(starts // dilation[axis]), 0)
    firsts = starts + skipped * dilation[axis]
    return bool(np.all((skipped < kernel_of(tensor)[axis]) & (firsts < tensor.inputs[0].shape[axis + 1])))


def _pad_in_memory(tensor: Tensor) -> Tensor:
    """Vela keeps only the low bits of a long padding, and cannot state a part of a convolution that sees no input."""
    if kernel_of(tensor):
        value, is_whole = tensor.inputs[3], _reaches_input(tensor, 0) and _reaches_input(tensor, 1)
    elif tensor.operator == "MAX_POOL2D":
        value, is_whole = constant(np.iinfo(tensor.dtype).min, tensor.dtype), True
    else:
        return tensor
    x, pad = tensor.inputs[0], tensor.attributes["pad"]
    if is_whole and max(pad) <= _MAX_PAD:
        return tensor
    shape = (x.shape[0], x.shape[1] + sum(pad[:2]), x.shape[2] + sum(pad[2:]), x.shape[3])
    padded = apply("PAD", fence(x), shape_constant([0, 0, *pad, 0, 0]), value, shape=shape)
    return with_inputs(tensor, fence(padded), pad=[0] * 4)


def _keep_padding(tensor: Tensor) -> Tensor:
    """While it splits an operator, Vela holds the padding before an axis as an offset, which a slice's displaces.

    It also turns a pad into a convolution's own padding, and a wide dilation into several offsets.
    """
    if tensor.operator in _WINDOWS:
        is_spread = max(tensor.attributes.get("dilation", [1])) > _MAX_DILATION
        has_offsets = is_spread or any(tensor.attributes["pad"][::2])
    else:
        has_offsets = tensor.operator == "PAD" and tensor.rank == NPU_RANK
    return fenced(tensor, lambda x: behind(x).operator == "SLICE") if has_offsets else tensor


def _keep_rank_of_slices(tensor: Tensor) -> Tensor:
    """Vela moves a slice past leading axes of 1. Above four axes, its sizes then meet the wrong ones of its reader."""
    if tensor.operator != "RESHAPE" or tensor.rank <= NPU_RANK:
        return tensor
    return fenced(tensor, lambda x: x.operator == "SLICE" and tensor.shape == (1,) * (tensor.rank - x.rank) + x.shape)


def _with_fenced_slice(x: Tensor) -> Tensor:
    return fence(x) if x.operator == "SLICE" else with_inputs(x, _with_fenced_slice(x.inputs[0]))


def _keep_offsets_from_reductions(tensor: Tensor) -> Tensor:
    """Vela reshapes a reduction to three axes, and drops both of its offsets."""
    if tensor.operator in _REDUCTIONS and behind(tensor.inputs[0], _ABSORBED).operator == "SLICE":
        return _with_fenced_slice(tensor)
    if tensor.operator in _JOINS:
        return fenced(tensor, lambda x: behind(x, _ABSORBED).operator in _REDUCTIONS)
    return tensor


def _keep_offset_between_joins(tensor: Tensor) -> Tensor:
    """Vela gives each part of a join its own copy of a rescale that follows, and the part's offset replaces its own."""
    if tensor.operator not in _JOINS:
        return tensor
    return fenced(tensor, lambda x: behind(x).operator == "RESCALE" and behind(x, _ABSORBED).operator in _JOINS)


def _keep_offset_from_multipliers(tensor: Tensor) -> Tensor:
    """A depthwise convolution with several outputs for each input ends in a transpose, which takes no offset."""

    def multiplies(x: Tensor) -> bool:
        return x.operator == "DEPTHWISE_CONV2D" and x.shape[3] > x.inputs[0].shape[3]

    return fenced(tensor, lambda x: multiplies(behind(x, _ABSORBED))) if tensor.operator in _JOINS else tensor


def _factors(rescale: Tensor) -> np.ndarray:
    multipliers, shifts = (np.asarray(operand.data, np.int32) for operand in rescale.inputs[1:3])
    return np.asarray(np.ldexp(multipliers, -shifts))


def _is_unit_rescale(x: Tensor) -> bool:
    return x.operator == "RESCALE" and bool(np.all(_factors(x) == 1))


def _keep_wider_range(absorbers: tuple[str, ...], tensor: Tensor) -> Tensor:
    """An operator with no scale of its own absorbs a rescale to more bits, and Vela clips that to the narrower type."""
    if tensor.operator != "RESCALE" or tensor.dtype.itemsize <= tensor.inputs[0].dtype.itemsize:
        return tensor
    if _is_unit_rescale(tensor) or np.asarray(tensor.inputs[3].data).any():  # one with a zero point is not absorbed
        return tensor
    return fenced(tensor, lambda x: behind(x).operator in absorbers or _is_unit_rescale(behind(x)))


def _is_one_pass_sum(x: Tensor) -> bool:
    """Whether Vela makes one operation of an addition and its three rescales. It does not if two of them are equal."""
    if x.operator != "RESCALE" or x.dtype == INT32 or x.inputs[0].operator not in ("ADD", "SUB"):
        return False
    a, b = x.inputs[0].inputs
    if any(y.operator != "RESCALE" or y.inputs[0].data is not None for y in (a, b)):
        return False
    dtype, (low, high) = a.inputs[0].dtype, sorted(float(_factors(y).max()) for y in (a, b))
    return dtype == b.inputs[0].dtype and dtype in _SUM_FACTORS and low < high == _SUM_FACTORS[dtype]


def _becomes_product(x: Tensor) -> bool:
    is_wide = x.operator == "RESCALE" and INT32 in (x.dtype, x.inputs[0].dtype)
    return is_wide and x.inputs[0].operator not in _ABSORB_A_RESCALE


def _keep_offsets_from_rescales(tensor: Tensor) -> Tensor:
    """On a U55, a rescale from or to 32 bits that nothing absorbs becomes a product, which has neither offset."""
    if _becomes_product(tensor):
        return fenced(tensor, lambda x: behind(x).operator in ("SLICE", *_JOINS))
    # Where it has several readers, each gets a copy of the product, whose shapes a reshape sets at odds.
    if tensor.operator in ("SLICE", *_JOINS) or (tensor.operator == "RESHAPE" and tensor.dtype != INT32):
        return fenced(tensor, lambda x: _becomes_product(behind(x)) and not _is_one_pass_sum(behind(x)))
    return tensor


def _broadcast_first_operand(tensor: Tensor) -> Tensor:
    """A U55 broadcasts only its second operand. Vela fails to swap a single value that has more axes than the NPU."""
    if tensor.rank <= NPU_RANK or len(tensor.inputs) < 2 or tensor.operator in _JOINS:
        return tensor
    a, b = tensor.inputs[:2]
    if a.shape != (1,) * tensor.rank or b.shape != tensor.shape or b.size == 1:
        return tensor
    shape = (math.prod(b.shape[: 1 - NPU_RANK]), *b.shape[1 - NPU_RANK :])
    return reshape(with_inputs(tensor, reshape(a, (1,) * NPU_RANK), reshape(b, shape), shape=shape), tensor.shape)


def _is_unscaled_sum(x: Tensor) -> bool:
    return _is_unit_rescale(x) and x.inputs[0].dtype == INT48


def _keep_scales_short(tensor: Tensor) -> Tensor:
    """A U85 scales 48-bit sums by 15 bits. Where that scale is 1, Vela puts the 31 bits of the next rescale there."""
    return fenced(tensor, lambda x: _is_unscaled_sum(behind(x))) if tensor.operator == "RESCALE" else tensor


def _writers(x: Tensor) -> Iterator[Tensor]:
    """The operators, one of which writes the memory of `x` once Vela has fused the others."""
    yield x
    if x.operator in (*_ABSORBED, "CLAMP", "TABLE"):
        yield from _writers(x.inputs[0])


def _allot_whole_bricks(searches: tuple[str, ...], tensor: Tensor) -> Tensor:
    """Vela searches along the width of a 3-d view. If the input's writer has that view too, channels are padded to 16.

    The memory is still allotted for the shape that TOSA states, so that shape must be the view.
    """
    if tensor.operator not in searches:
        return tensor
    (x,), axis = tensor.inputs, tensor.attributes["axis"]
    before, _, after = view = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    may_share = any((1, *y.shape)[-2:] == view[1:] or y.operator in _RESHAPED for y in _writers(x))
    if x.shape[-1] == after or not may_share:
        return tensor
    shape = (before, after) if tensor.operator == "ARGMAX" else (before, 1, after)
    return reshape(with_inputs(tensor, reshape(x, view), shape=shape, axis=1), tensor.shape)


def _in_turn(*workarounds: Workaround) -> Workaround:
    return lambda tensor: functools.reduce(lambda latest, workaround: workaround(latest), workarounds, tensor)


_SHARED = (
    _pad_in_memory,
    _keep_padding,
    _keep_rank_of_slices,
    _keep_offsets_from_reductions,
    _keep_offset_between_joins,
    _keep_offset_from_multipliers,
)
for_u55 = _in_turn(
    *_SHARED,
    functools.partial(_keep_wider_range, ()),
    _keep_offsets_from_rescales,
    _broadcast_first_operand,
    functools.partial(_allot_whole_bricks, ("REDUCE_MAX",)),  # its argmax is a pool of Vela's own making
)
for_u85 = _in_turn(
    *_SHARED,
    functools.partial(_keep_wider_range, ("SELECT", "MAX_POOL2D", "REDUCE_MAX", "REDUCE_MIN")),
    _keep_scales_short,
    functools.partial(_allot_whole_bricks, ("REDUCE_MAX", "REDUCE_MIN", "ARGMAX")),
)
