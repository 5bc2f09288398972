"""Post-training quantization of a float graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from threadpoolctl import threadpool_limits

from lowtide.ir import Graph
from lowtide.quantize.boundary import with_boundary
from lowtide.quantize.calibrate import Simulation
from lowtide.quantize.options import Constraints, Quantization, Scheme
from lowtide.quantize.precondition import precondition
from lowtide.quantize.regions import find_regions
from lowtide.quantize.repair import repair
from lowtide.quantize.samples import samples
from lowtide.quantize.thrift import economize
from lowtide.quantize.trial import Laboratory
from lowtide.quantize.verdict import Accuracy, accuracy_of

__all__ = ["Accuracy", "Constraints", "Quantization", "Scheme", "is_quantized", "quantize"]


def quantize(
    graph: Graph, batches: Any, simulate: Callable[[Graph], Simulation], scheme: Scheme, names: Sequence[str] = ()
) -> tuple[Graph, Accuracy]:
    """Quantize `graph` from what it computes on `batches`, the user's calibration data, which is read once.

    `names` are the outputs'.
    """
    preconditioned = precondition(graph, scheme)
    calls = samples(batches, graph.inputs)
    # NumPy's threads and PyTorch's would take turns, and each spin while the other works.
    with threadpool_limits(1, "blas"):
        laboratory = Laboratory(find_regions(preconditioned, scheme), calls, simulate, scheme)
        trial = economize(laboratory, repair(laboratory))
    accuracy = accuracy_of(laboratory, trial, names or list(map(str, range(len(graph.outputs)))))
    return with_boundary(trial.conversion.graph, graph, scheme.options), accuracy


def is_quantized(graph: Graph) -> bool:
    return any(node.quant for node in graph.nodes)
