"""Traces a quantized graph's measured error back to the roundings that made it.

The prediction assumes independent errors. Real ones repeat across a smooth image, are rectified into a bias, or come
from saturation, and can be a hundred times worse. Here the gradient starts from the outputs' actual error, so its
product with a rounding's actual error is that rounding's share of the whole.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lowtide.ir import Graph, Node
from lowtide.ir.sizes import sizes_of
from lowtide.ir.types import FLOAT32
from lowtide.quantize.accuracy import Judgement
from lowtide.quantize.calibrate import SampleCall, Simulation
from lowtide.quantize.formats import Site
from lowtide.quantize.progress import progress


class Rounding(NamedTuple):
    site: Site
    share: Callable[[np.ndarray, np.ndarray], float]  # its error times the gradient, from what the simulation shows


def blame(
    graph: Graph,
    simulation: Simulation,
    roundings: Mapping[Node, Rounding],
    calls: Sequence[SampleCall],
    judgement: Judgement,
) -> dict[Site, float]:
    """Each site's part of the sum of `judgement.noises()`. A small one may come out negative."""
    importance = [tally.importance() / len(calls) for tally in judgement.tallies]
    places = {node: place for place, node in enumerate(graph.outputs) if node.dtype == FLOAT32}
    shares: dict[Site, float] = defaultdict(float)

    def seed(node: Node, values: np.ndarray) -> np.ndarray | None:
        if (place := places.get(node)) is None:
            return None
        expected = call.outputs[place]
        weights = importance[place][judgement.tallies[place].labels.of(expected, sizes)].reshape(expected.shape)
        return np.asarray(np.nan_to_num((values - expected) * weights, posinf=0, neginf=0), FLOAT32)

    def observe(node: Node, values: np.ndarray, gradient: np.ndarray) -> None:
        if node in roundings:
            site, share = roundings[node]
            shares[site] += float(np.nan_to_num(share(values, gradient), posinf=0, neginf=0))

    for call in progress(calls, "tracing the error"):
        sizes = sizes_of(graph, call.inputs)
        simulation.differentiate(call.inputs, {*roundings, *places}, seed, observe)
    return shares
