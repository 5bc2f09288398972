"""The graphs in a file for the cpu target, for those who do more with them than run them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from lowtide.errors import LowtideError
from lowtide.formats import pte
from lowtide.ir.signature import Signature, choose_method
from lowtide.runtime.delegate import CPU_BACKEND
from lowtide.runtime.manifest import read_manifest
from lowtide.runtime.reading import Source, read_file


class CpuMethod(NamedTuple):
    """The graph in the `payload` takes the method's state after its inputs."""

    payload: memoryview
    signature: Signature


def cpu_methods(programs: Mapping[str, pte.StoredProgram]) -> dict[str, CpuMethod]:
    methods = {}
    for name, program in programs.items():
        if [call.backend for call in program.delegates] != [CPU_BACKEND]:
            raise LowtideError("this takes a program for the cpu target: compile the model with --target cpu")
        methods[name] = CpuMethod(program.delegates[0].payload, read_manifest(program).signature)
    return methods


def read_cpu_method(source: Source, name: str | None = None) -> CpuMethod:
    methods = cpu_methods(pte.read_methods(read_file(source)))
    return methods[choose_method(methods, name)]
