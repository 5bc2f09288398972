"""Rewrites that leave less work for every target."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

from lowtide.ir import Graph, Node, ops
from lowtide.ir.rewrite import Rewriter, Rule
from lowtide.passes.simplify import arithmetic, indices, layers, movement, slices, windows
from lowtide.passes.simplify.movement import nest_concats
from lowtide.passes.simplify.parallel import merge_parallel_convolutions
from lowtide.passes.simplify.slices import move_slices_early

__all__ = ["merge_parallel_convolutions", "move_slices_early", "nest_concats", "simplify"]

# Rounding to integers is part of a quantized node's meaning, and only these rules leave it as it is.
_KEEP_ROUNDING = (windows.plain_pool, windows.plain_indices)


def simplify(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    shared = rewriter.is_shared
    table: dict[type[ops.Op], list[Rule]] = {
        ops.Binary: [
            arithmetic.drop_neutral_operand,
            arithmetic.drop_broadcasts,
            indices.settle_by_bounds,
            arithmetic.recognize_activation,
            arithmetic.drop_sign_and_magnitude,
            partial(layers.fold_affine_after, shared),
        ],
        ops.Where: [arithmetic.drop_broadcasts, indices.choose_known_branch],
        ops.Take: [indices.take_known],
        ops.Clamp: [partial(arithmetic.merge_clamps, shared)],
        ops.Conv: [windows.absorb_padding, partial(layers.fold_affine_before, shared)],
        ops.Linear: [partial(layers.fold_affine_before, shared)],
        ops.Pool: [windows.absorb_padding, windows.plain_pool, partial(layers.average_first, shared)],
        ops.PoolIndices: [windows.plain_indices],
        ops.Reduce: [partial(layers.average_first, shared)],
        ops.Reshape: [movement.merge_reshapes],
        ops.Transpose: [movement.merge_transposes],
        ops.Slice: [movement.merge_slices, movement.slice_concat, partial(slices.slice_first, shared)],
    }
    return rewriter.run([partial(_by_operator, table), partial(_reuse, {})])


def _by_operator(table: dict[type[ops.Op], list[Rule]], node: Node) -> Node | None:
    rules = table.get(type(node.op), [])
    if node.quant or any(source.quant for source in node.inputs):
        rules = [rule for rule in rules if rule in _KEEP_ROUNDING]
    return next((result for rule in rules if (result := rule(node))), None)


def _reuse(seen: dict[Hashable, Node], node: Node) -> Node:
    """The first node that computes the same thing."""
    if not node.is_constant:
        return seen.setdefault((node.op, node.inputs, node.quant), node)
    return seen.setdefault((node.type, node.data.tobytes()), node) if node.data.size == 1 else node
