"""What stands in for calibration data in `w4`: two calls with random inputs.

A trained network has the same large channels on any input. So one call shows which weights matter most, and another
about how much the rounding has cost.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lowtide.errors import InputError, LowtideWarning
from lowtide.ir import Graph, Node, ops
from lowtide.ir.control import While, all_nodes
from lowtide.ir.dims import bind, lower_bound
from lowtide.ir.sections import has_sections
from lowtide.ir.signature import STATE_PREFIX
from lowtide.ir.types import BOOL, FLOAT32, UINT8
from lowtide.quantize.calibrate import SampleCall, Simulation
from lowtide.quantize.heads import head_of
from lowtide.quantize.options import Scheme
from lowtide.quantize.packing.judge import judge
from lowtide.quantize.verdict import Accuracy

_DYNAMIC_SIZE = 16
_PIXEL_VALUES = 256
_DOUBT = 5  # decibels above `min_snr` that an estimate needs to pass without a warning
_MOST_WEIGHTS = 1 << 29  # the layers of a larger model would take too much memory as floats


class RandomCalls:
    def __init__(self, graph: Graph, simulate: Callable[[Graph], Simulation], names: Sequence[str]) -> None:
        """`names` are those of the outputs, which end with the state's."""
        self._simulate, self._random = simulate, np.random.default_rng(0)
        self._results = [name for name in names if not name.startswith(STATE_PREFIX)]
        self._whole = self.judged = head_of(graph) if has_sections(graph) else graph
        if has_sections(graph):
            self._names = [str(node.origin) for node in self.judged.outputs]
        else:  # a method that returns nothing is judged by the state that it leaves
            self._names = self._results or list(names)
            self.judged = Graph(graph.inputs, graph.outputs[: len(self._names)])

    @property
    def are_possible(self) -> bool:
        weights = sum(node.data.size for node in self._whole.nodes if node.is_constant)
        may_not_end = any(isinstance(node.op, While) for node in all_nodes(self._whole))
        return bool(self._names) and weights <= _MOST_WEIGHTS and not may_not_end

    def energies(self, readers: Mapping[Node, Sequence[Node]]) -> dict[Node, np.ndarray]:
        """The mean square of each input of the matrices that only layers read."""
        sources = {it.inputs[0] for nodes in readers.values() for it in nodes if isinstance(it.op, ops.Linear)}
        squares: dict[Node, np.ndarray] = {}

        def watch(node: Node, values: np.ndarray) -> None:
            if node in sources and values.size:
                squares[node] = np.square(values).reshape(-1, values.shape[-1]).mean(0)

        try:
            self._simulate(self._whole).run(self._inputs(), watch)
        except InputError:
            return {}
        found = {
            weights: np.mean([squares[node.inputs[0]] for node in nodes], 0, np.float64)
            for weights, nodes in readers.items()
            if all(isinstance(node.op, ops.Linear) and node.inputs[0] in squares for node in nodes)
        }
        return {weights: energy for weights, energy in found.items() if np.isfinite(energy).all()}

    def estimate(self, packed: Graph, scheme: Scheme) -> Accuracy | None:
        """`packed` stands for `judged`. Real inputs may fare better, so a poor figure is a warning and no error."""
        inputs = self._inputs()
        try:
            call = SampleCall(inputs, self._simulate(self.judged).run(inputs), {})
            if any(np.isnan(output).any() for output in call.outputs):
                return None
            accuracy = judge(self.judged, packed, self._simulate, [call], self._names, scheme)
        except InputError:
            return None
        worst, name = min(zip(accuracy.snr, self._names, strict=True))
        if scheme.options.min_snr is not None and worst < scheme.options.min_snr + _DOUBT:
            warnings.warn(
                f"{scheme.precision} may change this model's results markedly: on random inputs, {name} has a signal "
                f"to noise of {worst:.1f} dB against float. Real inputs may fare better. Give calibration data, which "
                "improves and measures the accuracy, or use the w8 precision",
                LowtideWarning,
                stacklevel=2,
            )
        snr = accuracy.snr if self._names == self._results else [worst] * len(self._results)
        return replace(accuracy, snr=snr, samples=0, problem="") if snr else None

    def _inputs(self) -> list[np.ndarray]:
        """Floats are normal, and tokens are any row of their table. Other integers are a mask, or positions from 0."""
        graph = self._whole
        sizes = {symbol.name: min(max(_DYNAMIC_SIZE, symbol.low), symbol.high) for symbol in graph.symbols}

        def drawn(node: Node) -> np.ndarray:
            shape = [bind(size, sizes) for size in node.shape]
            if isinstance(node.op, ops.Input) and node.op.label.startswith(STATE_PREFIX):
                return np.zeros(shape, node.dtype)
            if node.type.is_float:
                return np.asarray(self._random.standard_normal(shape, FLOAT32), node.dtype)
            if (rows := _table_lengths(graph, node)) or node.dtype == UINT8:
                return np.asarray(self._random.integers(min(rows, default=_PIXEL_VALUES), size=shape), node.dtype)
            is_mask = node.rank != 1 or node.dtype == BOOL
            return np.ones(shape, node.dtype) if is_mask else np.arange(*shape, dtype=node.dtype)

        return list(map(drawn, graph.inputs))


def _table_lengths(graph: Graph, indices: Node) -> list[int]:
    lengths = []
    for user in graph.users.get(indices, ()):
        if isinstance(user.op, ops.Take) and user.inputs[1] is indices:
            lengths.append(lower_bound(user.inputs[0].shape[user.op.axis]))
        elif isinstance(user.op, ops.Reshape | ops.Slice | ops.Cast):
            lengths += _table_lengths(graph, user)
    return lengths
