"""Whether a product has so few columns that the slim microkernel is quicker."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lowtide.ir.memory import ceil_div
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.machine.slim import SlimMicrokernel
from lowtide.kernels.processor import Processor

_LEAST_ROWS = 4  # of a tile


def spreads(processor: Processor, plain: Microkernel) -> Sequence[int]:
    """How many lanes a column can have, if not one."""
    return processor.isa.repeated_lanes if type(plain) is Microkernel and not plain.widens else ()


def slim_microkernels(processor: Processor, plain: Microkernel, columns: int, run: int) -> Iterator[SlimMicrokernel]:
    """Those that leave fewer lanes empty, for a product whose terms are consecutive in runs of this length."""
    vectors = ceil_div(columns, plain.lanes)
    for spread in spreads(processor, plain):
        width, depth = ceil_div(columns * spread, plain.lanes), plain.depth * spread
        if run % depth == 0 and width < spread * vectors:
            slim = replace(SlimMicrokernel(**vars(plain)), depth=depth, spread=spread, width=width)
            if slim.fits(_LEAST_ROWS, vectors, evenly_spaced=True):
                yield slim
