"""Running a `cpu` program in which sizes depend on values: each section is generated code of its own."""

from __future__ import annotations

from lowtide.ir import Graph
from lowtide.ir.sections import in_sections
from lowtide.ir.serialize import decode_graph
from lowtide.runtime.delegate import Delegate, Runner

SECTIONS_SPEC = "lowtide.sections"  # a delegate call has this spec if its graph needs them


def open_sections(delegate: Delegate) -> Runner:
    from lowtide.runtime.cpu.model import CpuModel

    def generated(section: Graph, number: int) -> Runner:
        return CpuModel(section, delegate.threads, f"{delegate.key} {number}").run

    return in_sections(decode_graph(delegate.data), generated)
