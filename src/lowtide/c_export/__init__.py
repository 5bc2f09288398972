"""A `cpu` or Ethos-U program as one object file and a header, for a C or C++ application."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import xxhash

from lowtide.c_export.array import array_text
from lowtide.c_export.backend import backend_file, backend_source
from lowtide.c_export.cmake import cmake_text
from lowtide.c_export.firmware import firmware_object
from lowtide.c_export.header import header_text
from lowtide.c_export.interface import Interface
from lowtide.c_export.npu_program import is_for_npu
from lowtide.c_export.object_file import object_file
from lowtide.c_export.processors import named_variants
from lowtide.c_export.reading import read_interface
from lowtide.errors import LowtideError
from lowtide.files import write_atomically
from lowtide.forking import delaying_fork
from lowtide.formats import pte
from lowtide.ir.dims import DynamicSizeError
from lowtide.kernels.processor import Processor
from lowtide.micro.machine.cores import Core, is_microcontroller, named_core
from lowtide.program import Program
from lowtide.runtime.cpu.payloads import CpuMethod, cpu_methods
from lowtide.runtime.reading import Source, read_file

_MOST_THREADS = 256
_Files = dict[str, bytes | bytearray | memoryview]  # by what follows the name


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise LowtideError(f"the name {name!r} must be a C identifier: a letter, then letters, digits or underscores")


def _read(program: Program | Source) -> memoryview:
    return read_file(program.to_bytes() if isinstance(program, Program) else program)


def _write(folder: str | os.PathLike[str], name: str, files: _Files) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LowtideError(f"cannot make the folder {folder}: {error.strerror}") from error
    for ending, content in files.items():
        write_atomically(Path(folder, name + ending), content)


def _fingerprint(stored: Mapping[str, CpuMethod], *options: object) -> int:
    """It leaves out the processor, so that one file serves the objects for all of an application's platforms."""
    digest = xxhash.xxh3_64(repr((list(stored), options)).encode())
    for method in stored.values():
        digest.update(method.payload)
    return digest.intdigest() >> 1


def _files(interface: Interface, processors: Sequence[Processor]) -> _Files:
    try:
        code, workspace_bytes = object_file(interface, *processors)
    except DynamicSizeError as error:
        raise LowtideError(
            f"a kernel of this program needs fixed shapes ({error}): give --shape for each input"
        ) from error
    has_backend = interface.fingerprint is not None
    files: _Files = {
        ".o": code,
        ".h": header_text(interface, " or ".join(map(str, processors)), workspace_bytes).encode(),
        ".cmake": cmake_text(interface.name, processors[0].triple, has_backend=has_backend).encode(),
    }
    if has_backend:
        files |= {"_backend.cpp": backend_source(interface).encode(), ".pte": backend_file(interface)}
    return files


def _firmware_files(
    interface: Interface, target: Core | Processor, workspace_limit: int | None, log: Callable[[str], object] | None
) -> _Files:
    firmware = firmware_object(interface, target, workspace_limit)
    if log:
        log(str(firmware))
    device = f"{target}{' and an Ethos-U' * bool(firmware.npu_bytes)}"
    return {
        ".o": firmware.linked.content,
        ".h": header_text(interface, device, firmware.workspace_bytes).encode(),
        ".cmake": cmake_text(interface.name, target.triple, has_backend=False).encode(),
    }


def export_array(program: Program | Source, name: str, folder: str | os.PathLike[str]) -> Path:
    """Write the file itself, for any target, as `NAME_pte.h`."""
    _check_name(name)
    _write(folder, name, {"_pte.h": array_text(name, _read(program)).encode()})
    return Path(folder, f"{name}_pte.h")


@delaying_fork()
def export_c(
    program: Program | Source,
    name: str,
    folder: str | os.PathLike[str],
    triple: str | None = None,
    cpu: str | None = None,
    shapes: Sequence[Sequence[int]] = (),
    threads: int = 1,
    executorch: bool = False,
    *,
    workspace_limit: int | None = None,
    log: Callable[[str], object] | None = None,
) -> tuple[Path, Path]:
    """Write `NAME.o`, `NAME.h` and `NAME.cmake`, and return the paths of the first two.

    `shapes` fixes the inputs of a dynamic program. `executorch` adds `NAME_backend.cpp` and `NAME.pte`.
    For a Cortex-M, `workspace_limit` is in bytes, and `log` is given a summary of the flash, RAM and stack.
    """
    _check_name(name)
    core = named_core(triple, cpu) if is_microcontroller(triple, cpu) else None
    processors = [] if core else named_variants(triple, cpu)
    if not 1 <= threads <= _MOST_THREADS:
        raise LowtideError(f"the number of threads must be from 1 to {_MOST_THREADS}, not {threads}")
    written = Path(folder, f"{name}.pte")
    if executorch and isinstance(program, str | os.PathLike) and written.resolve() == Path(program).resolve():
        raise LowtideError(f"the backend's file would overwrite {program}: choose another name or folder")
    programs = pte.read_methods(_read(program))
    interface = read_interface(programs, name, shapes)
    if core or is_for_npu(programs):
        if threads > 1 or executorch or len(processors) > 1:
            raise LowtideError(
                "firmware has one thread, one --cpu and no runtime: leave out --threads and --executorch"
            )
        files = _firmware_files(interface, core or processors[0], workspace_limit, log)
    elif workspace_limit is not None:
        raise LowtideError("--workspace-limit is for Cortex-M: leave it out, or name a core such as --cpu cortex-m55")
    else:
        options = [list(map(int, shape)) for shape in shapes], threads
        fingerprint = _fingerprint(cpu_methods(programs), *options) if executorch else None
        files = _files(replace(interface, threads=threads, fingerprint=fingerprint), processors)
    _write(folder, name, files)
    return Path(folder, f"{name}.o"), Path(folder, f"{name}.h")
