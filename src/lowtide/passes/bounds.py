"""The least and the greatest value that a tensor of integers can hold, whatever the inputs are."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.dims import lower_bound, upper_bound
from lowtide.ir.types import BOOL, INTEGERS

Bounds: TypeAlias = tuple[int, int]

_MOST_NODES = 128  # that one question looks at
_WIDEST = {BOOL: (0, 1)} | {dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for dtype in INTEGERS}


def integer_bounds(node: Node) -> Bounds:
    known: dict[Node, Bounds] = {}

    def bounds(x: Node) -> Bounds:
        if x not in known:
            low, high = known[x] = _WIDEST[x.dtype]
            found = _derived(x, bounds) if x.dtype != BOOL and len(known) <= _MOST_NODES else None
            if found and low <= found[0] and found[1] <= high:  # otherwise it may wrap
                known[x] = found
        return known[x]

    return bounds(node)


def stays_below(node: Node, magnitude: int) -> bool:
    low, high = integer_bounds(node)
    return -magnitude <= low and high < magnitude


def _span(*values: int) -> Bounds:
    return min(values), max(values)


def _derived(x: Node, of: Callable[[Node], Bounds]) -> Bounds | None:
    source = x.inputs[0] if x.inputs else x
    match x.op:
        case ops.Constant():
            return (int(x.data.min()), int(x.data.max())) if x.data.size else (0, 0)
        case ops.Iota(start, size):
            return _span(lower_bound(start), upper_bound(start + size) - 1)
        case ops.ArgReduce(axis=axis) | ops.ArgSort(axis=axis):
            return 0, source.type.max_sizes[axis] - 1
        case ops.PoolIndices():
            return 0, math.prod(ops.reorder(source.type.max_sizes, x.op.axes)) - 1
        case ops.Cast() if source.type.real.is_float:
            return _of_floats(source)
        case ops.Pad(value=value):
            return _span(*of(source), int(value))
        case ops.Scatter():
            return _span(*of(source), 0)
        case ops.Concat() | ops.Where():
            return _span(*(end for part in x.inputs if part.dtype == x.dtype for end in of(part)))
        case ops.Cast() | ops.Movement() | ops.Reduce("max" | "min"):
            return of(source)
        case ops.Reduce("sum", axes):
            cells = math.prod(ops.reorder(source.type.max_sizes, axes))
            return _span(0, *(cells * end for end in of(source)))
        case ops.Cumulate("add", axis):
            return _span(0, *(source.type.max_sizes[axis] * end for end in of(source)))
        case ops.Unary("neg"):
            return _span(*(-end for end in of(source)))
        case ops.Unary("abs"):
            return 0, max(map(abs, of(source)))
        case ops.Unary("sign"):
            return -1, 1
        case ops.Binary(function):
            return _combined(function, of(source), of(x.inputs[1]))
    return None


def _of_floats(x: Node) -> Bounds | None:
    """A clamp in fewer bits may round its bounds outwards."""
    if not isinstance(x.op, ops.Clamp) or x.quant:
        return None
    with np.errstate(over="ignore"):
        low, high = np.array([x.op.low, x.op.high]).astype(x.dtype).astype(np.float64)
    return (math.floor(low), math.ceil(high)) if np.isfinite([low, high]).all() else None


def _combined(function: str, a: Bounds, b: Bounds) -> Bounds | None:
    match function:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "mul":
            return _span(*(left * right for left in a for right in b))
        case "maximum":
            return max(a[0], b[0]), max(a[1], b[1])
        case "minimum":
            return min(a[0], b[0]), min(a[1], b[1])
        case "remainder":
            return _span(0, b[0] + 1, b[1] - 1) if b[0] <= 0 else (0, b[1] - 1)
        case "floor_div" | "trunc_div" | "fmod":
            return _span(0, *a) if b[0] > 0 else _span(*a, -a[0], -a[1])
        case "and" if max(a[0], b[0]) >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "and" | "or" | "xor":
            limit = 1 << max(end.bit_length() for end in (*a, *b))
            return -limit if min(a[0], b[0]) < 0 else 0, limit - 1
    return None
