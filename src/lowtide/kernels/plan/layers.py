"""Choosing the kernels of convolutions, linear layers and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lowtide.ir import Node, Quant, Sliding, ops
from lowtide.ir.dims import Dim, static, usual
from lowtide.ir.dims import product as multiplied
from lowtide.ir.types import FLOAT32, INT16, DType
from lowtide.kernels.abi import Region
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.place.fusion import Group
from lowtide.kernels.place.views import View, dense, merge_axes
from lowtide.kernels.plan import depthwise
from lowtide.kernels.plan.arithmetic import choose_microkernel, merged_groups, multiplies_bytes
from lowtide.kernels.plan.byte_depthwise import byte_depthwise_stage, suits_bytes
from lowtide.kernels.plan.context import Context
from lowtide.kernels.plan.filters import Filters
from lowtide.kernels.plan.formula import Formula
from lowtide.kernels.plan.maps import pad_stage
from lowtide.kernels.plan.packing import Matrices
from lowtide.kernels.plan.products import Product, Taps, product_stage
from lowtide.kernels.plan.skipping import is_rectified
from lowtide.kernels.plan.stage import Access, Reach, in_step
from lowtide.kernels.plan.unfolding import must_unfold, unfolded
from lowtide.kernels.plan.walks import Run
from lowtide.kernels.plan.winograd.choice import can_transform, choose_tiling, transformed_microkernel
from lowtide.kernels.plan.winograd.exact import spare_bits
from lowtide.kernels.plan.winograd.planes import as_planes, needs_depth_padding, plane_formula, plane_windows
from lowtide.kernels.plan.winograd.stages import winograd_stages

_WORTH_SKIPPING = 0.96  # the share of taps that meet data, below which tiles skip the others


def _operand_format(x: View, microkernel: Microkernel) -> tuple[DType, Quant | None]:
    dtype = microkernel.left
    if not (microkernel.is_integer and x.quant):
        return dtype, None
    zero_point = 0 if dtype == INT16 else x.quant.zero_point - x.quant.limits[0] + int(np.iinfo(dtype).min)
    return dtype, Quant(dtype, x.quant.scales, zero_point)


def _left_operand(context: Context, x: View, order: Sequence[int], microkernel: Microkernel, groups: int = 1) -> View:
    """`x` as a product reads it: in its format, and with the last axis of `order` contiguous where that matters."""
    dtype, quant = _operand_format(x, microkernel)
    suits = x.is_contiguous_along(order[-1]) or (dtype == FLOAT32 and usual(x.shape[order[-1]]) < 8)
    # A dot product of integers reads up to a step past a group of a row, which only the arena has room for.
    has_tail = x.shape[order[-1]] // groups % microkernel.depth != 0
    overruns = has_tail and not microkernel.needs_whole_steps and x.buffer.region != Region.ARENA
    if suits and not overruns and (x.dtype, x.quant) == (dtype, quant):
        return x
    return context.converted(x, order, dtype, quant)


def _add_product(context: Context, name: str, product: Product, source: Access) -> None:
    runs = merge_axes(product.row_axes, [product.left])
    is_even = len(runs) <= 1 and all(isinstance(product.left.strides[axes[-1]], int) for axes in runs)
    if must_unfold(product.microkernel, usual(product.depth[-1].length), is_even=is_even):
        stage, product, source = unfolded(product, source, context.processor)
        context.add(stage)
    context.add(product_stage(name, product, source, context.processor))


def _matrices(
    context: Context, node: Node, microkernel: Microkernel, groups: int, depth_order: Sequence[int], factor: int = 1
) -> Matrices:
    """A node's constant weight in `groups`, each of which joins `factor` of its own."""
    filters = Filters.of(node, as_stored=microkernel.right != FLOAT32)
    matrices = (filters.merged(groups * factor, factor) if factor > 1 else filters).matrices(groups, depth_order)
    key = ("panels", node.inputs[1], groups, factor, tuple(depth_order))
    return replace(matrices, panels=context.once(key, dict))


def _right_operand(context: Context, view: View) -> View:
    if view.dtype == FLOAT32 and view.is_contiguous_along(view.rank - 1):
        return view
    return context.converted(view, range(view.rank), FLOAT32, None)


def _rows_of(x: View, shape: Sequence[Dim]) -> View:
    """`x` with a product's shape: it stays put along the last axis."""
    return x.sliced(x.rank - 1, 0, 1).broadcast(shape)


