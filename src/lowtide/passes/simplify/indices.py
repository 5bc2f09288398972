"""Arithmetic on positions whose outcome is known at every size. With fixed sizes, it is folded into constants."""

from __future__ import annotations

import itertools

import numpy as np

from lowtide.ir import Node, build, ops
from lowtide.ir.ops.elementwise import COMPARISONS
from lowtide.ir.types import INTEGERS
from lowtide.passes.bounds import integer_bounds


def settle_by_bounds(node: Node) -> Node | None:
    """A comparison of order whose operands never overlap, and a product with zero."""
    assert isinstance(node.op, ops.Binary)
    function = node.op.function
    if function not in ("lt", "le", "gt", "ge", "mul") or node.inputs[0].dtype not in INTEGERS:
        return None
    bounds = list(map(integer_bounds, node.inputs))
    if function == "mul":
        outcomes = {0} if (0, 0) in bounds else set()
    else:
        outcomes = {int(COMPARISONS[function](np.array(a), np.array(b))) for a, b in itertools.product(*bounds)}
    return build.broadcast(build.constant(outcomes.pop(), node.dtype), node.shape) if len(outcomes) == 1 else None


def choose_known_branch(node: Node) -> Node | None:
    condition, if_true, if_false = node.inputs
    if not condition.is_constant or condition.data.size != 1:
        return None
    return build.broadcast(if_true if condition.data.item() else if_false, node.shape)


def take_known(node: Node) -> Node | None:
    """All of the cells in turn, or those of a constant that the other rules found."""
    assert isinstance(node.op, ops.Take)
    x, indices = node.inputs
    if x.is_constant and indices.is_constant:
        return build.apply(node.op, x, indices)
    return x if indices.op == ops.Iota(0, x.shape[node.op.axis]) else None
