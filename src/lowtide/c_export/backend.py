"""An exported object inside the stock ExecuTorch runtime: a backend's source, and a file that calls it."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import resources
from string import Template

import numpy as np

from lowtide.c_export.interface import Interface, Method
from lowtide.c_export.workspace import state_offsets
from lowtide.formats import pte
from lowtide.formats.pte_schema import SCALAR_TYPES
from lowtide.ir.memory import align
from lowtide.ir.types import INT64, UINT8
from lowtide.kernels.abi import BUFFER_ALIGNMENT


def _backend_name(interface: Interface) -> str:
    return f"Lowtide_{interface.name}"


def _state(interface: Interface) -> list[pte.TensorValue]:
    """The runtime holds it as mutable buffers: a mark that says that it has been reset, and all of its bytes.

    Loading a method gives the mark its initial value, so it has none if another method may have run before.
    """
    is_shared = sum(bool(method.state) for method in interface.methods.values()) > 1
    mark = pte.TensorValue(INT64, (1,), data=None if is_shared else np.zeros(1, INT64), state="lowtide.reset")
    return [
        mark,
        pte.TensorValue(UINT8, (state_offsets(interface)[1],), offset=BUFFER_ALIGNMENT, state="lowtide.state"),
    ]


def _stored(interface: Interface, number: int, method: Method) -> pte.StoredProgram:
    values, end = [], 0
    for _, node in (*method.inputs, *method.outputs):
        values.append(pte.TensorValue(node.dtype, node.type.max_sizes, not node.type.is_static, end))
        end += align(node.type.nbytes, BUFFER_ALIGNMENT)
    indices, state = tuple(range(len(values))), _state(interface) if method.state else []
    payload = np.array([interface.fingerprint, number], "<i8").tobytes()
    call = pte.DelegateCall(_backend_name(interface), payload, {}, tuple(range(len(values) + len(state))))
    inputs, outputs = indices[: len(method.inputs)], indices[len(method.inputs) :]
    state_bytes = max((tensor.offset + tensor.nbytes for tensor in state), default=0)
    return pte.StoredProgram([*values, *state], inputs, outputs, [call], end, {}, method.name, state_bytes)


def backend_file(interface: Interface) -> memoryview:
    """It has no weights, which are in the object."""
    return pte.write_program(*(_stored(interface, *item) for item in enumerate(interface.methods.values())))


def _method_lines(interface: Interface) -> Iterator[tuple[str, str]]:
    """Each method's declarations, and its row of the table."""
    for prefix, method in interface.methods.items():
        shapes = "shapes, " if method.graph.symbols else ""
        declarations = (
            f"void {prefix}_prepare(Inputs, {'Shapes, ' if shapes else ''}Outputs, void *workspace, void *state);\n"
            f"void {prefix}_take_part(void *workspace, int index);\n"
            f"int64_t {prefix}_workspace_bytes(void);"
        )
        tensors = ", ".join(
            f"{{{SCALAR_TYPES[node.dtype]}, {node.rank}, {node.type.nbytes}u}}"
            for _, node in (*method.inputs, *method.outputs)
        )
        prepare = (
            f"[](Inputs in, Shapes{' shapes' if shapes else ''}, Outputs out, void *workspace, void *state) "
            f"{{ {prefix}_prepare(in, {shapes}out, workspace, state); }}"
        )
        fields = [len(method.inputs), f"{{{tensors}}}", str(bool(method.state)).lower()]
        functions = [f"{prefix}_workspace_bytes", f"{prefix}_measure" if shapes else "nullptr"]
        functions += [prepare, f"{prefix}_take_part"]
        yield declarations, f"    {{{', '.join(map(str, fields))},\n     {', '.join(functions)}}},"


def backend_source(interface: Interface) -> str:
    declarations, rows = zip(*_method_lines(interface), strict=True)
    return Template(resources.files(__package__).joinpath("backend.cpp.in").read_text()).substitute(
        name=interface.name,
        upper=interface.name.upper(),
        backend=_backend_name(interface),
        fingerprint=interface.fingerprint,
        state_bytes=state_offsets(interface)[1],
        declarations="\n".join(declarations),
        methods="\n".join(rows),
    )
