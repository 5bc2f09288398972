"""Runs the calibration data through the float graph, and keeps statistics and a few samples."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from lowtide.ir import Graph, Node
from lowtide.ir.sizes import sizes_of
from lowtide.ir.types import FLOAT32
from lowtide.quantize.accuracy import Tally
from lowtide.quantize.channels import Channels, layer_axis
from lowtide.quantize.covariance import Covariance, WeightsKey, weights_key
from lowtide.quantize.exact import decides
from lowtide.quantize.parts import label
from lowtide.quantize.regions import Regions
from lowtide.quantize.roles import is_layer, variables

Observer: TypeAlias = Callable[[Node, np.ndarray], None]

_KEPT = 16  # calls that are kept to measure sensitivity on, and to judge on if none are held out
_FOLDS = 8
_HOLD_EVERY = 6
_LEAST_HELD, _MOST_HELD = 3, 16
_OUTLYING = 1.5  # a call that takes a layer this far past its range is needed for calibration


class Simulation(Protocol):
    """Runs a graph quickly. `lowtide.frontend.simulation` has it."""

    def run(self, arrays: Sequence[np.ndarray], observe: Observer | None = None) -> list[np.ndarray]: ...

    def run_together(
        self, calls: Sequence[Sequence[np.ndarray]], shift: Callable[[Node, list[np.ndarray]], np.ndarray | None]
    ) -> None: ...

    def differentiate(
        self,
        arrays: Sequence[np.ndarray],
        watched: Container[Node],
        seed: Callable[[Node, np.ndarray], np.ndarray | None],
        observe: Callable[[Node, np.ndarray, np.ndarray], None],
    ) -> None: ...


class SampleCall(NamedTuple):
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]  # of the float graph
    means: dict[Node, np.ndarray]  # of each channel of each layer

    @property
    def samples(self) -> int:
        return max((len(array) for array in self.inputs[:1] if array.ndim > 1), default=1) or 1


class Extremes:
    """The least and the greatest value of each channel in each fold. The calls are dealt to the folds in turn."""

    def __init__(self, channels: int) -> None:
        self.lows, self.highs = (np.full((_FOLDS, channels), end, FLOAT32) for end in (np.inf, -np.inf))
        self.values = 0  # seen in each channel

    def add(self, grouped: np.ndarray, fold: int) -> None:
        outer, _, inner = grouped.shape
        if outer == 1:
            low, high = grouped[0].min(1), grouped[0].max(1)
        else:
            low, high = grouped.min(0).min(1), grouped.max(0).max(1)
        np.minimum(self.lows[fold], low, out=self.lows[fold])
        np.maximum(self.highs[fold], high, out=self.highs[fold])
        self.values += outer * inner

    def halves(self) -> tuple[np.ndarray, np.ndarray]:
        """The lows and the highs of the even calls and of the odd ones."""
        lows, highs = (ends.reshape(_FOLDS // 2, 2, -1).astype(np.float64) for ends in (self.lows, self.highs))
        return lows.min(0), highs.max(0)

    def cover(self, values: np.ndarray, slack: float) -> bool:
        low, high = (float(end) * slack for end in (self.lows.min(initial=0), self.highs.max(initial=0)))
        return bool(low <= values.min(initial=0) and values.max(initial=0) <= high)


class Statistics:
    def __init__(self, regions: Regions, channels: Channels, simulation: Simulation, with_covariances: bool) -> None:
        self.graph, self.channels, self.simulation = regions.graph, channels, simulation
        tensors = [node for node in self.graph.nodes if node.dtype == FLOAT32 and not node.is_constant]
        self.extremes = {node: Extremes(channels.count(node)) for node in tensors}
        self.learned = _after_layers(self.graph)
        layers = [node for node in self.graph.operations if with_covariances and is_layer(node)]
        layers = [layer for layer in layers if layer in regions.integer and variables(layer)]
        self.covariances: dict[WeightsKey, Covariance] = {}
        self._fed: dict[Node, list[Covariance]] = {}
        for layer in layers:
            if (key := weights_key(layer)) not in self.covariances:
                self.covariances[key] = Covariance(layer)
            self._fed.setdefault(layer.inputs[0], []).append(self.covariances[key])
        deciding = [source for node in self.graph.operations if decides(node) for source in variables(node)]
        ends = [node for node in dict.fromkeys([*self.graph.outputs, *deciding]) if node in self.extremes]
        self.ends = {labels.node: Tally(labels) for labels in label(self.graph, ends, channels)}
        self.kept: list[SampleCall] = []
        self.held_out: list[SampleCall] = []
        self.calls = self.samples = 0

    def gather(self, calls: Iterable[list[np.ndarray]]) -> None:
        for inputs in calls:
            is_due = len(self.held_out) < min((self.calls + 1) // (_HOLD_EVERY - 1), _MOST_HELD)
            if not (is_due and self._hold_out(inputs)):
                self._learn(inputs)
        outputs = zip(*(call.outputs for call in self.held_out), strict=True)
        is_silent = any(not any(values.any() for values in output) for output in outputs)  # so it shows no error
        while self.held_out and (is_silent or len(self.held_out) < _LEAST_HELD):
            self._learn(self.held_out.pop().inputs)

    def _hold_out(self, inputs: list[np.ndarray]) -> bool:
        """A call with extreme values is there to widen the ranges, so only a typical one is held out."""
        outlying = []

        def observe(node: Node, values: np.ndarray) -> None:
            if not self.extremes[node].cover(values, _OUTLYING if node in self.learned else 1):
                outlying.append(node)

        inputs = [array.copy() for array in inputs]
        outputs = self.simulation.run(inputs, observe)
        if not outlying:
            self.held_out.append(SampleCall(inputs, outputs, {}))
        return not outlying

    def _learn(self, inputs: list[np.ndarray]) -> None:
        sizes, is_kept = sizes_of(self.graph, inputs), len(self.kept) < _KEPT
        means: dict[Node, np.ndarray] = {}

        def observe(node: Node, values: np.ndarray) -> None:
            if not values.size:
                return
            self.extremes[node].add(self.channels.grouped(node, values), self.calls % _FOLDS)
            for covariance in self._fed.get(node, ()):
                covariance.add(values)
            if is_kept and is_layer(node) and self.channels.axes.get(node) == layer_axis(node):
                means[node] = self.channels.means(node, values)
            if node in self.ends:
                self.ends[node].add(values, sizes)

        inputs = [array.copy() for array in inputs] if is_kept else inputs  # a loader may reuse its buffer
        call = SampleCall(inputs, self.simulation.run(inputs, observe), means)
        self.kept += [call] * is_kept
        self.calls += 1
        self.samples += call.samples


def _after_layers(graph: Graph) -> set[Node]:
    learned: set[Node] = set()
    for node in graph.operations:
        if is_layer(node) or not learned.isdisjoint(node.inputs):
            learned.add(node)
    return learned
