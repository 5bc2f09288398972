"""Which int32 and int64 operations OpenVINO gets right, and a way round for the others.

It holds int64 in 32 bits, and does most integer operations in float32. Only a conversion that reads one of the model's
inputs sees all 64 bits. Token numbers and masks need no more than that: a number that float32 rounds is out of range as
an index, and far from any small number that it is compared with.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from lowtide.ir import Node, build, ops
from lowtide.ir.dims import Dim, upper_bound
from lowtide.ir.ops.elementwise import BITWISE, COMPARISONS
from lowtide.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64
from lowtide.passes.bounds import integer_bounds, stays_below
from lowtide.targets.base import Refusal

_IN_32_BITS = 1 << 31
_IN_FLOAT32 = 1 << 24
# A result below _SMALL comes from numbers that float32 holds, as long as _MOST_STEPS offsets lie between them.
_SMALL, _OFFSET, _MOST_STEPS = 1 << 23, 1 << 19, 16
_KEEP_32_BITS = ("add", "sub", "mul", "neg", "abs", "sign", "not", *BITWISE)

_TOO_WIDE = Refusal("OpenVINO computes int64 in 32 bits, and these values may need more", "use int32, or clamp them")
_ROUNDED = Refusal("OpenVINO computes this in float32, and the integers may pass 2**24", "clamp them, or use floats")


def _is_plain(x: Node) -> bool:
    return x.dtype in (INT32, INT64) and not x.quant


def _fits(x: Node, magnitude: int) -> bool:
    return not _is_plain(x) or stays_below(x, magnitude)


def check_integers(node: Node) -> Refusal | None:
    large = [x for x in (node, *node.inputs) if not _fits(x, _IN_FLOAT32)]
    if not large:
        return None
    if isinstance(node.op, ops.Cast) and node.dtype != INT64:
        return _TOO_WIDE if not _is_plain(node) and _can_take_apart(node.inputs[0]) else None
    if not all(_fits(x, _IN_32_BITS) for x in large):
        return _TOO_WIDE
    match node.op:
        case ops.Take() | ops.Gather() | ops.Scatter():
            return _ROUNDED if node.inputs[1] in large and not node.inputs[1].is_constant else None
        case ops.Movement() | ops.Cast():
            return None
        case ops.Unary(function) | ops.Binary(function) if function in _KEEP_32_BITS:
            return None
        case ops.Binary(function) if function in COMPARISONS and len(large) == 1:
            return None  # rounding a large number cannot bring it level with a small one
    return _ROUNDED


def _operands(x: Node, of_index: bool) -> tuple[Node, ...]:
    """Those from which float32 can compute `x`, or none. A product may wrap round, but then it is no index."""
    if _fits(x, _IN_FLOAT32):
        return ()
    match x.op:
        case ops.Take() | ops.Gather() | ops.Scatter():
            return x.inputs[:1]
        case ops.Where():
            return x.inputs[1:]
        case ops.Cast() if x.dtype == INT64 and x.inputs[0].dtype != FLOAT64:
            return x.inputs
        case ops.Movement() | ops.Binary("maximum" | "minimum"):
            return x.inputs
        case ops.Binary("add" | "sub") if x.dtype == INT64 and any(stays_below(term, _OFFSET) for term in x.inputs):
            return x.inputs
        case ops.Binary("mul") | ops.Unary("abs" | "neg") if x.dtype == INT64 and of_index:
            return x.inputs
    return ()


def _steps(x: Node, of_index: bool) -> Iterator[Node]:
    if operands := _operands(x, of_index):
        yield x
    for operand in operands:
        yield from _steps(operand, of_index)


def _can_take_apart(x: Node, of_index: bool = False) -> bool:
    return 0 < len(list(islice(_steps(x, of_index), _MOST_STEPS + 1))) <= _MOST_STEPS


def _as_float(x: Node, of_index: bool = False) -> Node:
    """`x` exactly where it is small, and otherwise to float32's precision."""
    return _recomputed(x, _operands(x, of_index), of_index) if _can_take_apart(x, of_index) else build.cast(x, FLOAT32)


def _recomputed(x: Node, operands: tuple[Node, ...], of_index: bool = False) -> Node:
    inputs = [_as_float(source, of_index) if source in operands else source for source in x.inputs]
    if isinstance(x.op, ops.Cast):
        return build.unary("trunc", inputs[0]) if x.inputs[0].type.real.is_float else inputs[0]
    return build.apply(x.op, *inputs)


def integers_in_float32(node: Node) -> Node | None:
    if not any(map(_is_plain, node.inputs)):
        return None
    match node.op:
        case ops.Take() | ops.Gather() | ops.Scatter() | ops.Put([_]) if not _fits(node.inputs[-1], _IN_FLOAT32):
            length = upper_bound(indexed_length(node))
            indices = build.cast(build.clamp(_as_float(node.inputs[-1], of_index=True), -1 - length, length), INT32)
            return node.with_inputs([*node.inputs[:-1], indices]) if length < _SMALL else None
        case ops.Cast() if (node.dtype == BOOL or node.type.real.is_float) and _can_take_apart(node.inputs[0]):
            return Node(node.op, [_as_float(node.inputs[0])], node.quant)
        case ops.Binary(function) if function in COMPARISONS and any(stays_below(x, _SMALL) for x in node.inputs):
            return build.apply(node.op, *map(_as_float, node.inputs))
        case ops.Binary("maximum" | "minimum") if stays_below(node, _SMALL):
            return build.cast(build.clamp(_recomputed(node, node.inputs), *integer_bounds(node)), node.dtype)
    return None


def indexed_length(node: Node) -> Dim:
    """Of the axis that the node's last input indexes."""
    if isinstance(node.op, ops.Put):
        return node.shape[node.op.axes[0]]
    assert isinstance(node.op, ops.Take | ops.Gather | ops.Scatter)
    return (node if isinstance(node.op, ops.Scatter) else node.inputs[0]).shape[node.op.axis]
