"""Loops that do nothing but multiply-add or read, to measure what a machine can reach."""

from __future__ import annotations

import operator

from lowtide.kernels.emit import lanes
from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.machine import module_text
from lowtide.kernels.processor import Processor
from lowtide.kernels.stages.products import multiply_add

PROBE = "probe"
CHAINS = 12  # independent sums, enough to hide an instruction's latency
READ_VECTORS = 4


def _source(kernel: Kernel) -> str:
    return module_text({f"void @{PROBE}": kernel.body()}, kernel.declarations, PROBE)


def arithmetic_source(processor: Processor, *, integer: bool) -> str:
    """`probe(counts, memory)` does `counts[0]` times `CHAINS` vector multiply-adds."""
    kernel, dot = Kernel(processor), processor.dot if integer else None
    counts, memory = kernel.parameters
    element = f"i{8 * dot.depth * dot.activation.itemsize}" if dot else "float"
    totals = [
        kernel.read(kernel.address(memory, at, 64), "i32" if dot else "float", kernel.lanes) for at in range(CHAINS)
    ]
    right = kernel.read(memory, element, kernel.lanes)
    for _ in kernel.loop(0, kernel.word(counts, 0), 1, totals):
        # Each sum is its own operand, so that no product can be hoisted or shared.
        totals[:] = [multiply_add(kernel, dot, total, total.convert("trunc", element), right) for total in totals]
    kernel.store(memory, lanes.fold(totals, operator.add))
    return _source(kernel)


def reading_source(processor: Processor) -> str:
    """`probe(counts, memory)` reads `counts[1]` bytes `counts[0]` times."""
    kernel = Kernel(processor)
    counts, memory = kernel.parameters
    size, totals = 4 * kernel.lanes, [kernel.constant(0, "i32", kernel.lanes)] * READ_VECTORS
    for _ in kernel.loop(0, kernel.word(counts, 0), 1, totals):
        for start in kernel.loop(0, kernel.word(counts, 1), size * READ_VECTORS, totals):
            places = [kernel.address(memory, start + at * size) for at in range(READ_VECTORS)]
            totals[:] = [total + kernel.read(at, "i32", kernel.lanes) for total, at in zip(totals, places, strict=True)]
    kernel.store(memory, lanes.fold(totals, operator.add))
    return _source(kernel)
