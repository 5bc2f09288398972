"""Checks Vela's commands before they are saved, since Vela compiles some valid TOSA wrongly without a word."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowtide.errors import FormatError, VendorError
from lowtide.ir import Graph, Node, TensorType
from lowtide.ir.types import UINT8
from lowtide.runtime.arm.ethos_u import open_delegate
from lowtide.runtime.arm.npu import StreamError
from lowtide.runtime.arm.tosa import open_tosa
from lowtide.runtime.delegate import Delegate, Runner
from lowtide.targets.base import Payload

_DEVIATIONS = 6  # of the probe, in a quantized input's whole range


def stored_types(nodes: Sequence[Node]) -> tuple[TensorType, ...]:
    return tuple(TensorType(node.type.sizes, node.dtype) for node in nodes)


def simulated(payload: Payload, graph: Graph) -> Runner:
    """Takes and gives tensors in the graph's order, which the call's need not be."""
    assert isinstance(payload.data, bytes)
    types, count = stored_types([*graph.inputs, *graph.outputs]), len(graph.inputs)
    order = payload.order or range(len(types))
    moved = tuple(types[place] for place in order)
    delegate = Delegate(payload.backend, payload.data, payload.specs, moved[:count], moved[count:])
    run = open_delegate(delegate, payload.estimates["fast_scratch_bytes"])

    def in_graph_order(*arrays: np.ndarray) -> list[np.ndarray]:
        results = run(*(arrays[place] for place in order[:count]))
        return [results[index] for index in np.argsort(order[count:])]

    return in_graph_order


def require_faithful(payload: Payload, tosa: bytes, graph: Graph) -> None:
    """On one probe, the simulator must give the very integers that the TOSA reference model does."""
    try:
        run = simulated(payload, graph)
    except (FormatError, StreamError) as error:
        raise VendorError(f"Vela's output is unusable: {error}") from error
    random = np.random.default_rng(0)
    probe, reference = [_probe(node, random) for node in graph.inputs], open_tosa(tosa, stored_types(graph.outputs))
    try:
        expected = reference(*probe)
    except VendorError:  # the probe is no valid input, such as an index past a short axis
        return
    try:
        results = run(*probe)
    except StreamError as error:
        raise VendorError(f"Vela's commands are faulty: {error}") from error
    if not all(map(np.array_equal, results, expected)):
        raise VendorError("Vela's commands are faulty: on the simulator they give other results than their TOSA")


def _probe(node: Node, random: np.random.Generator) -> np.ndarray:
    if node.dtype == UINT8:  # a camera's frame
        return random.integers(256, size=node.type.sizes, dtype=np.uint8)
    if not node.quant:  # an index or a mask
        return np.asarray(random.integers(2, size=node.type.sizes), node.dtype)
    low, high = node.quant.limits
    values = random.normal(node.quant.zero_point, (high - low) / _DEVIATIONS, node.type.sizes)
    return np.asarray(np.clip(values, low, high), node.dtype)
