"""Runs the calibration data through the float graph, and keeps only statistics."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lowtide.errors import CalibrationError
from lowtide.ir import Graph, Node, ops
from lowtide.ir.types import FLOAT32
from lowtide.quantize.covariance import Covariance, WeightsKey, weights_key
from lowtide.quantize.regions import Range, has_constant_weights, real_operands

Runner: TypeAlias = Callable[[Graph], Callable[..., Sequence[np.ndarray]]]


@dataclass(frozen=True)
class Statistics:
    ranges: dict[Node, Range]  # of float32 tensors; one whose range follows from its neighbours' is left out
    covariances: dict[WeightsKey, Covariance]  # of the inputs that meet those weights
    samples: int


def calibrate(
    graph: Graph, calls: Iterable[Sequence[np.ndarray]], runner: Runner, *, with_covariances: bool
) -> Statistics:
    layers = [node for node in graph.operations if has_constant_weights(node)] if with_covariances else []
    layers = [layer for layer in layers if not layer.inputs[0].is_constant]
    covariances = {key: Covariance(layer) for key, layer in {weights_key(layer): layer for layer in layers}.items()}
    measured = _measured(graph)
    wanted = dict.fromkeys([*measured, *(layer.inputs[0] for layer in layers)])
    computed = tuple(node for node in wanted if node.inputs)
    run = runner(Graph(graph.inputs, computed)) if computed else lambda *_: []

    constants = {source for node in graph.operations for source in real_operands(node) if source.is_constant}
    ranges = {node: _range(node, node.data) for node in constants}
    samples = 0
    for arrays in calls:
        values = dict(zip([*graph.inputs, *computed], [*arrays, *run(*arrays)], strict=True))
        for node in measured:
            seen = _range(node, values[node])
            ranges[node] = Range.hull([ranges.get(node, seen), seen])
        for layer in layers:
            covariances[weights_key(layer)].add(values[layer.inputs[0]])
        samples += max((len(array) for array in arrays[:1] if array.ndim > 1), default=1)
        del values  # before the next call makes more
    return Statistics(ranges, covariances, max(samples, 1))


def _measured(graph: Graph) -> list[Node]:
    """Leaving out a tensor that only a clamp reads lets the kernels fuse the two."""
    outputs = set(graph.outputs)

    def is_clamped(node: Node) -> bool:
        users = graph.users[node]
        return node not in outputs and len(users) == 1 and isinstance(users[0].op, ops.Clamp)

    floats = (node for node in graph.nodes if node.dtype == FLOAT32 and not node.is_constant)
    return [node for node in floats if not node.op.selects and not is_clamped(node)]


def _range(node: Node, values: np.ndarray) -> Range:
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if math.isnan(low):
        place = "a constant of the model holds" if node.is_constant else f"{node.origin} gives"
        raise CalibrationError(f"{place} NaN during calibration, and NaN has no integer form: check the model and data")
    return Range(low, high)
