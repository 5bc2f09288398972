"""The kernels, tables and weights of a program's methods in one object, behind their entries."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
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
_SYMBOL = re.compile(r"@([\w.]+)")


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


def _reachable(roots: Iterable[str], functions: Mapping[str, str]) -> set[str]:
    """The heads of these functions, and of all that they call."""
    heads, found, waiting = {head.split("@")[-1]: head for head in functions}, set(), list(roots)
    while waiting:
        if (head := heads.get(waiting.pop())) and head not in found:
            found.add(head)
            waiting += _SYMBOL.findall(functions[head])
    return found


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
        """Its functions get a number after their names. Those that measure run on any processor."""
        interface, processor, number = self.interface, self.processors[group], next(self._parts)
        generated = generate(interface.methods[prefix].graph, processor, interface.threads)
        # Parts whose weights are packed alike share them.
        is_alone = len(interface.methods) == len(self.processors) == 1
        weights = f"weights.{0 if is_alone else _digest(generated.weights)}"
        entries = Entries(interface, prefix, generated, processor, weights)
        functions, declarations = generated.functions | entries.functions, generated.declarations | entries.declarations
        defined = re.findall(r"^(?:define [^@]*)?@([\w.]+)", "\n".join(declarations), re.MULTILINE)
        own = {"tables", *defined, *(head.split("@")[-1] for head in functions)}

        def numbered(text: str, attributes: int = group) -> str:
            text = text.replace(") #0 {", f") #{attributes} {{")
            return _SYMBOL.sub(lambda match: f"{match[0]}.{number}" if match[1] in own else match[0], text)

        plain = _reachable((name for name, entry in entries.public.items() if entry.workspace is None), functions)
        self.functions |= {
            numbered(head): numbered(body, 0 if head in plain else group) for head, body in functions.items()
        }
        self.declarations |= set(map(numbered, declarations))
        for symbol, constants in ((f"tables.{number}", generated.tables), (weights, generated.weights)):
            self.data[symbol] = _Data(constants.size, constants.write)
        return entries, number

    def _add_entry(self, name: str, entry: Entry, numbers: Sequence[int]) -> None:
        """It passes its arguments on to the variant for the processor that it finds."""
        code = FunctionBuilder(*entry.parameters)
        calls = [f"call {entry.result} @{name}.{it}({', '.join(map(str, code.parameters))})" for it in numbers]
        if entry.workspace is None:
            # It measures, and has nowhere to remember a choice. The most bytes suit every variant, and -1 outdoes them.
            sizes = [code.effect(entry.result, 0, call) for call in calls]
            self._export(name, code, reduce(lambda most, size: most.apply("umax", size), sizes))
            return
        chosen = code.integer(0)
        if len(numbers) > 1:
            memory = code.address(code.parameters[entry.workspace], VARIANT)
            chosen = code.effect("i64", 0, f"call i64 @{_CHOOSE}({memory})")
        for variant, call in enumerate(calls):
            with code.when(chosen.equals(variant)):
                code.statement(call)
        self._export(name, code)

    def _export_number(self, name: str, value: int) -> None:
        self._export(name, code := FunctionBuilder(), code.integer(value))

    def add_method(self, prefix: str) -> int:
        """Gives the most bytes of workspace that it needs."""
        variants, numbers = zip(
            *(self._add_variant(prefix, group) for group in range(len(self.processors))), strict=True
        )
        for name, entry in variants[0].public.items():
            self._add_entry(name, entry, numbers)
        most_bytes = max(entries.layout.most_bytes for entries in variants)
        if self.interface.fingerprint is not None:
            self._export_number(f"{prefix}_workspace_bytes", most_bytes)
        return most_bytes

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
            self._export_number(f"{interface.name}_fingerprint", interface.fingerprint)
        if len(self.processors) > 1:
            self._define(f"i64 @{_CHOOSE}", *chooser(self.processors))

    def compile(self) -> bytearray:
        declarations = self.declarations | {_reservation(symbol, data.size) for symbol, data in self.data.items()}
        text = module_text(self.functions, declarations, *self.exported)
        if "windows" in self.processors[0].triple:
            text = text.replace("@sched_yield(", "@SwitchToThread(")  # kernel32's, which has the same type
        code = bytearray(compile_object(text, self.processors[0]))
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
