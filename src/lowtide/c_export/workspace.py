"""Where things lie in the caller's workspace, in bytes. It starts with the status."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.c_export.interface import Interface, Method
from lowtide.ir.memory import align
from lowtide.kernels.abi import BUFFER_ALIGNMENT, Job, Region, counter_row_bytes
from lowtide.kernels.generate import Generated

VARIANT = 8  # a 64-bit word, in an object with several
# With several threads, the 64-bit words by which they meet at the start of a call.
ARRIVED = BUFFER_ALIGNMENT
CALLS = ARRIVED + 8


def state_offsets(interface: Interface) -> tuple[dict[str, int], int]:
    """And where the state ends, which is all that outlasts a call."""
    offsets, end = {}, BUFFER_ALIGNMENT * (1 if interface.threads == 1 else 2)
    for name, initial in interface.state.items():
        offsets[name], end = end, end + align(initial.nbytes, BUFFER_ALIGNMENT)
    return offsets, end


@dataclass(frozen=True)
class Layout:
    """The rest, for one method. Each thread's own memory comes from `working` on, and then the arena."""

    job: int
    counters: int
    measured: int
    working: int
    most_bytes: int

    @staticmethod
    def of(interface: Interface, method: Method, generated: Generated) -> Layout:
        _, job = state_offsets(interface)
        regions = Region.ARGUMENTS + len(method.graph.inputs) + len(method.outputs)
        counters = job + align(8 * (Job.BASES + regions), BUFFER_ALIGNMENT)
        counter_rows = 0 if interface.threads == 1 else interface.threads + 1
        measured = counters + counter_rows * counter_row_bytes(len(generated.steps))
        working = measured + align(8 * generated.measured_words, BUFFER_ALIGNMENT)
        most = working + interface.threads * generated.thread_bytes + generated.arena_bytes
        return Layout(job, counters, measured, working, most)
