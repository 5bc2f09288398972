"""The algorithms of convolutions, linear layers and matrix products. Images have their channels last."""

from __future__ import annotations

import math

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.dims import static
from lowtide.ir.evaluate import real_values
from lowtide.ir.types import INT32
from lowtide.kernels.place.views import View
from lowtide.micro.machine.dsp import Dsp
from lowtide.micro.plan.formula import Sums, stored_magnitude
from lowtide.micro.plan.layers import Layer, plan_layer, sum_shift
from lowtide.micro.plan.limits import is_integer_layer
from lowtide.micro.plan.stages import PIXEL, POINT, ROW, Bins, DirectFilter, Dot, MatMul, Read
from lowtide.micro.plan.tensors import Algorithm, Axes, Tensors, each_of


def _image_axes(rank: int) -> Axes:
    """Of a convolution's tensors. A signal is an image of one row."""
    return [(0,), tuple(range(2, rank - 1)), (rank - 1,), (1,)]


def _layer(tensors: Tensors, node: Node, isa: Dsp) -> Algorithm:
    x, weight, *bias = node.inputs
    assert weight.quant
    axes: Axes
    if isinstance(node.op, ops.Conv):
        axes = _image_axes(node.rank)
        *_, rows, pixels = (POINT, *node.op.windows)
        groups = node.op.groups
        data = np.moveaxis(weight.data, 1, -1).reshape(len(weight.data), rows.size, pixels.size, -1)
    else:
        axes = [(), (), tuple(range(node.rank - 1)), (node.rank - 1,)]
        rows, pixels, groups, data = POINT, POINT, 1, weight.data[:, None, None]
    source = tensors.along(tensors.view(x), axes, is_contiguous=True)
    if static(source.strides[PIXEL]) < 0:
        source = tensors.copied(source, None)
    scales = np.broadcast_to(np.array(weight.quant.scales), len(data))
    added = real_values(bias[0].data, bias[0].type).astype(np.float64) if bias else np.zeros(len(data))
    layer = Layer(source, data, scales, added, (rows, pixels), groups)
    reads = [Read(source, Bins.of(rows, source.sizes[ROW]))]
    return Algorithm(node.op.name, axes, lambda flag: plan_layer(layer, isa, flag), layer.sums(), reads, True)


def _dot(left: View, right: View, terms: int) -> tuple[Dot, Sums | None]:
    if left.quant and right.quant:
        bound = terms * stored_magnitude(left) * stored_magnitude(right)
        shift = sum_shift(bound)
        if not (shift and INT32 in (left.dtype, right.dtype)):  # their bounds are loose, and too few bits would stay
            step = left.quant.scale * right.quant.scale * 2**shift
            return Dot(left, right, True, shift), Sums(np.array(step), np.array((bound >> shift) + 1))
    return Dot(left, right, False), None


def _direct_filter(tensors: Tensors, node: Node, op: ops.Conv) -> Algorithm:
    axes, (*_, rows, pixels) = _image_axes(node.rank), (POINT, *op.windows)
    source, taps = (tensors.along(tensors.view(it), axes) for it in node.inputs)
    dot, sums = _dot(source, taps, math.prod(taps.sizes[1:]))
    reads = [Read(source, Bins.of(rows, source.sizes[ROW])), Read(taps)]
    return Algorithm(op.name, axes, lambda _: DirectFilter(dot, (rows, pixels), op.groups), sums, reads, True)


def _matmul(tensors: Tensors, node: Node, isa: Dsp) -> Algorithm:
    """Also a linear layer that has no other kernel."""
    left, right = map(tensors.view, node.inputs)
    shape, depth = node.type.sizes, left.sizes[-1]
    if isinstance(node.op, ops.MatMul):
        right = right.transposed([*range(right.rank - 2), right.rank - 1, right.rank - 2])
        if left.quant and right.quant and min(depth, *shape[-2:]) >= isa.lanes > 1:  # vectors repay a copy
            left, right = (tensors.along(it, each_of(range(it.rank)), is_contiguous=True) for it in (left, right))
    expanded = (
        left.reshaped([*left.shape[:-1], 1, depth]),
        right.reshaped([*(right.shape[:-2] or [1] * (len(shape) - 2)), *[1] * (len(shape) > 1), *right.shape[-2:]]),
    )
    assert expanded[0] and expanded[1]
    dot, sums = _dot(expanded[0].broadcast([*shape, depth]), expanded[1].broadcast([*shape, depth]), depth)
    return Algorithm("matmul", each_of(range(len(shape))), lambda _: MatMul(dot), sums, [Read(left), Read(right)])


def product_algorithm(tensors: Tensors, node: Node, isa: Dsp) -> Algorithm:
    if is_integer_layer(node):
        return _layer(tensors, node, isa)
    return _direct_filter(tensors, node, node.op) if isinstance(node.op, ops.Conv) else _matmul(tensors, node, isa)