def plan_linear(context: Context, group: Group, node: Node) -> None:
    microkernel, last = choose_microkernel(node, context.processor), node.rank - 1
    x = context.view(node.inputs[0])
    order = (*(axis for axis in x.order if axis != last), last)
    x = _left_operand(context, x, order, microkernel)
    right: Matrices | View
    if node.inputs[1].is_constant:
        right = _matrices(context, node, microkernel, 1, [1])
    else:
        right = _right_operand(context, context.view(node.inputs[1]).transposed((1, 0)))
    formula = context.formula(group, order)
    left, depth = (
        _rows_of(x, formula.output.shape),
        [Run(x.shape[last], x.strides[last] if microkernel.left == FLOAT32 else 1)],
    )
    rectified = is_rectified(node.inputs[0])
    product = Product(formula, microkernel, left, depth, right, order[:-1], last, is_rectified=rectified)
    _add_product(context, "linear", product, Access(x, in_step(range(last))))


def plan_matmul(context: Context, group: Group, node: Node) -> None:
    last, order = node.rank - 1, tuple(range(node.rank))
    floats = context.processor.isa.float_microkernel
    a = _left_operand(context, context.view(node.inputs[0]), order, floats)
    b = _right_operand(context, context.view(node.inputs[1]))
    formula = context.formula(group, order)
    shape = formula.output.shape
    right = b.broadcast((*shape[:-2], *b.shape[-2:]))
    depth = [Run(a.shape[last], a.strides[last])]
    product = Product(formula, floats, _rows_of(a, shape), depth, right, (last - 1,), last, batch_axes=order[:-2])
    context.add(product_stage("matmul", product, Access(a, in_step(range(last))), context.processor))


def plan_conv(context: Context, group: Group, node: Node) -> None:
    assert isinstance(node.op, ops.Conv)
    x, groups, is_constant = context.view(node.inputs[0]), node.op.groups, node.inputs[1].is_constant
    windows = [
        window.trimmed(length) if isinstance(length, int) else window
        for window, length in zip(node.op.windows, x.shape[2:], strict=True)
    ]
    formula = context.formula(group, ops.channels_last_order(node.rank))
    if is_constant and 1 < groups == x.shape[1] == formula.output.shape[1] and windows[-1].size <= depthwise.MAX_WIDTH:
        _plan_depthwise(context, formula, node, x, windows)
        return
    microkernel = choose_microkernel(node, context.processor)
    may_transform = is_constant and groups == 1 and (can_transform(microkernel) or multiplies_bytes(node))
    if not (may_transform and _try_winograd(context, formula, node, x, windows, microkernel)):
        _plan_direct(context, formula, node, x, windows, groups, microkernel)


def _plan_depthwise(context: Context, formula: Formula, node: Node, x: View, windows: Sequence[Sliding]) -> None:
    processor = context.processor
    if multiplies_bytes(node) and suits_bytes(static(x.shape[1]), windows, processor):
        x = _left_operand(context, x, ops.channels_last_order(x.rank), processor.isa.integer_microkernel)
        context.add(byte_depthwise_stage(formula, x, Filters.of(node, as_stored=True), windows, processor))
        return
    filters = Filters.of(node, as_stored=False)
    if max(windows[-1].pad) > depthwise.MAX_PADDING:
        x = _padded(context, x, windows, context.processor.isa.float_microkernel)
        windows = [Sliding(window.size, window.stride, window.dilation) for window in windows]
    x = context.with_innermost(x, [1])
    context.add(depthwise.depthwise_stage(formula, x, filters.values, filters.dense_bias, windows, context.processor))


def _try_winograd(
    context: Context, formula: Formula, node: Node, x: View, windows: Sequence[Sliding], microkernel: Microkernel
) -> bool:
    flat = plane_formula(formula, windows) if len(windows) <= 3 else None
    if flat is None:
        return False
    flat_windows = plane_windows(windows)
    channels = node.inputs[1].data[0].size // math.prod(window.size for window in flat_windows)
    choose = partial(choose_tiling, context.processor, flat.output.shape, channels, flat_windows, microkernel)
    tiling = choose()
    if tiling and microkernel.is_integer:  # the weights are read only if the layer could gain
        assert x.quant
        tiling = choose(spare_bits(node.inputs[1].data, x.quant))
    # Frames become images, which strides can say only if they go on evenly from one video to the next.
    is_ragged = x.shape[0] not in (1, flat.output.shape[0]) and not windows[0].is_identity
    if tiling is None or is_ragged:
        return False
    if needs_depth_padding(windows):
        reader = microkernel if microkernel.is_integer else context.processor.isa.float_microkernel
        x = _padded(context, x, [windows[0], Sliding(1), Sliding(1)], reader)
    filters = Filters.of(node, as_stored=microkernel.is_integer)
    planes = as_planes(flat, context.with_innermost(x, [1]), filters, windows)
    if planes:
        transformed = transformed_microkernel(context.processor, microkernel)
        assert transformed
        context.add(*winograd_stages(planes, tiling, transformed, context.processor))
    return planes is not None


