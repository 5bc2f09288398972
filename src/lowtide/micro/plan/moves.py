"""Operators that move cells. Those that strides cannot express are copies, lookups and indexed writes."""

from __future__ import annotations

import numpy as np

from lowtide.ir import Node, ops
from lowtide.kernels.place.views import View, dense, weights
from lowtide.micro.plan.stages import Index, Put, Take, byte_strides
from lowtide.micro.plan.tensors import Tensors


def _spread(indices: View, axis: int, like: View) -> View:
    """With the shape of the cells that they name. A vector of them runs along the axis."""
    if indices.rank != like.rank:
        reshaped = indices.reshaped(ops.replaced((1,) * like.rank, axis, indices.shape[0]))
        assert reshaped
        indices = reshaped
    return indices.broadcast(like.shape)


def _take(tensors: Tensors, node: Node, axis: int) -> None:
    source, indices = map(tensors.view, node.inputs)
    target = dense(node.shape, source.dtype, source.quant, tensors.order(node, node.inputs[:1]))
    order, start = target.order, source.sliced(axis, 0, 1).broadcast(node.shape)
    index = Index(_spread(indices, axis, target).transposed(order), source.sizes[axis], byte_strides(source)[axis])
    tensors.add("take", Take(start.transposed(order), index), target.transposed(order), source, indices)
    tensors.keep(node, target)


def _put(tensors: Tensors, node: Node, op: ops.Put) -> None:
    x, (updates, *indices) = node.inputs[0], map(tensors.view, node.inputs[1:])
    if (x, node) in tensors.graph.state and tensors.is_only_for(x, [node]):
        target = tensors.views[node] = tensors.view(x)
    else:
        tensors.copy(tensors.view(x), target := tensors.new(node, [x]))
    if not updates.stores_like(target):
        tensors.copy(updates, updates := dense(updates.shape, target.dtype, target.quant))
    start, named = target, []
    for axis, index in zip(op.axes, indices, strict=True):
        start = start.sliced(axis, 0, 1)
        named.append(
            Index(_spread(index, op.axes[0], updates), target.sizes[axis], byte_strides(target)[axis], op.wraps)
        )
    uses_floats = op.combine != "set" and node.type.real.is_float
    plan = Put(updates, named, op.combine)
    tensors.add("put", plan, start.broadcast(updates.shape), updates, *indices, uses_floats=uses_floats)


def _pad(tensors: Tensors, node: Node, op: ops.Pad) -> None:
    view, target = tensors.view(node.inputs[0]), tensors.new(node, node.inputs)
    filler = np.full((1,) * node.rank, op.value)
    filler = node.quant.quantize(filler) if node.quant else filler
    fill = weights(filler.shape, node.dtype, lambda: filler, node.quant)
    for axis, (before, after) in enumerate(op.pads):
        for border in (target.sliced(axis, 0, before), target.sliced(axis, before + view.shape[axis], after)):
            tensors.copy(fill.broadcast(border.shape), border)
        target = target.sliced(axis, before, view.shape[axis])
    tensors.copy(view, target)


def place_move(tensors: Tensors, node: Node) -> None:
    view = tensors.view(node.inputs[0])
    match node.op:
        case ops.Reshape(shape):
            reshaped = view.reshaped(shape) or tensors.copied(view, None).reshaped(shape)
            assert reshaped
            tensors.keep(node, reshaped)
        case ops.Transpose(order):
            tensors.keep(node, view.transposed(order))
        case ops.Broadcast(shape):
            tensors.keep(node, view.broadcast(shape))
        case ops.Slice(starts, sizes, steps):
            for axis, cut in enumerate(zip(starts, sizes, steps, strict=True)):
                view = view.sliced(axis, *cut)
            tensors.keep(node, view)
        case ops.Concat(axis):
            target, start = tensors.new(node, node.inputs), 0
            for part in map(tensors.view, node.inputs):
                tensors.copy(part, target.sliced(axis, start, part.shape[axis]))
                start += part.sizes[axis]
        case ops.Pad():
            _pad(tensors, node, node.op)
        case ops.Take(axis) | ops.Gather(axis):
            _take(tensors, node, axis)
        case ops.Put():
            _put(tensors, node, node.op)
