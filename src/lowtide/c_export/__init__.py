"""A `cpu` program as one object file and a header, for a C or C++ application."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from lowtide.c_export.header import header_text
from lowtide.c_export.interface import Interface, Method, prefixed
from lowtide.c_export.object_file import object_file
from lowtide.c_export.processors import named_processor
from lowtide.errors import LowtideError
from lowtide.files import write_atomically
from lowtide.forking import delaying_fork
from lowtide.ir import Graph
from lowtide.ir.dims import DynamicSizeError
from lowtide.ir.rewrite import specialize
from lowtide.ir.sections import has_sections
from lowtide.ir.serialize import decode_graph
from lowtide.ir.signature import Signature
from lowtide.ir.sizes import bind_sizes
from lowtide.program import Program
from lowtide.runtime.cpu.payloads import read_cpu_methods
from lowtide.runtime.reading import Source

_MOST_THREADS = 256


def _method(graph: Graph, signature: Signature, shapes: Sequence[Sequence[int]]) -> Method:
    if has_sections(graph):
        raise LowtideError(
            "exported code cannot have sizes that depend on values, as those of nonzero, nms and x[mask] do: "
            "return a result of a fixed size, such as from topk, and filter it in the application"
        )
    if shapes:
        state = [tensor.initial.shape for tensor in signature.state]
        graph = specialize(graph, bind_sizes(graph.inputs, [*shapes, *state]))
    return Method(graph, signature.output_names, [tensor.name for tensor in signature.state])


def _interface(source: Source, name: str, shapes: Sequence[Sequence[int]], threads: int) -> Interface:
    stored = read_cpu_methods(source)
    if shapes and len(stored) > 1:
        raise LowtideError("--shape is for a program with one method: compile each method for its own shapes")
    methods = {own: _method(decode_graph(payload), signature, shapes) for own, (payload, signature) in stored.items()}
    state = {tensor.name: tensor.initial for _, signature in stored.values() for tensor in signature.state}
    return Interface(name, prefixed(name, methods), state, threads)


@delaying_fork()
def export_c(
    program: Program | Source,
    name: str,
    folder: str | os.PathLike[str],
    triple: str | None = None,
    cpu: str | None = None,
    shapes: Sequence[Sequence[int]] = (),
    threads: int = 1,
) -> tuple[Path, Path]:
    """Write `NAME.o` and `NAME.h`, and return their paths. `shapes` fixes the inputs of a dynamic program."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise LowtideError(f"the name {name!r} must be a C identifier: a letter, then letters, digits or underscores")
    processor = named_processor(triple, cpu)
    if not 1 <= threads <= _MOST_THREADS:
        raise LowtideError(f"the number of threads must be from 1 to {_MOST_THREADS}, not {threads}")
    interface = _interface(program.to_bytes() if isinstance(program, Program) else program, name, shapes, threads)
    try:
        code, workspace_bytes = object_file(interface, processor)
    except DynamicSizeError as error:
        raise LowtideError(
            f"a kernel of this program needs fixed shapes ({error}): give --shape for each input"
        ) from error
    paths = Path(folder, f"{name}.o"), Path(folder, f"{name}.h")
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LowtideError(f"cannot make the folder {folder}: {error.strerror}") from error
    write_atomically(paths[0], code)
    write_atomically(paths[1], header_text(interface, processor, workspace_bytes).encode())
    return paths
