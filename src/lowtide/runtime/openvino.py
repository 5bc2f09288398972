"""Running an OpenVINO payload, without torch.

OpenVINO does not survive a fork: it keeps handing work to threads that the child lacks. So the child of a process that
had started it leaves it alone, and works through a fresh process.
"""

from __future__ import annotations

import ctypes
import io
import os
import queue
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import numpy as np
import xxhash

from lowtide.errors import FormatError, InputError, LowtideWarning, VendorError
from lowtide.forking import delaying_fork
from lowtide.ir.types import BFLOAT16
from lowtide.runtime import worker
from lowtide.runtime.cores import available_cores, permitted_cores
from lowtide.runtime.delegate import Delegate, Runner

T = TypeVar("T")

_OUT_OF_MEMORY = ("bad_alloc", "Failed to allocate")
_BAD_INDEX = "invalid embedding bag index"  # from the operator that checks a payload's indices
_WORKER_MODELS = 64  # how many a worker keeps open

_is_inherited = False
_open_in_worker: dict[bytes, Runner] = {}  # the most recently used is last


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


def _abandon_core() -> None:
    global _is_inherited
    if core.cache_info().currsize:
        _is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(core()))  # destroying it at exit would wait for its threads


os.register_at_fork(after_in_child=_abandon_core)


def is_inherited() -> bool:
    """Whether OpenVINO was started before a fork, and so does not work in this process."""
    return _is_inherited


def call_with_core(function: Callable[..., T], *arguments: object) -> T:
    """`function(*arguments)`, in a process where OpenVINO works. From another, its own failure is a `VendorError`."""
    if _is_inherited:
        return worker.call("OpenVINO", function, *arguments)
    with delaying_fork():
        return function(*arguments)


@contextmanager
def failing_to(action: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if any(words in str(error) for words in _OUT_OF_MEMORY):
            raise MemoryError("out of memory in OpenVINO. Try a smaller batch or model") from error
        if _BAD_INDEX in str(error):
            raise InputError("an index is out of range") from error
        lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Exception from")]
        raise VendorError(f"OpenVINO failed to {action}: {' '.join(lines)[:600]}") from error


def as_tensor(array: np.ndarray) -> Any:
    """A tensor that shares a contiguous array's memory."""
    ov = import_openvino()
    array = np.require(array, requirements="W")
    if array.dtype == BFLOAT16:
        return ov.Tensor(array.view(np.uint16), ov.Shape(array.shape), ov.Type.bf16)
    return ov.Tensor(array, shared_memory=True)


def warn_of_saturation() -> None:
    """For an int8 file in the first format version. Its weights have all 8 bits, which need VNNI on x86."""
    from lowtide.kernels.processor import host_processor

    host = host_processor()
    if host.triple.startswith("x86") and not any("vnni" in feature for feature in host.features):
        warnings.warn(
            "an earlier Lowtide saved this OpenVINO int8 file, whose sums may saturate on this processor, "
            "since it has no VNNI: compile the model again",
            LowtideWarning,
            stacklevel=2,
        )


def open_delegate(delegate: Delegate) -> Runner:
    with delaying_fork():
        run_here = None if _is_inherited else _open(delegate)
    key = cache(lambda: xxhash.xxh3_128_digest(delegate.data) + repr((delegate.specs, delegate.threads)).encode())

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        if run_here and not _is_inherited:
            with delaying_fork():
                return run_here(*arrays)
        outputs = call_with_core(_run_in_worker, key(), arrays)
        return outputs or call_with_core(_run_in_worker, key(), arrays, replace(delegate, source=bytes(delegate.data)))

    return run


def _run_in_worker(key: bytes, arrays: Sequence[np.ndarray], delegate: Delegate | None = None) -> list[np.ndarray]:
    """No outputs if this worker needs the delegate, which is too large to send with each call."""
    run = _open_in_worker.pop(key, None) or (_open(delegate) if delegate else None)
    if not run:
        return []
    _open_in_worker[key] = run
    if len(_open_in_worker) > _WORKER_MODELS:
        del _open_in_worker[next(iter(_open_in_worker))]
    return run(*arrays)


def _open(delegate: Delegate) -> Runner:
    device = delegate.specs.get("device", b"CPU").decode(errors="replace")
    if device.partition(".")[0] not in ("CPU", "GPU", "NPU"):  # any other name could make OpenVINO load a library
        raise FormatError(f"the file is damaged: {device!r:.40} is not a device")
    # OpenVINO's own choice follows the affinity and the kinds of core, but no quota.
    threads = delegate.threads or (available_cores() if available_cores() < permitted_cores() else None)
    settings = {"INFERENCE_NUM_THREADS": threads} if threads and device == "CPU" else {}
    with failing_to("import the program, which needs the OpenVINO version and the kind of device that compiled it"):
        compiled = core().import_model(io.BytesIO(delegate.data), device, settings)
        shapes = [port.partial_shape for port in (*compiled.inputs, *compiled.outputs)]
    stated = [import_openvino().PartialShape(type.sizes or (1,)) for type in (*delegate.inputs, *delegate.outputs)]
    if len(shapes) != len(stated) or not all(a.compatible(b) for a, b in zip(shapes, stated, strict=True)):
        raise FormatError("the file is damaged: its OpenVINO payload has other inputs or outputs than its program")
    dynamic = [position for position, is_dynamic in enumerate(delegate.dynamic_outputs) if is_dynamic]
    fixed = {at: (type.sizes, type.dtype) for at, type in enumerate(delegate.outputs) if at not in dynamic}
    idle_requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        outputs = {position: np.empty(*type) for position, type in fixed.items()}
        with failing_to("run the program"):
            try:
                request = idle_requests.get_nowait()
            except queue.Empty:
                request = compiled.create_infer_request()
            inputs = [as_tensor(np.atleast_1d(array)) for array in arrays]
            for position, output in outputs.items():
                request.set_output_tensor(position, as_tensor(np.atleast_1d(output)))
            request.infer(inputs, share_inputs=True, share_outputs=True)
            for position in dynamic:
                held = request.get_output_tensor(position).data  # the next call overwrites it
                outputs[position] = held.view(delegate.outputs[position].dtype).copy()
        idle_requests.put(request)
        return [outputs[position] for position in range(len(outputs))]

    return run
