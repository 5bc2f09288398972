"""How much an error in each channel of each tensor disturbs the outputs.

A gradient from random signs at the outputs has, on average, the squared length of the outputs' whole response. So one
backward pass rates every tensor at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from lowtide.ir import Node
from lowtide.ir.ops.products import row_steps
from lowtide.ir.sizes import sizes_of
from lowtide.ir.types import FLOAT32
from lowtide.quantize.calibrate import Statistics
from lowtide.quantize.progress import progress
from lowtide.quantize.roles import is_layer

_LEAST_PASSES, _MOST_PASSES = 2, 8


@dataclass(frozen=True)
class Sensitivity:
    response: dict[Node, np.ndarray]  # the outputs' noise from independent errors of variance 1 in a channel
    variance: dict[Node, np.ndarray]  # of the channels that layers read
    mean: dict[Node, np.ndarray]
    rows: dict[Node, float]  # the outputs' noise from errors of a step in each row that is rounded as it comes
    constants: dict[Node, float]  # the outputs' noise from the errors that were given for them


def measure_sensitivity(
    statistics: Statistics, tensors: set[Node], by_rows: set[Node], errors: Mapping[Node, np.ndarray]
) -> Sensitivity:
    graph, channels = statistics.graph, statistics.channels
    read = {node.inputs[0] for node in graph.operations if is_layer(node)} & set(statistics.extremes)
    importance = {node: np.sqrt(tally.importance()) for node, tally in statistics.ends.items()}
    response, squares, totals = ({node: np.zeros(channels.count(node)) for node in it} for it in (tensors, read, read))
    counts: dict[Node, int] = defaultdict(int)
    constants, rows = dict.fromkeys(errors, 0.0), dict.fromkeys(by_rows, 0.0)
    random = np.random.default_rng(0)

    def seed(node: Node, values: np.ndarray) -> np.ndarray | None:
        if node in read and values.size:
            grouped = channels.grouped(node, values)
            squares[node] += np.einsum("ijk,ijk->j", grouped, grouped)
            totals[node] += np.einsum("ijk->j", grouped)
            counts[node] += grouped[:, 0].size
        if node not in importance:
            return None
        weights = importance[node][statistics.ends[node].labels.of(values, sizes)]
        return np.asarray(weights * random.choice([-1, 1], weights.size), FLOAT32).reshape(values.shape)

    def observe(node: Node, values: np.ndarray, gradient: np.ndarray) -> None:
        if node in rows and gradient.size:
            steps = row_steps(values)
            rows[node] += float(np.nan_to_num(np.vdot(steps**2, np.square(gradient).sum(-1)))) / len(calls)
        if node in errors:
            constants[node] += float(np.square(gradient * errors[node], dtype=np.float64).sum()) / len(calls)
        elif node in response and gradient.size:
            grouped = channels.grouped(node, gradient)
            response[node] += np.nan_to_num(np.einsum("ijk,ijk->j", grouped, grouped)) / len(calls)

    calls = list(islice(cycle(statistics.kept), min(max(len(statistics.kept), _LEAST_PASSES), _MOST_PASSES)))
    watched = {*tensors, *read, *importance, *errors}
    for call in progress(calls, "measuring sensitivity"):
        sizes = sizes_of(graph, call.inputs)
        statistics.simulation.differentiate(call.inputs, watched, seed, observe)
    with np.errstate(all="ignore"):
        mean = {node: np.nan_to_num(totals[node] / counts[node], posinf=0, neginf=0) for node in read}
        variance = {
            node: np.nan_to_num(squares[node] / counts[node] - mean[node] ** 2, posinf=0).clip(0) for node in read
        }
    return Sensitivity(response, variance, mean, rows, constants)
