"""A dynamic graph's sizes: those that it is planned for, how a call gives them, and those that it cannot take."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, reduce
from typing import NamedTuple

from lowtide.ir import Graph, Node, dims, ops
from lowtide.ir.control import all_nodes
from lowtide.ir.dims import Dim, Symbol, lower_bound
from lowtide.ir.limits import MAX_AXIS
from lowtide.ir.rewrite import with_dims
from lowtide.kernels.deferred import Amount, Deferred, deferred, greatest, least

_USUAL_LENGTH = 224


def _usual(symbol: Symbol, *, is_batch: bool) -> int:
    """One item at a time, since that is where an edge device waits. A length is a few hundred, within its bounds."""
    wanted = 1 if is_batch else max(_USUAL_LENGTH, math.isqrt(symbol.low * symbol.high))
    return min(max(wanted, symbol.low), symbol.high)


def with_usual_sizes(graph: Graph) -> Graph:
    batches = {it for node in graph.inputs if node.rank > 1 for it in dims.symbols_of(node.shape[0])}
    symbols = {it.name: Symbol(it.name, it.low, it.high, _usual(it, is_batch=it in batches)) for it in graph.symbols}
    return with_dims(graph, cache(lambda dim: dims.substitute(dim, symbols)))


class Requirement(NamedTuple):
    """A call whose sizes make `margin` negative has this `problem`."""

    margin: Amount
    problem: str


def _unless_empty(margin: Dim, size: Dim) -> Amount:
    return 0 if lower_bound(margin) >= 0 else least(size, 1) * margin


def _margins(node: Node) -> Iterator[tuple[Amount, str]]:
    yield from ((size, "would have a negative size") for size in node.shape)
    shapes = [source.shape for source in node.inputs[:1]]
    match node.op:
        case ops.Slice(starts, sizes, steps):
            for start, size, step, length in zip(starts, sizes, steps, shapes[0], strict=True):
                for end in (start, start + (size - 1) * step):
                    yield from ((_unless_empty(it, size), "would reach outside") for it in (end, length - 1 - end))
        case ops.Pool(axes=axes) | ops.PoolIndices(axes=axes) | ops.Resize(axes=axes) | ops.Conv(spatial_axes=axes):
            yield from ((shape[axis] - 1, "would have no output") for shape in (node.shape, *shapes) for axis in axes)
        case ops.Reduce("max" | "min", axes):
            yield from ((shapes[0][axis] - 1, "has no extreme") for axis in axes)
        case ops.ArgReduce(_, axis):
            yield shapes[0][axis] - 1, "has no extreme"
        case ops.Take(axis) | ops.Gather(axis):
            yield _unless_empty(shapes[0][axis] - 1, node.type.size), "would index an empty axis"
        case ops.ArgSort(axis, count):
            yield shapes[0][axis] - count, "has too few cells"
        case ops.RoiAlign():
            for axis in (0, 2, 3):
                yield _unless_empty(shapes[0][axis] - 1, node.type.size), "would sample an empty image"
        case ops.Scatter(_, length):
            yield _unless_empty(length - 1, node.inputs[0].type.size), "would index an empty axis"


def _solved(symbol: Symbol, dim: Dim, length: Symbol) -> Amount | None:
    """The symbol's value nearest to giving an axis this length, if the axis grows evenly with it alone."""
    if dims.symbols_of(dim) != [symbol]:
        return None
    first, second = (dims.bind(dim, {symbol.name: value}) for value in (0, 1))
    if second <= first or dim != symbol * (second - first) + first:
        return None
    return least(greatest((deferred(length) - first) // (second - first), symbol.low), symbol.high)


class CallSizes(NamedTuple):
    """A call gives `lengths`: of each axis of each input. The graph's symbols follow from them."""

    lengths: list[Symbol]
    symbols: dict[Symbol, Amount]
    requirements: list[Requirement]  # all that the kernels take for granted, and that the bounds do not settle

    @staticmethod
    def of(graph: Graph) -> CallSizes:
        axes = [dim for node in graph.inputs for dim in node.shape]
        lengths = [Symbol(f"length {at}", 0, MAX_AXIS) for at in range(len(axes))]
        symbols = {}
        for symbol in graph.symbols:
            solutions = (_solved(symbol, dim, length) for dim, length in zip(axes, lengths, strict=True))
            if (solution := next((it for it in solutions if it is not None), None)) is None:
                raise dims.DynamicSizeError(f"no input's shape plainly gives {symbol}")
            symbols[symbol] = solution
        misfit = f"it expected {', '.join(str(node.type) for node in graph.inputs)}"
        differences = [deferred(length) - dim for dim, length in zip(axes, lengths, strict=True)]
        found = {reduce(least, (least(it, -it) for it in differences)): misfit}
        for node in all_nodes(graph):
            for margin, problem in _margins(node):
                if isinstance(margin, Deferred) or lower_bound(margin) < 0:
                    found.setdefault(margin, f"{node.origin} {problem}")
        return CallSizes(lengths, symbols, [Requirement(*item) for item in found.items()])
