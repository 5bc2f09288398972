"""The error after each layer, which shows where accuracy went. The report and `lowtide verify` both go by this."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from lowtide.ir import Graph, Node, Origin, ops
from lowtide.ir.types import FLOAT32
from lowtide.quantize.accuracy import errors
from lowtide.quantize.calibrate import SampleCall, Simulation
from lowtide.quantize.ranges import relevant_ranges

_CLEAN = 60.0  # decibels; a drop that ends above this costs nothing
_MOST_CALLS = 2
_MOST_VALUES = 1 << 21  # that are kept of all the layers together
_LEAST_VALUES = 1 << 11  # that are kept of one layer in one call, however many layers there are
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples fall evenly, and in step with no axis


class LayerError(NamedTuple):
    origin: Origin
    dtype: str
    signal_to_noise: float  # of the layer's result, with all the error from earlier layers
    drop: float  # decibels below the layer's noisiest input
    largest_error: float
    clipped: float  # the share of the true values that lie outside the layer's integer range


class LayerValues(NamedTuple):
    """Real numbers. Those that the compiled graph holds are meant to be `gain` times the true ones."""

    actual: np.ndarray
    expected: np.ndarray
    gain: np.ndarray | float


class LayerPairs:
    """`originals` has the node that finishes each layer or rounds an input in `graph`, and the same in `original`."""

    def __init__(self, original: Graph, graph: Graph, gains: Mapping[Node, np.ndarray]) -> None:
        before = _last_nodes(original)
        self.original, self.graph = original, graph
        self.originals = {node: before[layer] for layer, node in _last_nodes(graph).items() if layer in before}
        self.originals.update(_rounded_inputs(original, graph))
        self._gains = {(it.origin, it.shape): gain for it, gain in gains.items() if not isinstance(it.op, ops.Cast)}

    def gain(self, node: Node) -> np.ndarray | float:
        is_input = isinstance(self.originals[node].op, ops.Input)
        return 1.0 if is_input else self._gains.get((node.origin, node.shape), 1.0)

    def compare(self, values: Mapping[Node, LayerValues]) -> list[LayerError]:
        """A row for each node of `graph` that has values."""
        rows, relevant = [], relevant_ranges(self.original)
        quality: dict[Node, float] = {}
        for node in self.graph.nodes:
            quality[node] = incoming = min((quality[source] for source in node.inputs), default=math.inf)
            if node not in values:
                continue
            actual, expected, gain = values[node]
            # A layer's integer range does the work of the activation after it.
            ours, theirs = (np.clip(it, *relevant[self.originals[node]]) for it in (actual / gain, expected))
            quality[node] = ratio = signal_to_noise(ours, theirs)
            drop = min(incoming, _CLEAN) - min(ratio, _CLEAN) if incoming > -math.inf else 0.0
            worst = float(errors(ours, theirs).max(initial=0))
            origin = layer_origin(self.originals[node])
            rows.append(LayerError(origin, node.dtype.name, ratio, drop, worst, _clipped(node, theirs * gain)))
        return rows


def layer_origin(node: Node) -> Origin:
    """An input comes from no layer, so it goes by its name."""
    return Origin(f"input {node.op.label}") if isinstance(node.op, ops.Input) else node.origin


def signal_to_noise(actual: np.ndarray, expected: np.ndarray) -> float:
    """In decibels."""
    signal = float(np.square(np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0)).sum())
    noise = float(np.square(errors(actual, expected)).sum())
    return math.inf if not noise else 10 * math.log10(signal / noise) if signal / noise else -math.inf


def _last_nodes(graph: Graph) -> dict[tuple[Origin, object], Node]:
    nodes = (node for node in graph.operations if node.origin.label and node.type.real.is_float)
    return {(node.origin, node.shape): node for node in nodes if _computes(node)}


def _rounded_inputs(original: Graph, graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Data unlike the calibration data is often clipped here first. One in another axis order is left out."""
    for before, given in zip(original.inputs, graph.inputs, strict=True):
        rounded = given if given.quant else next((it for it in graph.users[given] if _only_rounds(it)), None)
        if rounded and before.dtype == FLOAT32 and not before.quant and before.shape == rounded.shape:
            readers = (*graph.users[given], *graph.users[rounded])
            if not any(isinstance(it.op, ops.Transpose) and not it.origin.operator for it in readers):
                yield rounded, before


def _only_rounds(node: Node) -> bool:
    return isinstance(node.op, ops.Cast) and node.quant is not None and not node.origin.operator


def _computes(node: Node) -> bool:
    """Moving values adds no error. But a layer may end by transposing its own result, and by rounding it."""
    is_ending = isinstance(node.op, ops.Transpose) or (isinstance(node.op, ops.Cast) and node.quant)
    if is_ending and node.inputs[0].origin == node.origin:
        return _computes(node.inputs[0])
    is_embedding = isinstance(node.op, ops.Take) and node.inputs[0].is_constant
    return is_embedding or not isinstance(node.op, ops.Cast | ops.Movement)


def _clipped(node: Node, values: np.ndarray) -> float:
    if not node.quant or not values.size:
        return 0.0
    low, high = node.quant.dequantize(np.array(node.quant.limits))
    return float(((values < low - node.quant.scale) | (values > high + node.quant.scale)).mean())


def sample_layers(
    pairs: LayerPairs, simulate: Callable[[Graph], Simulation], calls: Sequence[SampleCall]
) -> list[LayerError]:
    """The errors in the first few calls. Large tensors are sampled, so that this takes little time and memory."""
    calls, originals = calls[:_MOST_CALLS], pairs.originals
    most = max(_MOST_VALUES // (len(originals) * len(calls) or 1), _LEAST_VALUES)
    fractions = cache(lambda: np.sort(np.arange(most) * _GOLDEN % 1))  # slow, and a small model never needs them
    cells = cache(lambda size: (fractions() * size).astype(np.intp) if size > most else np.arange(size))

    def sample(values: np.ndarray) -> np.ndarray:
        return values.reshape(-1)[cells(values.size)]

    seen: dict[Node, list[np.ndarray]] = defaultdict(list)
    ours: dict[Node, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    wanted = set(originals.values())

    def watch_original(node: Node, values: np.ndarray) -> None:
        if node in wanted:
            seen[node].append(sample(values))

    def watch(node: Node, values: np.ndarray) -> None:
        if node in originals:
            gain = np.broadcast_to(np.asarray(pairs.gain(node), FLOAT32), values.shape)
            ours[node].append((sample(values), sample(gain)))

    for graph, observer in ((pairs.original, watch_original), (pairs.graph, watch)):
        simulation = simulate(graph)
        for call in calls:
            simulation.run(call.inputs, observer)
    found = {}
    for node, parts in ours.items():
        if expected := seen.get(originals[node]):
            actual, gain = map(np.concatenate, zip(*parts, strict=True))
            found[node] = LayerValues(actual, np.concatenate(expected), gain)
    with np.errstate(all="ignore"):
        return pairs.compare(found)
