"""Each engine, as its own Python call. Converted models are kept in `build/benchmarks`, since converting is slow."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import lowtide
from benchmarks.executorch_export import export_with_executorch
from benchmarks.workloads import Workload

FOLDER = Path("build/benchmarks")

Engine = Callable[[], Any]


def _converted(workload: Workload, suffix: str, convert: Callable[[Path], object]) -> Path:
    path = FOLDER / f"{workload.file_stem}{suffix}"
    failure = path.with_name(path.name + ".failed")
    if failure.exists():
        raise RuntimeError(failure.read_text())
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        try:
            convert(path)
        except Exception as error:
            failure.write_text(str(error))
            raise
    return path


def arrays(workload: Workload) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in workload.built[1]]


def executorch_file(workload: Workload, precision: str) -> Path:
    def convert(path: Path) -> None:
        calibration = [workload.built[1]] if precision == "int8" else None
        path.write_bytes(export_with_executorch(torch.export.export(*workload.built), "xnnpack", calibration))

    return _converted(workload, f".{precision}.pte", convert)


def executorch(workload: Workload, precision: str, threads: int) -> Engine:
    import executorch.kernels.quantized  # noqa: F401
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    if portable_lib._threadpool_get_thread_count() != threads:
        portable_lib._unsafe_reset_threadpool(threads)
    program = Runtime.get().load_program(executorch_file(workload, precision))
    method, inputs = program.load_method("forward"), workload.built[1]
    return lambda program=program: method.execute(inputs)


def onnx_file(workload: Workload) -> Path:
    def convert(path: Path) -> None:
        torch.onnx.export(*workload.built, path, external_data=False, verbose=False)

    return _converted(workload, ".onnx", convert)


def onnxruntime(workload: Workload, precision: str, threads: int) -> Engine:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(onnx_file(workload), options, providers=["CPUExecutionProvider"])
    return partial(
        session.run, None, dict(zip([it.name for it in session.get_inputs()], arrays(workload), strict=True))
    )


def openvino(workload: Workload, precision: str, threads: int) -> Engine:
    import openvino as ov

    def convert(path: Path) -> None:
        model, inputs = workload.built
        try:
            converted = ov.convert_model(workload.exported, input=[tuple(tensor.shape) for tensor in inputs])
        except Exception:  # it has two PyTorch front ends, and each lacks some operators
            converted = ov.convert_model(model, example_input=inputs, input=[tuple(tensor.shape) for tensor in inputs])
        if precision == "int8":
            import nncf

            converted = nncf.quantize(converted, nncf.Dataset([arrays(workload)]), subset_size=1)
        ov.save_model(converted, path, compress_to_fp16=False)

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if precision == "float":  # as it comes, it takes bfloat16 where the processor has it
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    file = _converted(workload, ".int8.xml" if precision == "int8" else ".float.xml", convert)
    compiled = ov.Core().compile_model(file, "CPU", settings)
    return partial(compiled.create_infer_request().infer, arrays(workload), share_inputs=True)


def ncnn_file(workload: Workload) -> Path:
    """Its weights lie beside it."""

    def convert(path: Path) -> None:
        import pnnx

        model, inputs = workload.built
        shapes = ",".join(str(list(tensor.shape)).replace(" ", "") for tensor in inputs)
        with tempfile.TemporaryDirectory() as folder:  # the converter writes many other files
            torch.jit.trace(model, inputs, check_trace=False).save(f"{folder}/net.pt")
            command = [pnnx.EXEC_PATH, "net.pt", f"inputshape={shapes}", "fp16=0"]
            subprocess.run(command, cwd=folder, capture_output=True, check=True)
            for suffix in (".bin", ".param"):
                shutil.move(f"{folder}/net.ncnn{suffix}", path.with_suffix(suffix))

    return _converted(workload, ".ncnn.param", convert)


def ncnn(workload: Workload, precision: str, threads: int) -> Engine:
    import ncnn

    (x,), file, net = arrays(workload), ncnn_file(workload), ncnn.Net()
    if len(x) != 1:
        raise ValueError("it has no batch axis")
    net.opt.num_threads = threads
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
    if net.load_param(str(file)) or net.load_model(str(file.with_suffix(".bin"))):
        raise ValueError("it lacks one of the layers")
    sample = x[0]

    def run() -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(sample))
            problem, result = extractor.extract("out0")
        if problem:
            raise ValueError("a layer failed")
        return np.array(result)

    return run


def eager(workload: Workload, precision: str, threads: int) -> Engine:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model, inputs = workload.built
    return partial(model, *inputs)


def lowtide_in_float(workload: Workload, precision: str, threads: int) -> Engine:
    return partial(lowtide.load(workload.compiled("float"), threads), *arrays(workload))


PEERS = {
    "float": {
        "ExecuTorch": executorch,
        "ONNX Runtime": onnxruntime,
        "OpenVINO": openvino,
        "ncnn": ncnn,
        "PyTorch": eager,
    },
    "int8": {"ExecuTorch": executorch, "OpenVINO": openvino},
    "bfloat16": {"OpenVINO": openvino},
    "a16w8": {"Lowtide float32": lowtide_in_float},
}
