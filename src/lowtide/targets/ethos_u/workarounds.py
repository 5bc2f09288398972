"""Valid TOSA that Vela 5.2 compiles to wrong commands without a word, and forms of it that Vela gets right.

Vela moves a slice into the operator that reads it, and the copies of a concatenation or a pad into the operators that
write its parts. Some of its later steps lose these offsets. A *fence* is an operator that changes no value, and takes
the offset in their place.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from lowtide.ir.types import BOOL, INT32
from lowtide.targets.tosa.support import kernel_of
from lowtide.targets.tosa.tensors import Tensor, apply, elementwise, reshape, shape_constant

_MAX_DILATION = 2  # of the NPU itself
_MAX_PAD = 127
_NPU_RANK = 4
_REDUCTIONS = ("REDUCE_MAX", "REDUCE_MIN", "REDUCE_SUM", "ARGMAX")
_ABSORBED = ("RESHAPE", "RESCALE")
_WINDOWS = ("CONV2D", "DEPTHWISE_CONV2D", "AVG_POOL2D", "MAX_POOL2D")
_JOINS = ("CONCAT", "PAD")
_ABSORB_A_RESCALE = ("CONV2D", "DEPTHWISE_CONV2D", "MATMUL", "REDUCE_SUM")
_LEAVE_NO_TENSOR = ("RESHAPE", "RESCALE", "CLAMP", "TABLE")  # or may not, once Vela has fused them

_fences: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # so that readers share one


def for_u85(tensor: Tensor) -> Tensor:
    return _allot_whole_bricks(_for_every_npu(tensor), ("REDUCE_MAX", "REDUCE_MIN", "ARGMAX"))


def for_u55(tensor: Tensor) -> Tensor:
    tensor = _keep_offsets_from_rescales(_for_every_npu(tensor))
    return _allot_whole_bricks(_broadcast_first_operand(tensor), ("REDUCE_MAX",))


def _for_every_npu(tensor: Tensor) -> Tensor:
    return _keep_offsets_from_reductions(_keep_padding(_give_each_window_input(tensor)))


def _with_inputs(tensor: Tensor, *inputs: Tensor, shape: Sequence[int] | None = None, **changes: Any) -> Tensor:
    """The same operator, with its first inputs replaced."""
    inputs += tensor.inputs[len(inputs) :]
    return apply(
        tensor.operator, *inputs, shape=shape or tensor.shape, dtype=tensor.dtype, **tensor.attributes | changes
    )


def _fencing(tensor: Tensor, is_chosen: Callable[[Tensor], bool]) -> Tensor:
    inputs = tuple(_fence(x) if is_chosen(x) else x for x in tensor.inputs)
    return tensor if inputs == tensor.inputs else _with_inputs(tensor, *inputs)


def _behind(x: Tensor, passed: Collection[str] = ("RESHAPE",)) -> Tensor:
    return _behind(x.inputs[0], passed) if x.operator in passed else x


def _fence(x: Tensor) -> Tensor:
    if x.dtype == INT32:
        fence = elementwise("ADD", x, 0)
    elif x.dtype == BOOL:
        fence = elementwise("LOGICAL_OR", x, False)
    else:
        low, high = (
            list(np.array(bound, x.dtype).tobytes()) for bound in (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        )
        fence = apply("CLAMP", x, min_val=low, max_val=high)
    return _fences.setdefault(x.serial, fence)


def _keep_padding(tensor: Tensor) -> Tensor:
    """Vela holds the padding before an axis as a negative offset, which that of a slice displaces.

    It also turns a pad into a convolution's own padding, and a wide dilation into several offsets.
    """
    if tensor.operator in _WINDOWS:
        needs_offsets = (
            any(tensor.attributes["pad"][::2]) or max(tensor.attributes.get("dilation", [1])) > _MAX_DILATION
        )
    else:
        needs_offsets = tensor.operator == "PAD" and tensor.rank == _NPU_RANK
    if needs_offsets and _behind(tensor.inputs[0]).operator == "SLICE":
        return _with_inputs(tensor, _fence(tensor.inputs[0]))
    return tensor


def _give_each_window_input(tensor: Tensor) -> Tensor:
    """Vela splits a convolution by dilation and by rows, and cannot state a part whose windows see only padding."""
    if not (kernel := kernel_of(tensor)):
        return tensor
    x, zero = tensor.inputs[0], tensor.inputs[3]
    pad, stride, dilation = (tensor.attributes[name] for name in ("pad", "stride", "dilation"))

    def reaches_input(axis: int) -> bool:
        starts = np.arange(tensor.shape[axis + 1]) * stride[axis] - pad[2 * axis]
        skipped = np.maximum(-(starts // dilation[axis]), 0)  # cells before the first one that is past the padding
        return bool(np.all((skipped < kernel[axis]) & (starts + skipped * dilation[axis] < x.shape[axis + 1])))

    if reaches_input(0) and reaches_input(1) and max(pad) <= _MAX_PAD:
        return tensor
    shape = (x.shape[0], x.shape[1] + sum(pad[:2]), x.shape[2] + sum(pad[2:]), x.shape[3])
    padded = apply("PAD", _fence(x), shape_constant([0, 0, *pad, 0, 0]), zero, shape=shape)
    return _with_inputs(tensor, _fence(padded), pad=[0] * 4)


def _keep_offsets_from_reductions(tensor: Tensor) -> Tensor:
    """Vela reshapes a reduction to three axes, and drops both of its offsets."""
    if tensor.operator in _REDUCTIONS and _behind(tensor.inputs[0], _ABSORBED).operator == "SLICE":
        return _with_inputs(tensor, _with_fenced_slice(tensor.inputs[0]))
    if tensor.operator in _JOINS:
        return _fencing(tensor, lambda x: _behind(x, _ABSORBED).operator in _REDUCTIONS)
    return tensor


def _with_fenced_slice(x: Tensor) -> Tensor:
    return _fence(x) if x.operator == "SLICE" else _with_inputs(x, _with_fenced_slice(x.inputs[0]))


def _becomes_product(x: Tensor) -> bool:
    if x.operator != "RESCALE":
        return False
    return INT32 in (x.dtype, x.inputs[0].dtype) and x.inputs[0].operator not in _ABSORB_A_RESCALE


def _keep_offsets_from_rescales(tensor: Tensor) -> Tensor:
    """On a U55, a rescale from or to 32 bits that nothing absorbs becomes a product, which has neither offset."""
    if _becomes_product(tensor) and _behind(tensor.inputs[0]).operator in ("SLICE", *_JOINS):
        return _with_inputs(tensor, _fence(tensor.inputs[0]))
    if tensor.operator in ("SLICE", *_JOINS):
        return _fencing(tensor, lambda x: _becomes_product(_behind(x)))
    return tensor


def _broadcast_first_operand(tensor: Tensor) -> Tensor:
    """A U55 broadcasts only its second operand. Vela fails to swap a single value that has more axes than the NPU."""
    if tensor.rank <= _NPU_RANK or len(tensor.inputs) < 2 or tensor.operator in _JOINS:
        return tensor
    a, b = tensor.inputs[:2]
    if a.shape != (1,) * tensor.rank or b.shape != tensor.shape or b.size == 1:
        return tensor
    shape = (math.prod(b.shape[: 1 - _NPU_RANK]), *b.shape[1 - _NPU_RANK :])
    return reshape(_with_inputs(tensor, reshape(a, (1,) * _NPU_RANK), reshape(b, shape), shape=shape), tensor.shape)


def _writers(x: Tensor) -> Iterator[Tensor]:
    """The operators, one of which writes the memory of `x`."""
    yield x
    if x.operator in _LEAVE_NO_TENSOR:
        yield from _writers(x.inputs[0])


def _allot_whole_bricks(tensor: Tensor, searches: tuple[str, ...]) -> Tensor:
    """Vela searches along the width of a 3-d view. If the input's writer has that view too, channels are padded to 16.

    The memory is still allotted for the shape that TOSA states, so that shape must be the view.
    """
    if tensor.operator not in searches:
        return tensor
    (x,), axis = tensor.inputs, tensor.attributes["axis"]
    before, _, after = view = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    may_share = any((1, *y.shape)[-2:] == view[1:] or y.operator.startswith("REDUCE") for y in _writers(x))
    if x.shape[-1] == after or not may_share:
        return tensor
    shape = (before, after) if tensor.operator == "ARGMAX" else (before, 1, after)
    return reshape(_with_inputs(tensor, reshape(x, view), shape=shape, axis=1), tensor.shape)
