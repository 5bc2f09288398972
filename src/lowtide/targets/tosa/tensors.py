"""TOSA operators as plain values, which can be inspected before they are serialized."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lowtide.ir.ops import reorder
from lowtide.ir.types import BOOL, INT8, INT32, INT64, DType
from lowtide.passes.lower import Refusal

# TOSA has no 64-bit tensors, so that dtype is free to stand for its 48-bit accumulator.
INT48 = INT64
MAX_RANK = 6
MAX_AXIS = 1 << 16  # no longer axis is made by merging others, since an Ethos-U cannot transpose it
_COMPARISONS = ("EQUAL", "GREATER", "GREATER_EQUAL")
_serials = itertools.count()


class Inexpressible(Exception):
    """Raised by an emitter that has no TOSA for a node."""

    def __init__(self, limit: str, remedy: str = "use another operator") -> None:
        self.refusal = Refusal(limit, remedy)


@dataclass(frozen=True, eq=False)
class Tensor:
    """The result of one operator, or an input of the graph if `operator` is empty."""

    shape: tuple[int, ...]
    dtype: DType
    operator: str = ""
    inputs: tuple[Tensor, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    data: np.ndarray | None = None
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def in_order(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Every tensor that `outputs` need, each after its inputs."""
    found, waiting = set(), list(outputs)
    while waiting:
        if (tensor := waiting.pop()) not in found:
            found.add(tensor)
            waiting += tensor.inputs
    return sorted(found, key=lambda tensor: tensor.serial)


def apply(
    operator: str, *inputs: Tensor, shape: Sequence[int] | None = None, dtype: DType | None = None, **attributes: Any
) -> Tensor:
    """The result has the first input's shape and dtype, unless they are given."""
    shape = inputs[0].shape if shape is None else tuple(shape)
    return Tensor(shape, inputs[0].dtype if dtype is None else dtype, operator, inputs, attributes)


def constant(values: Any, dtype: DType | None = None) -> Tensor:
    data = np.atleast_1d(np.asarray(values, dtype))
    return Tensor(data.shape, data.dtype, "CONST", data=data)


def scalar(value: float, like: Tensor) -> Tensor:
    return constant(np.full((1,) * like.rank, value), like.dtype)


def shape_constant(values: Sequence[int]) -> Tensor:
    return Tensor((len(values),), INT64, "CONST_SHAPE", data=np.array(values, INT64))


def elementwise(operator: str, *operands: Tensor | float, **attributes: Any) -> Tensor:
    """Operands broadcast, and a number takes the dtype of the last tensor."""
    like = [operand for operand in operands if isinstance(operand, Tensor)][-1]
    inputs = [operand if isinstance(operand, Tensor) else scalar(operand, like) for operand in operands]
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    if operator == "MUL":
        inputs.append(constant(attributes.pop("shift", 0), INT8))
    dtype = BOOL if operator in _COMPARISONS else INT32 if operator == "MUL" and like.dtype.kind == "i" else like.dtype
    return apply(operator, *inputs, shape=shape, dtype=dtype, **attributes)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    x = x.inputs[0] if x.operator == "RESHAPE" else x
    if x.shape == tuple(shape):
        return x
    if x.data is not None:
        return constant(x.data.reshape(shape))
    return apply("RESHAPE", x, shape_constant(shape), shape=shape)


def merged(shape: Sequence[int], order: Sequence[int], longest: int = MAX_AXIS) -> tuple[list[int], list[int]]:
    """The input shape and the order of the same transpose with as few axes as will do."""
    longer = [axis for axis, size in enumerate(shape) if size != 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in order if axis in longer):
        follows = runs and longer.index(axis) == longer.index(runs[-1][-1]) + 1
        if follows and math.prod(reorder(shape, [*runs[-1], axis])) <= longest:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return [math.prod(reorder(shape, run)) for run in sorted(runs)], [sorted(runs).index(run) for run in runs]


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if x.data is not None:
        return constant(x.data.transpose(order))
    shape, perms = merged(x.shape, order)
    moved = x
    if perms != sorted(perms):
        moved = apply("TRANSPOSE", reshape(x, shape), shape=reorder(shape, perms), perms=perms)
    return reshape(moved, reorder(x.shape, order))


def substitute(outputs: Sequence[Tensor], choose: Callable[[Tensor], Tensor]) -> dict[Tensor, Tensor]:
    """What each tensor becomes, in order, once `choose` has replaced any operators that it likes."""
    new: dict[Tensor, Tensor] = {}
    for old in in_order(outputs):
        inputs = tuple(new[source] for source in old.inputs)
        new[old] = choose(old if inputs == old.inputs else replace(old, inputs=inputs, serial=next(_serials)))
    return new


def cut(x: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    if x.shape == tuple(sizes):
        return x
    return apply("SLICE", x, shape_constant(starts), shape_constant(sizes), shape=sizes)


def tile(x: Tensor, shape: Sequence[int]) -> Tensor:
    multiples = [new // old for new, old in zip(shape, x.shape, strict=True)]
    return x if x.shape == tuple(shape) else apply("TILE", x, shape_constant(multiples), shape=shape)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else apply("CAST", x, dtype=dtype)


def reduce(operator: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """TOSA reduces one axis at a time, so neighbouring ones are merged first."""
    result = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    longer = [(axis in axes, size) for axis, size in enumerate(x.shape) if size != 1]
    runs = [(reduced, math.prod(size for _, size in run)) for reduced, run in itertools.groupby(longer, lambda p: p[0])]
    if len(axes) > 1 and runs:
        x, axes = reshape(x, [size for _, size in runs]), [axis for axis, (reduced, _) in enumerate(runs) if reduced]
    for axis in reversed(axes):
        x = apply(operator, x, shape=(*x.shape[:axis], 1, *x.shape[axis + 1 :]), axis=axis)
    return reshape(x, result)
