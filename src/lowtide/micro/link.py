"""The last phase, which is LLVM's: text to an object file, and what that object needs of a device."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from lowtide.forking import delaying_fork
from lowtide.kernels.ssa.builder import byte_array
from lowtide.micro.code import WORD
from lowtide.micro.generate import WEIGHTS
from lowtide.micro.machine.cores import Core

_LIBRARY_STACK = 96  # bytes allowed for a routine of the toolchain, such as a 64-bit division
_ATTRIBUTES = "attributes #0 = { nounwind noinline }"


@dataclass(frozen=True)
class Linked:
    content: bytes
    code_bytes: int
    stack_bytes: int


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

    return max(map(depth, bodies))


@delaying_fork()
def _compiled(source: str, core: Core, *, as_text: bool) -> str | bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(core.triple)
    with (
        target.create_target_machine(core.cpu, core.features, opt=2, reloc="static", codemodel="small") as machine,
        llvm.parse_assembly(f"{source}\n{_ATTRIBUTES}", llvm.create_context()) as module,
    ):
        module.triple, module.data_layout = core.triple, str(machine.target_data)
        module.verify()
        return machine.emit_assembly(module) if as_text else machine.emit_object(module)


def assembly_of(source: str, core: Core) -> str:
    return str(_compiled(f"@{WEIGHTS} = external constant i8, align {WORD}\n{source}", core, as_text=True))


def link(source: str, weights: bytes, core: Core) -> Linked:
    constants = f"@{WEIGHTS} = internal constant {byte_array(weights)}, align {WORD}"
    content = _compiled(f"{constants}\n{source}", core, as_text=False)
    assert isinstance(content, bytes)
    code_bytes = sum(
        section.size() for section in llvm.ObjectFileRef.from_data(content).sections() if section.is_text()
    )
    return Linked(content, code_bytes, _stack_bytes(assembly_of(source, core)))
