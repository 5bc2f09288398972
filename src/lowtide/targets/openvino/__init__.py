"""The `openvino` target: a model compiled and exported by OpenVINO, which the stock runtime imports."""

from __future__ import annotations

import io
import tempfile
import warnings
from functools import partial
from typing import IO, Any

from lowtide.errors import LowtideError, LowtideWarning, VendorError
from lowtide.ir import Graph
from lowtide.ir.rewrite import rewrite
from lowtide.ir.serialize import decode_graph, encode_graph
from lowtide.passes.attention import share_heads
from lowtide.passes.long_sums import stage_long_sums
from lowtide.quantize.options import LARGEST_WEIGHT, Constraints
from lowtide.runtime.openvino import call_with_core, core, failing_to, is_inherited
from lowtide.targets.base import Payload, Target
from lowtide.targets.openvino.blob import pin_precision
from lowtide.targets.openvino.convert import convert
from lowtide.targets.openvino.guards import guard_kernels
from lowtide.targets.openvino.saturation import WEIGHT_LIMIT, halve_large_weights, multiply_in_float
from lowtide.targets.openvino.sizes import missing_sizes
from lowtide.targets.openvino.support import KEPT, RULES, check, mean_by_rows

BACKEND = "OpenvinoBackend"


# Left alone, OpenVINO computes float32 in 16 bits where the device can; an NPU has nothing wider. The CPU's snippets
# would choose their precision anew on import.
_SETTINGS = {
    "CPU": {"INFERENCE_PRECISION_HINT": "f32", "SNIPPETS_MODE": "DISABLE"},
    "GPU": {"INFERENCE_PRECISION_HINT": "f32"},
}


class _Spool(io.BytesIO):
    """OpenVINO exports only to a BytesIO. This one passes everything on to a file."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return self.file.write(data)
        except OSError as error:  # OpenVINO would swallow it
            self.failure = error
            return 0

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def tell(self) -> int:
        return self.file.tell()


def _compile(graph: Graph, device: str, settings: dict[str, str]) -> Any:
    model = convert(graph)
    compiled = core().compile_model(model, device, _SETTINGS.get(device.partition(".")[0], {}) | settings)
    pairs = zip(compiled.outputs, model.outputs, strict=True)
    if not all(ours.partial_shape.compatible(wanted.partial_shape) for ours, wanted in pairs):
        raise RuntimeError("its passes changed the shape of an output")
    return compiled


def _export(graph: Graph, device: str, **settings: str) -> io.BytesIO:
    """By way of a file, so that the export is never in memory beside the compiled model's copy of the weights."""
    try:
        with tempfile.TemporaryFile() as file:
            _compile(graph, device, settings).export_model(spool := _Spool(file))
            if spool.failure:
                raise spool.failure
            file.seek(0)
            return io.BytesIO(file.read())
    except OSError as error:
        raise LowtideError(
            f"cannot write a temporary file: {error.strerror}: set TMPDIR to a folder with room"
        ) from error


def _export_anywhere(graph: Graph, device: str, **settings: str) -> io.BytesIO:
    """In a forked child, another process does it. A graph is too deep to pickle, so it travels encoded."""
    if is_inherited():
        return call_with_core(_export_encoded, encode_graph(graph), device, settings)
    return call_with_core(lambda: _export(graph, device, **settings))


def _export_encoded(graph: bytearray, device: str, settings: dict[str, str]) -> io.BytesIO:
    return _export(decode_graph(graph), device, **settings)


def emit(device: str, graph: Graph, number: int) -> Payload:
    layers = [str(node.origin) for node in graph.operations if node.origin.operator] or ["a copy"]
    with failing_to(f"compile partition {number}, from {layers[0]} to {layers[-1]}"):
        try:
            stream = _export_anywhere(graph, device)
        except (RuntimeError, VendorError):
            if not any(node.quant for node in graph.nodes):
                raise
            stream = _export_anywhere(graph, device, LP_TRANSFORMS_MODE="NO")
            warnings.warn(
                f"OpenVINO's integer passes fail on partition {number}: it gives its int8 results at float speed",
                LowtideWarning,
                stacklevel=2,
            )
    if device == "CPU":
        pin_precision(stream)
    specs, sizes = {"device": device.encode()}, missing_sizes(graph)
    return Payload(BACKEND, stream.getvalue(), specs, takes_scalars=False, resizes_outputs=False, sizes=sizes)


def target(name: str, precision: str, *, device: str = "CPU", vnni: bool = False) -> Target:
    """`vnni` promises that the processor that runs the file has those instructions."""
    if not isinstance(vnni, bool):
        raise LowtideError(f"vnni must be True or False, not {vnni!r}")
    device = str(device).upper()
    if device != "CPU" and device not in (present := core().available_devices):
        raise LowtideError(f"OpenVINO compiles for a device that is present, and {device} is not: it finds {present}")
    may_saturate = device == "CPU" and not vnni
    rules = [mean_by_rows, halve_large_weights, multiply_in_float] if may_saturate else [mean_by_rows]
    return Target(
        name,
        check,
        partial(emit, device),
        RULES,
        finish=guard_kernels,
        constraints=Constraints(fuses=True, weight_limit=WEIGHT_LIMIT if may_saturate else LARGEST_WEIGHT),
        prepare=lambda graph: stage_long_sums(rewrite(graph, [share_heads, *rules])),
        dynamic=not device.startswith("NPU"),
        kept=KEPT,
    )
