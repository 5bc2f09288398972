"""The object for a Cortex-M, and what it needs of the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.c_export.interface import Interface
from lowtide.errors import LowtideError
from lowtide.ir.memory import align
from lowtide.kernels.ssa.builder import module_text
from lowtide.micro.code import WORD, Code
from lowtide.micro.generate import WEIGHTS, Generator
from lowtide.micro.link import link
from lowtide.micro.machine.cores import Core
from lowtide.runtime.state import is_zero

_MOST_NAMED = 8


@dataclass(frozen=True)
class Firmware:
    """`source` is LLVM's text. `float_layers` compute in floats, other than to convert an input or an output."""

    content: bytes
    source: str
    code_bytes: int
    weight_bytes: int
    workspace_bytes: int
    stack_bytes: int
    float_layers: Sequence[str]

    def __str__(self) -> str:
        flash = self.code_bytes + self.weight_bytes
        lines = [
            f"Flash: {flash:,} bytes ({self.code_bytes:,} of code and {self.weight_bytes:,} of constants)",
            f"RAM:   {self.workspace_bytes:,} bytes of workspace, beside the inputs and outputs",
            f"Stack: {self.stack_bytes:,} bytes",
        ]
        if self.float_layers:
            lines += [
                "These layers compute in floats (compiling with integer_only=True leaves fewer):",
                *(f"  {layer}" for layer in self.float_layers[:_MOST_NAMED]),
            ]
            lines += [f"  and {len(self.float_layers) - _MOST_NAMED} more"] * (len(self.float_layers) > _MOST_NAMED)
        return "\n".join(lines)


def _reset(interface: Interface, generator: Generator, offsets: dict[str, int]) -> Code:
    code = Code("ptr")
    code.put(code.parameters[0], code.number(0), WORD)
    for name, initial in interface.state.items():
        if is_zero(initial):
            intrinsic, value = "memset.p0", code.constant(0, "i8")
        else:
            intrinsic = "memcpy.p0.p0"
            value = code.at(code.symbol(WEIGHTS), generator.flash.add(np.ascontiguousarray(initial)))
        place = code.at(code.parameters[0], offsets[name])
        code.call(f"llvm.{intrinsic}.i32", place, value, code.number(initial.nbytes), code.constant(0, "i1"))
    return code


def firmware_object(interface: Interface, core: Core, workspace_limit: int | None = None) -> Firmware:
    if interface.threads > 1 or interface.fingerprint is not None:
        raise LowtideError(
            "a Cortex-M object has one thread and needs no runtime: leave out --threads and --executorch"
        )
    if any(method.graph.symbols for method in interface.methods.values()):
        raise LowtideError("a Cortex-M object has fixed shapes: give --shape for each input")
    offsets, reserved = {}, WORD  # the status comes first
    for name, initial in interface.state.items():
        offsets[name], reserved = reserved, reserved + align(initial.nbytes, WORD)
    generator = Generator(core.isa, reserved, workspace_limit)
    entries = {
        f"{prefix}_run": generator.entry(method.graph, [offsets[name] for name in method.state])
        for prefix, method in interface.methods.items()
    }
    workspace_bytes = max(entry.workspace_bytes for entry in entries.values())
    if workspace_limit is not None and workspace_bytes > workspace_limit:
        raise LowtideError(
            f"this program cannot run in a workspace of {workspace_limit} bytes: the least is {workspace_bytes}. "
            "Raise the limit, or make the model's input or its widest layers smaller"
        )
    exported = {name: entry.code for name, entry in entries.items()}
    exported[f"{interface.name}_reset"] = _reset(interface, generator, offsets)
    functions = {f"void @{name}": body for body, name in generator.functions.names.items()}
    functions |= {f"void @{name}": code.body() for name, code in exported.items()}
    declarations = generator.functions.declarations.union(*(code.declarations for code in exported.values()))
    source, weights = module_text(functions, declarations, *exported), generator.flash.contents()
    linked = link(source, weights, core)
    stages = [stage for entry in entries.values() for step in entry.schedule.steps for stage in step.stages]
    return Firmware(
        linked.content,
        source,
        linked.code_bytes,
        len(weights),
        workspace_bytes,
        linked.stack_bytes,
        list(dict.fromkeys(str(stage.origin) for stage in stages if stage.uses_floats)),
    )
