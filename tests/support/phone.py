"""Running files through a C++ program that sets the stock runtime up as Android and iOS builds do."""

import atexit
import importlib.util
import io
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from lowtide.runtime.inputs import as_array

SOURCES = ("file", "mapping", "buffer")
_LIBRARIES = ("", "_backend_xnnpack", "_kernels_optimized", "_kernels_quantized", "_threadpool")
# The allocator overwrites every freed block, small ones too, so that reading one shows.
_SPOILING = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}


def compile_with_runtime(sources, program, *options):
    """Against the headers and the libraries of the `executorch` wheel."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    wheel = Path(importlib.util.find_spec("executorch").submodule_search_locations[0])
    folders = [wheel / "include", wheel / "include/executorch/runtime/core/portable_type/c10", Path(__file__).parent]
    linking = [f"-L{wheel}/lib", f"-Wl,-rpath,{wheel}/lib,--no-as-needed", *(f"-lexecutorch{x}" for x in _LIBRARIES)]
    flags = ["-std=c++17", "-Wno-deprecated-declarations", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_USE_THREADPOOL"]
    subprocess.run(
        ["g++", *flags, *options, *(f"-I{it}" for it in folders), *sources, *linking, "-o", program], check=True
    )


@cache
def _runner():
    folder = Path(tempfile.mkdtemp(prefix="lowtide-phone-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    compile_with_runtime([Path(__file__).with_name("phone_runner.cpp")], folder / "runner")
    return folder / "runner"


def encoded(tensor):
    array = as_array(tensor)
    return np.array([array.ndim, *array.shape, array.nbytes], np.int64).tobytes() + array.tobytes()


def decoded(stream, dtype):
    (rank,) = np.frombuffer(stream.read(8), np.int64)
    *shape, size = np.frombuffer(stream.read(8 * (rank + 1)), np.int64)
    return np.frombuffer(stream.read(size), dtype).reshape(shape)


def run_on_phone(calls, source, emulator=()):
    """The outputs of each (program, inputs), with all the programs loaded in one process from `source`.

    Consecutive calls of one program go to one loaded copy of it.
    """
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{id(program)}.pte") for program, _ in calls]
        for path, (program, _) in dict(zip(paths, calls, strict=True)).items():
            path.write_bytes(program.to_bytes())
        data = b"".join(encoded(x) for _, inputs in calls for x in inputs)
        command = [*emulator, _runner(), source, *paths]
        done = subprocess.run(command, input=data, capture_output=True, env=os.environ | _SPOILING)
    assert done.returncode == 0, f"from a {source}, status {done.returncode}: {done.stderr.decode()[-2000:]}"
    stream = io.BytesIO(done.stdout)
    return [[decoded(stream, type.dtype) for type in program.outputs.values()] for program, _ in calls]


def assert_same_on_phone(program, inputs, results, sources=SOURCES[:2]):
    for source in sources:
        for ours, expected in zip(*run_on_phone([(program, inputs)], source), results, strict=True):
            assert (ours.shape, ours.tobytes()) == (expected.shape, expected.tobytes()), f"it differs from a {source}"
