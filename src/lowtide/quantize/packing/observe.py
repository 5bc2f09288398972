"""Runs the calibration data through the float graph, for the moments of each matrix's inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.blocks import rotated
from lowtide.quantize.calibrate import SampleCall, Simulation
from lowtide.quantize.covariance import Covariance
from lowtide.quantize.packing.formats import BlockFormat

_WIDEST = 2048  # inputs whose errors offset each other. Memory grows with its square
_ROWS = 1024  # that are drawn from each sample
_HOLD_EVERY, _MOST_JUDGED = 8, 4


class Observations(NamedTuple):
    covariances: dict[Node, Covariance]  # for each matrix
    judged: list[SampleCall]
    is_held_out: bool


def observe(
    simulation: Simulation,
    calls: Iterable[list[np.ndarray]],
    readers: Mapping[Node, Sequence[Node]],
    formats: Mapping[Node, BlockFormat],
) -> Observations:
    covariances: dict[Node, Covariance] = {}
    shared: dict[tuple[frozenset[Node], bool], Covariance] = {}  # the query, the key and the value read one tensor
    watchers: dict[Node, list[tuple[Covariance, bool]]] = defaultdict(list)
    for weights, nodes in readers.items():
        # A table is rounded to suit its lookups, which nothing makes up for.
        if all(isinstance(node.op, ops.Linear) for node in nodes):
            sources, is_rotated = key = frozenset(node.inputs[0] for node in nodes), formats[weights].is_rotated
            if key not in shared:
                shared[key] = Covariance(nodes[0], _WIDEST, _ROWS)
                for source in sources:
                    watchers[source].append((shared[key], is_rotated))
            covariances[weights] = shared[key]

    def watch(node: Node, values: np.ndarray) -> None:
        for covariance, is_rotated in watchers.get(node, ()):
            covariance.add(rotated(values) if is_rotated else values)

    held: list[SampleCall] = []
    first: list[SampleCall] = []
    for number, inputs in enumerate(calls, 1):
        is_held = number % _HOLD_EVERY == 0 and len(held) < _MOST_JUDGED
        call = SampleCall([array.copy() for array in inputs], simulation.run(inputs, None if is_held else watch), {})
        if is_held:
            held.append(call)
            first.clear()
        elif not held and len(first) < _MOST_JUDGED:
            first.append(call)
    return Observations(covariances, held or first, bool(held))
