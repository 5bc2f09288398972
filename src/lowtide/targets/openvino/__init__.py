"""The `openvino` target: a model compiled and exported by OpenVINO, which the stock runtime imports."""

from __future__ import annotations

import io
from functools import partial

from lowtide.errors import LowtideError
from lowtide.ir import Graph
from lowtide.runtime.openvino import core, failing_to
from lowtide.targets.base import Payload, Target
from lowtide.targets.openvino.convert import convert
from lowtide.targets.openvino.support import RULES, check

BACKEND = "OpenvinoBackend"


def emit(device: str, graph: Graph, number: int) -> Payload:
    # Left alone, OpenVINO computes float32 in 16 bits where the device can. An NPU has nothing wider.
    settings = {} if device.startswith("NPU") else {"INFERENCE_PRECISION_HINT": "f32"}
    stream = io.BytesIO()
    with failing_to(f"compile partition {number}, which ends at {graph.outputs[0].origin}"):
        core().compile_model(convert(graph), device, settings).export_model(stream)
    return Payload(BACKEND, stream.getvalue(), {"device": device.encode()})


def target(name: str, precision: str, *, device: str = "CPU") -> Target:
    device = str(device).upper()
    if device != "CPU" and device not in (present := core().available_devices):
        raise LowtideError(f"OpenVINO compiles for a device that is present, and {device} is not: it finds {present}")
    return Target(name, check, partial(emit, device), RULES)
