"""The kernels, tables and weights of a program's methods in one object, behind their entries."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from lowtide.c_export.entries import Entries, Entry, fill
from lowtide.c_export.interface import Interface
from lowtide.c_export.variants import chooser
from lowtide.c_export.workspace import VARIANT, state_offsets
from lowtide.kernels.abi import BUFFER_ALIGNMENT
from lowtide.kernels.emit.constants import Constants
from lowtide.kernels.generate import generate
from lowtide.kernels.link import attributes_of, compile_object
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.builder import FunctionBuilder, module_text
from lowtide.kernels.ssa.values import SsaValue
from lowtide.runtime.state import is_zero

_CHOOSE = "choose_variant"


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
    """The first of the `processors` is the plainest, which all others can stand in for."""

    def __init__(self, interface: Interface, processors: Sequence[Processor]) -> None:
        self.interface, self.processors = interface, processors
        self.functions: dict[str, str] = {}
        self.declarations = {attributes_of(processor, group) for group, processor in enumerate(processors) if group}
        self.data: dict[str, _Data] = {}
        self.exported: list[str] = []
        self._parts = itertools.count()

    def _define(self, head: str, code: FunctionBuilder, result: SsaValue | None = None) -> None:
        self.functions[head] = code.body(result)
        self.declarations |= code.declarations

    def _export(self, name: str, code: FunctionBuilder, result: SsaValue | None = None) -> None:
        self._define(f"{'void' if result is None else result.type} @{name}", code, result)
        self.exported.append(name)

    def _add_variant(self, prefix: str, group: int) -> tuple[Entries, int]:
        """Its functions get a number after their names."""
        interface, processor, number = self.interface, self.processors[group], next(self._parts)
        generated = generate(interface.methods[prefix].graph, processor, interface.threads)
        # Parts whose weights are packed alike share them.
        is_alone = len(interface.methods) == len(self.processors) == 1
        weights = f"weights.{0 if is_alone else _digest(generated.weights)}"
        entries = Entries(interface, prefix, generated, processor, weights)
        functions, declarations = generated.functions | entries.functions, generated.declarations | entries.declarations
        defined = re.findall(r"^(?:define [^@]*)?@([\w.]+)", "\n".join(declarations), re.MULTILINE)
        own = {"tables", *defined, *(head.split("@")[-1] for head in functions)}

        def numbered(text: str) -> str:
            text = text.replace(") #0 {", f") #{group} {{")
            return re.sub(r"@([\w.]+)", lambda match: f"{match[0]}.{number}" if match[1] in own else match[0], text)

        self.functions |= {numbered(head): numbered(body) for head, body in functions.items()}
        self.declarations |= set(map(numbered, declarations))
        for symbol, constants in ((f"tables.{number}", generated.tables), (weights, generated.weights)):
            self.data[symbol] = _Data(constants.size, constants.write)
        return entries, number

    def _add_entry(self, name: str, entry: Entry, numbers: Sequence[int]) -> None:
        """It passes its arguments on to the variant for the processor that it finds."""
        code = FunctionBuilder(*entry.parameters)
        chosen = code.integer(0)
        if len(numbers) > 1:
            if entry.workspace is None:
                code.store(memory := code.stack(8), code.integer(0))
            else:
                memory = code.address(code.parameters[entry.workspace], VARIANT)
            chosen = code.effect("i64", 0, f"call i64 @{_CHOOSE}({memory})")
        result = [] if entry.result == "void" else [code.constant(0, entry.result)]
        for variant, number in enumerate(numbers):
            with code.when(chosen.equals(variant), result):
                call = f"call {entry.result} @{name}.{number}({', '.join(map(str, code.parameters))})"
                if result:
                    result[0] = code.effect(entry.result, 0, call)
                else:
                    code.statement(call)
        self._export(name, code, *result)

    def add_method(self, prefix: str) -> int:
        """Gives the most bytes of workspace that it needs."""
        variants, numbers = zip(
            *(self._add_variant(prefix, group) for group in range(len(self.processors))), strict=True
        )
        for name, entry in variants[0].public.items():
            self._add_entry(name, entry, numbers)
        return max(entries.layout.most_bytes for entries in variants)

    def add_common(self) -> None:
        interface, code = self.interface, FunctionBuilder("ptr")
        offsets, end = state_offsets(interface)
        fill(code, code.parameters[0], end)
        for number, (name, initial) in enumerate(interface.state.items()):
            if not is_zero(initial):
                values, symbol = np.ascontiguousarray(initial).reshape(-1).view(np.uint8), f"initial.{number}"
                self.data[symbol] = _Data(values.size, partial(np.copyto, src=values))
                fill(code, code.address(code.parameters[0], offsets[name]), values.size, code.symbol(symbol))
        self._export(f"{interface.name}_reset", code)
        if interface.fingerprint is not None:
            self._export(
                f"{interface.name}_fingerprint", code := FunctionBuilder(), code.integer(interface.fingerprint)
            )
        if len(self.processors) > 1:
            self._define(f"i64 @{_CHOOSE}", *chooser(self.processors))

    def compile(self) -> bytearray:
        declarations = self.declarations | {_reservation(symbol, data.size) for symbol, data in self.data.items()}
        code = bytearray(compile_object(module_text(self.functions, declarations, *self.exported), self.processors[0]))
        starts = {symbol: code.index(_marker(symbol)) for symbol in self.data}
        for symbol, data in self.data.items():
            memory = np.frombuffer(code, np.uint8, data.size + len(_marker(symbol)), starts[symbol])
            memory[: len(_marker(symbol))] = 0
            data.write(memory[: data.size])
        return code


def object_file(interface: Interface, *processors: Processor) -> tuple[bytearray, int]:
    """The object, with a variant for each processor, and the most bytes of workspace that a call needs."""
    # A program would have to ask the system for a matrix unit.
    module = _Module(interface, [processor.without_matrix_unit() for processor in processors])
    workspace_bytes = max(map(module.add_method, interface.methods))
    module.add_common()
    return module.compile(), workspace_bytes
