"""Tensors that share memory and are written in place, on top of nodes that never change."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowtide.errors import UnsupportedError
from lowtide.ir import Node, build, ops
from lowtide.ir.dims import Dim, lower_bound, static

_CANNOT_FOLLOW = "it writes into an expanded or overlapping view: clone() the view first"
_ADD, _MUL = ops.Binary("add"), ops.Binary("mul")


@dataclass(eq=False)
class Alias:
    """How a tensor was derived from `base`, whose node was `seen` at the time."""

    base: MutableTensor
    seen: Node
    derive: Callable[[Node], Node]
    is_alias: Callable[[], bool]  # `reshape`, `contiguous` and `to` copy only when they must

    @cached_property
    def shares_memory(self) -> bool:
        return self.is_alias()


@dataclass(eq=False)
class MutableTensor:
    node: Node
    view: Alias | None = None
    is_written: bool = False

    def read(self) -> Node:
        """The tensor's present value, after any writes to the memory that it views."""
        if self.view is None:
            return self.node
        for tensor, view in reversed(self._lineage()):
            if view.seen is not view.base.node and view.shares_memory:
                tensor.node = view.derive(view.base.node)
            view.seen = view.base.node
        return self.node

    def write(self, value: Node) -> None:
        self.read()
        target = self
        while target.view and target.view.shares_memory:
            view = target.view
            target.node = value
            target, value = view.base, write_through(view.derive, view.base.node, value)
            view.seen = value
        target.node, target.is_written = value, True

    def _lineage(self) -> list[tuple[MutableTensor, Alias]]:
        lineage, tensor = [], self
        while tensor.view:
            lineage.append((tensor, tensor.view))
            tensor = tensor.view.base
        return lineage


def write_through(derive: Callable[[Node], Node], base: Node, value: Node) -> Node:
    """`base` with `value` in the cells that `derive` selects."""
    if value.type.size == 0:
        return base
    probe = build.placeholder("base", base.type)
    steps = [derive(probe)]
    while steps[-1].inputs:
        steps.append(steps[-1].inputs[0])
    if steps[-1] is not probe:
        raise UnsupportedError(_CANNOT_FOLLOW)
    before = [base]
    for step in reversed(steps[1:-1]):
        before.append(build.apply(step.op, before[-1], *step.inputs[1:]))
    for step, whole in zip(steps[:-1], reversed(before), strict=False):
        match step.op:
            case ops.Reshape():
                value = build.reshape(value, whole.shape)
            case ops.Transpose(order):
                value = build.transpose(value, ops.inverse(order))
            case ops.Slice(starts, sizes, strides):
                (axis,) = (axis for axis, size in enumerate(sizes) if size != whole.shape[axis])
                value = _placed(whole, value, axis, starts[axis], strides[axis])
            case ops.Take(axis):
                value = _put(whole, value, axis, step.inputs[1])
            case _:
                raise UnsupportedError(_CANNOT_FOLLOW)
    return value


def _put(whole: Node, part: Node, axis: int, places: Node) -> Node:
    """A cell that a view shows twice would get two values, and the last need not be the one that was written."""
    if not _are_distinct(places):
        raise UnsupportedError(_CANNOT_FOLLOW)
    return build.apply(ops.Put((axis,)), whole, part, places)


def _are_distinct(places: Node) -> bool:
    """Computed places must be a run of cells, which may be stretched and moved."""
    if places.is_constant:
        return len(np.unique(places.data)) == places.data.size
    if places.type.size == 1 or isinstance(places.op, ops.Iota):
        return True
    if isinstance(places.op, ops.Reshape):
        return _are_distinct(places.inputs[0])
    if places.op not in (_ADD, _MUL):
        return False
    run, number = places.inputs[::-1] if places.inputs[0].type.size == 1 else places.inputs
    return number.type.size == 1 and (places.op == _ADD or _is_positive(number)) and _are_distinct(run)


def _is_positive(number: Node) -> bool:
    if isinstance(number.op, ops.Reshape):
        return _is_positive(number.inputs[0])
    if isinstance(number.op, ops.Iota):
        return lower_bound(number.op.start) > 0
    return number.is_constant and number.data.item() > 0


def _placed(whole: Node, part: Node, axis: int, start: Dim, step: int) -> Node:
    length, size = whole.shape[axis], part.shape[axis]
    if step == 1:
        head = build.slice_axis(whole, axis, 0, start)
        tail = build.slice_axis(whole, axis, start + size, length - start - size)
        return build.concat([head, part, tail], axis)
    if not (whole.type.is_static and part.type.is_static):
        raise UnsupportedError("it writes into a strided slice of a tensor with a dynamic shape")
    sources = np.arange(static(length))
    sources[static(start) :: step][: static(size)] = static(length) + np.arange(static(size))
    return build.apply(ops.Take(axis), build.concat([whole, part], axis), build.constant(sources))
