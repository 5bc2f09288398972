"""Packed weights, in the forms that XNNPACK has kernels for.

Those have no offsets, and positive scales: a float32 for each row, or with 4 bits and rounded activations, a bfloat16
for each block.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.blocks import ROTATION, BlockMatrix, from_blocks, in_blocks, rotated, stored_values
from lowtide.ir.dims import product
from lowtide.ir.packed import PackedWeights, bias_of, matrix_of
from lowtide.ir.rewrite import rewrite
from lowtide.ir.types import BFLOAT16, FLOAT32, DType
from lowtide.passes.unpacking import unpack_when_run

_BLOCK_UNIT = 32
_LEAST_SCALE = np.finfo(FLOAT32).tiny


def _scale_dtype(op: ops.PackedLinear) -> DType | None:
    """That of the kernel for such blocks, if there is one."""
    if op.bits == 4 and op.depth % 2:
        return None
    if op.block == op.depth:
        return FLOAT32
    is_even = op.block % _BLOCK_UNIT == op.depth % op.block == 0
    return BFLOAT16 if op.bits == 4 and op.rounding and is_even else None


def has_kernel(node: Node) -> bool:
    """The kernels that leave their input in float would multiply a bias by the weights' scales."""
    if not isinstance(op := node.op, ops.PackedLinear) or op.has_units or op.has_offsets:
        return False
    scales, dtype = matrix_of(node).scales, _scale_dtype(op)
    is_suited = dtype is not None and scales.dtype == dtype and scales.min() >= _LEAST_SCALE
    return bool(is_suited and (op.rounding or not bias_of(node)))


def rotate_apart(graph: Graph) -> Graph:
    """The rotation that goes with a rotated matrix becomes a small product, which the layers on one input share."""
    if not any(isinstance(node.op, ops.Packed) and node.op.is_rotated for node in graph.operations):
        return graph
    matrix = build.constant(rotated(np.eye(ROTATION, dtype=FLOAT32)))

    @cache
    def turned(x: Node) -> Node:
        blocks = build.reshape(x, (product(x.shape[:-1]) * (x.shape[-1] // ROTATION), ROTATION))
        return build.reshape(Node(ops.Linear(), [blocks, matrix]), x.shape)

    def rule(node: Node) -> Node | None:
        if not isinstance(node.op, ops.Packed) or not node.op.is_rotated:
            return None
        plain, (x, *rest) = replace(node.op, is_rotated=False), node.inputs
        return (
            Node(plain, [turned(x), *rest]) if isinstance(plain, ops.PackedLinear) else turned(Node(plain, [x, *rest]))
        )

    return rewrite(graph, [rule])


def suit_kernels(node: Node) -> Node | None:
    """Weights that another quantizer packed may have signed scales, offsets, or blocks that no kernel takes."""
    if not isinstance(op := node.op, ops.Packed) or has_kernel(node):
        return None
    if not isinstance(op, ops.PackedLinear) or (dtype := _scale_dtype(op)) is None:
        return unpack_when_run(node)
    x, matrix, bias = node.inputs[0], matrix_of(node), bias_of(node)
    steps, scales = in_blocks(matrix.steps(), op.block), matrix.real_scales()
    # -s * step is s * (-1 - step) + s, and that step has the same range.
    offsets = np.maximum(-scales, 0) + (0 if matrix.offsets is None else matrix.offsets)
    is_zero = np.abs(scales) < _LEAST_SCALE
    steps = np.where((scales < 0)[..., None], ~steps, steps) * ~is_zero[..., None]
    values = stored_values(from_blocks(steps, op.depth), op.bits)
    plain = BlockMatrix(op.bits, op.depth, op.block, values, np.where(is_zero, 1, np.abs(scales)).astype(dtype))
    result = PackedWeights(plain).linear(x, bias if op.rounding else None, op.rounding)
    if offsets.any():
        blocks = build.reshape(x, (*x.shape[:-1], op.depth // op.block, op.block))
        means = build.reshape(build.reduce("mean", blocks, [x.rank]), blocks.shape[:-1])
        result = build.binary("add", result, Node(ops.Linear(), [means, build.constant(offsets * op.block, FLOAT32)]))
    return build.binary("add", result, bias) if bias and not op.rounding else result
