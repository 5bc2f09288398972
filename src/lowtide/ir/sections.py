"""Sizes that depend on values. Such a graph runs in sections, each knowing the sizes that earlier ones found."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from lowtide.errors import FormatError, InputError
from lowtide.ir import build, dims, ops
from lowtide.ir.dims import Dim, Symbol
from lowtide.ir.graph import Graph, Node, topological
from lowtide.ir.rewrite import symbols_in
from lowtide.ir.sizes import sizes_of
from lowtide.ir.types import BOOL, INT64, TensorType

Function: TypeAlias = Callable[..., Sequence[np.ndarray]]


@dataclass(frozen=True)
class Bind(ops.Unquantized, name="bind"):
    """The first input, computed with each of `sizes` equal to one of the other inputs, which are int64 scalars.

    That gives its value to a symbol that has none yet. Any other size is checked. Only a graph's outputs are bound.
    """

    sizes: tuple[Dim, ...]

    def infer(self, x: TensorType, *counts: TensorType) -> TensorType:
        self.require(list(counts) == [TensorType((), INT64)] * len(self.sizes), "each size needs one int64 count")
        return x

    def evaluate(self, x: np.ndarray, *counts: np.ndarray) -> np.ndarray:
        return x


def has_sections(graph: Graph) -> bool:
    return any(isinstance(node.op, Bind) for node in graph.outputs)


def check_bindings(graph: Graph) -> None:
    """Raises `GraphError` if a bound node is anything but an output."""
    for node in graph.operations:
        if isinstance(node.op, Bind):
            node.op.require(not graph.users[node], "its result is read")


@dataclass(frozen=True)
class _Section:
    graph: Graph  # it takes an empty tensor as long as each of `symbols`, then `reads`
    symbols: list[Symbol]
    reads: list[Node]
    writes: list[Node]
    counts: list[tuple[Dim, Node]]  # those that are known once it has run


def _bindings(graph: Graph) -> list[tuple[Dim, Node]]:
    bound = (zip(it.op.sizes, it.inputs[1:], strict=True) for it in graph.outputs if isinstance(it.op, Bind))
    return list({pair: None for pairs in bound for pair in pairs})


def _split(graph: Graph, bindings: Sequence[tuple[Dim, Node]]) -> list[_Section]:
    """Each operation joins the first section that has its inputs and its sizes."""
    numbers: dict[Node, int] = {}
    named: dict[Node, list[Symbol]] = {}
    known_in = dict.fromkeys(graph.symbols, 0)

    def number(symbols: Sequence[Symbol]) -> int:
        if not known_in.keys() >= set(symbols):
            raise FormatError("the graph is damaged: it uses a size that nothing gives")
        return max((known_in[symbol] for symbol in symbols), default=0)

    def visit(ends: Sequence[Node]) -> None:
        for node in topological(ends, numbers):
            named[node] = symbols_in((node.op, node.shape))
            numbers[node] = max([number(named[node]), *(numbers[source] for source in node.inputs)])

    counts: dict[int, list[tuple[Dim, Node]]] = defaultdict(list)
    for size, count in bindings:
        visit([count])
        if isinstance(size, Symbol):
            known_in.setdefault(size, numbers[count] + 1)
        counts[max(numbers[count], number(symbols_in(size)) - 1)].append((size, count))
    visit(graph.outputs)

    operations = [node for node in numbers if not isinstance(node.op, ops.Input | ops.Constant)]
    needed = {*graph.outputs, *(count for pairs in counts.values() for _, count in pairs)}
    needed.update(source for node in operations for source in node.inputs if numbers[source] != numbers[node])
    last_reads = {
        source: numbers[node] for node in sorted(operations, key=numbers.__getitem__) for source in node.inputs
    }
    sections = []
    for at in range(max(numbers.values()) + 1):
        members = [node for node in operations if numbers[node] == at]
        state = {old: new for old, new in graph.state if last_reads.get(old, 0) <= numbers[new] == at}
        sources = dict.fromkeys(source for node in members for source in node.inputs if not source.is_constant)
        reads = [it for it in sources if it not in state and (isinstance(it.op, ops.Input) or numbers[it] != at)]
        symbols = list({symbol: None for node in (*reads, *members) for symbol in named[node]})
        writes = [node for node in members if node in needed and node not in state.values()]
        reads, writes = [*reads, *state], [*writes, *state.values()]
        section = replace(_extracted(members, symbols, reads, writes), state_pairs=len(state))
        sections.append(_Section(section, symbols, reads, writes, counts[at]))
    return sections


def _extracted(
    members: Sequence[Node], symbols: Sequence[Symbol], reads: Sequence[Node], writes: Sequence[Node]
) -> Graph:
    inside = {node: build.placeholder("", node.type) for node in reads}
    sizes = [build.placeholder(symbol.name, TensorType((symbol, 0), BOOL)) for symbol in symbols]
    inputs = (*sizes, *inside.values())
    for node in members:
        inside[node] = node.with_inputs([inside.get(source, source) for source in node.inputs])
    return Graph(inputs, tuple(inside[node] for node in writes))


def _learn(size: Dim, count: Node, value: int, sizes: dict[str, int]) -> None:
    if isinstance(size, Symbol) and size.name not in sizes:
        if not size.low <= value <= size.high:
            raise InputError(f"{count.origin} gives {value}, where the model allows {size.low} to {size.high}")
        sizes[size.name] = value
    elif value != dims.bind(size, sizes):
        raise InputError(f"{count.origin} gives the size {value}, where the model needs {dims.bind(size, sizes)}")


def in_sections(graph: Graph, make: Callable[[Graph, int], Function]) -> Callable[..., list[np.ndarray]]:
    """A function that computes the graph, given what makes one for each section and its number."""
    values = (node.inputs[0] if isinstance(node.op, Bind) else node for node in graph.outputs)
    outputs = [Node(ops.Reshape(node.shape), [node], origin=node.origin) for node in values]  # each a new array
    sections = _split(replace(graph, outputs=tuple(outputs)), _bindings(graph))
    functions = [make(it.graph, at) if it.writes else lambda *_: () for at, it in enumerate(sections)]

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        sizes, known = sizes_of(graph, arrays), dict(zip(graph.inputs, arrays, strict=True))
        for section, function in zip(sections, functions, strict=True):
            lengths = (np.empty((sizes[symbol.name], 0), BOOL) for symbol in section.symbols)
            results = function(*lengths, *(known[node] for node in section.reads))
            known.update(zip(section.writes, results, strict=True))
            for size, count in section.counts:
                _learn(size, count, int(count.data if count.is_constant else known[count]), sizes)
        return [known[node] for node in outputs]

    return run
