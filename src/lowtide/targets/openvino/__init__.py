"""The `openvino` target: a model compiled and exported by OpenVINO, which the stock runtime imports."""

from __future__ import annotations

import io
import warnings
from functools import partial

from lowtide.errors import LowtideError
from lowtide.ir import Graph
from lowtide.runtime.openvino import core, failing_to
from lowtide.targets.base import Payload, Target
from lowtide.targets.openvino.blob import pin_precision
from lowtide.targets.openvino.convert import convert
from lowtide.targets.openvino.support import RULES, check

BACKEND = "OpenvinoBackend"


# Left alone, OpenVINO computes float32 in 16 bits where the device can; an NPU has nothing wider. The CPU's snippets
# would choose their precision anew on import.
_SETTINGS = {
    "CPU": {"INFERENCE_PRECISION_HINT": "f32", "SNIPPETS_MODE": "DISABLE"},
    "GPU": {"INFERENCE_PRECISION_HINT": "f32"},
}


def _export(graph: Graph, device: str, **settings: str) -> io.BytesIO:
    model = convert(graph)
    compiled = core().compile_model(model, device, _SETTINGS.get(device.partition(".")[0], {}) | settings)
    if [port.shape for port in compiled.outputs] != [port.shape for port in model.outputs]:
        raise RuntimeError("its passes changed the shape of an output")
    compiled.export_model(stream := io.BytesIO())
    return stream


def emit(device: str, graph: Graph, number: int) -> Payload:
    layers = [str(node.origin) for node in graph.operations if node.origin.operator] or ["a copy"]
    with failing_to(f"compile partition {number}, from {layers[0]} to {layers[-1]}"):
        try:
            stream = _export(graph, device)
        except RuntimeError:
            if not any(node.quant for node in graph.nodes):
                raise
            stream = _export(graph, device, LP_TRANSFORMS_MODE="NO")
            warnings.warn(
                f"OpenVINO's integer passes fail on partition {number}: it gives its int8 results at float speed",
                stacklevel=2,
            )
    if device == "CPU":
        pin_precision(stream)
    return Payload(BACKEND, stream.getvalue(), {"device": device.encode()}, takes_scalars=False)


def target(name: str, precision: str, *, device: str = "CPU") -> Target:
    device = str(device).upper()
    if device != "CPU" and device not in (present := core().available_devices):
        raise LowtideError(f"OpenVINO compiles for a device that is present, and {device} is not: it finds {present}")
    return Target(name, check, partial(emit, device), RULES)
