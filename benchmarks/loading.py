"""Opening a network and its peak memory, in a process without torch, beside ONNX Runtime."""

from __future__ import annotations

import statistics
import subprocess
import sys

import numpy as np
import typer

import lowtide
from benchmarks import peers, workloads

_PROGRAM = """
import re, sys, time, numpy
{imports}
start = time.perf_counter()
model = {load}
seconds = time.perf_counter() - start
x = numpy.load(sys.argv[2])
for _ in range(5):
    {run}
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
_ENGINES = {
    "Lowtide": _PROGRAM.format(imports="import lowtide.runtime.cpu", load="lowtide.load(sys.argv[1])", run="model(x)"),
    "Lowtide, empty cache": _PROGRAM.format(
        imports="import os, tempfile, lowtide.runtime.cpu\n"
        "os.environ['LOWTIDE_CACHE_DIR'] = (folder := tempfile.TemporaryDirectory()).name",
        load="lowtide.load(sys.argv[1])",
        run="model(x)",
    ),
    "ONNX Runtime": _PROGRAM.format(
        imports="import onnxruntime",
        load="onnxruntime.InferenceSession(sys.argv[1])",
        run="model.run(None, {model.get_inputs()[0].name: x})",
    ),
}


def main(name: str = "resnet18", rounds: int = 7) -> None:
    """Print the median time of the call that opens the file, imports apart."""
    workload = workloads.network(name)
    files = {"ONNX Runtime": peers.onnx_file(workload), "Lowtide": peers.FOLDER / "loading.pte"}
    lowtide.compile(workload.exported).save(files["Lowtide"])
    np.save(peers.FOLDER / "loading.npy", peers.arrays(workload)[0])
    results: dict[str, list[list[float]]] = {engine: [] for engine in _ENGINES}
    for _ in range(rounds + 1):
        for engine, program in _ENGINES.items():
            command = [sys.executable, "-c", program, files[engine.partition(",")[0]], peers.FOLDER / "loading.npy"]
            results[engine].append([float(word) for word in subprocess.check_output(command).split()])
    print("| Engine | Open, ms | Peak memory, MiB |\n|---|--:|--:|")
    for engine, rows in results.items():
        seconds, kibibytes = map(statistics.median, zip(*rows[1:], strict=True))
        print(f"| {engine} | {seconds * 1e3:.0f} | {kibibytes / 1024:.0f} |")


if __name__ == "__main__":
    typer.run(main)
