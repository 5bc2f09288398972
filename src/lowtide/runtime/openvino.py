"""Running an OpenVINO payload, without torch."""

from __future__ import annotations

import io
import os
import queue
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from lowtide.errors import FormatError, VendorError
from lowtide.ir.types import BFLOAT16
from lowtide.runtime.delegate import Delegate, Runner


@cache
def import_openvino() -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # or the import itself sends an event
    try:
        import openvino
    except ImportError as error:
        raise VendorError("OpenVINO is not installed: pip install 'lowtide[openvino]'") from error
    return openvino


@cache
def core() -> Any:
    return import_openvino().Core()


@contextmanager
def failing_to(action: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Exception from")]
        raise VendorError(f"OpenVINO failed to {action}: {' '.join(lines)[:600]}") from error


def as_tensor(array: np.ndarray) -> Any:
    """A tensor that shares a contiguous array's memory."""
    ov = import_openvino()
    array = np.require(array, requirements="W")
    if array.dtype == BFLOAT16:
        return ov.Tensor(array.view(np.uint16), ov.Shape(array.shape), ov.Type.bf16)
    return ov.Tensor(array, shared_memory=True)


def open_delegate(delegate: Delegate) -> Runner:
    device = delegate.specs.get("device", b"CPU").decode(errors="replace")
    if device.partition(".")[0] not in ("CPU", "GPU", "NPU"):  # any other name could make OpenVINO load a library
        raise FormatError(f"the file is damaged: {device!r:.40} is not a device")
    settings = {"INFERENCE_NUM_THREADS": delegate.threads} if delegate.threads and device == "CPU" else {}
    with failing_to("import the program, which needs the OpenVINO version and the kind of device that compiled it"):
        compiled = core().import_model(io.BytesIO(delegate.data), device, settings)
        shapes = [tuple(port.shape) for port in (*compiled.inputs, *compiled.outputs)]
    if shapes != [type.sizes or (1,) for type in (*delegate.inputs, *delegate.outputs)]:
        raise FormatError("the file is damaged: its OpenVINO payload has other inputs or outputs than its program")
    output_types = [(type.sizes, type.dtype) for type in delegate.outputs]
    idle_requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        outputs = [np.empty(*type) for type in output_types]
        with failing_to("run the program"):
            try:
                request = idle_requests.get_nowait()
            except queue.Empty:
                request = compiled.create_infer_request()
            inputs = [as_tensor(np.atleast_1d(array)) for array in arrays]
            for position, output in enumerate(outputs):
                request.set_output_tensor(position, as_tensor(np.atleast_1d(output)))
            request.infer(inputs, share_inputs=True, share_outputs=True)
        idle_requests.put(request)
        return outputs

    return run
