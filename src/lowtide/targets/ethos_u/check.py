"""Checks Vela's commands before they are saved, since Vela compiles some valid TOSA wrongly without a word."""

from __future__ import annotations

import numpy as np

from lowtide.errors import VendorError
from lowtide.ir import Graph, Node, TensorType
from lowtide.runtime.arm.ethos_u import open_delegate
from lowtide.runtime.arm.npu import StreamError
from lowtide.runtime.arm.tosa import open_tosa
from lowtide.runtime.delegate import Delegate
from lowtide.targets.base import Payload

_DEVIATIONS = 6  # of the probe, in a quantized input's whole range


def as_delegate(payload: Payload, graph: Graph) -> Delegate:
    inputs, outputs = (tuple(TensorType(x.type.sizes, x.dtype) for x in side) for side in (graph.inputs, graph.outputs))
    assert isinstance(payload.data, bytes)
    return Delegate(payload.backend, payload.data, payload.specs, inputs, outputs)


def require_faithful(payload: Payload, tosa: bytes, graph: Graph) -> None:
    """On one probe, the simulator must give the very integers that the TOSA reference model does."""
    random, delegate = np.random.default_rng(0), as_delegate(payload, graph)
    probe, reference = [_probe(node, random) for node in graph.inputs], open_tosa(tosa, delegate.outputs)
    try:
        expected = reference(*probe)
    except VendorError:  # the probe is no valid input, such as an index past a short axis
        return
    try:
        results = open_delegate(delegate, payload.estimates["sram_bytes"])(*probe)
    except StreamError as error:
        raise VendorError(f"Vela's commands are faulty: {error}") from error
    if not all(map(np.array_equal, results, expected)):
        raise VendorError("Vela's commands are faulty: on the simulator they give other results than their TOSA")


def _probe(node: Node, random: np.random.Generator) -> np.ndarray:
    if not node.quant:  # an index or a mask
        return np.asarray(random.integers(2, size=node.type.sizes), node.dtype)
    low, high = node.quant.limits
    values = random.normal(node.quant.zero_point, (high - low) / _DEVIATIONS, node.type.sizes)
    return np.asarray(np.clip(values, low, high), node.dtype)
