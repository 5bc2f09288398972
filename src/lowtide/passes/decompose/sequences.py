"""Running totals and stable sorts, through simpler operators."""

from __future__ import annotations

from dataclasses import replace

from lowtide.ir import Node, build, ops
from lowtide.ir.dims import larger, smaller, upper_bound
from lowtide.passes.precision import NARROW_FLOATS

_LONGEST_MASKED = 4096


def cumulation_by_doubling(node: Node) -> Node | None:
    """Each step combines a cell with one twice as far back."""
    if not isinstance(node.op, ops.Cumulate) or node.inputs[0].quant or node.quant or node.dtype in NARROW_FLOATS:
        return None
    (x,), axis, combine = node.inputs, node.op.axis, node.op.combine
    length = x.shape[axis]
    for power in range((upper_bound(length) - 1).bit_length()):
        head, rest = smaller(1 << power, length), larger(length - (1 << power), 0)
        earlier, later = build.slice_axis(x, axis, 0, rest), build.slice_axis(x, axis, head, rest)
        joined = _log_add_exp(earlier, later) if combine == "logaddexp" else build.binary(combine, earlier, later)
        x = build.reshape(build.concat([build.slice_axis(x, axis, 0, head), joined], axis), node.shape)
    return x


def cumulation_as_masked_sum(node: Node) -> Node | None:
    """Of integers along a short axis, as text encoders number their tokens. The work is quadratic in the length."""
    if not isinstance(node.op, ops.Cumulate) or node.op.combine != "add" or node.type.real.is_float:
        return None
    (x,), axis = node.inputs, node.op.axis
    if upper_bound(x.shape[axis]) > _LONGEST_MASKED:
        return None
    order = (*(other for other in range(x.rank) if other != axis), axis)
    *batch, length = shape = ops.reorder(x.shape, order)
    rows = build.reshape(build.transpose(x, order), (*batch, 1, length))
    prefixes = build.where(build.binary("le", build.positions(length), build.positions(length, 0, 2)), rows, 0)
    return build.transpose(build.reshape(build.reduce("sum", prefixes, [x.rank]), shape), ops.inverse(order))


def _log_add_exp(a: Node, b: Node) -> Node:
    gap = build.where(build.binary("eq", a, b), 0, build.binary("sub", a, b))  # equal infinities have no difference
    rest = build.unary("log1p", build.unary("exp", build.unary("neg", build.unary("abs", gap))))
    return build.binary("add", build.binary("maximum", a, b), rest)


def stable_by_two_sorts(node: Node) -> Node | None:
    """The second sort is by each run of equal values and then by position, in which nothing ties."""
    if not isinstance(node.op, ops.ArgSort) or not node.op.stable:
        return None
    (x,), axis = node.inputs, node.op.axis
    length = x.shape[axis]
    order = Node(replace(node.op, count=length, stable=False), [x])
    values = Node(ops.Gather(axis), [x, order])
    before = build.previous(values, axis)
    has_number = build.binary("or", build.binary("eq", values, values), build.binary("eq", before, before))
    changes = build.binary("and", build.binary("ne", values, before), has_number)
    runs = Node(ops.Cumulate("add", axis), [build.cast(changes, order.dtype)])
    keys = build.binary("add", build.binary("mul", runs, upper_bound(length)), order)
    return Node(ops.Gather(axis), [order, Node(ops.ArgSort(axis, node.op.count, stable=False), [keys])])
