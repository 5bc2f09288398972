"""The kernels, tables and weights of a program's methods in one object, behind their entries."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from lowtide.c_export.entries import Entries, fill
from lowtide.c_export.interface import Interface
from lowtide.c_export.workspace import state_offsets
from lowtide.kernels.abi import BUFFER_ALIGNMENT
from lowtide.kernels.emit.constants import Constants
from lowtide.kernels.generate import generate
from lowtide.kernels.link import compile_object
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.builder import FunctionBuilder, module_text
from lowtide.runtime.state import is_zero


class _Data(NamedTuple):
    """Read-only bytes. As text, megabytes would take LLVM seconds to read, so they are written into the object."""

    size: int
    write: Callable[[np.ndarray], None]


def _marker(symbol: str) -> bytes:
    return f"Lowtide puts <{symbol}> here".encode()


def _reservation(symbol: str, size: int) -> str:
    marker, zeros = f"[{len(_marker(symbol))} x i8]", f"[{size} x i8]"
    value = f'<{{ {marker} c"{_marker(symbol).decode()}", {zeros} zeroinitializer }}>'
    kind = "private externally_initialized constant"  # so that LLVM does not take the marker for the content
    return f"@{symbol} = {kind} <{{ {marker}, {zeros} }}> {value}, align {BUFFER_ALIGNMENT}"


def _digest(constants: Constants) -> str:
    constants.write(memory := np.zeros(constants.size, np.uint8))
    return xxhash.xxh3_128_hexdigest(memory.data)


class _Module:
    def __init__(self, interface: Interface, processor: Processor) -> None:
        self.interface, self.processor = interface, processor
        self.functions: dict[str, str] = {}
        self.declarations: set[str] = set()
        self.data: dict[str, _Data] = {}

    def add_method(self, number: int, prefix: str) -> int:
        """Gives the most bytes of workspace that it needs."""
        interface = self.interface
        generated = generate(interface.methods[prefix].graph, self.processor, interface.threads)
        # Methods whose weights are packed alike share them.
        weights = f"weights.{_digest(generated.weights) if len(interface.methods) > 1 else 0}"
        entries = Entries(interface, prefix, generated, self.processor, weights)
        functions, declarations = generated.functions | entries.functions, generated.declarations | entries.declarations
        defined = re.findall(r"^(?:define [^@]*)?@(\w+)", "\n".join(declarations), re.MULTILINE)
        own = {"tables", *defined, *(head.split("@")[-1] for head in functions)} - set(exported_names(interface))

        def numbered(text: str) -> str:
            return re.sub(r"@([\w.]+)", lambda match: f"{match[0]}.{number}" if match[1] in own else match[0], text)

        self.functions |= {numbered(head): numbered(body) for head, body in functions.items()}
        self.declarations |= set(map(numbered, declarations))
        for symbol, constants in ((f"tables.{number}", generated.tables), (weights, generated.weights)):
            self.data[symbol] = _Data(constants.size, constants.write)
        return entries.layout.most_bytes

    def add_reset(self) -> None:
        code, (offsets, end) = FunctionBuilder("ptr"), state_offsets(self.interface)
        fill(code, code.parameters[0], end)
        for number, (name, initial) in enumerate(self.interface.state.items()):
            if not is_zero(initial):
                values = np.ascontiguousarray(initial).reshape(-1).view(np.uint8)
                self.data[f"initial.{number}"] = _Data(values.size, partial(np.copyto, src=values))
                fill(
                    code, code.address(code.parameters[0], offsets[name]), values.size, code.symbol(f"initial.{number}")
                )
        self.functions[f"void @{self.interface.name}_reset"] = code.body()
        self.declarations |= code.declarations

    def compile(self) -> bytearray:
        declarations = self.declarations | {_reservation(symbol, data.size) for symbol, data in self.data.items()}
        source = module_text(self.functions, declarations, *exported_names(self.interface))
        code = bytearray(compile_object(source, self.processor))
        starts = {symbol: code.index(_marker(symbol)) for symbol in self.data}
        for symbol, data in self.data.items():
            memory = np.frombuffer(code, np.uint8, data.size + len(_marker(symbol)), starts[symbol])
            memory[: len(_marker(symbol))] = 0
            data.write(memory[: data.size])
        return code


def exported_names(interface: Interface) -> list[str]:
    names = [f"{prefix}_{entry}" for prefix in interface.methods for entry in ("run", "run_thread", "measure")]
    return [f"{interface.name}_reset", *names]


def object_file(interface: Interface, processor: Processor) -> tuple[bytearray, int]:
    """The object, and the most bytes of workspace that a call needs."""
    module = _Module(interface, processor.without_matrix_unit())  # the program would have to ask the system for it
    workspace_bytes = max(module.add_method(number, prefix) for number, prefix in enumerate(interface.methods))
    module.add_reset()
    return module.compile(), workspace_bytes
