"""The last phase, which is LLVM's: text to an object file, and what that object needs of a device."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property

import llvmlite.binding as llvm

from lowtide.forking import delaying_fork
from lowtide.kernels.link import compile_object
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.builder import byte_array
from lowtide.micro.code import WORD
from lowtide.micro.generate import Flash
from lowtide.micro.machine.cores import Core

_LIBRARY_STACK = 96  # bytes allowed for a routine of the toolchain, such as a 64-bit division
_ATTRIBUTES = "attributes #0 = { nounwind noinline }"


@dataclass(frozen=True)
class Linked:
    """The stack is known only with a `core`. `source` leaves out the constants."""

    content: bytes
    core: Core | None = None
    source: str = ""

    @cached_property
    def assembly(self) -> str:
        assert self.core
        with _parsed(self.source, self.core) as (machine, module):
            return str(machine.emit_assembly(module))

    @property
    def code_bytes(self) -> int:
        return sum(it.size() for it in llvm.ObjectFileRef.from_data(self.content).sections() if it.is_text())

    @property
    def stack_bytes(self) -> int:
        return _stack_bytes(self.assembly)


def _stack_bytes(assembly: str) -> int:
    """Along the deepest calls. LLVM describes each frame for unwinders, and no function calls itself."""
    bodies = dict(re.findall(r"^([\w.]+):\s*\.fnstart(.*?)\.fnend", assembly, re.MULTILINE | re.DOTALL))

    @cache
    def depth(name: str) -> int:
        if name not in bodies:
            return _LIBRARY_STACK
        body = bodies[name]
        saved = re.findall(r"\.(v?)save\s+\{(.*)\}", body)
        frame = sum(len(registers.split(",")) * WORD * (2 if is_double else 1) for is_double, registers in saved)
        frame += sum(map(int, re.findall(r"\.pad\s+#(\d+)", body)))
        return frame + max(
            map(depth, re.findall(r"\tb\w*(?:\.w)?\t(?!lr\b|r\d)([A-Za-z_][\w.]*)$", body, re.MULTILINE)), default=0
        )

    return max(map(depth, bodies), default=0)


@contextmanager
def _parsed(source: str, core: Core) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
    with delaying_fork():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(core.triple)
        with (
            target.create_target_machine(core.cpu, core.features, opt=2, reloc="static", codemodel="small") as machine,
            llvm.parse_assembly(f"{source}\n{_ATTRIBUTES}", llvm.create_context()) as module,
        ):
            module.triple, module.data_layout = core.triple, str(machine.target_data)
            module.verify()
            yield machine, module


def _definition(flash: Flash, *, has_sections: bool) -> str:
    section = f', section "{flash.section}"' if flash.section and has_sections else ""
    return f"@{flash.symbol} = internal constant {byte_array(flash.contents())}{section}, align {flash.alignment}"


def link(source: str, flashes: Sequence[Flash], target: Core | Processor) -> Linked:
    flashes = [flash for flash in flashes if flash.is_used]
    whole = "\n".join([*(_definition(flash, has_sections=isinstance(target, Core)) for flash in flashes), source])
    if not isinstance(target, Core):
        return Linked(compile_object(whole, target))
    declarations = [f"@{flash.symbol} = external constant i8, align {flash.alignment}" for flash in flashes]
    with _parsed(whole, target) as (machine, module):
        return Linked(machine.emit_object(module), target, "\n".join([*declarations, source]))
