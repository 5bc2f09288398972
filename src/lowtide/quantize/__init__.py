"""Post-training quantization of a float graph."""

from __future__ import annotations

from typing import Any

from lowtide.ir import Graph
from lowtide.quantize.calibrate import Runner, calibrate
from lowtide.quantize.convert import convert
from lowtide.quantize.options import Constraints, Quantization, Scheme
from lowtide.quantize.prepare import prepare
from lowtide.quantize.regions import integer_nodes, nodes_within
from lowtide.quantize.samples import samples
from lowtide.quantize.scales import choose_scales

__all__ = ["Constraints", "Quantization", "Runner", "Scheme", "is_quantized", "quantize"]


def quantize(graph: Graph, batches: Any, runner: Runner, scheme: Scheme) -> Graph:
    """Quantize `graph` from what it computes on `batches`, the user's calibration data, which is read once."""
    stream = samples(batches, graph.inputs)
    graph = prepare(graph, scheme.constraints)
    kept = nodes_within(graph, scheme.options.keep_float)
    statistics = calibrate(graph, stream, runner, with_covariances=scheme.options.rounding == "compensated")
    integer = integer_nodes(graph, statistics.ranges, kept, scheme.constraints)
    scales = choose_scales(graph, integer, statistics, scheme)
    return convert(graph, integer, scales, statistics.covariances, scheme)


def is_quantized(graph: Graph) -> bool:
    return any(node.quant for node in graph.nodes)
