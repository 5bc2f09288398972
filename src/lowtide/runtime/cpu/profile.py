"""Each step's time, and its share of what this machine was measured to reach."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np

from lowtide.kernels.abi import StepSummary
from lowtide.kernels.emit import probes
from lowtide.kernels.link import LoadedFunction, compile_object
from lowtide.kernels.processor import host_processor
from lowtide.runtime.cpu.memory import allocate
from lowtide.runtime.cpu.model import CpuModel

# Bytes that one thread reads: within its own cache, within the shared one, and beyond both.
_CACHE_LEVELS = (256 << 10, 8 << 20, 256 << 20)


@dataclass(frozen=True)
class StepProfile:
    """The shares are of the multiply-add peak, and of the rate of reading as many bytes as the step touches."""

    step: StepSummary
    seconds: float
    compute_share: float
    memory_share: float


def _seconds(source: str, threads: int, repeats: int, size: int) -> float:
    """The best of a few runs of a probe, on all threads at once."""
    loaded = LoadedFunction([compile_object(source, host_processor())], probes.PROBE)
    probe = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(loaded.address)
    counts, memories = np.array([repeats, size], np.int64), [allocate(size) for _ in range(threads)]

    def timed(memory: np.ndarray) -> float:
        memory[::4096] = 0  # an untouched page would be the one shared page of zeros
        start = time.perf_counter()
        probe(counts.ctypes.data, memory.ctypes.data)
        return time.perf_counter() - start

    with ThreadPoolExecutor(threads) as pool:
        return min(max(pool.map(timed, memories)) for _ in range(4))


@cache
def peak_operations(threads: int, *, integer: bool) -> float:
    """Per second, counting a multiply and an add as two."""
    processor, repeats = host_processor(), 4_000_000
    microkernel = processor.isa.integer_microkernel if integer else processor.isa.float_microkernel
    operations = 2 * repeats * probes.CHAINS * microkernel.lanes * microkernel.depth
    return threads * operations / _seconds(probes.arithmetic_source(processor, integer=integer), threads, repeats, 4096)


@cache
def peak_bytes(threads: int, size: int) -> float:
    """Per second, when each thread reads `size` bytes over and over."""
    repeats = 2 * _CACHE_LEVELS[-1] // size
    return threads * repeats * size / _seconds(probes.reading_source(host_processor()), threads, repeats, size)


def profile_program(
    payload: memoryview, arrays: Sequence[np.ndarray], threads: int | None, seconds: float
) -> list[StepProfile]:
    inputs = [np.asarray(array, array.dtype.newbyteorder("="), order="C") for array in arrays]
    executable = CpuModel(payload, threads).executable(tuple(array.shape for array in inputs))
    threads = executable.image.header.threads
    once = executable.step_seconds(inputs, 1).sum()
    times = executable.step_seconds(inputs, int(np.clip(seconds / max(once, 1e-6), 3, 1000)))
    result = []
    for step, taken in zip(executable.steps, np.maximum(times, 1e-9).tolist(), strict=True):
        level = next((size for size in _CACHE_LEVELS if step.bytes <= 2 * size * threads), _CACHE_LEVELS[-1])
        compute = step.flops / peak_operations(threads, integer=step.is_integer)
        result.append(StepProfile(step, taken, compute / taken, step.bytes / peak_bytes(threads, level) / taken))
    return result


def format_profile(steps: Sequence[StepProfile]) -> str:
    total = sum(entry.seconds for entry in steps)
    lines = [f"{'time, us':>10} {'share':>6} {'compute':>8} {'memory':>7}  {'result':<18} layer: kernels"]
    for entry in steps:
        figures = f"{entry.seconds * 1e6:10.1f} {entry.seconds / total:6.1%}"
        figures += f" {entry.compute_share:8.0%} {entry.memory_share:7.0%}"
        layer = "".join(filter(str.isprintable, entry.step.layer))
        lines.append(f"{figures}  {'x'.join(map(str, entry.step.shape)):<18} {layer}: {entry.step.kernels}")
    return "\n".join(lines)
