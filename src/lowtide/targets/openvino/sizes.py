"""Dynamic sizes inside an OpenVINO model, which works them out from the shapes of its inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lowtide.ir import Graph, Node, ops
from lowtide.ir.dims import Dim, Expression, Symbolic
from lowtide.runtime.openvino import import_openvino
from lowtide.targets.sizes import solved, unknown_symbols

opset = import_openvino().opset15

_ARITHMETIC = {
    "+": opset.add,
    "-": opset.subtract,
    "*": opset.multiply,
    "//": lambda a, b: opset.divide(opset.subtract(a, opset.floor_mod(a, b)), b),  # its own may round either way
    "%": opset.floor_mod,
    "min": opset.minimum,
    "max": opset.maximum,
}


def integers(values: Any) -> Any:
    return opset.constant(np.array(values, np.int64))


def reshaped(x: Any, shape: Sequence[int]) -> Any:
    return opset.reshape(x, integers(shape), False)


def pattern(shape: Sequence[Dim]) -> list[int]:
    """With -1 for each dynamic size."""
    return [size if isinstance(size, int) else -1 for size in shape]


def _dims(node: Node) -> Iterator[Dim]:
    yield from node.shape
    match node.op:
        case ops.Slice(starts):
            yield from starts
        case ops.Pad(pads):
            yield from (pad for pair in pads for pad in pair)
        case ops.Iota(start):
            yield start


def missing_sizes(graph: Graph) -> list[Symbolic]:
    """The symbols that no input's shape gives, as after a stock kernel that merges two axes. The call passes them."""
    axes = dict.fromkeys(size for node in graph.inputs for size in node.shape if isinstance(size, Symbolic))
    dims = dict.fromkeys(dim for node in graph.operations for dim in _dims(node))
    return list(dict.fromkeys(symbol for dim in dims for symbol in unknown_symbols(dim, axes)))


class Sizes:
    """Each size is an int64 vector of one. `parameters` take the missing ones."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self._known: dict[Symbolic, Any] = {symbol: opset.parameter([1], np.int64) for symbol in missing_sizes(graph)}
        self.parameters = list(self._known.values())
        self._axes = {
            size: (value, axis)
            for node, value in zip(graph.inputs, inputs, strict=True)
            for axis, size in enumerate(node.shape)
            if isinstance(size, Symbolic)
        }

    def of(self, dim: Dim) -> Any:
        if isinstance(dim, int):
            return integers([dim])
        if dim not in self._known:
            self._known[dim] = self._worked_out(dim)
        return self._known[dim]

    def _worked_out(self, dim: Symbolic) -> Any:
        if dim in self._axes:
            value, axis = self._axes[dim]
            return opset.gather(opset.shape_of(value), integers([axis]), integers(0))
        expression = dim if isinstance(dim, Expression) else solved(dim, self._axes)
        assert expression
        return _ARITHMETIC[expression.operation](self.of(expression.left), self.of(expression.right))

    def scalar(self, dim: Dim) -> Any:
        return integers(dim) if isinstance(dim, int) else reshaped(self.of(dim), ())

    def vector(self, dims: Sequence[Dim]) -> Any:
        is_static = all(isinstance(dim, int) for dim in dims)
        return integers(dims) if is_static else opset.concat(list(map(self.of, dims)), 0)

    def reshaped(self, x: Any, shape: Sequence[Dim]) -> Any:
        is_inferred = pattern(shape).count(-1) <= 1
        return reshaped(x, pattern(shape)) if is_inferred else opset.reshape(x, self.vector(shape), False)