def _padded(context: Context, x: View, windows: Sequence[Sliding], microkernel: Microkernel, groups: int = 1) -> View:
    order = ops.channels_last_order(x.rank)
    if all(window.pad == (0, 0) for window in windows):
        return _left_operand(context, x, order, microkernel, groups)
    shape = (*x.shape[:2], *(length + sum(w.pad) for w, length in zip(windows, x.shape[2:], strict=True)))
    padded = dense(shape, *_operand_format(x, microkernel), order)
    context.add(pad_stage(padded, x, [0, 0, *(window.pad[0] for window in windows)], 0, context.processor))
    return padded


def _skips_taps(window: Sliding, length: Dim) -> bool:
    _, counts = window.cells(max(usual(length), window.span - sum(window.pad)))
    return bool(counts.mean() < _WORTH_SKIPPING * window.size)


def _plan_direct(
    context: Context,
    formula: Formula,
    node: Node,
    x: View,
    windows: Sequence[Sliding],
    groups: int,
    microkernel: Microkernel,
) -> None:
    output, is_constant = formula.output, node.inputs[1].is_constant
    lengths, x = x.shape[2:], _padded(context, x, windows, microkernel, groups)
    factor = groups // merged_groups(node, microkernel, context.processor) if is_constant and groups > 1 else 1
    groups //= factor
    spatial = list(zip(windows, x.strides[2:], strict=True))
    patch = replace(
        x,
        shape=(1, x.shape[1] // groups, *(window.size for window in windows)),
        strides=(0, x.strides[1], *(window.dilation * stride for window, stride in spatial)),
    )
    depth_order = [axis for axis in patch.order if axis]
    runs = merge_axes(depth_order, [patch])
    depth = [Run(patch.extent(axes), patch.strides[axes[-1]]) for axes in runs]
    taps = {}
    if not (
        x.quant and x.quant.zero_point + microkernel.left_shift
    ):  # otherwise the sum's correction counts on the padding
        for axis, (window, length) in enumerate(zip(windows, lengths, strict=True), 2):
            if (axis,) in runs[:-1] and _skips_taps(window, length):
                taps[runs.index((axis,))] = Taps(axis, window, length)
    if not depth or (microkernel.left != FLOAT32 and depth[-1].stride != 1):
        depth.append(Run(1, 1))
    right: Matrices | View
    if is_constant:
        right = _matrices(context, node, microkernel, groups, depth_order, factor)
    else:
        right = _computed_filters(context, context.view(node.inputs[1]), groups, depth_order)
    left = replace(x, shape=output.shape, strides=(x.strides[0], 0, *(w.stride * stride for w, stride in spatial)))
    row_axes = (0, *range(2, x.rank))
    product = Product(
        formula,
        microkernel,
        left,
        depth,
        right,
        row_axes,
        1,
        groups=groups,
        group_stride=patch.shape[1] * x.strides[1],
        taps=taps,
        is_rectified=is_rectified(node.inputs[0]),
    )
    reaches = [Reach(axis, axis, window.span, window.stride) for axis, window in enumerate(windows, 2)]
    name = f"conv {'x'.join(str(window.size) for window in windows)}"
    _add_product(context, name, product, Access(x, [Reach(0, 0), *reaches]))


def _computed_filters(context: Context, weight: View, groups: int, depth_order: Sequence[int]) -> View:
    grouped = weight.reshaped((groups, weight.shape[0] // groups, *weight.shape[1:]))
    assert grouped
    moved = grouped.transposed([0, *(axis + 1 for axis in depth_order), 1])
    shape = (groups, multiplied(weight.shape[1:]), moved.shape[-1])
    matrices = context.converted(moved, range(moved.rank), FLOAT32, None).reshaped(shape)
    assert matrices
    return matrices
